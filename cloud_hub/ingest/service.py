"""Moves requested frames into the pool, and answers alarms.

The messaging thread only stores a JPEG in its pending batch. The decoding thread validates it, and the labeling thread
adds the complete batch to the pool. The pending batches are the only queue, and FrameRequestManager bounds them.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from sqlalchemy.exc import OperationalError

from acclimate.errors import StoreUnavailableError
from cloud_hub.ingest.alarm_queue import AlarmQueue
from cloud_hub.ingest.assignment_store import AssignmentStore
from cloud_hub.ingest.frame_requests import FrameRequestManager, PendingBatch
from cloud_hub.loops import log_error
from cloud_hub.settings import PoolSettings
from cloud_hub.storage.database import SessionFactory
from cloud_hub.storage.frame_pool import FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.workers.base import ShutdownError
from schemas.base import Model
from schemas.domain import Domain, format_domain
from schemas.messages import Alarm, DomainAssignment, Frame

log = logging.getLogger(__name__)


class DomainAssigner(Protocol):
    labeler_name: str

    def assign_domain(self, batch: PendingBatch, is_congested: bool) -> Domain:
        """Classify `batch`, add it to the pool and return its domain."""


class IngestService:
    """The lock order is `_pool_lock`, then the lock of `_alarm_queue`, then the lock of `frame_requests`.

    Only `_pool_lock` is held during I/O, and the message handlers never take it.
    """

    def __init__(
        self,
        settings: PoolSettings,
        session_factory: SessionFactory,
        pool: FramePool,
        registry: ModelRegistry,
        domain_assigner: DomainAssigner,
        publish: Callable[[str, Model], object],
    ) -> None:
        self.frame_received = threading.Event()
        self.batch_completed = threading.Event()
        self.frame_requests = FrameRequestManager(settings)
        self._assignments = AssignmentStore(session_factory)
        self._alarm_queue = AlarmQueue(
            self.frame_requests, lambda group: registry.groups[group].taxonomy, self._assignments.find_assignment
        )
        self._pool = pool
        self._registry = registry
        self._domain_assigner = domain_assigner
        self._publish = publish
        self._pool_lock = threading.Lock()  # Held while a batch moves into the pool, and during an erasure.

    @property
    def is_busy(self) -> bool:
        return bool(self.frame_requests.pending_batches or self._alarm_queue.pending_count)

    def handle_alarm(self, device: str, group: str, alarm: Alarm) -> None:
        """Queue `alarm` or repeat its reply. Ignore it if `group` has no expert yet."""
        if self._registry.get_current_experts(group) and (
            reply := self._alarm_queue.handle_alarm(device, group, alarm, time.monotonic())
        ):
            self._publish(device, reply)

    def handle_frame(self, device: str, frame: Frame) -> None:
        if self.frame_requests.handle_frame(device, frame):
            self.frame_received.set()

    def remove_device(self, device: str, with_frames: bool = False) -> None:
        """Drop the alarms, reports and partial uploads of `device`, and if `with_frames`, its complete batches too."""
        self._alarm_queue.remove_device(device, with_frames)

    def answer_alarms(self) -> None:
        for device, reply in self._alarm_queue.generate_replies(time.monotonic()):
            self._publish(device, reply)

    def decode_next_frame(self) -> bool:
        """Validate one received JPEG and compute its embedding. Return False if there is none."""
        if not (entry := self.frame_requests.get_next_jpeg(time.monotonic())):
            return False
        batch, index, jpeg = entry
        try:
            image = self._pool.validate_image(self._registry.groups[batch.group], jpeg)
        except StoreUnavailableError as error:  # The embedding model is loaded from the store on first use.
            self._handle_failure(batch, error)
        except Exception as error:
            log_error(f"dropped a frame from {batch.device}", error)
            self.frame_requests.discard_jpeg(batch, index)
        else:
            self.frame_requests.add_frame(batch, index, image)
            if batch.is_complete:
                self.batch_completed.set()
        return True

    def store_next_batch(self) -> bool:
        """Add the next complete batch to the pool, and answer its alarm. Return False if there is no such batch."""
        with self._pool_lock:
            if not (batch := self.frame_requests.get_next_complete_batch(time.monotonic())):
                return False
            try:
                domain = self._domain_assigner.assign_domain(batch, self._alarm_queue.is_congested)
                assignment = self._save_assignment(batch, domain)
            except ShutdownError:
                raise
            except Exception as error:  # Only this batch is delayed, whereas the loop's backoff would delay all.
                self._handle_failure(batch, error)
                return True
            self.frame_requests.remove_batch(batch)
            self._alarm_queue.record_assignment(batch, domain, time.monotonic())
        if assignment:
            self._publish(batch.device, assignment)
        return True

    @contextmanager
    def begin_erasure(self, devices: Iterable[str]) -> Iterator[None]:
        """Discard the frames of `devices` that are not yet in the pool, and add no batch until the context exits."""
        with self._pool_lock:
            for device in devices:
                self.remove_device(device, with_frames=True)
            yield

    def _handle_failure(self, batch: PendingBatch, error: Exception) -> None:
        is_outage = isinstance(error, StoreUnavailableError | OperationalError)
        will_retry = self.frame_requests.record_failure(batch, is_outage, time.monotonic())
        log_error(f"{'will retry' if will_retry else 'dropped'} a batch of frames from {batch.device}", error)

    def _save_assignment(self, batch: PendingBatch, domain: Domain) -> DomainAssignment | None:
        """Store and return the reply to the alarm of `batch`, if it has one."""
        request = batch.request
        if not request.alarm:
            return None
        summary = f"assigned the domain {format_domain(domain)}" if domain else "no domain assigned"
        log.info("%s/%s: %s", batch.device, request.camera, summary)
        labeler = self._domain_assigner.labeler_name
        assignment = DomainAssignment(alarm=request.alarm, camera=request.camera, domain=domain, labeller=labeler)
        self._assignments.save_assignment(batch.device, assignment)
        return assignment
