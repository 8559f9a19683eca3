"""Queues alarms and answers them when many devices raise them at once. This module performs no I/O.

An alarm either shares the domain assignment of recently labeled cameras with similar embeddings, or waits for the
labeler. A shared assignment is never shared again, and only embeddings that the hub computed serve as references.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from acclimate.inference.embeddings import get_whitening_matrix
from cloud_hub.ingest.frame_requests import FrameRequestManager, PendingBatch
from schemas.domain import ROOT, Domain
from schemas.messages import MAX_CAMERAS, Alarm, DomainAssignment, FrameRequest
from schemas.taxonomy import Taxonomy

SHARED_LABELER = "cameras that look alike"  # The `labeller` field of a shared assignment.
MAX_REFERENCES_PER_GROUP = 256
EMBEDDING_TTL_S = 900.0
MAX_LABELER_BACKLOG = 3
MAX_REQUESTS_PER_TICK = 4
# These are squared distances. Two frames of one domain from different locations are about 2 apart.
IDENTICAL_DISTANCE = 0.1
SIMILAR_DISTANCE = 4.0
RELATED_DISTANCE = 8.0
NEIGHBOR_COUNT = 5
UNANIMOUS_VOTE_COUNT = 3
MAJORITY_VOTE_COUNT = 3
CONGESTION_THRESHOLD = 8
ALARM_TIMEOUT_S = 18.0
Reply = FrameRequest | DomainAssignment
CameraKey = tuple[str, str]  # The device name and the camera name.


@dataclass(frozen=True)
class _PendingAlarm:
    group: str
    alarm: Alarm
    received_s: float


@dataclass(frozen=True)
class _Reference:
    """The mean embedding of a batch, and the domain that the labeler assigned to it."""

    embedding: np.ndarray
    domain: Domain
    timestamp_s: float


class AlarmQueue:
    """Any thread may call the methods. They hold `_lock` while they call `frame_requests`, which never calls back."""

    def __init__(
        self,
        frame_requests: FrameRequestManager,
        get_taxonomy: Callable[[str], Taxonomy | None],
        find_assignment: Callable[[str, Alarm], DomainAssignment | None],
    ) -> None:
        self._frame_requests = frame_requests
        self._get_taxonomy = get_taxonomy
        self._find_assignment = find_assignment
        self._lock = threading.Lock()
        self._pending_alarms: dict[CameraKey, _PendingAlarm] = {}  # In arrival order.
        self._pending_counts: Counter[str] = Counter()  # By device.
        # By group, then by device. Each device has one reference, so that it cannot dominate a vote.
        self._references: dict[str, dict[str, _Reference]] = {}

    @property
    def pending_count(self) -> int:
        return len(self._pending_alarms)

    @property
    def is_congested(self) -> bool:
        return self.pending_count > CONGESTION_THRESHOLD

    def handle_alarm(self, device: str, group: str, alarm: Alarm, now_s: float) -> Reply | None:
        """Return an immediate reply, if there is one. A new alarm is queued, and `generate_replies` answers it."""
        with self._lock:
            # An assignment is stored before its batch is removed, so lookups in this order cannot miss both.
            batch = self._frame_requests.find_alarm_batch(device, alarm)
            if assignment := self._find_assignment(device, alarm):
                return assignment
            if batch:
                return self._frame_requests.get_open_request(batch)
            if not (existing := self._pending_alarms.get(key := (device, alarm.camera))):
                if self._pending_counts[device] >= MAX_CAMERAS:
                    return DomainAssignment(alarm=alarm.id, camera=alarm.camera, domain=None)
                self._pending_counts[device] += 1
            received_s = existing.received_s if existing and existing.alarm.id == alarm.id else now_s
            self._pending_alarms[key] = _PendingAlarm(group, alarm, received_s)
            return None

    def record_assignment(self, batch: PendingBatch, domain: Domain, now_s: float) -> None:
        """Make the labeler's `domain` for `batch` available to other devices' alarms."""
        with self._lock:
            if embeddings := [frame.embedding for frame in batch.frames.values() if not frame.is_blank]:
                references = self._references.setdefault(batch.group, {})
                references.pop(batch.device, None)
                references[batch.device] = _Reference(np.mean(embeddings, 0), domain, now_s)
                if len(references) > MAX_REFERENCES_PER_GROUP:
                    del references[next(iter(references))]

    def remove_device(self, device: str, with_frames: bool = False) -> None:
        """Drop the pending alarms of `device` and, if `with_frames`, everything that derives from its frames."""
        with self._lock:
            self._frame_requests.remove_device(device, with_frames)
            if self._pending_counts[device]:
                for key in [key for key in self._pending_alarms if key[0] == device]:
                    self._pop_alarm(key)
            for references in self._references.values() if with_frames else ():
                references.pop(device, None)

    def generate_replies(self, now_s: float) -> list[tuple[str, Reply]]:
        """Return (device, reply) pairs: first shared assignments, then frame requests up to the labeler's capacity."""
        with self._lock:
            return [*self._share_assignments(now_s), *self._request_frames(now_s)]

    def _share_assignments(self, now_s: float) -> Iterator[tuple[str, Reply]]:
        is_congested = self.is_congested or any(
            now_s - pending.received_s > ALARM_TIMEOUT_S for pending in self._pending_alarms.values()
        )
        for group in {pending.group for pending in self._pending_alarms.values()}:
            for key, domain in list(self._find_shared_assignments(group, is_congested, now_s)):
                device, camera = key
                alarm = self._pop_alarm(key)
                yield device, DomainAssignment(alarm=alarm.id, camera=camera, domain=domain, labeller=SHARED_LABELER)

    def _request_frames(self, now_s: float) -> Iterator[tuple[str, Reply]]:
        capacity = MAX_REQUESTS_PER_TICK if self._frame_requests.count_alarm_backlog() < MAX_LABELER_BACKLOG else 0
        for key, pending in list(self._pending_alarms.items()):
            device, _ = key
            if not pending.alarm.frames or (capacity and self._frame_requests.has_alarm_capacity(device)):
                capacity -= bool(pending.alarm.frames)
                if reply := self._frame_requests.handle_alarm(device, pending.group, self._pop_alarm(key), now_s):
                    yield device, reply

    def _pop_alarm(self, key: CameraKey) -> Alarm:
        self._pending_counts[key[0]] -= 1
        return self._pending_alarms.pop(key).alarm

    def _find_shared_assignments(
        self, group: str, is_congested: bool, now_s: float
    ) -> Iterator[tuple[CameraKey, Domain]]:
        references = {
            device: reference
            for device, reference in self._references.get(group, {}).items()
            if now_s - reference.timestamp_s < EMBEDDING_TTL_S
        }
        if not references or not (taxonomy := self._get_taxonomy(group)) or not taxonomy.version:
            return
        comparable_alarms = {
            key: pending
            for key, pending in self._pending_alarms.items()
            if (pending.group, pending.alarm.probe, len(pending.alarm.signature))
            == (group, taxonomy.probe, taxonomy.embedding_size)
        }
        whitening = get_whitening_matrix(taxonomy)
        devices = list(references)
        domains = [reference.domain for reference in references.values()]
        reference_vectors = np.array([reference.embedding for reference in references.values()], float) @ whitening
        alarm_embeddings = np.array([pending.alarm.signature for pending in comparable_alarms.values()])
        alarm_vectors = alarm_embeddings.reshape(-1, taxonomy.embedding_size).clip(-1e6, 1e6) @ whitening
        distances = (
            (alarm_vectors**2).sum(1)[:, None] - 2 * alarm_vectors @ reference_vectors.T + (reference_vectors**2).sum(1)
        )
        nearest_indices = distances.argsort(1)[:, : NEIGHBOR_COUNT + 1]
        for (key, pending), row, indices in zip(comparable_alarms.items(), distances, nearest_indices, strict=True):
            # A new alarm means that the scene has changed, so the device's own reference is excluded.
            neighbors = [(float(row[index]), domains[index]) for index in indices if devices[index] != key[0]]
            is_overdue = now_s - pending.received_s > ALARM_TIMEOUT_S
            if (domain := _vote_on_domain(neighbors[:NEIGHBOR_COUNT], is_congested, is_overdue)) is not None:
                yield key, domain


def _vote_on_domain(neighbors: list[tuple[float, Domain]], is_congested: bool, is_overdue: bool) -> Domain | None:
    """Select a domain from `neighbors`, nearest first. The distance limit grows with the wait for the labeler."""
    if neighbors and neighbors[0][0] < IDENTICAL_DISTANCE and neighbors[0][1] != ROOT:
        return neighbors[0][1]
    # Sibling domains can be closer together than SIMILAR_DISTANCE, so a vote selects only a top-level branch.
    branches = [domain[:1] for distance, domain in neighbors[:UNANIMOUS_VOTE_COUNT] if distance < SIMILAR_DISTANCE]
    if is_congested and len(branches) == UNANIMOUS_VOTE_COUNT and len(set(branches)) == 1 and branches[0] != ROOT:
        return branches[0]
    votes = Counter(domain[:1] for distance, domain in neighbors if distance < RELATED_DISTANCE and domain != ROOT)
    majority_branches = (branch for branch, count in votes.items() if count >= MAJORITY_VOTE_COUNT)
    return next(majority_branches, None) if is_overdue else None
