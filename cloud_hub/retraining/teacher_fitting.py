"""Keeps each group's fitted teacher up to date with the group's labels, whenever the training worker is free."""

import logging
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from acclimate.errors import AcclimateError
from acclimate.inference.model_comparison import MIN_FRAMES
from acclimate.utils.backoff import Backoff
from acclimate.utils.filesystem import describe_blob
from cloud_hub.labeling import jobs
from cloud_hub.labeling.fitted.plan import FitPlan, PlannedFrame, compute_head_spec, compute_max_views
from cloud_hub.labeling.service import LabelingService
from cloud_hub.retraining.sampling import MAX_HELD_OUT_FRAMES, restrict_annotation, select_diverse_frames
from cloud_hub.retraining.service import RetrainingService
from cloud_hub.settings import HubSettings
from cloud_hub.storage.expert_history import select_current_experts
from cloud_hub.storage.frame_pool import HELD_OUT_FRACTION, IS_REFERENCE, FramePool, build_subtree_filter
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import ObjectStore
from cloud_hub.storage.tables import FrameRow
from cloud_hub.workers.base import Worker
from schemas.api import TrainingProgress
from schemas.domain import ROOT, Domain, sort_by_distance
from schemas.manifest import Expert
from schemas.outputs import USER_SOURCE
from schemas.teachers import FittedTeacher

log = logging.getLogger(__name__)
MIN_REFERENCE_FRAMES = 10
CHECK_INTERVAL_S = 5
INITIAL_RETRY_DELAY_S = 60
MAX_RETRY_DELAY_S = 3600
VIEWS_PER_HELD_OUT_FRAME = 8
FEATURE_STAGE = "computing features"
HEAD_STAGE = "training the head"


@dataclass
class _GroupState:
    """`plan` is set while a fit is in progress, and `progress` also after it has failed."""

    plan: FitPlan | None = None
    progress: TrainingProgress | None = None
    protected_domain: Domain | None = None  # The domain whose frames a pushed model is still labeling for the fit.
    completes_imitation: bool = False  # `plan` is the last fit to that model.
    checked_revision: tuple[int, int] | None = None
    next_check_s: float = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S))


@dataclass
class TeacherFittingService:
    """Only the training thread may call `update_plans` and `advance_next_fit`. Any thread may call the others."""

    settings: HubSettings
    pool: FramePool
    registry: ModelRegistry
    object_store: ObjectStore
    labeling: LabelingService
    retraining: RetrainingService
    worker: Worker
    _states: dict[str, _GroupState] = field(default_factory=lambda: defaultdict(_GroupState))

    def list_groups(self) -> list[str]:
        """Return the groups that get a fitted teacher: those with an expert and without a configured teacher."""
        groups = self.registry.groups.items()
        return [name for name, row in groups if row.spec and not self.settings.teacher.get_model(row.spec.task)]

    def list_waiting_groups(self) -> list[str]:
        """Return the groups whose frames are not labeled yet, because a much better teacher is about to be ready."""
        return [
            group
            for group in self.list_groups()
            if not self.registry.groups[group].teacher
            and ((state := self._states[group]).plan or (state.checked_revision is None and not state.progress))
        ]

    @property
    def is_fitting(self) -> bool:
        return any(self._states[group].plan for group in self.list_groups())

    def get_progress(self, group: str) -> TrainingProgress | None:
        progress = self._states[group].progress
        is_training = progress and progress.stage == HEAD_STAGE and not progress.error
        return TrainingProgress(stage=HEAD_STAGE, share=self.worker.progress) if is_training else progress

    def list_protected_domains(self) -> set[tuple[str, Domain]]:
        """Return the (group, domain) pairs that must not be retrained, because the teacher imitates their expert."""
        domains = ((group, self._states[group].protected_domain) for group in self.list_groups())
        return {(group, domain) for group, domain in domains if domain is not None}

    def update_plans(self) -> None:
        for group in self.list_groups():
            self._update_plan(group)

    def advance_next_fit(self) -> bool:
        """Run one job of a fit, and return whether there was one. A fit has many short jobs and one long job."""
        # One fit finishes before the next starts, because the worker caches the features of only one.
        plans = [(state, state.plan) for group in self.list_groups() if (state := self._states[group]).plan]
        if not plans:
            return False
        state, plan = max(plans, key=lambda entry: entry[0].progress.share if entry[0].progress else 0)
        try:
            has_features = bool(state.progress and state.progress.stage == HEAD_STAGE)
            result = self.worker.run(jobs.advance_fit, plan, has_features)
        except AcclimateError as error:
            log.warning("cannot fit the teacher of the group %s: %s", plan.group, error)
            state.progress = TrainingProgress(stage="failed", error=str(error))
            state.plan = state.checked_revision = None
            state.next_check_s = time.monotonic() + state.backoff.increase_delay()
            return True
        if isinstance(result, FittedTeacher):
            if state.completes_imitation and result.known_classes:
                self.retraining.record_root_as_expert(plan.group, plan.domain)
            self.registry.save_teacher(plan.group, result)
            log.info("%s: fitted teacher %d on %d frames", plan.group, result.version, result.frames)
            state.plan = state.progress = None
            state.backoff.reset_delay()
        else:
            state.progress = TrainingProgress(stage=HEAD_STAGE if result == 1 else FEATURE_STAGE, share=result)
        return True

    def _update_plan(self, group: str) -> None:
        """Start a fit if the labels that the teacher should be fitted to differ from those that it was fitted to."""
        state = self._states[group]
        revision = self.pool.get_group_revision(group), self.registry.get_group_revision(group)
        is_due = not state.plan and state.checked_revision != revision and time.monotonic() >= state.next_check_s
        if not is_due or not self.labeling.is_pretrained_teacher_resolved(group):
            return
        state.next_check_s = time.monotonic() + CHECK_INTERVAL_S
        reference_filter = build_subtree_filter(group, ROOT) & IS_REFERENCE
        if self.pool.count_frames(reference_filter) < MIN_REFERENCE_FRAMES:
            state.plan = self._plan_fit_to_expert(group, state)
        else:
            state.protected_domain = None
            state.completes_imitation = False
            if self._is_outdated(group, digest := self.pool.hash_labels(reference_filter)):
                state.plan = self._build_plan(group, self.pool.list_frames(reference_filter), digest)
        state.progress = TrainingProgress(stage=FEATURE_STAGE) if state.plan else None
        state.checked_revision = revision

    def _plan_fit_to_expert(self, group: str, state: _GroupState) -> FitPlan | None:
        """Plan a fit to a pushed model's predictions on the first domain that the devices saw.

        It is fitted at `min_frames` frames, again at `target_frames`, and after each push. The model then counts as
        that domain's expert, because a teacher that imitates it there cannot improve it there.
        """
        group_row = self.registry.groups[group]
        pushed_experts = select_current_experts(row for row in self.registry.get_history(group) if row.rollout.pushed)
        first_frames = self.pool.list_frames(build_subtree_filter(group, ROOT), limit=1)
        if not first_frames or not pushed_experts:
            return None
        teacher = group_row.teacher
        domain = teacher.domain if teacher else (first_frames[0].domain or ROOT)[:1]
        expert = pushed_experts[sort_by_distance(domain, pushed_experts)[0]].expert
        domain_filter = build_subtree_filter(group, domain)
        frame_count = self.pool.count_frames(domain_filter)
        training = self.settings.training
        digests = [describe_blob(f"{expert.hash}{is_full}".encode()).sha256 for is_full in (False, True)]
        is_final = not self._is_outdated(group, digests[True])
        is_protected = not teacher or bool(teacher.known_classes)
        state.protected_domain = domain if is_protected and not is_final else None
        digest = digests[frame_count >= training.target_frames]
        if is_final or frame_count < training.min_frames or not self._is_outdated(group, digest):
            return None
        state.completes_imitation = digest == digests[True]
        return self._build_plan(group, self.pool.list_frames(domain_filter), digest, expert)

    def _is_outdated(self, group: str, label_digest: str) -> bool:
        teacher = self.registry.groups[group].teacher
        backbone = self.settings.teacher.backbone
        return not teacher or teacher.label_digest != label_digest or backbone not in (None, teacher.backbone)

    def _build_plan(
        self, group: str, rows: Sequence[FrameRow], label_digest: str, imitated_expert: Expert | None = None
    ) -> FitPlan:
        """Plan a fit to the labels of `rows`, or else to the predictions of `imitated_expert` on them."""
        group_spec = self.registry.get_spec(group)
        domain = Counter((row.domain or ROOT)[:1] for row in rows).most_common(1)[0][0]
        serving_row = self.registry.select_serving_expert(group, domain)
        assert serving_row
        aspect_ratio = statistics.median(row.width / row.height for row in rows)
        spec = compute_head_spec(group_spec, aspect_ratio, self.settings.teacher)
        max_view_count = compute_max_views(spec, self.settings.teacher)
        held_out_count = min(max(MIN_FRAMES, max_view_count // VIEWS_PER_HELD_OUT_FRAME), MAX_HELD_OUT_FRAMES)
        training_rows, held_out_rows = _split_rows(rows)
        training_frames, held_out_frames = (
            [
                PlannedFrame(
                    row.sha256,
                    restrict_annotation(row.annotation, group_spec) if row.annotation and not imitated_expert else None,
                )
                for row in select_diverse_frames(split_rows, count)
            ]
            for split_rows, count in ((training_rows, max_view_count), (held_out_rows, held_out_count))
        )
        previous_teacher = self.registry.groups[group].teacher
        return FitPlan(
            object_store=self.object_store,
            settings=self.settings.teacher,
            group=group,
            version=previous_teacher.version + 1 if previous_teacher else 1,
            domain=domain,
            spec=spec,
            expert=(imitated_expert or serving_row.expert).bundle,
            pretrained_classes=self.labeling.pretrained_classes.get(group, ()),
            training_frames=training_frames,
            held_out_frames=held_out_frames,
            label_digest=label_digest,
        )


def _split_rows(rows: Sequence[FrameRow]) -> tuple[Sequence[FrameRow], Sequence[FrameRow]]:
    """Return the rows to train on, and the rows to measure on: user-labeled ones if there are enough of them."""
    training_rows = [row for row in rows if not row.held_out]
    held_out_rows = [row for row in rows if row.held_out]
    if not training_rows or not held_out_rows:
        split_index = round(len(rows) * (1 - HELD_OUT_FRACTION))
        training_rows, held_out_rows = list(rows[:split_index]), list(rows[split_index:])
    user_rows = [row for row in held_out_rows if row.source == USER_SOURCE]
    return training_rows, user_rows if len(user_rows) >= MIN_FRAMES else held_out_rows
