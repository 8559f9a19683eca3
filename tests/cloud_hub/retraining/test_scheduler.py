"""Tests for the retraining scheduler and the frame requests that it drives."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cloud_hub.ingest.frame_requests import (
    MAX_ALARM_BATCHES,
    MAX_COLLECTION_BATCHES,
    MAX_UNLABELED_FRAMES,
    FrameRequestManager,
)
from cloud_hub.retraining.scheduler import CameraActivity, DomainStats, RetrainingScheduler, select_next_job
from cloud_hub.settings import PoolSettings, TrainingSettings
from schemas.messages import Alarm, CameraReport, FrameRequest

DAY = ("day",)
NIGHT = ("night",)
DUSK = ("dusk",)
RAINY_DAY = ("day", "rainy")
UNTRAINED = DomainStats(labeled_count=50, new_count=50)
OUTDATED = DomainStats(labeled_count=800, new_count=400, last_attempt_frame_count=400, has_expert=True)
UP_TO_DATE = DomainStats(labeled_count=400, last_attempt_frame_count=400, has_expert=True)


def run_scheduler(domain_stats, *cameras, scheduler=None, now_s=0):
    """Update `scheduler`, or a new scheduler, and return it."""
    scheduler = scheduler or RetrainingScheduler(TrainingSettings(), 1000)
    scheduler.update_state(domain_stats, cameras, now_s)
    return scheduler


def list_queued_domains(scheduler):
    """Return the domains in the high, middle and low queues."""
    queues = scheduler.get_queues()
    return [[job.domain for job in queue] for queue in (queues.high, queues.middle, queues.low)]


def test_low_queue_waits_for_job_of_its_group_that_a_rollout_blocks():
    schedulers = {"a": run_scheduler({NIGHT: OUTDATED, DAY: OUTDATED}, CameraActivity(NIGHT))}
    assert list_queued_domains(schedulers["a"]) == [[], [NIGHT], [DAY]]
    assert select_next_job(schedulers, {("a", NIGHT)}) is None
    schedulers["b"] = run_scheduler({DAY: OUTDATED})
    assert select_next_job(schedulers, {("a", NIGHT)})[0] == "b"


def test_high_queue_contains_untrained_active_domains_in_fifo_order():
    cameras = CameraActivity(NIGHT), CameraActivity(DUSK), CameraActivity(DAY)
    initial_stats = {DUSK: DomainStats(labeled_count=9, new_count=9), NIGHT: UNTRAINED, DAY: OUTDATED}
    scheduler = run_scheduler(initial_stats, *cameras)
    later_stats = {DUSK: UNTRAINED, NIGHT: UNTRAINED, DAY: OUTDATED, ("fog",): OUTDATED}
    run_scheduler(later_stats, *cameras, scheduler=scheduler, now_s=1)
    assert list_queued_domains(scheduler) == [[NIGHT, DUSK], [DAY], [("fog",)]]


def test_middle_queue_is_ordered_by_lowest_accuracy():
    cameras = CameraActivity(DUSK), CameraActivity(DAY, 0.5), CameraActivity(NIGHT, 0.6), CameraActivity(NIGHT, 0.2)
    scheduler = run_scheduler(dict.fromkeys((DUSK, DAY, NIGHT), OUTDATED), *cameras)
    assert list_queued_domains(scheduler)[1] == [NIGHT, DAY, DUSK]


def test_parent_is_queued_at_two_branches_and_for_each_new_branch():
    def is_root_queued(**root_fields):
        domain_stats = {(): DomainStats(labeled_count=800, **root_fields), DAY: UP_TO_DATE, NIGHT: UP_TO_DATE}
        return list_queued_domains(run_scheduler(domain_stats))[2] == [()]

    assert not is_root_queued(branch_count=1, new_count=800)
    assert is_root_queued(branch_count=2, new_count=800)
    assert not is_root_queued(
        branch_count=2, last_attempt_frame_count=800, last_attempt_branch_count=2, has_expert=True
    )
    assert is_root_queued(branch_count=3, last_attempt_frame_count=800, last_attempt_branch_count=2, has_expert=True)


def test_new_branch_is_trained_at_top_level_before_low_priority_jobs():
    leaf = ("night", "rainy")
    root_stats = DomainStats(labeled_count=450, new_count=450, branch_count=2)
    domain_stats = {(): root_stats, DAY: UP_TO_DATE, NIGHT: UNTRAINED, leaf: UNTRAINED}
    scheduler = run_scheduler(domain_stats, CameraActivity(leaf))
    assert list_queued_domains(scheduler) == [[NIGHT], [], []]
    assert scheduler.count_required_frames(leaf) == 350


@pytest.mark.parametrize(
    "stats",
    [
        DomainStats(700, upload_count=700, last_attempt_frame_count=700),
        DomainStats(
            300,
            upload_count=300,
            last_attempt_frame_count=300,
            has_expert=True,
            is_curated=True,
            has_better_teacher=True,
        ),
    ],
    ids=["no expert", "distillation"],
)
def test_uploads_do_not_delay_jobs_on_frames_from_devices(stats):
    camera = CameraActivity(NIGHT)
    scheduler = run_scheduler({NIGHT: stats}, camera)
    assert (scheduler.count_required_frames(NIGHT), list_queued_domains(scheduler)) == (400, [[], [], []])
    scheduler = run_scheduler({NIGHT: replace(stats, labeled_count=stats.upload_count + 48, new_count=48)}, camera)
    assert list_queued_domains(scheduler) == ([[], [NIGHT], []] if stats.has_expert else [[NIGHT], [], []])
    assert scheduler.compute_job_size(NIGHT, "detect").step_count == 200


def test_first_job_of_new_branch_starts_without_labels_and_jobs_are_short_while_frames_arrive():
    camera = CameraActivity(NIGHT)
    assert list_queued_domains(run_scheduler({NIGHT: DomainStats(unlabeled_count=4)}, camera)) == [[], [], []]
    scheduler = run_scheduler({NIGHT: DomainStats(unlabeled_count=4, is_untried=True)}, camera)
    assert list_queued_domains(scheduler) == [[NIGHT], [], []]
    job_sizes = [scheduler.compute_job_size(NIGHT, "detect")]
    scheduler = run_scheduler({NIGHT: DomainStats(labeled_count=4, is_untried=True)}, camera)
    assert scheduler.compute_job_size(NIGHT, "detect") == job_sizes[0]
    for labeled_count in 300, 400:
        stats = DomainStats(
            labeled_count, unlabeled_count=4, new_count=100, last_attempt_frame_count=99, has_expert=True
        )
        job_sizes.append(run_scheduler({NIGHT: stats}, camera).compute_job_size(NIGHT, "detect"))
    assert job_sizes == [(100, 40), (400, 200), (1600, math.inf)]
    assert run_scheduler({NIGHT: stats}, camera).compute_job_size(NIGHT, "classify").step_count == 400


@pytest.mark.parametrize(
    ("rainy_count", "new_count", "is_drifting", "expected_domain"),
    [
        (100, 0, False, DAY),
        (100, 100, True, DAY),  # The day expert has not been trained on these frames yet.
        (400, 0, True, DAY),  # A rainy expert would be trained on the same frames as the day expert.
        (100, 0, True, RAINY_DAY),
    ],
)
def test_domain_is_split_only_if_parent_expert_stays_inaccurate(rainy_count, new_count, is_drifting, expected_domain):
    domain_stats = {DAY: UP_TO_DATE, RAINY_DAY: DomainStats(labeled_count=rainy_count, new_count=new_count)}
    scheduler = run_scheduler(domain_stats, CameraActivity(RAINY_DAY, 0.1, is_drifting))
    assert scheduler.get_target_domain(RAINY_DAY) == expected_domain
    assert not any(list_queued_domains(scheduler))


def test_inaccurate_camera_in_unnamed_scene_triggers_collection_and_root_job():
    def run_root_scheduler(new_count, is_drifting):
        root_stats = DomainStats(labeled_count=400 + new_count, new_count=new_count, branch_count=1)
        return run_scheduler({(): root_stats, DAY: UP_TO_DATE}, CameraActivity((), 0.1, is_drifting))

    assert run_root_scheduler(8, False).count_required_frames(()) == 0
    assert run_root_scheduler(8, True).count_required_frames(()) == 88
    assert run_root_scheduler(8, True).list_drifting_domains() == [()]
    assert not any(list_queued_domains(run_root_scheduler(95, True)))
    assert list_queued_domains(run_root_scheduler(96, True)) == [[()], [], []]
    assert run_root_scheduler(96, True).compute_job_size((), "detect").step_count == 384


def test_curated_domain_collects_frames_only_if_teacher_is_better_than_its_expert():
    stats = DomainStats(labeled_count=56, last_attempt_frame_count=56, has_expert=True, is_curated=True)
    required_counts = [
        run_scheduler({DAY: replace(stats, has_better_teacher=flag)}, CameraActivity(DAY)).count_required_frames(DAY)
        for flag in (False, True)
    ]
    assert required_counts == [0, 344]


def test_domain_stays_active_for_60_seconds_after_last_report():
    scheduler = run_scheduler({NIGHT: UNTRAINED}, CameraActivity(NIGHT))
    assert list_queued_domains(run_scheduler({NIGHT: UNTRAINED}, scheduler=scheduler, now_s=59)) == [[NIGHT], [], []]
    assert list_queued_domains(run_scheduler({NIGHT: UNTRAINED}, scheduler=scheduler, now_s=61)) == [[], [], [NIGHT]]


def test_up_to_date_domain_requires_frames_only_when_drifting():
    assert run_scheduler({DAY: UP_TO_DATE}, CameraActivity(RAINY_DAY)).count_required_frames(RAINY_DAY) == 0
    drifting_camera = CameraActivity(RAINY_DAY, 0.1, is_drifting=True)
    assert run_scheduler({DAY: UP_TO_DATE}, drifting_camera).count_required_frames(RAINY_DAY) == 96
    drifted_stats = DomainStats(labeled_count=500, new_count=100, last_attempt_frame_count=400, has_expert=True)
    scheduler = run_scheduler({DAY: drifted_stats}, CameraActivity(DAY, 0.1, is_drifting=True))
    assert list_queued_domains(scheduler) == [[], [DAY], []]


@given(st.lists(st.booleans(), min_size=1), st.booleans())
def test_collection_and_retraining_terminate_for_any_training_outcomes(publish_flags, is_drifting):
    frame_count = last_attempt_frame_count = attempt_count = 0
    has_expert = False
    for _ in range(200):
        stats = DomainStats(
            labeled_count=frame_count,
            new_count=frame_count - last_attempt_frame_count,
            last_attempt_frame_count=last_attempt_frame_count,
            has_expert=has_expert,
            is_in_cooldown=attempt_count > 0,
        )
        scheduler = run_scheduler({NIGHT: stats}, CameraActivity(NIGHT, 0.1, is_drifting))
        if any(list_queued_domains(scheduler)):
            last_attempt_frame_count = frame_count
            has_expert = has_expert or publish_flags[attempt_count % len(publish_flags)]
            attempt_count += 1
        elif scheduler.count_required_frames(NIGHT):
            frame_count += 12
    assert 400 <= frame_count <= 1012 and attempt_count <= 7


def make_alarm(alarm_id="a", frame_count=4):
    return Alarm(
        id=alarm_id, camera="main", reason="novel", domain=(), signature=(0,), probe="0" * 64, frames=frame_count
    )


def test_handle_alarm_sheds_excess_load_and_is_idempotent():
    manager = FrameRequestManager(PoolSettings())
    replies = [manager.handle_alarm(f"cam{index}", "default", make_alarm(), 0) for index in range(1000)]
    request_count = sum(isinstance(reply, FrameRequest) for reply in replies)
    assert request_count == len(manager.pending_batches) == MAX_ALARM_BATCHES
    assert replies[-1].domain is None
    assert manager.handle_alarm("cam0", "default", make_alarm(), 1) == replies[0]
    request_id = replies[0].id
    assert manager.find_expecting_batch("cam0", request_id, 0)
    assert not manager.find_expecting_batch("cam1", request_id, 0)


def test_generate_requests_respects_teacher_backlog_and_upload_permission():
    manager = FrameRequestManager(PoolSettings())
    schedulers = {"default": run_scheduler({}, CameraActivity(NIGHT))}
    for index in range(100):
        report = CameraReport(camera="main", domain=NIGHT, uploads=index > 0)
        manager.handle_priority(f"cam{index}", "default", report, 0)
    assert not list(manager.generate_requests(schedulers, MAX_UNLABELED_FRAMES, 0))
    first_requests = dict(manager.generate_requests(schedulers, 0, 0))
    assert len(first_requests) == MAX_COLLECTION_BATCHES and "cam0" not in first_requests
    assert not list(manager.generate_requests(schedulers, 0, 1))
    assert dict(manager.generate_requests(schedulers, 0, 100)).keys().isdisjoint(first_requests)


def test_stable_camera_is_audited_hourly():
    manager = FrameRequestManager(PoolSettings())
    schedulers = {"default": run_scheduler({DAY: UP_TO_DATE}, CameraActivity(DAY))}
    audit_frame_counts = []
    report = CameraReport(
        camera="main", domain=DAY, accuracy={"metric": "mAP50", "score": 0.5, "frames": 8, "source": "teacher"}
    )
    for now_s in range(0, 4 * 3600, 30):
        manager.handle_priority("cam", "default", report, now_s)
        audit_frame_counts += [request.count for _, request in manager.generate_requests(schedulers, 0, now_s)]
    assert audit_frame_counts == [8] * 4


def test_novel_alarm_triggers_at_most_one_audit_in_five_minutes():
    manager = FrameRequestManager(PoolSettings())
    schedulers = {"default": run_scheduler({DAY: UP_TO_DATE}, CameraActivity(DAY))}
    accuracy = {"metric": "mAP50", "score": 0.5, "frames": 8, "source": "teacher"}
    audit_times_s = []
    for now_s in range(0, 700, 5):
        manager.handle_priority("cam", "default", CameraReport(camera="main", domain=DAY, accuracy=accuracy), now_s)
        manager.handle_alarm("cam", "default", make_alarm(f"alarm{now_s}"), now_s)
        audit_times_s += [now_s for _ in manager.generate_requests(schedulers, 0, now_s)]
        for batch in manager.pending_batches.values():
            manager.remove_batch(batch)
    assert audit_times_s == [35, 335, 635]
