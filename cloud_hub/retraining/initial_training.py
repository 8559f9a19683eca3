"""The hub's side of `acclimate train`: trains a group's initial experts from uploaded frames."""

import logging
import secrets
import statistics
import threading
from collections import Counter
from dataclasses import dataclass, field

import cv2
import numpy as np

from acclimate.errors import AcclimateError
from acclimate.inference.embeddings import ILLUMINATION_BLOCK
from acclimate.tasks import get_task
from cloud_hub.labeling.service import LabelingService, sample_evenly
from cloud_hub.retraining.jobs import InitialModel
from cloud_hub.retraining.scheduler import compute_step_count
from cloud_hub.retraining.service import RetrainingService
from cloud_hub.settings import HubSettings
from cloud_hub.storage.frame_pool import FramePool, stack_embeddings
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import MODELS, ObjectStore
from cloud_hub.storage.tables import FrameRow, GroupRow
from cloud_hub.storage.taxonomy import create_empty_taxonomy
from cloud_hub.workers.base import Worker
from schemas.api import TrainingProgress, TrainingRequest, UploadBatch
from schemas.domain import INFRARED, ROOT, Domain, format_domain
from schemas.manifest import ModelSpec
from schemas.model_options import TrainingConfig

log = logging.getLogger(__name__)
MAX_CLUSTERS = 6
FRAMES_PER_CLUSTER = 30
CLUSTER_SAMPLE_SIZE = 8
MIN_BRANCH_FRACTION = 0.05
MIN_OBJECTS_PER_CLASS = 5
MAX_DEFAULT_STEPS = 20_000
INPUT_SIZE_MULTIPLE = 32


@dataclass
class TrainingUpload:
    """One run of `acclimate train`. `is_submitted` is set once the client has sent all frames."""

    group: str
    request: TrainingRequest
    initial_model: InitialModel | None
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    is_submitted: bool = False
    is_started: bool = False  # A thread has begun to process the upload.
    is_training: bool = False  # The training worker is running a job for the upload.
    progress: TrainingProgress = field(
        default_factory=lambda: TrainingProgress(stage="waiting for the training worker")
    )

    @property
    def is_pending(self) -> bool:
        return self.is_submitted and self.progress.experts is None and not self.progress.error


@dataclass
class InitialTrainingService:
    """Any thread may call its methods. `_lock` is never held during a worker job or an object store request."""

    settings: HubSettings
    pool: FramePool
    registry: ModelRegistry
    object_store: ObjectStore
    labeling: LabelingService
    retraining: RetrainingService
    training_worker: Worker
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _uploads: dict[str, TrainingUpload] = field(default_factory=dict)  # The latest upload of each group.

    @property
    def has_pending_upload(self) -> bool:
        """Whether a submitted upload is waiting for training or is being trained on."""
        with self._lock:
            return any(upload.is_pending for upload in self._uploads.values())

    def begin_upload(self, group: str, request: TrainingRequest) -> str:
        """Return the ID of a new upload, which replaces the previous upload of `group`."""
        get_task(request.task)  # Raises if the task is unknown.
        spec = self._validate_request(group, request)
        self._raise_if_training(group)
        initial_model = self.retraining.import_user_model(request, spec) if request.weights else None
        upload = TrainingUpload(group, request.model_copy(update={"weights": None}), initial_model)
        self.initialize_group(group, upload)
        return upload.id

    def initialize_group(self, group: str, new_upload: TrainingUpload | None = None) -> None:
        """Create `group`, or reset it if it has no expert yet, and make `new_upload` its latest upload.

        A reset discards the frames of earlier attempts, but not those of an upload that is still in progress.
        """
        group_row = None if self.registry.find_spec(group) else self._build_empty_group(group)
        stale_batch_ids: set[str] = set()
        with self._lock:
            if new_upload:
                self._raise_if_training(group)
                self._uploads[group] = new_upload
            if group_row and not self.registry.find_spec(group):
                self._raise_if_training(group)
                self.registry.save_group(group_row)
                stale_batch_ids = self.pool.list_batch_ids(group)
                if (upload := self._uploads.get(group)) and not upload.is_submitted:
                    stale_batch_ids.discard(upload.id)
        if stale_batch_ids:
            self.pool.remove_frames((FrameRow.group == group) & FrameRow.batch_id.in_(stale_batch_ids))

    def add_batch(self, group: str, upload_id: str, batch: UploadBatch) -> None:
        upload = self._get_upload(group, upload_id)
        self.pool.add_upload(self.registry.groups[group], upload.id, batch)

    def submit_upload(self, group: str, upload_id: str) -> None:
        with self._lock:
            self._get_upload(group, upload_id).is_submitted = True

    def get_progress(self, group: str, upload_id: str) -> TrainingProgress:
        upload = self._get_upload(group, upload_id)
        if upload.is_training and upload.is_pending:
            return TrainingProgress(stage=upload.progress.stage, share=self.training_worker.progress)
        return upload.progress

    def train_next_upload(self) -> bool:
        """Label, cluster and train on one submitted upload, and return whether there was one.

        `get_progress` then returns the experts or the error.
        """
        with self._lock:
            waiting_uploads = (
                upload for upload in self._uploads.values() if upload.is_submitted and not upload.is_started
            )
            if not (upload := next(waiting_uploads, None)):
                return False
            upload.is_started = True
        try:
            self._train_experts(upload)
        except BaseException as error:
            upload.progress = TrainingProgress(stage="failed", error=str(error) or "the hub is stopping")
            if not isinstance(error, AcclimateError):
                raise
            log.warning("initial training of the group %s failed: %s", upload.group, error)
        return True

    def _validate_request(self, group: str, request: TrainingRequest) -> ModelSpec | None:
        """Raise AcclimateError if `request` does not match the experts of `group`. Return their spec, if any."""
        spec = self.registry.find_spec(group)
        expert_rows = self.registry.get_current_experts(group).values()
        backbones = (row.training_config.backbone for row in expert_rows if row.training_config)
        if spec and (request.task != spec.task or not set(request.classes) <= set(spec.classes)):
            raise AcclimateError(
                f"the dataset does not match the group {group}, which has the task {spec.task} and the classes "
                f"{', '.join(spec.classes)}; pass a new --group"
            )
        if spec and request.recipe.backbone not in (None, *backbones):
            raise AcclimateError(
                f"the group {group} does not use the backbone {request.recipe.backbone}; pass a new --group"
            )
        return spec

    def _build_empty_group(self, group: str) -> GroupRow:
        embedding_model = self.object_store.put_object(MODELS, self.labeling.build_embedding_model())
        dimensions = tuple(dimension.name for dimension in self.settings.dimensions)
        taxonomy = create_empty_taxonomy(dimensions, embedding_model.sha256)
        return GroupRow(name=group, dimensions=dimensions, embedding_model=embedding_model, taxonomy=taxonomy)

    def _raise_if_training(self, group: str) -> None:
        if (upload := self._uploads.get(group)) and upload.is_pending:
            raise AcclimateError(f"the group {group} is already being trained")

    def _get_upload(self, group: str, upload_id: str) -> TrainingUpload:
        if not (upload := self._uploads.get(group)) or upload.id != upload_id:
            raise AcclimateError(
                "the upload no longer exists: the hub was restarted, or another `train` replaced it; run `train` again"
            )
        return upload

    def _train_experts(self, upload: TrainingUpload) -> None:
        group = upload.group
        request = upload.request
        user_model = upload.initial_model
        group_spec = self._validate_request(group, request)  # A push during the upload may have set the spec.
        if group_spec and user_model and user_model.spec.classes != group_spec.classes:
            raise AcclimateError(
                f"the model does not match the group {group}, to which an expert with the classes "
                f"{', '.join(group_spec.classes)} was pushed during the upload; run `train` again"
            )
        existing_spec = group_spec or (user_model.spec if user_model else None)
        upload_filter = (FrameRow.group == group) & (FrameRow.batch_id == upload.id)
        # Remove the frames of abandoned uploads, which were never assigned a domain.
        self.pool.remove_frames((FrameRow.group == group) & ~upload_filter & FrameRow.domain.is_(None))
        unlabeled_rows = self.pool.list_frames(upload_filter, FrameRow.source.is_(None))
        for index, row in enumerate(unlabeled_rows):
            upload.progress = TrainingProgress(stage="labeling with the teacher", share=index / len(unlabeled_rows))
            self.labeling.label_frames([row], request.task, existing_spec.classes if existing_spec else request.classes)
        if not (rows := self.pool.list_frames(upload_filter)):
            raise AcclimateError("no frames were uploaded")
        spec = existing_spec or _infer_spec(request, rows)
        frame_counts = self._assign_domains(upload, rows)
        min_branch_size = max(self.settings.training.min_frames, MIN_BRANCH_FRACTION * len(rows))
        branches = [
            domain
            for domain, frame_count in frame_counts.most_common()
            if domain and (frame_count >= min_branch_size or 2 * frame_count > len(rows))
        ]
        default_step_count = compute_step_count(self.settings.training, spec.task, len(rows))
        step_count = request.steps or min(default_step_count, MAX_DEFAULT_STEPS)
        # An expert trained on a single branch is registered for that branch. As the root expert, it would be
        # selected ahead of better experts.
        schedule = [(ROOT, 0)] if user_model else [(branches[0] if len(branches) == 1 else ROOT, step_count)]
        schedule += [(domain, max(1, step_count // 4)) for domain in branches if len(branches) > 1]
        initial_model = user_model or InitialModel(
            TrainingConfig(backbone=request.recipe.backbone or get_task(spec.task).DEFAULT_BACKBONE), spec
        )
        attempts = []
        for domain, domain_step_count in schedule:
            upload.progress = TrainingProgress(stage=f"training the {format_domain(domain)} expert")
            upload.is_training = True
            attempts.append(
                self.retraining.train_expert(group, domain, spec, domain_step_count, initial_model, is_curated=True)
            )
            if attempts[-1].outcome == "failed":
                raise AcclimateError(attempts[-1].detail)
        if user_model and len(branches) == 1:
            self.retraining.record_root_as_expert(group, branches[0])
        experts = tuple(attempt.expert for attempt in attempts if attempt.expert)
        if not experts:
            raise AcclimateError(f"the new expert did not outperform the current expert ({attempts[0].detail})")
        upload.progress = TrainingProgress(stage=upload.progress.stage, share=1, experts=experts)

    def _assign_domains(self, upload: TrainingUpload, rows: list[FrameRow]) -> Counter[Domain]:
        """Cluster `rows` by embedding, assign a domain to each cluster, and return the frame count of each domain.

        The labeler is too slow to classify thousands of frames individually. Only the first dimension is assigned,
        because a cluster has uniform lighting but mixes weather conditions and locations.
        """
        embeddings = stack_embeddings(rows)
        cluster_count = max(1, min(MAX_CLUSTERS, len(rows) // FRAMES_PER_CLUSTER))
        cv2.setRNGSeed(0)
        features = np.ascontiguousarray(embeddings[:, ILLUMINATION_BLOCK])
        criteria = cv2.TERM_CRITERIA_MAX_ITER, 30, 0
        cluster_indices = cv2.kmeans(features, cluster_count, np.empty(0), criteria, 3, cv2.KMEANS_PP_CENTERS)[1]
        frame_counts: Counter[Domain] = Counter()
        for cluster in range(cluster_count):
            upload.progress = TrainingProgress(stage="assigning domains", share=cluster / cluster_count)
            if members := [row for row, index in zip(rows, cluster_indices.ravel(), strict=True) if index == cluster]:
                sample = sample_evenly(members, CLUSTER_SAMPLE_SIZE)
                jpegs = [jpeg for row in sample if (jpeg := self.pool.load_jpeg(row))]
                is_infrared = self.labeling.is_infrared(upload.group, [row.is_grayscale for row in sample])
                domain = INFRARED if is_infrared else self.labeling.classify_domain(jpegs, frame_counts, depth=1)
                member_ids = (row.id for row in members)
                self.pool.update_frames(
                    member_ids, domain=domain, assigned_domain=domain, labeler=self.labeling.labeler_name
                )
                frame_counts[domain] += len(members)
        self.registry.refit_taxonomy(upload.group, self.pool.load_embeddings(upload.group))
        return frame_counts


def _infer_spec(request: TrainingRequest, rows: list[FrameRow]) -> ModelSpec:
    """Derive the spec from `rows`. The input has their median aspect ratio, and `request.size` as its longer side."""
    task = get_task(request.task)
    annotations = [row.annotation for row in rows if row.annotation]
    unknown_classes = [
        name for name in request.classes if not any(name in annotation.known for annotation in annotations)
    ]
    if unknown_classes:
        raise AcclimateError(f"the teacher has no class {unknown_classes[0]!r}; map one to it in hub.teacher.classes")
    object_counts = Counter(name for annotation in annotations for name in annotation.output.names)
    classes = request.classes or tuple(
        sorted(name for name, count in object_counts.items() if count >= MIN_OBJECTS_PER_CLASS)
    )
    if len(object_counts.keys() & classes) < task.MIN_CLASSES:
        raise AcclimateError(
            f"the frames have too few labels for training; labeled classes: {', '.join(object_counts) or 'none'}"
        )
    aspect_ratio = statistics.median(row.width / row.height for row in rows)
    longer_side = request.size or task.DEFAULT_SIZE
    width, height = (
        max(2, round(longer_side * min(1, ratio) / INPUT_SIZE_MULTIPLE)) * INPUT_SIZE_MULTIPLE
        for ratio in (aspect_ratio, 1 / aspect_ratio)
    )
    return ModelSpec(task=request.task, classes=classes, width=width, height=height)
