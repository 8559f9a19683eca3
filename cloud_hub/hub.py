"""The composition root: creates the hub's services, and assigns their work to threads."""

from contextlib import ExitStack
from pathlib import Path

from sqlalchemy.orm import sessionmaker

from acclimate.errors import AcclimateError
from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import create_tls_context
from cloud_hub.conversion.service import ConversionService
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.devices.state_tracker import DeviceStateTracker
from cloud_hub.federation.service import FederationService
from cloud_hub.ingest.service import IngestService
from cloud_hub.labeling.service import LabelingService
from cloud_hub.loops import Loop, run_loops
from cloud_hub.maintenance.backup import upload_restored_objects
from cloud_hub.maintenance.flood_control import mute_flooding_devices
from cloud_hub.maintenance.retention import RetentionService
from cloud_hub.reconciler import Reconciler
from cloud_hub.retraining.evaluation import ExpertEvaluator
from cloud_hub.retraining.initial_training import InitialTrainingService
from cloud_hub.retraining.planner import RetrainingPlanner
from cloud_hub.retraining.service import RetrainingService
from cloud_hub.retraining.teacher_fitting import TeacherFittingService
from cloud_hub.rollouts.manifest_issuer import ManifestIssuer
from cloud_hub.rollouts.service import RolloutService
from cloud_hub.router import SUBSCRIPTIONS, MessageRouter
from cloud_hub.security.broker_admin import BrokerAdmin
from cloud_hub.security.certificate_authority import CertificateAuthority
from cloud_hub.settings import HubSettings
from cloud_hub.storage.audit_log import AuditLog
from cloud_hub.storage.database import DATABASE_FILE, open_engine
from cloud_hub.storage.frame_pool import FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import create_object_store
from cloud_hub.workers.local_worker import create_local_workers

TICK_INTERVAL_S = 0.25
POLL_INTERVAL_S = 0.5
IDLE_INTERVAL_S = 1
RETENTION_INTERVAL_S = 600
CONNECT_TIMEOUT_S = 15


class Hub:
    """Runs its loops while it is entered as a context manager. Each service owns its state and its locks."""

    def __init__(self, hub_directory: Path, settings: HubSettings, authority: CertificateAuthority) -> None:
        self.settings = settings
        self.authority = authority
        self._hub_directory = hub_directory
        self._engine = open_engine(hub_directory / DATABASE_FILE)
        session_factory = sessionmaker(self._engine, expire_on_commit=False)
        self.audit_log = AuditLog(session_factory)
        self.broker_admin = BrokerAdmin(hub_directory, settings, authority)
        self.device_registry = DeviceRegistry(settings, session_factory, authority, self.broker_admin)
        self.state_tracker = DeviceStateTracker(self.audit_log.queue_event)
        self.object_store = create_object_store(settings, authority)
        tls_context = create_tls_context(self.broker_admin.trusted_cas, authority.hub_file)
        endpoint = self.broker_admin.endpoint
        self.mqtt_client = MqttClient(endpoint.host, endpoint.port, tls_context, SUBSCRIPTIONS)

        self._workers = create_local_workers("labeling", "training", "scoring", "conversion")
        if settings.ray:
            from cloud_hub.workers.ray_worker import RayWorker

            self._workers[:2] = RayWorker("labeling"), RayWorker("training")
        labeling_worker, training_worker, scoring_worker, conversion_worker = self._workers

        self.frame_pool = FramePool(settings.pool, session_factory, self.object_store)
        self.model_registry = ModelRegistry(session_factory, self.object_store)
        self.labeling_service = LabelingService(
            settings, self.frame_pool, self.model_registry, self.object_store, labeling_worker
        )
        self.ingest_service = IngestService(
            settings.pool,
            session_factory,
            self.frame_pool,
            self.model_registry,
            self.labeling_service,
            self.mqtt_client.publish_message,
        )
        self._retraining_service = RetrainingService(
            settings,
            self.frame_pool,
            self.model_registry,
            self.object_store,
            training_worker,
            scoring_worker,
        )
        self.initial_trainer = InitialTrainingService(
            settings,
            self.frame_pool,
            self.model_registry,
            self.object_store,
            self.labeling_service,
            self._retraining_service,
            training_worker,
        )
        self.teacher_fitting_service = TeacherFittingService(
            settings,
            self.frame_pool,
            self.model_registry,
            self.object_store,
            self.labeling_service,
            self._retraining_service,
            training_worker,
        )
        expert_evaluator = ExpertEvaluator(self.frame_pool, self.model_registry, self.object_store, training_worker)
        self.planner = RetrainingPlanner(
            settings, self.frame_pool, self.model_registry, self._retraining_service, expert_evaluator
        )
        self.retention_service = RetentionService(
            session_factory,
            self.device_registry,
            self.ingest_service,
            self.frame_pool,
            self.model_registry,
            self.object_store,
            self.audit_log,
        )
        self.manifest_issuer = ManifestIssuer(self.device_registry, self.model_registry, authority)
        self.rollout_service = RolloutService(
            settings.rollout,
            self.device_registry,
            self.state_tracker,
            self.frame_pool,
            self.model_registry,
            self.object_store,
            scoring_worker,
            self.audit_log,
        )
        self._conversion_service = ConversionService(
            settings.rknn_python,
            self.device_registry,
            self.state_tracker,
            self.frame_pool,
            self.model_registry,
            self.object_store,
            conversion_worker,
        )
        self.federation_service = FederationService(
            session_factory,
            self.device_registry,
            self.state_tracker,
            self.model_registry,
            self._retraining_service,
            self.object_store,
            scoring_worker,
            self.audit_log,
            self.mqtt_client.publish_message,
        )
        self._router = MessageRouter(
            self.mqtt_client,
            self.device_registry,
            self.state_tracker,
            self.ingest_service,
            self.manifest_issuer,
            self.federation_service,
            self.object_store,
        )
        self._reconciler = Reconciler(
            self.mqtt_client,
            self.device_registry,
            self.model_registry,
            self.ingest_service.frame_requests,
            self.labeling_service,
            self.teacher_fitting_service,
            self.planner,
            self.rollout_service,
            self.manifest_issuer,
        )

    def __enter__(self) -> "Hub":
        with ExitStack() as exit_stack:
            exit_stack.callback(self._engine.dispose)
            self.object_store.ensure_bucket()
            upload_restored_objects(self._hub_directory, self.object_store)
            exit_stack.enter_context(self.mqtt_client)
            if not self.mqtt_client.connected.wait(CONNECT_TIMEOUT_S):
                raise AcclimateError(
                    f"cannot connect to the broker at {self.broker_admin.endpoint} within {CONNECT_TIMEOUT_S} s"
                )
            exit_stack.callback(self.audit_log.flush_events)
            interrupts = [self.mqtt_client.wake_receiver, *(worker.close for worker in self._workers)]
            exit_stack.enter_context(run_loops(self._create_loops(), interrupts))
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def _create_loops(self) -> list[Loop]:
        ingest = self.ingest_service
        retention_interval_s = min(RETENTION_INTERVAL_S, self.settings.certificate_days * 86_400 / 8)
        return [
            Loop("messaging", self._router.route_next_message),
            Loop("alarms", self._step_alarms, TICK_INTERVAL_S),
            Loop("decoding", ingest.decode_next_frame, IDLE_INTERVAL_S, wake_event=ingest.frame_received),
            Loop("reconciliation", self._reconciler.reconcile_fleet, TICK_INTERVAL_S),
            Loop(
                "labeling", self._step_labeling, IDLE_INTERVAL_S, self.labeling_service.warm_up, ingest.batch_completed
            ),
            Loop("training", self._step_training, POLL_INTERVAL_S, self._retraining_service.warm_up),
            Loop("scoring", self.rollout_service.score_next_rollout, POLL_INTERVAL_S, self.rollout_service.warm_up),
            Loop("conversion", self._step_conversion, POLL_INTERVAL_S),
            Loop("federation", self.federation_service.step),
            Loop("maintenance", self._step_maintenance, IDLE_INTERVAL_S),
            Loop("retention", self.retention_service.enforce_retention, retention_interval_s),
        ]

    def _step_alarms(self) -> None:
        if self.mqtt_client.connected.is_set():
            self.ingest_service.answer_alarms()

    def _step_labeling(self) -> bool:
        self.labeling_service.load_teachers()
        if self.ingest_service.store_next_batch():
            return True
        messages = self.labeling_service.label_next_frames(self.teacher_fitting_service.list_waiting_groups())
        for device, labels in messages:
            self.mqtt_client.publish_message(device, labels)
        return bool(messages) or self.labeling_service.relabel_next_frames()

    def _step_training(self) -> bool:
        if self.initial_trainer.train_next_upload() or self.federation_service.evaluate_next_adapter():
            return True
        self.teacher_fitting_service.update_plans()
        self._reconciler.update_planner()
        busy_domains = self.rollout_service.list_busy_domains() | self.teacher_fitting_service.list_protected_domains()
        return self.planner.run_next_job(busy_domains) or self.teacher_fitting_service.advance_next_fit()

    def _step_conversion(self) -> bool:
        is_busy = (
            self.planner.is_training
            or self.teacher_fitting_service.is_fitting
            or self.initial_trainer.has_pending_upload
            or self.ingest_service.is_busy
            or self.labeling_service.count_unlabeled_frames(())
            or self.rollout_service.list_busy_domains()
        )
        return self._conversion_service.convert_next(is_idle=not is_busy)

    def _step_maintenance(self) -> None:
        mute_flooding_devices(self.mqtt_client, self.device_registry, self.audit_log)
        self.audit_log.flush_events()
