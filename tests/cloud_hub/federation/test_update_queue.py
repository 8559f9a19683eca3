"""Tests of the queue of device responses."""

from cloud_hub.federation import update_queue
from schemas.federation import CostModel, RoundResponse


def make_response(round_number, job_id=1):
    costs = {"spent": 0, "tariff": CostModel(step=1, round=1)}
    return RoundResponse(
        job=job_id, number=round_number, version=0, steps=1, outcome="trained", change=bytes(400), **costs
    )


def test_queue_holds_one_entry_per_device_and_enforces_byte_limit(monkeypatch):
    monkeypatch.setattr(update_queue, "MAX_QUEUED_BYTES", 800)
    queue = update_queue.UpdateQueue()
    for round_number in range(1, 5000):
        queue.put_message("flooding", make_response(round_number))
    queue.put_message("normal", make_response(1))
    queue.put_message("late", make_response(1))
    entries = [queue.get_message(0) for _ in range(3)]
    assert entries == [("flooding", make_response(4999)), ("normal", make_response(1)), None]
    queue.put_message("late", make_response(1))
    assert queue.get_message(0) == ("late", make_response(1))
