"""The per-frame pipeline: compute the embedding, select an expert, and run it. It does no network I/O."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.inference.embeddings import EMBEDDING_SIZE, get_whitening_matrix
from acclimate.media.images import Image
from acclimate.runtimes.backend import Backend
from acclimate.transport import crypto
from acclimate.utils.validation import validate_name
from edge_agent.credentials import DeviceIdentity
from edge_agent.models.manager import ModelManager, ModelStatus
from edge_agent.models.selection_policy import SelectionPolicy
from edge_agent.pipeline.camera import CameraContext, CameraStatus
from edge_agent.pipeline.frame_sampler import ALARM_FRAME_COUNT, Prediction, ServingKey
from edge_agent.settings import AgentSettings
from edge_agent.shift.embedding_reservoir import EmbeddingReservoir
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.decision_log import DecisionLog
from edge_agent.storage.state_store import StateStore, StoredReferences
from schemas.domain import Domain, format_domain
from schemas.manifest import Accuracy, Expert, Manifest
from schemas.messages import MAX_CAMERAS, Alarm, DesiredState, DomainAssignment, FrameLabels, FrameRequest
from schemas.taxonomy import Taxonomy

log = logging.getLogger(__name__)
EMBEDDING_INTERVAL_S = 0.095


@dataclass(frozen=True)
class EngineStatus:
    """A consistent snapshot. The counters are totals since startup."""

    cameras: dict[str, CameraStatus]
    models: ModelStatus
    frame_count: int
    switch_count: int
    busy_s: float


class InferenceEngine:
    """All methods are thread-safe. The lock guards `policy` and the cameras, and is never held while a model runs.

    Only the engine and its `model_manager` use `policy`. Tests and benchmarks inspect it.
    """

    def __init__(
        self,
        settings: AgentSettings,
        identity: DeviceIdentity,
        boot_id: str,
        state_store: StateStore,
        blob_cache: BlobCache,
        backend: Backend,
        on_change: Callable[[], None],
    ) -> None:
        self._lock = threading.RLock()
        self._cameras: dict[str, CameraContext] = {}
        self._switch_count = 0
        self._busy_s = 0.0
        self.decision_log = DecisionLog()
        self._embedding_reservoir = EmbeddingReservoir()
        self._settings = settings
        self._local_settings = settings.model_copy(deep=True)
        self._identity = identity
        self._state_store = state_store
        self._on_change = on_change

        taxonomy = state_store.load_record(Taxonomy)
        references = state_store.load_record(StoredReferences)
        references_by_camera = (
            references.cameras if references and taxonomy and references.embedding_model_hash == taxonomy.probe else {}
        )
        alarm_frame_count = 0 if settings.privacy.never_upload else ALARM_FRAME_COUNT
        self.policy = SelectionPolicy(boot_id, settings.cache_slots, alarm_frame_count, references_by_camera)
        if backend.fallback_reason:
            self.decision_log.log_decision(backend.fallback_reason)
        if taxonomy:
            self.policy.set_taxonomy(taxonomy)
        self.model_manager = ModelManager(
            self.policy, self._lock, self.decision_log, state_store, blob_cache, backend, on_change
        )
        if desired_state := self._state_store.load_record(DesiredState):
            try:
                self.apply_desired_state(desired_state)
            except AcclimateError as error:
                log.warning("%s", error)
        self.model_manager.load_cached_models()

    def process_frame(self, camera_name: str, image: Image, timestamp_s: float) -> tuple[Prediction, int, float] | None:
        """Return the prediction, the frame's sequence number and the camera's clock, or None if no expert is loaded."""
        start_s = time.perf_counter()
        with self._lock:
            if camera_name not in self._cameras and len(self._cameras) >= MAX_CAMERAS:
                raise AcclimateError(f"cannot add camera {camera_name!r}: a device has at most {MAX_CAMERAS} cameras")
            camera = self._cameras.get(camera_name) or self._cameras.setdefault(
                validate_name(camera_name), CameraContext()
            )
            camera_time_s = camera.advance_clock(timestamp_s)
        if not self.model_manager.ready.is_set():
            return None

        if is_embedding_due := camera_time_s >= camera.next_embedding_s:
            camera.fault = camera.fault_detector.detect_fault(image, camera_time_s)
            camera.next_embedding_s = camera_time_s + EMBEDDING_INTERVAL_S
        image = self._apply_privacy_masks(camera_name, image)
        embedding = None
        hash_and_model = self.model_manager.embedding_model
        taxonomy = self.policy.taxonomy
        if (
            is_embedding_due
            and not camera.fault
            and hash_and_model
            and taxonomy
            and taxonomy.probe == hash_and_model[0]
        ):
            embedding = hash_and_model[1](image)
        with self._lock:
            alarm = None
            if embedding is not None:
                self._embedding_reservoir.add_embedding(embedding)
                alarm = self.policy.process_embedding(camera_name, embedding, camera_time_s)

        if not (expert_and_prediction := self._run_best_expert(camera_name, image)):
            return None
        expert, prediction = expert_and_prediction
        with self._lock:
            previous_prediction = camera.last_prediction
            camera.last_prediction = prediction
            camera.frame_count += 1
            is_stable = camera_name in self.policy.detectors and self.policy.detectors[camera_name].is_stable
            is_batch_ready = not self._settings.privacy.never_upload and camera.sampler.add_frame(
                image, prediction, camera_time_s, is_stable
            )
            if alarm:
                camera.sampler.retain_alarm_frames(alarm.id, camera_time_s)
                self.decision_log.log_decision(f"{camera_name}: raised an alarm (reason: {alarm.reason})")
            if not previous_prediction or previous_prediction.serving_key[1] != expert.hash:
                self._switch_count += previous_prediction is not None
                self.decision_log.log_decision(
                    f"{camera_name}: in domain {format_domain(prediction.serving_key[0])}, "
                    f"serving the {format_domain(expert.domain)} expert {expert.hash[:8]}"
                )
            if prediction.fault != (previous_prediction.fault if previous_prediction else None):
                self.decision_log.log_decision(f"{camera_name}: the image is {prediction.fault or 'normal again'}")
            self._busy_s += time.perf_counter() - start_s
        if alarm or is_batch_ready or not previous_prediction or previous_prediction != prediction:
            self._on_change()
        return prediction, camera.frame_count, camera_time_s

    def _run_best_expert(self, camera_name: str, image: Image) -> tuple[Expert, Prediction] | None:
        """Run the selected expert on `image`. If it raises, fall back to its base model or to the next best expert."""
        while True:
            with self._lock:
                if not (expert := self.policy.select_expert(camera_name)):
                    return None
                domain = self.policy.get_domain(camera_name)
                predictor = self.model_manager.predictors[expert.hash]
                embedding = self.policy.get_mean_embedding(camera_name)
                adapter_and_predictor = (
                    self.model_manager.adapter_store.find_adapter(expert.hash, domain, embedding)
                    if self._is_tuning_enabled(camera_name)
                    else None
                )
            adapter, predictor = adapter_and_predictor or (None, predictor)
            try:
                decode_output = predictor.run_inference(image)
                output = decode_output(self._settings.results.min_score)
            except Exception as error:  # A runtime can raise any exception type.
                self.model_manager.handle_inference_error(expert, predictor, error, "inference failed on a frame")
            else:
                adapter_hash = adapter.patch.sha256 if adapter else None
                fault = self._cameras[camera_name].fault
                serving_key = domain, expert.hash
                return expert, Prediction(predictor.task, output, serving_key, adapter_hash, fault, decode_output)

    def _is_tuning_enabled(self, camera_name: str) -> bool:
        manifest = self.policy.manifest
        return self._settings.tuning.enabled and (
            not manifest or (manifest.tuning and not manifest.get_pinned_expert(camera_name))
        )

    def list_tuning_candidates(self, now_s: float) -> list[tuple[Expert, Domain, Accuracy | None]]:
        """Return the expert, the domain and the expert's accuracy in it, for each camera that has tuning enabled."""
        with self._lock:
            return [
                (expert, prediction.serving_key[0], camera.sampler.measure_accuracy(prediction.serving_key, now_s)[0])
                for camera_name, camera in self._cameras.items()
                if self._is_tuning_enabled(camera_name)
                and (prediction := camera.last_prediction)
                and (expert := self.policy.loaded_experts.get(prediction.serving_key[1]))
            ]

    def get_status(self) -> EngineStatus:
        with self._lock:
            cameras = {name: camera.get_status() for name, camera in self._cameras.items()}
            predictions = filter(None, (camera.last_prediction for camera in cameras.values()))
            models = self.model_manager.get_status(prediction.serving_key[1] for prediction in predictions)
            frame_count = sum(camera.frame_count for camera in cameras.values())
            return EngineStatus(cameras, models, frame_count, self._switch_count, self._busy_s)

    def get_manifest(self) -> Manifest | None:
        return self.policy.manifest

    def list_loaded_experts(self) -> list[Expert]:
        """Return the loaded experts, most recently used first."""
        with self._lock:
            return list(reversed(self.policy.loaded_experts.values()))

    def list_sampled_embeddings(self) -> list[np.ndarray]:
        with self._lock:
            return list(self._embedding_reservoir.embeddings)

    def measure_accuracy(
        self, camera_name: str, serving_key: ServingKey, now_s: float
    ) -> tuple[Accuracy | None, float | None]:
        """Return the camera's accuracy for `serving_key`, and the age of that measurement in seconds."""
        with self._lock:
            return self._cameras[camera_name].sampler.measure_accuracy(serving_key, now_s)

    def collect_due_alarms(self, now_s: float) -> list[Alarm]:
        """Return the alarms to send at `now_s`, and schedule their next repetition."""
        with self._lock:
            return list(self.policy.iter_due_alarms(now_s))

    def reset_alarm_backoff(self) -> None:
        with self._lock:
            self.policy.reset_alarm_backoff()

    def handle_frame_request(self, request: FrameRequest) -> None:
        with self._lock:
            if not self._settings.privacy.never_upload and (camera := self._cameras.get(request.camera)):
                camera.sampler.handle_frame_request(request)

    def pop_ready_frames(self) -> list[tuple[FrameRequest, int, Domain, Image]]:
        with self._lock:
            return [frame for camera in self._cameras.values() for frame in camera.sampler.pop_ready_frames()]

    def handle_labels(self, labels: FrameLabels, now_s: float) -> None:
        with self._lock:
            for camera in self._cameras.values():
                camera.sampler.handle_labels(labels, now_s)

    def apply_desired_state(self, desired_state: DesiredState) -> None:
        credentials = self._identity.credentials
        previous_manifest = self.policy.manifest
        manifest = crypto.verify_manifest(
            desired_state.manifest, credentials.signing_keys, credentials.name, previous_manifest
        )
        self._state_store.save_record(desired_state)
        with self._lock:
            # A model may have failed only because memory was low, so each new manifest retries the rejected experts.
            if manifest != previous_manifest:
                self.policy.rejected_experts.clear()
            self.policy.manifest = manifest
            self._settings.apply_remote_settings(self._local_settings, manifest.settings)
            self.policy.cache_slots = self._settings.cache_slots

    def set_taxonomy(self, taxonomy: Taxonomy) -> None:
        if taxonomy.embedding_size != EMBEDDING_SIZE or not np.isfinite(get_whitening_matrix(taxonomy)).all():
            raise AcclimateError(
                f"refused a taxonomy with embedding size {taxonomy.embedding_size}: "
                f"expected size {EMBEDDING_SIZE} and a finite whitening matrix"
            )
        if taxonomy != (previous_taxonomy := self.policy.taxonomy):
            with self._lock:
                self.policy.set_taxonomy(taxonomy)
            has_new_structure = not previous_taxonomy or previous_taxonomy.get_structure() != taxonomy.get_structure()
            self._state_store.save_record_deferred(taxonomy, flush_now=has_new_structure)

    def handle_domain_assignment(self, assignment: DomainAssignment) -> None:
        with self._lock:
            is_resolved = self.policy.handle_domain_assignment(assignment)
        if is_resolved:
            outcome = (
                f"assigned domain {format_domain(assignment.domain)}" if assignment.domain else "assigned no domain"
            )
            self.decision_log.log_decision(f"{assignment.camera}: the hub {outcome}")
            self.save_references()

    def save_references(self) -> None:
        with self._lock:
            if not (taxonomy := self.policy.taxonomy):
                return
            references = StoredReferences(embedding_model_hash=taxonomy.probe, cameras=self.policy.get_references())
            snapshot = references.model_copy(deep=True)
        self._state_store.save_record(snapshot)

    def _apply_privacy_masks(self, camera_name: str, image: Image) -> Image:
        """Return a masked `image`. The local models use it too, so that they get the same pixels as the hub."""
        if masks := self._settings.privacy.masks.get(camera_name):
            image = image.copy()
            for box in np.multiply(masks, image.shape[1::-1] * 2):
                left, top = np.floor(box[:2]).astype(int)
                right, bottom = np.ceil(box[2:]).astype(int)
                image[top:bottom, left:right] = 0
        return image
