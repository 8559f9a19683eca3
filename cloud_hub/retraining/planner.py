"""Updates each group's scheduler with pool statistics and camera reports, and runs the next job."""

import logging
import math
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import partial

from acclimate.inference import model_comparison
from cloud_hub.ingest.frame_requests import TrackedCamera
from cloud_hub.retraining.domain_split import split_unnamed_domain
from cloud_hub.retraining.evaluation import ExpertEvaluator
from cloud_hub.retraining.pool_stats import compute_domain_stats
from cloud_hub.retraining.scheduler import (
    QUEUE_ORDER,
    CameraActivity,
    DomainStats,
    RetrainingScheduler,
    select_next_job,
)
from cloud_hub.retraining.service import RetrainingService
from cloud_hub.settings import HubSettings
from cloud_hub.storage.frame_pool import FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.workers.base import JobCanceledError
from schemas.domain import Domain, format_domain
from schemas.manifest import Expert
from schemas.messages import RetrainingJob, RetrainingQueues

log = logging.getLogger(__name__)
RECOUNT_INTERVAL_S = 60
FAILURE_DELAY_S = 5
NOVEL_ALARM_TTL_S = 900
MAX_PREEMPTION_WAIT_S = 30  # A preempted job loses its work, so one that is this close to its end is completed.


class RetrainingPlanner:
    """Any thread may call its methods.

    An update replaces `schedulers` and each scheduler in it instead of mutating them, so readers need no lock.
    """

    def __init__(
        self,
        settings: HubSettings,
        pool: FramePool,
        registry: ModelRegistry,
        retraining: RetrainingService,
        evaluator: ExpertEvaluator,
    ) -> None:
        self.schedulers: Mapping[str, RetrainingScheduler] = {}
        self._settings = settings
        self._pool = pool
        self._registry = registry
        self._retraining = retraining
        self._evaluator = evaluator
        self._lock = threading.Lock()
        self._running_job: tuple[str, RetrainingJob] | None = None  # The group and its job.
        self._next_job_s = 0.0
        self._cached_stats: dict[str, tuple[object, dict[Domain, DomainStats]]] = {}  # By group, with their revision.

    @property
    def is_training(self) -> bool:
        return self._running_job is not None

    def update_schedulers(self, groups: Sequence[str], cameras: Sequence[TrackedCamera], now_s: float) -> None:
        """Update the scheduler of each of `groups`, which are the groups that have or will get a teacher."""
        with self._lock:
            schedulers = {}
            for group in groups:
                scheduler = RetrainingScheduler(self._settings.training, self._settings.pool.max_frames)
                # A scheduler that is never updated requests no frames, so a group in "observe" mode is only audited.
                if self._registry.groups[group].mode != "observe":
                    scheduler = copy(self.schedulers.get(group, scheduler))
                    activities = [self._build_activity(camera, now_s) for camera in cameras if camera.group == group]
                    previous_domains = scheduler.list_drifting_domains()
                    scheduler.update_state(self._get_domain_stats(group, now_s), activities, now_s)
                    for domain in set(scheduler.list_drifting_domains()).difference(previous_domains):
                        log.warning("%s: accuracy has dropped in the domain %s", group, format_domain(domain))
                schedulers[group] = scheduler
            self.schedulers = schedulers

    def get_queues(self, group: str) -> RetrainingQueues:
        running_group, running_job = self._running_job or (None, None)
        scheduler = self.schedulers.get(group)
        return (
            scheduler.get_queues(running_job if running_group == group else None) if scheduler else RetrainingQueues()
        )

    def run_next_job(self, busy_domains: Collection[tuple[str, Domain]]) -> bool:
        """Run the next retraining job, or else one expert evaluation. Return False if there was nothing to run.

        Call `update_schedulers` first, because the queues still contain the previous job until then.
        """
        with self._lock:
            if self._running_job or time.monotonic() < self._next_job_s:
                return False
            schedulers = self.schedulers
            group_and_job = self._running_job = select_next_job(schedulers, busy_domains)
        if not group_and_job:
            return any(
                self._evaluator.evaluate_next_domain(group, scheduler.domain_stats)
                for group, scheduler in schedulers.items()
            )
        group, job = group_and_job
        try:
            spec = self._registry.get_spec(group)
            step_count, max_duration_s = schedulers[group].compute_job_size(job.domain, spec.task)
            if schedulers[group].domain_stats[job.domain].is_curated and (
                child := split_unnamed_domain(self._pool, self._registry, group, job.domain)
            ):
                if (group, child) in busy_domains:
                    return True
                job = job.model_copy(update={"domain": child})
                self._running_job = group, job
            should_cancel = partial(self._should_preempt, group, job, busy_domains, time.monotonic())
            result = self._retraining.train_expert(
                group, job.domain, spec, step_count, max_duration_s=max_duration_s, should_cancel=should_cancel
            )
            if result.outcome == "failed":
                self._next_job_s = time.monotonic() + FAILURE_DELAY_S
        except JobCanceledError:
            log.info("%s: postponed for a job of higher priority", format_domain(job.domain))
        finally:
            self._running_job = None
        return True

    def _should_preempt(
        self,
        group: str,
        job: RetrainingJob,
        busy_domains: Collection[tuple[str, Domain]],
        start_s: float,
        progress: float,
    ) -> bool:
        """Return whether a job of a higher queue would wait for longer than MAX_PREEMPTION_WAIT_S for `job`."""
        if (time.monotonic() - start_s) * (1 - progress) <= MAX_PREEMPTION_WAIT_S * progress:
            return False
        group_and_job = select_next_job(self.schedulers, {*busy_domains, (group, job.domain)})
        return group_and_job is not None and QUEUE_ORDER.index(group_and_job[1].queue) < QUEUE_ORDER.index(job.queue)

    def _get_domain_stats(self, group: str, now_s: float) -> dict[Domain, DomainStats]:
        interval_index = now_s // RECOUNT_INTERVAL_S
        revision = self._pool.get_group_revision(group), self._registry.get_group_revision(group), interval_index
        cached_revision, domain_stats = self._cached_stats.get(group, (None, {}))
        if cached_revision != revision:
            domain_stats = compute_domain_stats(self._pool, self._registry, group, self._settings.training.min_frames)
            self._cached_stats[group] = revision, domain_stats
        return domain_stats

    def _build_activity(self, camera: TrackedCamera, now_s: float) -> CameraActivity:
        report = camera.priority
        serving_row = self._registry.select_serving_expert(camera.group, report.domain) if report.accuracy else None
        return build_camera_activity(camera, serving_row.expert if serving_row else None, self._settings, now_s)


def build_camera_activity(
    camera: TrackedCamera, serving_expert: Expert | None, settings: HubSettings, now_s: float
) -> CameraActivity:
    """A camera drifts if a recent accuracy is below `training.drift` times the validation score.

    A novel alarm is independent evidence of a shift, so after one the square root of that fraction applies.
    """
    report = camera.priority
    if not (accuracy := report.accuracy):
        return CameraActivity(report.domain)
    expected_score = serving_expert.validation.score if serving_expert and serving_expert.validation else 0
    is_reliable = accuracy.frames >= model_comparison.MIN_FRAMES and (report.age_s or 0) < 2 * settings.pool.audit_s
    follows_alarm = now_s - camera.last_novel_alarm_s < NOVEL_ALARM_TTL_S
    min_fraction = math.sqrt(settings.training.drift) if follows_alarm else settings.training.drift
    return CameraActivity(report.domain, accuracy.score, is_reliable and accuracy.score < min_fraction * expected_score)
