"""Decides which expert serves each camera, which experts stay loaded, and when to send alarms. It does no I/O.

`timestamp_s` is video time, which drives shift detection. `now_s` is a monotonic clock, which drives retries.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from acclimate.utils.backoff import Backoff
from edge_agent.shift.detector import ReferenceEmbedding, ShiftDetector, SuspectedShift
from schemas.domain import ROOT, Domain
from schemas.manifest import Expert, Manifest, rank_experts
from schemas.messages import Alarm, DomainAssignment
from schemas.taxonomy import Taxonomy

INITIAL_RETRY_INTERVAL_S = 5.0
MAX_RETRY_INTERVAL_S = 60.0


@dataclass
class _PendingAlarm:
    alarm: Alarm
    shift: SuspectedShift
    backoff: Backoff = field(default_factory=lambda: Backoff(INITIAL_RETRY_INTERVAL_S, MAX_RETRY_INTERVAL_S))


class SelectionPolicy:
    def __init__(
        self,
        boot_id: str,
        cache_slots: int,
        alarm_frame_count: int,
        references: Mapping[str, Sequence[ReferenceEmbedding]],
    ) -> None:
        self.manifest: Manifest | None = None
        self.taxonomy: Taxonomy | None = None
        self.loaded_experts: dict[str, Expert] = {}  # By hash, least recently used first.
        self.detectors: dict[str, ShiftDetector] = {}
        self.rejected_experts: dict[str, str] = {}  # Expert hash -> the reason why it cannot run on this device.
        self.cache_slots = cache_slots
        self._boot_id = boot_id
        self._alarm_frame_count = alarm_frame_count
        self._stored_references = dict(references)
        self._cameras: dict[str, None] = {}  # An ordered set.
        self._pending_alarms: dict[str, _PendingAlarm] = {}
        self._alarm_count = 0

    def set_taxonomy(self, taxonomy: Taxonomy) -> None:
        # Embeddings from different embedding models are not comparable.
        if self.taxonomy and self.taxonomy.probe != taxonomy.probe:
            self.detectors = {}
            self._stored_references = {}
            self._pending_alarms = {}
        self.taxonomy = taxonomy
        for detector in self.detectors.values():
            detector.set_taxonomy(taxonomy)

    def process_embedding(self, camera: str, embedding: np.ndarray, timestamp_s: float) -> Alarm | None:
        """Update the camera's shift detector. Return the new alarm, if any, which `iter_due_alarms` then yields."""
        if not self.taxonomy:
            return None
        if camera not in self.detectors:
            self.detectors[camera] = ShiftDetector(self.taxonomy, self._stored_references.get(camera, ()))
        detector = self.detectors[camera]
        detector.process_embedding(embedding, timestamp_s)
        if camera in self._pending_alarms or not (shift := detector.get_suspected_shift()):
            return None
        self._alarm_count += 1
        alarm = Alarm(
            id=f"{self._boot_id}-{self._alarm_count}",
            camera=camera,
            reason=shift.reason,
            domain=shift.domain,
            signature=tuple(shift.embedding.astype(float).round(4).tolist()),
            probe=self.taxonomy.probe,
            frames=self._alarm_frame_count,
        )
        self._pending_alarms[camera] = _PendingAlarm(alarm, shift)
        return alarm

    def iter_due_alarms(self, now_s: float) -> Iterator[Alarm]:
        """Yield the alarms to send at `now_s`. Each repeats with exponential backoff until it is resolved."""
        for pending_alarm in self._pending_alarms.values():
            if pending_alarm.backoff.is_due(now_s):
                pending_alarm.backoff.schedule_retry(now_s)
                yield pending_alarm.alarm

    def reset_alarm_backoff(self) -> None:
        for pending_alarm in self._pending_alarms.values():
            pending_alarm.backoff.reset_delay()

    def handle_domain_assignment(self, assignment: DomainAssignment) -> bool:
        """Return whether `assignment` resolved an alarm. It does not if it is stale or has domain None (hub busy)."""
        pending_alarm = self._pending_alarms.get(assignment.camera)
        if not pending_alarm or pending_alarm.alarm.id != assignment.alarm or assignment.domain is None:
            return False
        del self._pending_alarms[assignment.camera]
        self.detectors[assignment.camera].assign_domain(pending_alarm.shift, assignment.domain)
        return True

    def get_references(self) -> dict[str, Sequence[ReferenceEmbedding]]:
        return self._stored_references | {camera: detector.references for camera, detector in self.detectors.items()}

    def get_domain(self, camera: str) -> Domain:
        return self.detectors[camera].domain if camera in self.detectors else ROOT

    def get_mean_embedding(self, camera: str) -> np.ndarray | None:
        return self.detectors[camera].mean_embedding if camera in self.detectors else None

    def select_expert(self, camera: str) -> Expert | None:
        """Return the best loaded expert for `camera`. A replaced expert serves until its successor is loaded."""
        self._cameras[camera] = None
        expert = self._find_serving_expert(camera)
        if expert:
            self.loaded_experts[expert.hash] = self.loaded_experts.pop(expert.hash)
        return expert

    def list_required_experts(self) -> list[Expert]:
        """Return the experts to load, by priority: each camera's best, the most recently used, then the nearest."""
        if not (manifest := self.manifest) or not (
            usable_experts := [expert for expert in manifest.experts if expert.hash not in self.rejected_experts]
        ):
            return []
        cameras = list(self._cameras) or [""]
        rankings = [rank_experts(usable_experts, manifest.choices, self.get_domain(camera)) for camera in cameras]
        best_per_camera = (
            self._get_pinned_expert(camera) or ranking[0] for camera, ranking in zip(cameras, rankings, strict=True)
        )
        best_experts = {expert.hash: expert for expert in best_per_camera}
        experts_by_domain = {expert.domain: expert for expert in usable_experts}
        recent_experts = [
            experts_by_domain[expert.domain]
            for expert in reversed(self.loaded_experts.values())
            if expert.domain in experts_by_domain
        ]
        # Top-level experts of other branches precede this branch's leaves, because a cache miss there costs the most.
        top_level_experts = [expert for expert in rankings[0] if len(expert.domain) == 1]
        candidates = [*best_experts.values(), *recent_experts[:2], *top_level_experts, *rankings[0]]
        unique_experts = list({expert.hash: expert for expert in candidates}.values())
        capacity = max(self.cache_slots, len(best_experts))
        trial_experts = [expert for expert in unique_experts[capacity:] if expert.hash in manifest.trials]
        return unique_experts[:capacity] + trial_experts

    def add_loaded_expert(self, expert: Expert) -> None:
        self.loaded_experts = {expert.hash: expert, **self.loaded_experts}

    def list_unused_experts(self) -> list[str]:
        """Return the hash of each loaded expert that is not required, serving, or the fallback for a missing one."""
        required_experts = self.list_required_experts()
        if not required_experts:
            return []
        missing_domains = [expert.domain for expert in required_experts if expert.hash not in self.loaded_experts]
        fallback_experts = map(self._find_best_loaded_expert, missing_domains)
        serving_experts = map(self._find_serving_expert, self._cameras)
        retained_hashes = {expert.hash for expert in [*required_experts, *fallback_experts, *serving_experts] if expert}
        return [expert_hash for expert_hash in self.loaded_experts if expert_hash not in retained_hashes]

    def evict_unused_experts(self) -> list[str]:
        """Evict the experts of `list_unused_experts`, and return their hashes."""
        evicted_hashes = self.list_unused_experts()
        for expert_hash in evicted_hashes:
            del self.loaded_experts[expert_hash]
        return evicted_hashes

    def _get_pinned_expert(self, camera: str) -> Expert | None:
        expert = self.manifest.get_pinned_expert(camera) if self.manifest else None
        return expert if expert and expert.hash not in self.rejected_experts else None

    def _find_serving_expert(self, camera: str) -> Expert | None:
        if (pinned_expert := self._get_pinned_expert(camera)) and pinned_expert.hash in self.loaded_experts:
            return pinned_expert
        return self._find_best_loaded_expert(self.get_domain(camera))

    def _find_best_loaded_expert(self, domain: Domain) -> Expert | None:
        """Return the best loaded expert for `domain`.

        An expert that the manifest no longer lists is used only if its successor is not loaded or no other is usable.
        """
        usable_experts = [expert for expert in self.loaded_experts.values() if expert.hash not in self.rejected_experts]
        if not (manifest := self.manifest):
            return next(iter(rank_experts(usable_experts, (), domain)), None)
        usable_hashes = {expert.hash for expert in usable_experts}
        current_experts = [expert for expert in manifest.experts if expert.hash in usable_hashes]
        missing_domains = {expert.domain for expert in manifest.experts if expert.hash not in usable_hashes}
        fallback_experts = [
            expert
            for expert in usable_experts
            if expert.domain in missing_domains and expert.hash not in manifest.banned
        ]
        candidates = [*current_experts, *fallback_experts] or usable_experts
        return next(iter(rank_experts(candidates, manifest.choices, domain)), None)
