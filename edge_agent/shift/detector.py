"""Tracks one camera's domain from its embeddings and video time, and decides when to raise an alarm. It does no I/O.

Distances are squared, in a whitened space where a typical frame is at distance 1 from its domain's mean. A centroid is
the embedding of a taxonomy node or of a reference. A branch is a top-level domain with its descendants: `domain[:1]`.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from acclimate.inference.embeddings import DOMAIN_RADIUS, get_whitening_matrix, refine_domain
from edge_agent.shift.illumination_drift import IlluminationDriftDetector
from schemas.domain import ROOT, Domain, get_branch
from schemas.taxonomy import Embedding, Taxonomy

REFERENCE_RADIUS = 1.5
MAX_STEP_S = 1.0

# The evidence for another domain is the time integral of min(margin / FULL_MARGIN, 1) - EVIDENCE_DECAY, where the
# margin is how much closer that domain is than the current one. The camera switches when it reaches a threshold.
FULL_MARGIN = 0.8
EVIDENCE_DECAY = 0.25
SWITCH_THRESHOLD_S = 0.25
MAX_FRAME_EVIDENCE_FRACTION = 0.8  # One frame cannot reach the threshold, even at a low frame rate.
# Domains in the same branch are similar, so a smaller margin counts between them, but it must persist for longer.
SIBLING_SWITCH_THRESHOLD_S = 2.0
MIN_SIBLING_MARGIN = 0.05
# At dusk, auto-exposure can make a camera oscillate between day and night. After RAPID_SWITCH_COUNT rapid switches
# within RAPID_SWITCH_WINDOW_S, the damped threshold applies for DAMPING_DURATION_S.
RAPID_SWITCH_INTERVAL_S = 10.0
RAPID_SWITCH_COUNT = 6
RAPID_SWITCH_WINDOW_S = 150.0
DAMPED_SWITCH_THRESHOLD_S = 8.0
DAMPING_DURATION_S = 600.0

ALARM_DELAY_S = 3.0
UNMATCHED_TIMEOUT_S = 30.0
CONFIRMATION_TTL_S = 900.0
FALSE_ALARM_WINDOW_S = 1800.0
INITIAL_ALARM_BACKOFF_S = 5.0
MAX_ALARM_BACKOFF_S = 300.0

MAX_REFERENCES = 24
# A reference is "near" if it is within this distance of the first reference of its branch, and otherwise "far".
NEAR_REFERENCE_DISTANCE = 8.0
FIRST_REFERENCE_TTL_S = 3600.0
NEAR_REFERENCE_TTL_S = 900.0
FAR_REFERENCE_TTL_S = 180.0


class ReferenceEmbedding(BaseModel):
    """The embedding of a past alarm, and the domain that the hub assigned to it (ROOT if the labeler abstained).

    `ttl_s` decreases while this is the closest match. An expired reference no longer prevents an alarm, but is still
    used to recognize its domain, because the hub may be unreachable.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    domain: Domain
    embedding: Embedding = Field(alias="signature")
    ttl_s: float = Field(alias="life_s")


@dataclass(frozen=True)
class SuspectedShift:
    reason: Literal["novel", "recognised"]
    domain: Domain
    embedding: np.ndarray
    branch_switch_count: int


class ShiftDetector:
    def __init__(self, taxonomy: Taxonomy, references: Sequence[ReferenceEmbedding] = ()) -> None:
        self.domain: Domain = ROOT
        self.references = list(references)
        self.is_stable = False  # Whether the latest frame's best match is in the branch of `domain`, or none in ROOT.
        self.mean_embedding: np.ndarray | None = None  # The mean over the last ALARM_DELAY_S.
        self._timestamp_s: float | None = None
        self._recent_embeddings: deque[tuple[float, np.ndarray]] = deque()
        self._evidence: dict[Domain, float] = {}
        self._novel_duration_s = 0.0
        self._unmatched_duration_s = 0.0
        self._alarm_backoff_until_s = 0.0
        self._branch_switch_count = 0
        self._last_branch_switch_s = -np.inf
        self._damped_until_s = -np.inf
        self._rapid_switch_times_s: deque[float] = deque(maxlen=RAPID_SWITCH_COUNT)
        self._drift_detector = IlluminationDriftDetector()
        self._confirmation_deadline_s: float | None = None
        self._confirmation_times_s: dict[Domain, float] = {}
        self._false_alarm_times_s: list[float] = []
        self.set_taxonomy(taxonomy)

    def set_taxonomy(self, taxonomy: Taxonomy) -> None:
        """Rebuild the centroids: those of the taxonomy's nodes first, then those of `references`."""
        self._taxonomy = taxonomy
        self._whitening = get_whitening_matrix(taxonomy)
        self._centroid_domains: list[Domain] = [
            *(node.domain for node in taxonomy.nodes),
            *(refine_domain(taxonomy, np.array(entry.embedding), entry.domain) for entry in self.references),
        ]
        embeddings = [
            *(node.signature for node in taxonomy.nodes),
            *(reference.embedding for reference in self.references),
        ]
        self._centroids = np.array(embeddings, np.float32).reshape(-1, taxonomy.embedding_size) @ self._whitening
        self._radii = np.array([DOMAIN_RADIUS] * len(taxonomy.nodes) + [REFERENCE_RADIUS] * len(self.references))

    def process_embedding(self, embedding: np.ndarray, timestamp_s: float) -> None:
        is_first_frame = self._timestamp_s is None
        step_s = 0.0 if self._timestamp_s is None else min(max(timestamp_s - self._timestamp_s, 0.0), MAX_STEP_S)
        self._timestamp_s = timestamp_s
        self._recent_embeddings.append((timestamp_s, embedding))
        while self._recent_embeddings[0][0] < timestamp_s - ALARM_DELAY_S:
            self._recent_embeddings.popleft()
        self.mean_embedding = np.mean([recent_embedding for _, recent_embedding in self._recent_embeddings], 0)
        self._drift_detector.process_embedding(embedding, step_s, self._whitening)

        distances = self._compute_distances(embedding)
        matching_indices = [index for index in np.argsort(distances) if distances[index] < self._radii[index]]
        has_unexpired_match = self._consume_match_ttl(matching_indices, step_s)
        self._novel_duration_s = (
            max(0.0, self._novel_duration_s - step_s)
            if has_unexpired_match
            else min(self._novel_duration_s + step_s, 1.5 * ALARM_DELAY_S)
        )

        best_index = next((index for index in matching_indices if self._centroid_domains[index] != ROOT), None)
        self._unmatched_duration_s = self._unmatched_duration_s + step_s if best_index is None else 0.0
        if best_index is None:
            self._evidence.clear()
            if self._unmatched_duration_s >= UNMATCHED_TIMEOUT_S:
                self._switch_domain(ROOT)
        elif is_first_frame:
            self._switch_to_centroid(best_index)
        else:
            self._accumulate_evidence(best_index, distances, step_s)
        self.is_stable = (ROOT if best_index is None else self._centroid_domains[best_index][:1]) == self.domain[:1]

    def get_suspected_shift(self) -> SuspectedShift | None:
        """Return the shift to raise an alarm for now, if there is one."""
        if self._timestamp_s is None or self._timestamp_s < self._alarm_backoff_until_s:
            return None
        is_novel = self._novel_duration_s >= ALARM_DELAY_S or self._drift_detector.has_drifted
        if not is_novel and (
            self._confirmation_deadline_s is None or self._timestamp_s < self._confirmation_deadline_s
        ):
            return None
        assert self.mean_embedding is not None
        return SuspectedShift(
            "novel" if is_novel else "recognised", self.domain, self.mean_embedding, self._branch_switch_count
        )

    def assign_domain(self, shift: SuspectedShift, assigned_domain: Domain) -> None:
        """Apply the domain that the hub assigned to `shift`."""
        timestamp_s = self._timestamp_s or 0.0
        branch = assigned_domain[:1]
        is_known_branch = branch in (shift.domain[:1], *(reference.domain[:1] for reference in self.references))
        self._add_reference(shift.embedding, assigned_domain)
        self._novel_duration_s = 0.0
        self._drift_detector.reset_baseline()
        if assigned_domain == ROOT or (shift.reason == "novel" and is_known_branch):
            self._false_alarm_times_s = [
                alarm_s for alarm_s in self._false_alarm_times_s if timestamp_s - alarm_s < FALSE_ALARM_WINDOW_S
            ]
            backoff_s = min(INITIAL_ALARM_BACKOFF_S * 3 ** len(self._false_alarm_times_s), MAX_ALARM_BACKOFF_S)
            self._alarm_backoff_until_s = timestamp_s + backoff_s
            self._false_alarm_times_s.append(timestamp_s)
        # The assignment is stale if the camera has switched to another branch since the alarm.
        if shift.branch_switch_count == self._branch_switch_count or self.domain[:1] in (ROOT, branch):
            self._confirmation_deadline_s = None
            if assigned_domain != ROOT:
                self._switch_domain(assigned_domain)
                self._confirmation_times_s[branch] = timestamp_s
                self._unmatched_duration_s = 0.0

    def _compute_distances(self, embedding: np.ndarray) -> np.ndarray:
        return ((self._centroids - embedding @ self._whitening) ** 2).sum(1)

    def _consume_match_ttl(self, matching_indices: list[int], step_s: float) -> bool:
        """Return whether a taxonomy node or an unexpired reference matches. Such a reference loses `step_s` of TTL."""
        for index in matching_indices:
            if (reference_index := index - len(self._taxonomy.nodes)) < 0:
                return True
            if (reference := self.references[reference_index]).ttl_s > 0:
                reference.ttl_s -= step_s
                return True
        return False

    def _accumulate_evidence(self, best_index: int, distances: np.ndarray, step_s: float) -> None:
        """Update the cumulative sum (CUSUM) of the closest domain, so that one outlier frame cannot cause a switch."""
        candidate = self._centroid_domains[best_index]
        branch = get_branch(self.domain)
        is_sibling = get_branch(candidate) == branch
        # To switch branches, the candidate must be closer than every domain in the current branch.
        current_mask = [
            domain == self.domain if is_sibling else get_branch(domain) == branch != ROOT
            for domain in self._centroid_domains
        ]
        margin = float(distances[current_mask].min(initial=np.inf) - distances[best_index])
        full_margin = FULL_MARGIN
        if is_sibling and any(current_mask):
            centroid_distance = ((self._centroids[current_mask] - self._centroids[best_index]) ** 2).sum(1).min()
            full_margin = float(np.clip(centroid_distance / 2, MIN_SIBLING_MARGIN, FULL_MARGIN))
        evidence_key = candidate if is_sibling else get_branch(candidate)
        if self.domain != ROOT and (self._timestamp_s or 0.0) < self._damped_until_s:
            threshold_s = DAMPED_SWITCH_THRESHOLD_S
        elif is_sibling:
            threshold_s = SIBLING_SWITCH_THRESHOLD_S * (FULL_MARGIN / full_margin) ** 0.25
        else:
            threshold_s = SWITCH_THRESHOLD_S
        evidence_rate = min(margin / full_margin, 1.0) - EVIDENCE_DECAY
        frame_evidence = min(step_s, MAX_FRAME_EVIDENCE_FRACTION * threshold_s) * evidence_rate
        total_evidence = self._evidence.pop(evidence_key, 0.0) + frame_evidence
        self._evidence = {domain: evidence - step_s for domain, evidence in self._evidence.items() if evidence > step_s}
        if total_evidence >= threshold_s:
            self._switch_to_centroid(best_index)
        elif total_evidence > 0:
            self._evidence[evidence_key] = total_evidence

    def _switch_to_centroid(self, index: int) -> None:
        """Switch to the domain of centroid `index`, and schedule an alarm if the hub should confirm the new branch."""
        domain = self._centroid_domains[index]
        timestamp_s = self._timestamp_s or 0.0
        is_new_branch = domain[:1] != self.domain[:1]
        self._switch_domain(domain)
        is_unconfirmed = timestamp_s - self._confirmation_times_s.get(domain[:1], -np.inf) > CONFIRMATION_TTL_S
        if is_new_branch and is_unconfirmed and index < len(self._taxonomy.nodes):
            self._confirmation_deadline_s = timestamp_s + ALARM_DELAY_S

    def _switch_domain(self, domain: Domain) -> None:
        if domain[:1] != self.domain[:1]:
            timestamp_s = self._timestamp_s or 0.0
            if timestamp_s - self._last_branch_switch_s < RAPID_SWITCH_INTERVAL_S:
                self._rapid_switch_times_s.append(timestamp_s)
                if (
                    len(self._rapid_switch_times_s) == RAPID_SWITCH_COUNT
                    and timestamp_s - self._rapid_switch_times_s[0] < RAPID_SWITCH_WINDOW_S
                ):
                    self._damped_until_s = timestamp_s + DAMPING_DURATION_S
            self._branch_switch_count += 1
            self._last_branch_switch_s = timestamp_s
            self._drift_detector.reset_baseline()
            self._confirmation_deadline_s = None
        self.domain = domain
        self._evidence.clear()

    def _add_reference(self, embedding: np.ndarray, domain: Domain) -> None:
        """Add a reference for `embedding`, replacing the expired references that match it.

        A reference far from the first one of its branch gets a shorter TTL, so it raises another alarm sooner. This
        prevents a chain of small steps from labeling dusk as day.
        """
        distances = self._compute_distances(embedding)[len(self._taxonomy.nodes) :]
        retained_references = [
            (reference, distance)
            for reference, distance in zip(self.references, distances, strict=True)
            if reference.ttl_s > 0 or distance >= REFERENCE_RADIUS
        ]
        distance_to_first = next(
            (distance for reference, distance in retained_references if reference.domain[:1] == domain[:1]), None
        )
        if distance_to_first is None:
            ttl_s = NEAR_REFERENCE_TTL_S if domain == ROOT else FIRST_REFERENCE_TTL_S
        else:
            ttl_s = NEAR_REFERENCE_TTL_S if distance_to_first < NEAR_REFERENCE_DISTANCE else FAR_REFERENCE_TTL_S
        self.references = [reference for reference, _ in retained_references]
        if len(self.references) >= MAX_REFERENCES:
            self.references.remove(min(self.references, key=lambda reference: reference.ttl_s))
        self.references.append(ReferenceEmbedding(domain=domain, embedding=tuple(embedding.tolist()), ttl_s=ttl_s))
        self.set_taxonomy(self._taxonomy)
