"""Builds training jobs from a domain's frames, runs them, and records their outcomes."""

import logging
import math
import time
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from acclimate.errors import AcclimateError, StoreUnavailableError
from acclimate.inference.gate import Gate
from acclimate.inference.model_comparison import ComparisonResult
from acclimate.training.model_files import ULTRALYTICS
from cloud_hub.retraining import gate_jobs, jobs
from cloud_hub.retraining.approval import find_approval_reason
from cloud_hub.retraining.jobs import ExpertTrainingJob, InitialModel
from cloud_hub.retraining.pool_stats import MAX_CONSECUTIVE_FAILURES, compute_domain_stats
from cloud_hub.retraining.sampling import build_strata, select_gate_frames
from cloud_hub.retraining.scheduler import DomainStats
from cloud_hub.settings import HubSettings
from cloud_hub.storage.expert_history import select_current_experts
from cloud_hub.storage.frame_pool import IS_LABELED, FramePool, build_subtree_filter
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import MODELS, ObjectStore
from cloud_hub.storage.tables import AttemptRow, ExpertRow
from cloud_hub.workers.base import CancelCondition, Worker
from schemas.api import TrainingRequest
from schemas.base import to_single_line
from schemas.domain import ROOT, Domain, format_domain, sort_by_distance
from schemas.manifest import Expert, ModelBundle, ModelSpec
from schemas.model_options import TrainingConfig
from schemas.outputs import USER_SOURCE
from schemas.rollouts import Rollout

log = logging.getLogger(__name__)
BUILTIN_TRAINERS = {ULTRALYTICS: "acclimate.training.ultralytics_trainer"}
BATCH_INSERT_S = 1  # The frames of one batch are stored within this time.


@dataclass(frozen=True)
class TrainingOutcome:
    """The result of one training job. `expert` is set if `outcome` is "published"."""

    outcome: str
    detail: str
    expert: Expert | None = None


class RetrainingService:
    def __init__(
        self,
        settings: HubSettings,
        pool: FramePool,
        registry: ModelRegistry,
        object_store: ObjectStore,
        worker: Worker,
        import_worker: Worker,
    ) -> None:
        self._pool = pool
        self._settings = settings.training
        self._trainers = BUILTIN_TRAINERS | settings.trainers
        self._registry = registry
        self._object_store = object_store
        self._worker = worker
        self._import_worker = import_worker

    def warm_up(self) -> None:
        self._worker.run(jobs.import_torch)

    def import_user_model(self, request: TrainingRequest, group_spec: ModelSpec | None) -> InitialModel:
        """Validate `request.weights` against `request.classes` and `group_spec`, before any frame is uploaded."""
        assert request.weights
        plugin = self._resolve_plugin(request.recipe)
        return self._import_worker.run(jobs.import_user_model, self._object_store, request, plugin, group_spec)

    def record_root_as_expert(self, group: str, domain: Domain) -> None:
        """Count the root expert as the expert of `domain`, so that its own training frames trigger no retraining."""
        stats = self._compute_domain_stats(group)[domain]
        (newest_frame,) = self._pool.list_frames(build_subtree_filter(group, domain), limit=1, newest_first=True)
        attempt = AttemptRow(
            group=group,
            domain=domain,
            frame_count=stats.labeled_count,
            branch_count=stats.branch_count,
            newest_frame_id=newest_frame.id,
            end_timestamp_s=time.time(),
            outcome="kept",
            detail="your model",
        )
        self._registry.record_result(attempt)

    def submit_federated_model(self, group: str, domain: Domain, spec: ModelSpec, graph: bytes) -> TrainingOutcome:
        """Publish `graph` if it outperforms the current expert. This is not recorded as an attempt for `domain`."""
        if domain not in self._compute_domain_stats(group):
            raise AcclimateError(f"cannot score the model: the hub has no frames of {format_domain(domain)}")
        graph_hash = self._object_store.put_object(MODELS, graph).sha256
        initial_model = InitialModel(TrainingConfig(), spec, graph_hash=graph_hash)
        return self.train_expert(group, domain, spec, 0, initial_model, is_curated=False)

    def train_expert(
        self,
        group: str,
        domain: Domain,
        spec: ModelSpec,
        step_count: int,
        initial_model: InitialModel | None = None,
        is_curated: bool = False,
        max_duration_s: float = math.inf,
        should_cancel: CancelCondition | None = None,
    ) -> TrainingOutcome:
        """Run one training job to completion and record it. A group's first expert is trained on all of its frames.

        `initial_model` is the starting point if the group has no expert. If `step_count` is 0, it is the candidate.
        If `should_cancel` ends the job, this raises JobCanceledError and records nothing.
        """
        incumbent = self._registry.select_serving_expert(group, domain)
        stats = self._compute_domain_stats(group)[domain]
        domain_expert = self._registry.get_current_experts(group).get(domain)
        should_record_attempt = bool(step_count or is_curated)
        source_domain = domain if incumbent else ROOT
        rows = self._pool.list_frames(build_subtree_filter(group, source_domain), IS_LABELED)
        training_rows = [row for row in rows if not row.held_out]
        if incumbent and step_count:
            initial_model = self._select_initial_model(group, domain, incumbent)
        assert initial_model
        incumbent_bundle = incumbent.expert.bundle if incumbent else None
        candidate = None
        log.info("training the %s expert for %d steps on %d frames", format_domain(domain), step_count, len(rows))
        try:
            job = ExpertTrainingJob(
                object_store=self._object_store,
                group=group,
                initial_model=initial_model,
                plugin=self._resolve_plugin(initial_model.config),
                strata=build_strata(self._pool, group, domain, spec, training_rows, self._settings.min_frames),
                step_count=step_count,
                incumbent=incumbent_bundle,
                curated_expert=self._find_curated_expert(group, domain),
                is_curated=is_curated,
                max_duration_s=max_duration_s,
            )
            candidate = self._worker.run_cancelable(partial(jobs.train_expert, job), should_cancel)
            # Frames that arrived during training are evidence too, unless devices may have trained on them.
            last_timestamp_s = max((row.received_timestamp_s + BATCH_INSERT_S for row in training_rows), default=0)
            frames = select_gate_frames(
                self._pool, group, source_domain, spec, last_timestamp_s if step_count else None
            )
            comparison, validation = self._worker.run(
                gate_jobs.check_candidate,
                self._object_store,
                group,
                incumbent_bundle,
                candidate.bundle,
                frames,
                partial(Gate.check_improvement, accepts_restyled_gain=bool(step_count and stats.is_untried)),
            )
        except StoreUnavailableError:
            raise
        except AcclimateError as error:
            outcomes = [attempt.outcome for attempt in self._registry.list_attempts(group) if attempt.domain == domain]
            failure_count = 1 + len(list(takewhile("failed".__eq__, reversed(outcomes))))
            prefix = "suspended until more frames arrive: " * (failure_count % MAX_CONSECUTIVE_FAILURES == 0)
            comparison = ComparisonResult("failed", f"{prefix}{error}")
        serving_expert = self._registry.select_serving_expert(group, domain)
        if incumbent and serving_expert and serving_expert.id != incumbent.id and serving_expert.rollout.pushed:
            comparison = ComparisonResult("failed", "another expert was pushed during training")
        log.info("%s: %s (%s)", format_domain(domain), comparison.outcome, comparison.detail)
        end_timestamp_s = time.time()
        attempt = AttemptRow(
            group=group,
            domain=domain,
            frame_count=stats.labeled_count,
            branch_count=stats.branch_count,
            newest_frame_id=max((row.id for row in rows), default=0),
            outcome=comparison.outcome,
            detail=comparison.detail,
            end_timestamp_s=end_timestamp_s,
        )
        if not candidate or comparison.outcome != "published":
            self._registry.record_result(attempt if should_record_attempt else None)
            return TrainingOutcome(comparison.outcome, comparison.detail)
        mode = self._registry.groups[group].mode
        approval_reason = None if is_curated else find_approval_reason(domain_expert, frames.is_user_labeled, mode)
        approval_reason = comparison.approval_reason or approval_reason
        initial_detail = "starting" if domain_expert else "the domain's first expert"
        rollout = Rollout(
            group=group,
            expert=Expert(domain=domain, bundle=candidate.bundle, validation=validation),
            stage="waiting" if approval_reason else "rolling" if domain_expert else "done",
            detail=to_single_line(f"needs approval: {approval_reason}") if approval_reason else initial_detail,
            accuracy="passed",
            evidence=to_single_line(comparison.detail),
            needs_approval=bool(approval_reason),
            started=end_timestamp_s,
        )
        expert_row = ExpertRow(
            rollout=rollout,
            training_config=initial_model.config,
            checkpoint=candidate.checkpoint_hash,
            is_curated=is_curated or bool(domain_expert and domain_expert.is_curated),
            has_user_labels=(is_curated and not step_count) or any(row.source == USER_SOURCE for row in rows),
        )
        self._registry.record_result(attempt if should_record_attempt else None, expert_row)
        return TrainingOutcome(comparison.outcome, comparison.detail, rollout.expert)

    def _compute_domain_stats(self, group: str) -> dict[Domain, DomainStats]:
        return compute_domain_stats(self._pool, self._registry, group, self._settings.min_frames)

    def _find_curated_expert(self, group: str, domain: Domain) -> ModelBundle | None:
        rows = {node: row for node, row in self._registry.get_current_experts(group).items() if row.is_curated}
        return rows[sort_by_distance(domain, rows)[0]].expert.bundle if rows else None

    def _select_initial_model(self, group: str, domain: Domain, incumbent: ExpertRow) -> InitialModel:
        """Start from `incumbent`. If it has no checkpoint, as after a push, prefer the nearest expert that has one."""
        candidates = select_current_experts(row for row in self._registry.get_history(group) if row.checkpoint)
        should_use_nearest = candidates and not incumbent.checkpoint
        row = candidates[sort_by_distance(domain, candidates)[0]] if should_use_nearest else incumbent
        config = row.training_config or TrainingConfig()
        return InitialModel(config, row.expert.bundle.spec, row.checkpoint, row.expert.hash)

    def _resolve_plugin(self, config: TrainingConfig) -> str | None:
        """Return the import path of `config.trainer`, or None for the built-in networks."""
        if config.trainer and config.trainer not in self._trainers:
            raise AcclimateError(
                f"unknown trainer {config.trainer}: expected one of {', '.join(self._trainers)}; add it to hub.trainers"
            )
        return self._trainers.get(config.trainer or "")
