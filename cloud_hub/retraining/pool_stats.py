"""Summarizes the frame pool and the training history of each domain, for the scheduler."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from acclimate.inference.model_comparison import MIN_FRAMES, MIN_TEACHER_FRAMES
from cloud_hub.retraining.sampling import build_replay_filter
from cloud_hub.retraining.scheduler import DomainStats
from cloud_hub.storage.frame_pool import IS_LABELED, FramePool, build_subtree_filter
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.tables import AttemptRow, FrameRow
from schemas.domain import Domain, list_ancestors
from schemas.outputs import USER_SOURCE
from schemas.teachers import FittedTeacher

MAX_CONSECUTIVE_FAILURES = 3
# A drifting domain is not retrained for this long after an unsuccessful attempt. It grows with each further one.
INITIAL_COOLDOWN_S = 60
COOLDOWN_GROWTH_FACTOR = 4
MAX_COOLDOWN_S = 3600
MIN_TEACHER_ADVANTAGE = 0.05
IS_UPLOADED = IS_LABELED & FrameRow.device.is_(None)


def compute_domain_stats(
    pool: FramePool, registry: ModelRegistry, group: str, min_frames: int
) -> dict[Domain, DomainStats]:
    """Return the statistics of each domain that has frames or an expert. A branch counts from `min_frames` frames."""
    total_counts: Counter[Domain] = Counter()
    labeled_counts: Counter[Domain] = Counter()
    for domain, (total_count, labeled_count) in pool.count_frames_by_domain(group).items():
        total_counts.update(dict.fromkeys(list_ancestors(domain), total_count))
        labeled_counts.update(dict.fromkeys(list_ancestors(domain), labeled_count))
    experts = registry.get_current_experts(group)
    attempts = registry.list_attempts(group)
    last_attempts = _find_last_attempts(attempts)
    user_model_domains = {attempt.domain for attempt in attempts if attempt.outcome == "kept"}
    branch_counts = Counter(domain[:-1] for domain, count in labeled_counts.items() if domain and count >= min_frames)
    teacher = registry.groups[group].teacher
    domain_stats = {}
    for domain in {*total_counts, *experts}:
        last_attempt = last_attempts.get(domain)
        domain_filter = build_subtree_filter(group, domain)
        # The first expert is registered for its branch, but it also serves the root.
        related_domains = list_ancestors(domain) if domain else last_attempts
        related_attempts = (last_attempts[node] for node in related_domains if node in last_attempts)
        if covering_attempt := last_attempt or max(related_attempts, key=lambda row: row.newest_frame_id, default=None):
            is_new = FrameRow.id > covering_attempt.newest_frame_id
            if teacher and teacher.created > covering_attempt.end_timestamp_s:
                is_new |= FrameRow.source == teacher.name  # Relabeled frames are new training data too.
            new_count = pool.count_frames(domain_filter, IS_LABELED, is_new)
        else:
            new_count = labeled_counts[domain]
        has_expert = domain in experts or domain in user_model_domains
        domain_stats[domain] = DomainStats(
            labeled_count=labeled_counts[domain],
            unlabeled_count=total_counts[domain] - labeled_counts[domain],
            upload_count=pool.count_frames(domain_filter, IS_UPLOADED) if len(domain) == 1 else 0,
            new_count=new_count,
            held_out_count=pool.count_frames(domain_filter, IS_LABELED, FrameRow.held_out.is_(True)),
            branch_count=branch_counts[domain],
            last_attempt_frame_count=last_attempt.frame_count if last_attempt else 0,
            last_attempt_branch_count=last_attempt.branch_count if last_attempt else 0,
            has_expert=has_expert,
            is_curated=domain in user_model_domains or (domain in experts and experts[domain].is_curated),
            is_in_cooldown=_is_in_cooldown([attempt for attempt in attempts if attempt.domain == domain]),
            is_untried=len(domain) == 1 and not (has_expert or last_attempt) and _can_restyle(pool, group, domain),
            has_better_teacher=bool(teacher and teacher.domain == domain and _is_better_than_expert(teacher)),
        )
    return domain_stats


def _can_restyle(pool: FramePool, group: str, domain: Domain) -> bool:
    """Return whether other domains have frames to train on, and enough held-out ones for the gate to decide."""
    replay_filter = build_replay_filter(group, domain)
    held_out_filter = replay_filter & FrameRow.held_out.is_(True)
    return bool(pool.list_frames(replay_filter, ~FrameRow.held_out, limit=1)) and (
        pool.count_frames(held_out_filter, FrameRow.source == USER_SOURCE) >= MIN_FRAMES
        or pool.count_frames(held_out_filter) >= MIN_TEACHER_FRAMES
    )


def _is_in_cooldown(attempts: Sequence[AttemptRow]) -> bool:
    unsuccessful = list(takewhile(lambda attempt: attempt.outcome not in ("published", "kept"), reversed(attempts)))
    cooldown_s = min(INITIAL_COOLDOWN_S * COOLDOWN_GROWTH_FACTOR ** (len(unsuccessful) - 1), MAX_COOLDOWN_S)
    return bool(unsuccessful) and time.time() - unsuccessful[0].end_timestamp_s < cooldown_s


def _is_better_than_expert(teacher: FittedTeacher) -> bool:
    if not teacher.validation or not teacher.expert_validation or teacher.validation.source != USER_SOURCE:
        return False
    return teacher.validation.score >= teacher.expert_validation.score + MIN_TEACHER_ADVANTAGE


def _find_last_attempts(attempts: Sequence[AttemptRow]) -> dict[Domain, AttemptRow]:
    """Return each domain's last attempt, ignoring failures so that the job is retried.

    Every MAX_CONSECUTIVE_FAILURES-th consecutive failure does count, which suspends the job until more frames arrive.
    """
    last_attempts = {}
    failure_counts: Counter[Domain] = Counter()
    for attempt in attempts:
        failure_counts[attempt.domain] = failure_counts[attempt.domain] + 1 if attempt.outcome == "failed" else 0
        if failure_counts[attempt.domain] % MAX_CONSECUTIVE_FAILURES == 0:
            last_attempts[attempt.domain] = attempt
    return last_attempts
