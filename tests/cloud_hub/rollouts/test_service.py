"""Pushes, scoring, operator actions and pins in the rollout service."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from acclimate.errors import AcclimateError, StoreUnavailableError
from acclimate.inference.model_comparison import ComparisonResult
from schemas.rollouts import PinRequest


def test_push_reaches_canary_before_other_devices(hub):
    old_hash = hub.first_rollout.expert.hash
    rollout = hub.push_expert(1, approve=True)
    hub.service.advance_rollouts(0)
    assert hub.get_assigned_hashes() == [old_hash] * 2 and hub.service.list_busy_domains() == {("g", ())}
    assert hub.service.score_next_rollout()
    hub.service.advance_rollouts(0)
    assert hub.get_assigned_hashes() == [rollout.expert.hash, old_hash]
    assert hub.finish_rollout(rollout).stage == "done"
    assert hub.get_assigned_hashes() == [rollout.expert.hash] * 2 and not hub.service.list_busy_domains()
    assert hub.audit_log.list_changes(1)[0].text.endswith("is done: complete")


@pytest.mark.parametrize(
    ("source", "is_approved", "replaces_user_model", "expected_stage"),
    [
        ("teacher", False, True, "waiting"),
        ("teacher", True, True, "rolling"),
        ("teacher", False, False, "rolling"),
        ("user", False, True, "rolling"),
    ],
)
def test_push_needs_approval_only_to_replace_user_model_on_teacher_labels(
    hub, source, is_approved, replaces_user_model, expected_stage
):
    hub.registry.set_mode("g", "approve")  # The mode does not apply to pushes.
    hub.add_held_out_frames(range(8), source=source)
    if not replaces_user_model:
        hub.record_trained_expert(1)
    rollout = hub.push_expert(2, approve=is_approved)
    assert hub.service.score_next_rollout()
    assert hub.service.get_rollout(rollout.id).stage == expected_stage


def test_undecided_rollout_is_rescored_after_frames_grow_by_a_quarter(hub):
    hub.set_comparison("undecided")
    hub.add_held_out_frames(range(8))
    hub.push_expert(1)
    assert hub.service.score_next_rollout() and hub.service.list_undecided_domains() == {("g", ())}
    hub.add_held_out_frames([8])
    assert not hub.service.score_next_rollout()
    hub.add_held_out_frames([9])
    hub.set_comparison("published")
    assert hub.service.score_next_rollout() and not hub.service.list_undecided_domains()


def test_undecided_rollout_reads_no_frames_while_pool_of_its_group_is_unchanged(hub):
    hub.set_comparison("undecided")
    hub.push_expert(1, approve=True)
    assert hub.service.score_next_rollout()
    hub.add_held_out_frames(range(2), group="other")
    hub.pool.list_frames = Mock(wraps=hub.pool.list_frames)
    assert not any(hub.service.score_next_rollout() for _ in range(3))
    hub.pool.list_frames.assert_not_called()


def test_scoring_is_retried_after_store_outage(hub):
    rollout = hub.push_expert(1, approve=True)
    hub.worker.run.side_effect = StoreUnavailableError("connection refused")
    with pytest.raises(StoreUnavailableError):
        hub.service.score_next_rollout()
    hub.worker.run.side_effect = None
    assert hub.service.score_next_rollout() and hub.service.get_rollout(rollout.id).accuracy == "passed"


def test_rollback_from_another_thread_during_scoring_is_not_blocked_or_overwritten(hub):
    rollout = hub.push_expert(1, approve=True)

    def roll_back_and_pass(*_):
        executor.submit(hub.service.apply_action, rollout.id, "rollback", "user").result(timeout=10)
        return ComparisonResult("published", "scores"), None

    hub.worker.run.side_effect = roll_back_and_pass
    with ThreadPoolExecutor() as executor:
        assert hub.service.score_next_rollout()
    assert hub.service.get_rollout(rollout.id).stage == "rolled-back"


def test_concurrent_identical_pushes_start_one_rollout(hub):
    with ThreadPoolExecutor(4) as executor:
        assert len({rollout.id for rollout in executor.map(hub.push_expert, [1] * 8)}) == 1


def test_newer_push_replaces_active_rollout_with_same_targets(hub):
    hub.push_expert(1)
    hub.push_expert(2, targets={"devices": ["a"]})
    hub.push_expert(3)
    hub.service.advance_rollouts(0)
    assert [rollout.stage for rollout in hub.service.list_rollouts("g")] == ["done", "replaced", "checking", "checking"]


def test_expert_refused_by_device_is_rolled_back_and_needs_force(hub):
    rollout = hub.push_expert(1, now=True)
    hub.service.advance_rollouts(0)
    hub.report_state("a", refused={rollout.expert.hash: "out of memory"})
    hub.service.advance_rollouts(0)
    with pytest.raises(AcclimateError, match=r"rolled back \(a refused it: out of memory\); pass --force"):
        hub.push_expert(1)
    assert hub.push_expert(1, force=True).stage == "checking"


def test_rollback_unpins_expert_and_requires_fallback(hub):
    rollout = hub.finish_rollout(hub.push_expert(1, now=True))
    assert hub.service.pin_devices("g", PinRequest(model="root", targets={"devices": ["a"]}), "user") == ["a"]
    assert list(hub.devices.rows["a"].pins.values()) == [rollout.expert]
    hub.service.apply_action(rollout.id, "rollback", "user")
    assert not hub.devices.rows["a"].pins
    with pytest.raises(AcclimateError, match="no other expert to fall back on"):
        hub.service.apply_action(hub.first_rollout.id, "rollback", "user")
