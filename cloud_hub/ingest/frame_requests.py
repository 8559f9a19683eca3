"""Decides which cameras upload frames, and when. This module performs no I/O.

The hub accepts only frames that it has requested, which bounds its workload.
"""

import math
import secrets
import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from acclimate.utils.backoff import Backoff
from cloud_hub.settings import PoolSettings
from cloud_hub.storage.frame_pool import ValidatedImage
from schemas.domain import ROOT, Domain, is_ancestor
from schemas.messages import MAX_CAMERAS, Alarm, CameraReport, DomainAssignment, Frame, FrameRequest

MAX_ALARM_FRAMES = 4
MAX_ALARM_BATCHES = 32
MAX_ALARM_BATCHES_PER_DEVICE = 4
MAX_COLLECTION_BATCHES = 16
MAX_COLLECTION_BATCHES_PER_DEVICE = 4
MAX_UNLABELED_FRAMES = 24
UPLOAD_TIMEOUT_S = 60.0
REPORT_TTL_S = 900.0
FIRST_AUDIT_DELAY_S = 120.0
ALARM_AUDIT_DELAY_S = 35.0  # By then, a camera whose scene has no name has switched to the root domain.
MIN_AUDIT_INTERVAL_S = 300.0
INITIAL_RETRY_DELAY_S = 1.0
MAX_RETRY_DELAY_S = 30.0
MAX_ATTEMPTS = 3
MAX_OUTAGE_S = 3600.0
INITIAL_COLLECTION_PAUSE_S = 30.0
MAX_COLLECTION_PAUSE_S = 600.0


class FrameDemand(Protocol):
    """A group's need for training frames. Its methods must not block."""

    def get_target_domain(self, domain: Domain) -> Domain:
        """Return the domain whose expert is trained on frames from a camera in `domain`."""

    def count_required_frames(self, domain: Domain) -> int:
        """Return the number of frames that are still required from cameras in `domain`."""


@dataclass
class PendingBatch:
    """A frame request and the frames received for it, by index. A frame moves from `jpegs` to `frames` when decoded.

    `reported_domain` is the camera's own estimate. The labeling thread sets `assigned_domain`, so that a retry does not
    run the labeler again. Only FrameRequestManager modifies the other fields.
    """

    device: str
    group: str
    request: FrameRequest
    deadline_s: float
    reported_domain: Domain = ROOT
    assigned_domain: Domain | None = None
    jpegs: dict[int, bytes] = field(default_factory=dict)
    frames: dict[int, ValidatedImage] = field(default_factory=dict)
    backoff: Backoff = field(default_factory=lambda: Backoff(INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S))
    first_failure_s: float | None = None
    failure_count: int = 0  # This excludes the failures that an outage caused.

    @property
    def is_received(self) -> bool:
        return len(self.jpegs) + len(self.frames) == self.request.count

    @property
    def is_in_backlog(self) -> bool:
        """Whether the batch is waiting for the labeler. A failed batch is excluded, so that it cannot block others."""
        return self.is_received and self.first_failure_s is None

    @property
    def is_complete(self) -> bool:
        return len(self.frames) == self.request.count


@dataclass
class TrackedCamera:
    """A camera's audit schedule, and its latest report (`priority`) from the `retrain-priority` topic."""

    device: str
    group: str
    priority: CameraReport
    received_s: float
    audit_deadline_s: float
    last_request_s: float = -math.inf
    last_novel_alarm_s: float = -math.inf


class FrameRequestManager:
    """Any thread may call the methods. A change replaces `pending_batches` instead of mutating it."""

    def __init__(self, settings: PoolSettings) -> None:
        self.pending_batches: dict[str, PendingBatch] = {}  # By request ID, oldest first.
        self._cameras: dict[str, dict[str, TrackedCamera]] = {}  # By device, then by camera.
        # By group. A dropped batch pauses collection, because its replacement would probably fail too.
        self._collection_backoffs = defaultdict[str, Backoff](
            lambda: Backoff(INITIAL_COLLECTION_PAUSE_S, MAX_COLLECTION_PAUSE_S)
        )
        self._settings = settings
        self._lock = threading.RLock()

    def handle_alarm(
        self, device: str, group: str, alarm: Alarm, now_s: float
    ) -> FrameRequest | DomainAssignment | None:
        """Return the reply to `alarm`, or None while its frames are waiting for the labeler."""
        if not alarm.frames:
            return DomainAssignment(alarm=alarm.id, camera=alarm.camera, domain=ROOT)
        with self._lock:
            if batch := self.find_alarm_batch(device, alarm):
                return self.get_open_request(batch)
            if not self.has_alarm_capacity(device):
                return DomainAssignment(alarm=alarm.id, camera=alarm.camera, domain=None)
            if alarm.reason == "novel" and (camera := self._cameras.get(device, {}).get(alarm.camera)):
                # The labeler may have no name for the new scene, and then only an audit shows a loss of accuracy.
                earliest_audit_s = max(now_s + ALARM_AUDIT_DELAY_S, camera.last_request_s + MIN_AUDIT_INTERVAL_S)
                camera.audit_deadline_s = min(camera.audit_deadline_s, earliest_audit_s)
                camera.last_novel_alarm_s = now_s
            frame_count = min(alarm.frames, MAX_ALARM_FRAMES)
            return self._create_request(device, group, alarm.camera, frame_count, now_s, alarm.id)

    def find_alarm_batch(self, device: str, alarm: Alarm) -> PendingBatch | None:
        batches = self.pending_batches.values()
        return next((batch for batch in batches if (batch.device, batch.request.alarm) == (device, alarm.id)), None)

    def get_open_request(self, batch: PendingBatch) -> FrameRequest | None:
        """Return the request of `batch`, or None if all its frames have been received."""
        with self._lock:
            return None if batch.is_received else batch.request

    def has_alarm_capacity(self, device: str) -> bool:
        """Return whether `device` may upload the frames of one more alarm."""
        senders = [batch.device for batch in self.pending_batches.values() if batch.request.alarm]
        return len(senders) < MAX_ALARM_BATCHES and senders.count(device) < MAX_ALARM_BATCHES_PER_DEVICE

    def count_alarm_backlog(self) -> int:
        """Return the number of alarm batches that are waiting for the labeler."""
        with self._lock:
            return sum(batch.is_in_backlog for batch in self.pending_batches.values() if batch.request.alarm)

    def handle_priority(self, device: str, group: str, report: CameraReport, now_s: float) -> None:
        with self._lock:
            cameras = self._cameras.setdefault(device, {})
            if camera := cameras.get(report.camera):
                camera.priority = report
                camera.received_s = now_s
            elif len(cameras) < MAX_CAMERAS:
                # Stagger the first audits, so that a restarted hub does not audit the entire fleet at once.
                offset_fraction = zlib.crc32(f"{device}/{report.camera}".encode()) / 2**32
                audit_deadline_s = now_s + FIRST_AUDIT_DELAY_S + offset_fraction * self._settings.audit_s
                last_request_s = now_s - self._settings.audit_s / 4 + FIRST_AUDIT_DELAY_S
                cameras[report.camera] = TrackedCamera(device, group, report, now_s, audit_deadline_s, last_request_s)

    def remove_device(self, device: str, with_frames: bool = False) -> None:
        """Drop a disconnected or restarted device's reports and partial uploads, or all batches if `with_frames`."""
        with self._lock:
            self._cameras.pop(device, None)
            self._remove_batches(lambda batch: batch.device == device and (with_frames or not batch.is_received))

    def remove_batch(self, batch: PendingBatch) -> None:
        """Remove a batch that has been stored, and resume collection in its group."""
        with self._lock:
            self._remove_batches(lambda candidate: candidate is batch)
            self._collection_backoffs[batch.group].reset_delay()

    def find_expecting_batch(self, device: str, request_id: str, index: int) -> PendingBatch | None:
        """Return the batch of `request_id` if it is still missing frame `index` from `device`."""
        with self._lock:
            batch = self.pending_batches.get(request_id)
            if not batch or batch.device != device or index >= batch.request.count:
                return None
            return None if index in batch.jpegs or index in batch.frames else batch

    def handle_frame(self, device: str, frame: Frame) -> bool:
        """Queue `frame` for decoding if the hub is expecting it, and return whether it was queued."""
        with self._lock:
            if not (batch := self.find_expecting_batch(device, frame.request, frame.index)):
                return False
            batch.jpegs[frame.index] = frame.jpeg
            if not batch.request.alarm and (camera := self._cameras.get(device, {}).get(batch.request.camera)):
                batch.reported_domain = camera.priority.domain
            return True

    def get_next_jpeg(self, now_s: float) -> tuple[PendingBatch, int, bytes] | None:
        """Return the batch, index and JPEG of a queued frame, which `add_frame` or `discard_jpeg` then dequeues."""
        with self._lock:
            batch = self._select_batch(lambda batch: bool(batch.jpegs), now_s)
            return (batch, *next(iter(batch.jpegs.items()))) if batch else None

    def add_frame(self, batch: PendingBatch, index: int, image: ValidatedImage) -> None:
        with self._lock:
            batch.jpegs.pop(index, None)
            batch.frames[index] = image

    def discard_jpeg(self, batch: PendingBatch, index: int) -> None:
        """Drop an invalid frame. The device may send it again until the batch expires."""
        with self._lock:
            del batch.jpegs[index]

    def get_next_complete_batch(self, now_s: float = math.inf) -> PendingBatch | None:
        return self._select_batch(lambda batch: batch.is_complete, now_s)

    def record_failure(self, batch: PendingBatch, is_outage: bool, now_s: float) -> bool:
        """Schedule a retry of `batch` and return True, or remove it and return False.

        It is removed after MAX_ATTEMPTS failures that no outage caused, or once it has been failing for MAX_OUTAGE_S.
        """
        with self._lock:
            if batch.first_failure_s is None:
                batch.first_failure_s = now_s
            batch.failure_count += not is_outage
            if batch.failure_count >= MAX_ATTEMPTS or now_s - batch.first_failure_s >= MAX_OUTAGE_S:
                self._remove_batches(lambda candidate: candidate is batch)
                if (collection_backoff := self._collection_backoffs[batch.group]).is_due(now_s):
                    collection_backoff.schedule_retry(now_s)
                return False
            batch.backoff.schedule_retry(now_s)
            return True

    def list_active_reports(self, now_s: float) -> list[TrackedCamera]:
        with self._lock:
            return [
                camera
                for cameras in self._cameras.values()
                for camera in cameras.values()
                if now_s - camera.received_s < REPORT_TTL_S
            ]

    def list_device_reports(self, device: str, now_s: float) -> list[CameraReport]:
        """Return the latest report of each camera of `device`, with `age_s` advanced to `now_s`."""
        with self._lock:
            return [
                camera.priority
                if camera.priority.age_s is None
                else camera.priority.model_copy(update={"age_s": camera.priority.age_s + now_s - camera.received_s})
                for camera in self._cameras.get(device, {}).values()
            ]

    def generate_requests(
        self,
        demands: Mapping[str, FrameDemand],
        unlabeled_count: int,
        now_s: float,
        undecided_domains: Collection[tuple[str, Domain]] = (),
    ) -> list[tuple[str, FrameRequest]]:
        """Return (device, request) for training data and audits, round-robin and no faster than the teacher labels.

        `demands` is keyed by group. `undecided_domains` has the (group, domain) of each rollout that needs frames.
        """
        with self._lock:
            self._remove_batches(lambda batch: now_s >= batch.deadline_s and not batch.is_received)
            return list(self._create_collection_requests(demands, unlabeled_count, now_s, undecided_domains))

    def _select_batch(self, is_eligible: Callable[[PendingBatch], bool], now_s: float) -> PendingBatch | None:
        """Return the oldest eligible batch that is due. Alarm batches come first, because a camera awaits the reply."""
        batches = (
            batch for batch in self.pending_batches.values() if is_eligible(batch) and batch.backoff.is_due(now_s)
        )
        return min(batches, key=lambda batch: batch.request.alarm is None, default=None)

    def _remove_batches(self, predicate: Callable[[PendingBatch], bool]) -> None:
        with self._lock:
            self.pending_batches = {key: batch for key, batch in self.pending_batches.items() if not predicate(batch)}

    def _create_collection_requests(
        self,
        demands: Mapping[str, FrameDemand],
        unlabeled_count: int,
        now_s: float,
        undecided_domains: Collection[tuple[str, Domain]],
    ) -> Iterator[tuple[str, FrameRequest]]:
        collection_batches = {
            (batch.device, batch.request.camera): batch
            for batch in self.pending_batches.values()
            if not batch.request.alarm
        }
        received_count = sum(batch.request.count for batch in collection_batches.values() if batch.is_in_backlog)
        if unlabeled_count + received_count >= MAX_UNLABELED_FRAMES:
            return
        groups = {group for group in demands if self._collection_backoffs[group].is_due(now_s)}
        cameras = [
            camera for camera in self.list_active_reports(now_s) if camera.priority.uploads and camera.group in groups
        ]
        requested_counts: Counter[tuple[str, Domain]] = Counter()
        for camera in cameras:
            if batch := collection_batches.get((camera.device, camera.priority.camera)):
                target_domain = demands[camera.group].get_target_domain(camera.priority.domain)
                requested_counts[camera.group, target_domain] += batch.request.count
        capacity = MAX_COLLECTION_BATCHES - len(collection_batches)
        device_batch_counts = Counter(device for device, _ in collection_batches)
        for camera in sorted(cameras, key=lambda camera: camera.last_request_s):
            if (
                capacity <= 0
                or device_batch_counts[camera.device] >= MAX_COLLECTION_BATCHES_PER_DEVICE
                or (camera.device, camera.priority.camera) in collection_batches
            ):
                continue
            demand = demands[camera.group]
            domain = camera.priority.domain
            target_key = camera.group, demand.get_target_domain(domain)
            has_undecided_rollout = any(
                group == camera.group and is_ancestor(rollout_domain, domain)
                for group, rollout_domain in undecided_domains
            )
            needs_batch = has_undecided_rollout or demand.count_required_frames(domain) > requested_counts[target_key]
            frame_count = self._settings.batch_frames if needs_batch else self._count_audit_frames(camera, now_s)
            if frame_count:
                requested_counts[target_key] += frame_count
                device_batch_counts[camera.device] += 1
                camera.last_request_s = now_s
                camera.audit_deadline_s = now_s + self._settings.audit_s
                capacity -= 1
                request = self._create_request(camera.device, camera.group, camera.priority.camera, frame_count, now_s)
                yield camera.device, request

    def _count_audit_frames(self, camera: TrackedCamera, now_s: float) -> int:
        """Return 0 unless an audit is due. That is sooner if the accuracy is unknown, as after an expert switch."""
        accuracy = camera.priority.accuracy
        is_accuracy_unknown = not accuracy or accuracy.frames < self._settings.audit_frames
        is_due = now_s >= camera.audit_deadline_s or (
            is_accuracy_unknown and now_s - camera.last_request_s >= self._settings.audit_s / 4
        )
        return self._settings.audit_frames if is_due else 0

    def _create_request(
        self, device: str, group: str, camera: str, frame_count: int, now_s: float, alarm_id: str | None = None
    ) -> FrameRequest:
        spacing_s = 0 if alarm_id else self._settings.spacing_s
        request = FrameRequest(
            id=secrets.token_hex(8), camera=camera, count=frame_count, alarm=alarm_id, spacing_s=spacing_s
        )
        deadline_s = now_s + UPLOAD_TIMEOUT_S + 3 * frame_count * spacing_s
        self.pending_batches = self.pending_batches | {request.id: PendingBatch(device, group, request, deadline_s)}
        return request
