"""Tests of deferred writes in the state store."""

from edge_agent.storage import state_store
from edge_agent.storage.state_store import LoadFailureCounts, StateStore


def test_deferred_record_is_written_on_request_on_flush_or_after_interval(tmp_path, monkeypatch):
    store = StateStore(tmp_path)

    def save_and_reload(failure_count, flush_now=False):
        store.save_record_deferred(LoadFailureCounts(models={"model": failure_count}), flush_now)
        return StateStore(tmp_path).load_record(LoadFailureCounts).models["model"]

    assert [save_and_reload(1, flush_now=True), save_and_reload(2), save_and_reload(3)] == [1, 1, 1]
    monkeypatch.setattr(state_store, "FLUSH_INTERVAL_S", -1)
    store.flush_records()
    assert store.load_record(LoadFailureCounts).models == {"model": 3}
    assert save_and_reload(4) == 4
