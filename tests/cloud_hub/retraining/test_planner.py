"""How the planner runs retraining jobs, with fixed pool statistics and a stub for training."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from cloud_hub.ingest.frame_requests import FrameRequestManager
from cloud_hub.retraining.planner import NOVEL_ALARM_TTL_S, RetrainingPlanner, build_camera_activity
from cloud_hub.retraining.scheduler import DomainStats
from cloud_hub.retraining.service import TrainingOutcome
from cloud_hub.settings import HubSettings
from cloud_hub.workers.base import JobCanceledError
from schemas.manifest import Accuracy
from schemas.messages import Alarm, CameraReport

NIGHT = ("night",)
DUSK = ("dusk",)


@pytest.fixture
def retraining():
    return Mock()


@pytest.fixture
def planner(retraining, monkeypatch):
    domain_stats = {NIGHT: DomainStats(labeled_count=1000, new_count=1000), DUSK: DomainStats(is_untried=True)}
    monkeypatch.setattr("cloud_hub.retraining.planner.compute_domain_stats", lambda *_: domain_stats)
    evaluator = Mock(evaluate_next_domain=lambda *_: False)
    planner = RetrainingPlanner(
        HubSettings(), Mock(), Mock(groups={"g": Mock(mode="automatic")}), retraining, evaluator
    )
    planner.update_schedulers(["g"], [], 0)
    return planner


def report_camera(planner, domain):
    planner.update_schedulers(["g"], [Mock(group="g", priority=Mock(domain=domain, accuracy=None))], 1)


@pytest.mark.parametrize(
    ("camera_domain", "progress", "is_preempted"),
    [(DUSK, 0.5, True), (DUSK, 0.9, False), (NIGHT, 0.5, False), ((), 0.5, False)],
    ids=["new branch", "nearly complete", "same domain", "no other job"],
)
def test_job_in_higher_queue_preempts_long_job(planner, retraining, monkeypatch, camera_domain, progress, is_preempted):
    clock = Mock(monotonic=lambda: 0)
    monkeypatch.setattr("cloud_hub.retraining.planner.time", clock)
    decisions = []

    def train_for_100_s(*_, should_cancel, **__):
        report_camera(planner, camera_domain)
        clock.monotonic = lambda: 100
        decisions.append(should_cancel(progress))
        raise JobCanceledError

    retraining.train_expert.side_effect = train_for_100_s
    assert planner.run_next_job(()) and not planner.is_training
    assert decisions == [is_preempted]


def test_other_thread_can_update_planner_but_not_start_job_during_training(planner, retraining):
    def inspect_planner():
        planner.update_schedulers(["g"], [], 1)
        assert planner.get_queues("g").running.domain == NIGHT and not planner.run_next_job(())
        return TrainingOutcome("published", "")

    retraining.train_expert.side_effect = lambda *_, **__: executor.submit(inspect_planner).result(timeout=10)
    with ThreadPoolExecutor() as executor:
        assert planner.run_next_job(())
    assert not planner.is_training and retraining.train_expert.call_count == 1


@pytest.mark.parametrize(("score", "expected"), [(0.4, [True] * 3), (0.55, [False, True, False]), (0.7, [False] * 3)])
def test_smaller_loss_counts_as_drift_for_a_while_after_novel_alarm(score, expected):
    settings = HubSettings()
    frame_requests = FrameRequestManager(settings.pool)
    accuracy = Accuracy(metric="mAP50", score=score, frames=8, source="teacher")
    frame_requests.handle_priority("cam", "g", CameraReport(camera="main", domain=(), accuracy=accuracy), 0)
    (camera,) = frame_requests.list_active_reports(0)

    def is_drifting(now_s):
        return build_camera_activity(camera, Mock(validation=Mock(score=0.8)), settings, now_s).is_drifting

    before_alarm = is_drifting(0)
    frame_requests.handle_alarm("cam", "g", Alarm.model_construct(id="a", camera="main", reason="novel", frames=4), 0)
    assert [before_alarm, is_drifting(60), is_drifting(NOVEL_ALARM_TTL_S)] == expected


def test_failed_job_is_not_retried_immediately(planner, retraining):
    retraining.train_expert.return_value = TrainingOutcome("failed", "out of memory")
    assert planner.run_next_job(()) and not planner.run_next_job(())


def test_update_does_not_mutate_scheduler_that_a_reader_holds(planner):
    scheduler = planner.schedulers["g"]
    report_camera(planner, DUSK)
    assert planner.schedulers["g"].count_required_frames(DUSK) > 0 == scheduler.count_required_frames(DUSK)
