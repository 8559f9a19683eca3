"""Decides which domains need frames and which to retrain next (MOCHA, sections 5.2 and 5.3), without any I/O."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from cloud_hub.settings import TrainingSettings
from schemas.domain import ROOT, Domain, get_branch, is_ancestor, is_unnamed, list_ancestors
from schemas.messages import QueueName, RetrainingJob, RetrainingQueues

ACTIVE_TTL_S = 60  # A domain stays active during a short interruption, such as a tunnel or a misclassification.
INTERIM_STEP_FACTOR = 2  # While frames are still arriving, a job has at most this multiple of the minimum step count.
# With a slow model, these limits keep a job from delaying its domain's next one, which has more labels.
MAX_FIRST_JOB_DURATION_S = 40
MAX_INTERIM_JOB_DURATION_S = 200
QUEUE_ORDER = ("high", "middle", "low")


class JobSize(NamedTuple):
    step_count: int
    max_duration_s: float


@dataclass(frozen=True)
class DomainStats:
    """The frame counts and training state of one domain. The counts include its subtree."""

    labeled_count: int = 0
    unlabeled_count: int = 0
    upload_count: int = 0  # For a branch, the labeled frames that came from `acclimate train`.
    held_out_count: int = 0
    new_count: int = 0  # Frames labeled since the last attempt, or else since the last one for an enclosing domain.
    branch_count: int = 0  # Child domains with enough frames for training.
    last_attempt_frame_count: int = 0
    last_attempt_branch_count: int = 0
    has_expert: bool = False
    is_curated: bool = False  # The domain's expert came from `acclimate train`.
    is_in_cooldown: bool = False  # A recent attempt produced no expert.
    is_untried: bool = False  # The domain has no expert and no attempt, and other domains have frames to restyle.
    has_better_teacher: bool = False  # On the user's labels of this domain, the teacher beats the curated expert.


@dataclass(frozen=True)
class CameraActivity:
    """A summary of one camera's latest report."""

    domain: Domain
    accuracy: float | None = None
    is_drifting: bool = False


class RetrainingScheduler:
    def __init__(self, settings: TrainingSettings, max_frames: int) -> None:
        self._settings = settings
        self._max_frames = max_frames
        self.domain_stats: Mapping[Domain, DomainStats] = {}
        self._counted_stats: Mapping[Domain, DomainStats] = {}  # With the counts that the frame thresholds apply to.
        self._active_domains: dict[Domain, list[CameraActivity]] = {}
        self._drifting_domains: set[Domain] = set()
        self._last_active_s: dict[Domain, float] = {}
        self.queued_since_s: dict[Domain, float] = {}

    def update_state(
        self, domain_stats: Mapping[Domain, DomainStats], cameras: Collection[CameraActivity], now_s: float
    ) -> None:
        """Replace the state without mutating its dictionaries, so that a shallow copy is unaffected."""
        self.domain_stats = domain_stats
        self._counted_stats = {domain: self._exclude_uploads(stats) for domain, stats in domain_stats.items()}
        self._active_domains = {}
        self._drifting_domains = {camera.domain for camera in cameras if camera.is_drifting}
        for camera in cameras:
            # Every camera starts in the root domain, so only measured inaccuracy shows that its scene has no name.
            if camera.domain != ROOT or camera.is_drifting:
                self._active_domains.setdefault(self.get_target_domain(camera.domain), []).append(camera)
        last_active_s = self._last_active_s | dict.fromkeys(self._active_domains, now_s)
        self._last_active_s = {
            domain: timestamp_s for domain, timestamp_s in last_active_s.items() if now_s - timestamp_s < ACTIVE_TTL_S
        }
        self._active_domains = {domain: self._active_domains.get(domain, []) for domain in self._last_active_s}
        self.queued_since_s = {
            domain: self.queued_since_s.get(domain, now_s) for domain in domain_stats if self._needs_training(domain)
        }

    def get_target_domain(self, domain: Domain) -> Domain:
        """Return the domain whose expert is trained on the frames of a camera in `domain`.

        That is the nearest domain with an expert, or else the top-level one. A deeper domain is split off only if a
        camera is inaccurate there although that expert was trained on its frames, and on enough other frames.
        """
        if is_unnamed(domain) or self._is_undertrained(domain[:1]):
            return get_branch(domain)
        parent = next(node for node in list_ancestors(domain) if len(node) <= 1 or self._get_stats(node).has_expert)
        stats = self._get_stats(domain)
        learned_count = stats.labeled_count - stats.new_count
        other_count = self._get_stats(parent).labeled_count - stats.labeled_count
        should_split = domain in self._drifting_domains and min(learned_count, other_count) >= self._settings.min_frames
        return domain if should_split else parent

    def list_drifting_domains(self) -> list[Domain]:
        """Return the domains in which a camera is far less accurate than its expert's validation score."""
        return sorted(self._drifting_domains)

    def compute_job_size(self, domain: Domain, task: str) -> JobSize:
        """Return the size of the next job. Jobs are short while frames are arriving, and the last one is long."""
        settings = self._settings
        stats = self._get_stats(domain)
        if stats.is_untried and stats.labeled_count < settings.min_frames:
            return JobSize(max(1, settings.min_steps // 2), MAX_FIRST_JOB_DURATION_S)
        is_all_new = self._is_undertrained(domain) and not self._is_drifting(domain)
        frame_count = min(stats.labeled_count if is_all_new else stats.new_count, settings.target_frames)
        step_count = compute_step_count(settings, task, frame_count)
        if frame_count < settings.target_frames and self._is_collecting(domain):
            return JobSize(min(step_count, INTERIM_STEP_FACTOR * settings.min_steps), MAX_INTERIM_JOB_DURATION_S)
        return JobSize(step_count, math.inf)

    def count_required_frames(self, domain: Domain) -> int:
        """Return how many more frames to request from the cameras in `domain`."""
        target_domain = self.get_target_domain(domain)
        stats = self._get_stats(target_domain)
        required_count = 0
        if target_domain not in self._active_domains:
            return 0
        if self._is_undertrained(target_domain) and (
            stats.has_expert or len(target_domain) == 1 or is_unnamed(target_domain)
        ):
            target_frames = self._settings.target_frames
            target_count = target_frames if stats.has_expert else max(target_frames, 2 * stats.last_attempt_frame_count)
            required_count = min(target_count, self._max_frames) - stats.labeled_count
        if self._is_drifting(target_domain):
            required_count = max(required_count, 2 * self._settings.min_frames - stats.new_count)
        return max(0, required_count - stats.unlabeled_count)

    def get_queues(self, running_job: RetrainingJob | None = None) -> RetrainingQueues:
        """Return the queues. The high and low queues are FIFO, and the middle queue is in order of rising accuracy."""
        queued_domains = sorted(self.queued_since_s, key=lambda domain: (self.queued_since_s[domain], -len(domain)))
        jobs = [self._build_job(domain) for domain in queued_domains if not running_job or domain != running_job.domain]
        high, middle, low = ([job for job in jobs if job.queue == name] for name in QUEUE_ORDER)
        middle.sort(key=lambda job: 2.0 if job.accuracy is None else job.accuracy)
        return RetrainingQueues(running=running_job, high=tuple(high), middle=tuple(middle), low=tuple(low))

    def _get_stats(self, domain: Domain) -> DomainStats:
        return self._counted_stats.get(domain, DomainStats())

    def _exclude_uploads(self, stats: DomainStats) -> DomainStats:
        """Count only the devices' frames in a branch that is to learn from them, so that uploads delay no job."""
        if stats.is_curated and not (stats.has_better_teacher and stats.upload_count < self._settings.target_frames):
            return stats
        return replace(
            stats,
            labeled_count=stats.labeled_count - stats.upload_count,
            last_attempt_frame_count=max(0, stats.last_attempt_frame_count - stats.upload_count),
        )

    def _is_undertrained(self, domain: Domain) -> bool:
        """Return whether `domain` has no expert, or an improvable one from fewer than `target_frames` frames."""
        stats = self._get_stats(domain)
        can_improve = not stats.is_curated or stats.has_better_teacher
        return not stats.has_expert or (can_improve and stats.last_attempt_frame_count < self._settings.target_frames)

    def _is_collecting(self, domain: Domain) -> bool:
        return self._is_undertrained(domain) and bool(
            self.count_required_frames(domain) or self._get_stats(domain).unlabeled_count
        )

    def _is_drifting(self, domain: Domain) -> bool:
        if domain != ROOT and self._is_undertrained(get_branch(domain)):  # Low accuracy is expected in such a branch.
            return False
        cameras = self._active_domains.get(domain, ())
        return not self._get_stats(domain).is_in_cooldown and any(camera.is_drifting for camera in cameras)

    def _needs_training(self, domain: Domain) -> bool:
        stats = self._get_stats(domain)
        min_frames = self._settings.min_frames
        target_frames = self._settings.target_frames
        if domain not in self._active_domains:
            # The next job of a related branch that is collecting would preempt this one, and outdate its frames.
            related_domains = (
                node for node in self._active_domains if is_ancestor(domain, node) or is_ancestor(node, domain)
            )
            if any(map(self._is_collecting, related_domains)):
                return False
            if domain == ROOT and stats.branch_count > max(1, stats.last_attempt_branch_count):
                return True
            if not stats.has_expert and len(domain) != 1 and (domain != ROOT or stats.branch_count < 2):
                return False
        elif stats.is_untried and len(domain) == 1 and self._is_collecting(domain):
            return True  # The first job needs no labels: it trains on the user's frames, restyled to the new lighting.
        if self._is_drifting(domain):
            return stats.new_count >= 2 * min_frames
        has_doubled = stats.new_count >= min(max(min_frames, stats.last_attempt_frame_count), target_frames)
        has_reached_target = (
            stats.new_count > 0 and 0 < stats.last_attempt_frame_count < target_frames <= stats.labeled_count
        )
        return has_doubled or has_reached_target

    def _build_job(self, domain: Domain) -> RetrainingJob:
        stats = self.domain_stats[domain]
        cameras = self._active_domains.get(domain)
        queue_name: QueueName = "low" if cameras is None else "middle" if stats.has_expert else "high"
        accuracy = min((camera.accuracy for camera in cameras or () if camera.accuracy is not None), default=None)
        return RetrainingJob(domain=domain, queue=queue_name, frames=stats.labeled_count, accuracy=accuracy)


def select_next_job(
    schedulers: Mapping[str, RetrainingScheduler], busy_domains: Collection[tuple[str, Domain]]
) -> tuple[str, RetrainingJob] | None:
    """Return (group, job) for the head of the highest non-empty queue. Among groups, the oldest head wins.

    A group's low queue also waits for its jobs in `busy_domains`, because those would soon preempt it.
    """
    queues_by_group = {group: scheduler.get_queues() for group, scheduler in schedulers.items()}
    for queue_name in QUEUE_ORDER:
        runnable_jobs_by_group = (
            [(group, job) for job in getattr(queues, queue_name) if (group, job.domain) not in busy_domains]
            for group, queues in queues_by_group.items()
            if queue_name != "low" or not (queues.high or queues.middle)
        )
        heads = [jobs[0] for jobs in runnable_jobs_by_group if jobs]
        if heads:
            return min(heads, key=lambda head: schedulers[head[0]].queued_since_s[head[1].domain])
    return None


def compute_step_count(settings: TrainingSettings, task: str, frame_count: int) -> int:
    # A classifier's batch has more frames than the other tasks' batches, and covers each of them in full.
    steps_per_frame = settings.steps_per_frame or (1 if task == "classify" else 4)
    return max(settings.min_steps, round(frame_count * steps_per_frame))
