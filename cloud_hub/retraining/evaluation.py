"""Scores experts on each domain's held-out frames whenever the training worker is idle."""

from collections.abc import Mapping
from dataclasses import dataclass

from acclimate.inference import model_comparison
from cloud_hub.retraining import gate_jobs
from cloud_hub.retraining.approval import find_approval_reason
from cloud_hub.retraining.sampling import select_gate_frames
from cloud_hub.retraining.scheduler import DomainStats
from cloud_hub.storage.frame_pool import FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import ObjectStore
from cloud_hub.workers.base import Worker
from schemas.api import DomainScores
from schemas.domain import Domain, sort_by_distance

MAX_CANDIDATES = 6
HELD_OUT_GROWTH_FACTOR = 2


@dataclass
class ExpertEvaluator:
    pool: FramePool
    registry: ModelRegistry
    object_store: ObjectStore
    worker: Worker

    def evaluate_next_domain(self, group: str, domain_stats: Mapping[Domain, DomainStats]) -> bool:
        """Evaluate one domain whose candidates changed or whose held-out set doubled. Return whether there was one."""
        experts = self.registry.get_current_experts(group)
        group_row = self.registry.groups[group]
        stored_scores = {entry.domain: entry for entry in group_row.domain_scores}
        for domain, stats in domain_stats.items():
            candidates = [experts[node].expert for node in sort_by_distance(domain, experts)[:MAX_CANDIDATES]]
            previous_scores = stored_scores.get(domain)
            candidate_hashes = {expert.hash for expert in candidates}
            has_same_candidates = previous_scores is not None and set(previous_scores.scores) == candidate_hashes
            required_count = (
                HELD_OUT_GROWTH_FACTOR * previous_scores.pooled
                if previous_scores and has_same_candidates
                else model_comparison.MIN_FRAMES
            )
            if group_row.spec and len(candidates) > 1 and stats.held_out_count >= required_count:
                frames = select_gate_frames(self.pool, group, domain, group_row.spec)
                scores, best_hash = self.worker.run(
                    gate_jobs.compare_experts, self.object_store, group, candidates, frames
                )
                if find_approval_reason(experts.get(domain), frames.is_user_labeled, group_row.mode):
                    best_hash = None
                self.registry.save_domain_scores(
                    group, DomainScores(domain=domain, pooled=stats.held_out_count, scores=scores, best=best_hash)
                )
                return True
        return False
