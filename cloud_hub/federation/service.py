"""Connects the coordinator of each federated job to the broker, the object store and the database."""

import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from sqlalchemy import delete, select

from acclimate.errors import AcclimateError, StoreUnavailableError
from acclimate.inference.embeddings import find_nearest_domain
from acclimate.learners import create_learner
from acclimate.learners.tables import Table
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.devices.state_tracker import DeviceStateTracker
from cloud_hub.federation.coordinator import Coordinator, Outbox
from cloud_hub.federation.jobs import list_adapter_layers, merge_adapter
from cloud_hub.federation.state import Snapshot
from cloud_hub.federation.update_queue import UpdateQueue
from cloud_hub.retraining.service import RetrainingService
from cloud_hub.storage.audit_log import AuditLog
from cloud_hub.storage.database import SessionFactory
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import ROUNDS, ObjectStore
from cloud_hub.storage.tables import JobRow
from cloud_hub.workers.base import Worker
from schemas.base import Model, to_single_line
from schemas.domain import format_domain
from schemas.federation import FederatedJob, JobConfig, Learned, RoundRequest, RoundResponse, TestSet
from schemas.messages import BlobUrl, Presence
from schemas.rollouts import HUB_ACTOR

TICK_INTERVAL_S = 0.5
MAX_ACTIVE_JOBS = 8
RETAINED_JOB_COUNT = 100
LISTED_JOB_COUNT = 10
MAX_INLINE_BYTES = 2**16


@dataclass
class FederationService:
    """Runs the federated jobs, and saves the changed ones every TICK_INTERVAL_S.

    Devices track their own budget use, so a hub restart loses only the merges since the last save.
    """

    session_factory: SessionFactory
    device_registry: DeviceRegistry
    state_tracker: DeviceStateTracker
    model_registry: ModelRegistry
    retraining: RetrainingService
    object_store: ObjectStore
    worker: Worker
    audit_log: AuditLog
    publish: Callable[[str, Model], bool]
    _coordinators: dict[int, Coordinator] = field(default_factory=dict)
    _unsaved_job_ids: set[int] = field(default_factory=set)
    _update_queue: UpdateQueue = field(default_factory=UpdateQueue)
    _lock: threading.RLock = field(default_factory=threading.RLock)
    _next_tick_s: float = 0

    def __post_init__(self) -> None:
        with self.session_factory() as session:
            self._jobs = {job.id: job for job in session.scalars(select(JobRow.job).order_by(JobRow.id))}
            for row in (session.get_one(JobRow, job_id) for job_id, job in self._jobs.items() if job.is_active):
                if row.snapshot:
                    snapshot = Snapshot.model_validate_json(row.snapshot)
                    test_table = _decode_test_set(row.test_set)
                    self._coordinators[row.id] = Coordinator(snapshot, time.monotonic(), test_table)

    def get_job(self, job_id: int) -> FederatedJob:
        with self._lock:
            if job_id not in self._jobs:
                raise AcclimateError(f"there is no federated job {job_id}")
            if job_id in self._coordinators and not self._coordinators[job_id].is_active:
                self._save_job(job_id)
            return self._coordinators[job_id].get_status() if job_id in self._coordinators else self._jobs[job_id]

    def list_jobs(self) -> list[FederatedJob]:
        """Return the active jobs and the latest LISTED_JOB_COUNT jobs."""
        with self._lock:
            latest_ids = list(self._jobs)[-LISTED_JOB_COUNT:]
            return [
                self.get_job(job_id)
                for job_id, job in list(self._jobs.items())
                if job.is_active or job_id in latest_ids
            ]

    def get_model(self, job_id: int) -> Learned:
        with self._lock, self.session_factory() as session:
            job = self.get_job(job_id)
            if job_id in self._coordinators:
                return self._export_model(self._coordinators[job_id])
            if not (learned_model := session.get_one(JobRow, job_id).learned_model):
                raise AcclimateError(f"job {job_id} has learned nothing: {job.detail}")
            return learned_model

    def start_job(self, config: JobConfig, test_set: TestSet | None, actor: str) -> FederatedJob:
        config = self._resolve_adapter_config(config)
        config = config.model_copy(update={"plan": config.plan.model_copy(update={"nonce": secrets.token_hex(8)})})
        create_learner(config.plan)  # This validates the learner's name and options.
        if not self.device_registry.select_devices(config.targets, config.group):
            raise AcclimateError(f"cannot start the job: the group {config.group} has no devices")
        with self._lock:
            if len(self._coordinators) >= MAX_ACTIVE_JOBS:
                raise AcclimateError(f"cannot start the job: {MAX_ACTIVE_JOBS} jobs are running already; stop one")
            job_id = max(self._jobs, default=0) + 1
            coordinator = Coordinator.start(job_id, config, time.monotonic(), _decode_test_set(test_set))
            with self.session_factory.begin() as session:
                snapshot = coordinator.create_snapshot().model_dump_json()
                session.add(JobRow(id=job_id, job=coordinator.get_status(), snapshot=snapshot, test_set=test_set))
                expired_ids = [job.id for job in self._jobs.values() if not job.is_active][:-RETAINED_JOB_COUNT]
                session.execute(delete(JobRow).where(JobRow.id.in_(expired_ids)))
            retained_jobs = {job.id: job for job in self._jobs.values() if job.id not in expired_ids}
            self._jobs = retained_jobs | {job_id: coordinator.get_status()}
            self._coordinators[job_id] = coordinator
            online_devices = [
                device
                for device in self.device_registry.joined_devices
                if self.state_tracker.get_state(device).is_online
            ]
            self._add_matching_devices(job_id, online_devices)
        self.audit_log.record_change(
            actor, f"started federated job {job_id}, {config.plan.learner} on {config.targets}"
        )
        return self.get_job(job_id)

    def stop_job(self, job_id: int, actor: str) -> FederatedJob:
        with self._lock:
            if job_id not in self._coordinators:
                raise AcclimateError(f"cannot stop job {job_id}: its stage is {self.get_job(job_id).stage}")
            self._coordinators[job_id].stop(actor)
            self._save_job(job_id, actor)
            return self.get_job(job_id)

    def handle_message(self, device: str, message: RoundResponse | Presence) -> None:
        """Queue a response if its job is running, and a presence message if any job is running."""
        if message.job in self._coordinators if isinstance(message, RoundResponse) else self._coordinators:
            self._update_queue.put_message(device, message)

    def step(self) -> None:
        """Process at most one queued message, then run the periodic tasks if they are due."""
        if entry := self._update_queue.get_message(TICK_INTERVAL_S):
            device, message = entry
            with self._lock:
                for job_id, coordinator in list(self._coordinators.items()):
                    if isinstance(message, RoundResponse) and message.job == job_id:
                        self._publish_requests(job_id, coordinator.handle_response(device, message, time.monotonic()))
                    elif isinstance(message, Presence) and message.status == "online":
                        self._add_matching_devices(job_id, [device])
        if (now_s := time.monotonic()) >= self._next_tick_s:
            self._next_tick_s = now_s + TICK_INTERVAL_S
            with self._lock:
                for job_id, coordinator in list(self._coordinators.items()):
                    if (outbox := coordinator.run_periodic_tasks(now_s)) or not coordinator.is_active:
                        self._publish_requests(job_id, outbox)
                for job_id in list(self._unsaved_job_ids):
                    self._save_job(job_id)

    def evaluate_next_adapter(self) -> bool:
        """Evaluate the adapter of one completed job like a retrained expert. Return False if no adapter is pending."""
        with self._lock:
            if not (job := next((job for job in self._jobs.values() if job.stage == "scoring"), None)):
                return False
        plan = job.order.plan
        group_name = job.order.group
        try:
            expert_row = self.model_registry.select_serving_expert(group_name, plan.domain)
            if not expert_row or expert_row.expert.hash != plan.expert:
                raise AcclimateError("its expert has been replaced")
            bundle = expert_row.expert.bundle
            graph = self.worker.run(merge_adapter, self.object_store, bundle, self.get_model(job.id).change)
            attempt = self.retraining.submit_federated_model(group_name, plan.domain, bundle.spec, graph)
            detail = f"the adapter is {attempt.outcome}: {attempt.detail}"
        except StoreUnavailableError:
            raise
        except AcclimateError as error:
            detail = f"the adapter is not published: {error}"
        with self._lock, self.session_factory.begin() as session:
            completed_job = job.model_copy(update={"stage": "done", "detail": to_single_line(detail)})
            session.get_one(JobRow, job.id).job = self._jobs[job.id] = completed_job
        return True

    def _resolve_adapter_config(self, config: JobConfig) -> JobConfig:
        """For an adapter job, add the hash and the layers of the serving expert to the plan."""
        if (plan := config.plan).learner != "adapter":
            return config
        group = self.model_registry.get_group(config.group)
        if not (expert_row := self.model_registry.select_serving_expert(group.name, plan.domain)):
            raise AcclimateError(f"cannot start the job: no expert serves {format_domain(plan.domain)} yet")
        layers = [
            layer.model_dump(mode="json")
            for layer in self.worker.run(list_adapter_layers, self.object_store, expert_row.expert.bundle)
        ]
        resolved_fields = {"expert": expert_row.expert.hash, "options": {**plan.options, "layers": layers}}
        return config.model_copy(update={"plan": plan.model_copy(update=resolved_fields)})

    def _add_matching_devices(self, job_id: int, devices: list[str]) -> None:
        config = self._jobs[job_id].order
        rows = filter(None, map(self.device_registry.joined_devices.get, devices))
        matching_devices = [
            row.name for row in rows if row.group == config.group and config.targets.matches_device(row.name, row.tags)
        ]
        self._publish_requests(job_id, self._coordinators[job_id].add_devices(matching_devices, time.monotonic()))

    def _publish_requests(self, job_id: int, outbox: Outbox) -> None:
        self._unsaved_job_ids.add(job_id)
        for device, request in outbox.items():
            is_too_large = len(request.parameters) > MAX_INLINE_BYTES
            self.publish(device, self._upload_parameters(request) if is_too_large else request)

    def _upload_parameters(self, request: RoundRequest) -> RoundRequest:
        """Upload the parameters to the object store, and return `request` with a download URL instead of them."""
        blob = self.object_store.put_object(ROUNDS, request.parameters)
        blob_url = BlobUrl(sha256=blob.sha256, url=self.object_store.presign_url(blob.sha256, ROUNDS))
        return request.model_copy(update={"parameters": b"", "stored": blob, "address": blob_url})

    def _export_model(self, coordinator: Coordinator) -> Learned:
        """Return the coordinator's model. For the `environments` learner, add each cluster's nearest domain."""
        learned_model = coordinator.export_model()
        config = coordinator.get_status().order
        group = self.model_registry.groups.get(config.group)
        if config.plan.learner != "environments" or not (group and group.taxonomy and group.taxonomy.nodes):
            return learned_model
        clusters = [
            cluster.model_copy(update={"domain": find_nearest_domain(group.taxonomy, np.array(cluster.centre))})
            for cluster in learned_model.clusters
        ]
        return learned_model.model_copy(update={"clusters": tuple(clusters)})

    def _save_job(self, job_id: int, actor: str = HUB_ACTOR) -> None:
        """Save the job's status and snapshot. If it has ended, save its model instead, and remove its coordinator."""
        coordinator = self._coordinators[job_id]
        job = coordinator.get_status()
        is_active = coordinator.is_active
        if job.order.plan.learner == "adapter" and job.version and job.stage == "done":
            job = job.model_copy(update={"stage": "scoring", "detail": "comparing the adapter with its expert"})
        with self.session_factory.begin() as session:
            row = session.get_one(JobRow, job_id)
            row.job = job
            row.snapshot = coordinator.create_snapshot().model_dump_json() if is_active else None
            if not is_active:
                row.test_set = None
                row.learned_model = self._export_model(coordinator) if job.version else None
        self._jobs[job_id] = job
        self._unsaved_job_ids.discard(job_id)
        if not is_active:
            del self._coordinators[job_id]
            self.audit_log.record_change(actor, f"federated job {job_id} is {job.stage}: {job.detail}")


def _decode_test_set(test_set: TestSet | None) -> Table | None:
    if not test_set:
        return None
    values = np.frombuffer(test_set.values, "<f8").reshape(-1, len(test_set.features))
    return Table(test_set.features, values, test_set.labels)
