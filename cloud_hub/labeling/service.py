"""Assigns domains and labels to frames by means of the labeling worker, and stores the results."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from sqlalchemy import ColumnElement

from acclimate.errors import AcclimateError, StoreUnavailableError
from acclimate.inference.embeddings import refine_domain
from acclimate.tasks import get_task
from cloud_hub.ingest.frame_requests import PendingBatch
from cloud_hub.labeling import jobs
from cloud_hub.settings import HubSettings
from cloud_hub.storage.frame_pool import FrameBatch, FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import ObjectStore
from cloud_hub.storage.tables import FrameRow
from cloud_hub.storage.taxonomy import is_outdated
from cloud_hub.workers.base import Worker
from schemas.domain import INFRARED, ROOT, Domain, is_ancestor, is_unnamed
from schemas.manifest import ModelSpec
from schemas.messages import FrameLabels
from schemas.outputs import USER_SOURCE, Annotation
from schemas.teachers import FittedTeacher

log = logging.getLogger(__name__)
DOMAIN_SAMPLE_SIZE = 4  # The labeler classifies this many frames of a batch.
CONGESTED_SAMPLE_SIZE = 2  # The sample size while the alarm queue is congested.
TEACHER_RETRY_INTERVAL_S = 60
MAX_LABEL_ATTEMPTS = 3
MAX_BATCH_SIZE = 32
MAX_BATCH_DURATION_S = 3  # An alarm waits for the running batch, so the batch size adapts to this duration.
ItemT = TypeVar("ItemT")


def sample_evenly(items: Sequence[ItemT], count: int) -> list[ItemT]:
    """Return up to `count` items, evenly spaced from the first to the last."""
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, count).round().astype(int))]


class LabelingService:
    def __init__(
        self, settings: HubSettings, pool: FramePool, registry: ModelRegistry, object_store: ObjectStore, worker: Worker
    ) -> None:
        # By group, the classes that the pretrained teacher can label.
        self.pretrained_classes: dict[str, tuple[str, ...]] = {}
        self.labeler_name = settings.labeller.model[-200:]
        self._settings = settings
        self._worker = worker
        self._pool = pool
        self._registry = registry
        self._object_store = object_store
        self._batch_size = 1
        self._fitted_teachers: dict[str, FittedTeacher] = {}  # By group, the latest one that was loaded.
        self._teacher_retry_times_s: dict[tuple[str, str], float] = {}  # By group and type of teacher.
        self._failure_counts: Counter[int] = Counter()  # By frame ID.
        self._skipped_frame_ids: set[int] = set()  # The labeled frames on which the teacher keeps failing.
        dimension_names = tuple(dimension.name for dimension in settings.dimensions)
        for group in registry.groups.values():
            if group.spec and dimension_names[: len(group.dimensions)] != group.dimensions:
                raise AcclimateError(
                    f"invalid hub.dimensions: the group {group.name} was created with {', '.join(group.dimensions)}; "
                    "new dimensions can only be appended"
                )

    def warm_up(self) -> None:
        """Load the labeler, so that an invalid model name fails at startup and the first alarm is not delayed."""
        self._worker.run(jobs.load_labeler, self._settings.labeller)

    def load_teachers(self) -> None:
        """Load each new pretrained and fitted teacher. One that fails to load does not stop other labeling."""
        for name, group in self._registry.groups.items():
            if group.spec and name not in self.pretrained_classes:
                self._try_loading((name, "pretrained"), partial(self._load_pretrained_teacher, name, group.spec))
            if group.teacher and group.teacher != self._fitted_teachers.get(name):
                self._try_loading((name, "fitted"), partial(self._load_fitted_teacher, name, group.teacher))

    def _try_loading(self, key: tuple[str, str], load_teacher: Callable[[], None]) -> None:
        if time.monotonic() >= self._teacher_retry_times_s.get(key, 0):
            try:
                load_teacher()
            except AcclimateError as error:
                log.warning("%s", error)
                self._teacher_retry_times_s[key] = time.monotonic() + TEACHER_RETRY_INTERVAL_S

    def _load_pretrained_teacher(self, group: str, spec: ModelSpec) -> None:
        classes = self._worker.run(jobs.list_pretrained_classes, self._settings.teacher, spec.task, spec.classes)
        usable_classes = classes if len(classes) >= get_task(spec.task).MIN_CLASSES else ()
        self.pretrained_classes = self.pretrained_classes | {group: usable_classes}
        if not usable_classes and self._settings.teacher.get_model(spec.task):
            log.warning("the group %s cannot adapt: hub.teacher.%s has none of its classes", group, spec.task)

    def _load_fitted_teacher(self, group: str, teacher: FittedTeacher) -> None:
        if self._is_usable(teacher):
            self._worker.run(jobs.load_fitted_teacher, self._settings.teacher, self._object_store, teacher)
        self._fitted_teachers = self._fitted_teachers | {group: teacher}

    def _is_usable(self, teacher: FittedTeacher) -> bool:
        return bool(teacher.known_classes) and not self._settings.teacher.get_model(teacher.spec.task)

    def is_pretrained_teacher_resolved(self, group: str) -> bool:
        """Return whether the pretrained teacher of `group` has either been loaded or failed to load."""
        return group in self.pretrained_classes or (group, "pretrained") in self._teacher_retry_times_s

    def find_fitted_teacher(self, group: str) -> FittedTeacher | None:
        """Return the loaded fitted teacher of `group`, unless it labels no class or another one is configured."""
        teacher = self._fitted_teachers.get(group)
        return teacher if teacher and self._is_usable(teacher) else None

    def get_teacher_classes(self, group: str) -> tuple[str, ...] | None:
        """Return the classes that the teacher of `group` can label, or None if it is not loaded yet."""
        teacher = self.find_fitted_teacher(group)
        return teacher.known_classes if teacher else self.pretrained_classes.get(group)

    @property
    def groups_with_teacher(self) -> list[str]:
        return [group for group in self._registry.groups if self.get_teacher_classes(group)]

    def count_unlabeled_frames(self, excluded_groups: Collection[str]) -> int:
        return self._pool.count_frames(self._build_unlabeled_filter(excluded_groups))

    def _build_unlabeled_filter(self, excluded_groups: Collection[str]) -> ColumnElement[bool]:
        """Return the SQL condition for device frames that are waiting for the teacher."""
        groups = [group for group in self.groups_with_teacher if group not in excluded_groups]
        return FrameRow.source.is_(None) & FrameRow.device.is_not(None) & FrameRow.group.in_(groups)

    def build_embedding_model(self) -> bytes:
        return self._worker.run(jobs.build_embedding_model)

    def classify_domain(
        self, jpegs: Sequence[bytes], existing_domains: Iterable[Domain], depth: int | None = None
    ) -> Domain:
        """Run the labeler on `jpegs` for the first `depth` dimensions, or for all if `depth` is None."""
        dimensions = self._settings.dimensions[:depth]
        named_domains = {domain for domain in existing_domains if not is_unnamed(domain)}
        return self._worker.run(jobs.classify_domain, self._settings.labeller, jpegs, dimensions, named_domains)

    def is_infrared(self, group: str, grayscale_flags: Sequence[bool]) -> bool:
        """Return whether all `grayscale_flags` are set although `group` has color frames.

        In a group with only monochrome cameras the flags carry no information, so the labeler decides as usual.
        """
        color_filter = (FrameRow.group == group) & ~FrameRow.is_grayscale
        return any(grayscale_flags) and all(grayscale_flags) and bool(self._pool.list_frames(color_filter, limit=1))

    def run_teacher(self, group: str, jpegs: Sequence[bytes], task: str, classes: Sequence[str]) -> list[Annotation]:
        """Label `jpegs` with the fitted teacher of `group`, or else with the pretrained teacher."""
        if not (teacher := self.find_fitted_teacher(group)):
            return self.run_pretrained_teacher(jpegs, task, classes)
        settings = self._settings.teacher
        return self._worker.run(jobs.label_with_fitted_teacher, settings, self._object_store, teacher, jpegs)

    def run_pretrained_teacher(self, jpegs: Sequence[bytes], task: str, classes: Sequence[str]) -> list[Annotation]:
        return self._worker.run(jobs.label_with_pretrained_teacher, self._settings.teacher, task, classes, jpegs)

    def label_frames(
        self, frames: Sequence[FrameRow], task: str, classes: Sequence[str]
    ) -> list[tuple[FrameRow, Annotation]]:
        """Label `frames`, which belong to one group, and store the annotations. Skip a frame without a JPEG."""
        jpegs = {frame: jpeg for frame in frames if (jpeg := self._pool.load_jpeg(frame))}
        annotations = self.run_teacher(frames[0].group, list(jpegs.values()), task, classes) if jpegs else []
        labeled_frames = list(zip(jpegs, annotations, strict=True))
        for frame, annotation in labeled_frames:
            self._pool.set_annotation(frame, annotation)
        return labeled_frames

    def assign_domain(self, batch: PendingBatch, is_congested: bool) -> Domain:
        """Classify `batch`, add it to the pool and return its domain. A repeated call adds no frame twice."""
        frame_counts = self._pool.count_frames_by_assigned_domain(batch.group)
        taxonomy = self._registry.groups[batch.group].taxonomy
        usable_frames = [frame for _, frame in sorted(batch.frames.items()) if not frame.is_blank]
        existing_domains = [*frame_counts, *(node.domain for node in (taxonomy.nodes if taxonomy else ()))]
        if batch.assigned_domain is not None:
            domain = batch.assigned_domain
        elif self.is_infrared(batch.group, [frame.is_grayscale for frame in usable_frames]):
            domain = INFRARED
        elif usable_frames:
            sample = sample_evenly(usable_frames, CONGESTED_SAMPLE_SIZE if is_congested else DOMAIN_SAMPLE_SIZE)
            domain = self.classify_domain([frame.jpeg for frame in sample], existing_domains)
            if taxonomy:
                domain = refine_domain(taxonomy, np.mean([frame.embedding for frame in usable_frames], 0), domain)
        else:
            domain = ROOT
        batch.assigned_domain = domain
        # Where the labeler is less specific than the camera or abstains, the frames train the expert that served them.
        confirms_report = is_ancestor(domain, batch.reported_domain) and batch.reported_domain in frame_counts
        self._pool.add_batch(
            FrameBatch(batch.request.id, batch.group, batch.device, batch.frames),
            domain,
            batch.reported_domain if confirms_report else domain,
            self.labeler_name,
        )
        if usable_frames and is_outdated(taxonomy, self._pool.count_frames_by_assigned_domain(batch.group)):
            self._registry.refit_taxonomy(batch.group, self._pool.load_embeddings(batch.group))
        return domain

    def label_next_frames(self, excluded_groups: Collection[str]) -> list[tuple[str, FrameLabels]]:
        """Label a batch of the oldest unlabeled frames. Return each frame's device and labels."""
        frames = self._pool.list_frames(self._build_unlabeled_filter(excluded_groups), limit=self._batch_size)
        return [
            (str(frame.device), FrameLabels(request=frame.batch_id, index=frame.batch_index, annotation=annotation))
            for frame, annotation in self._label_batch(frames)
        ]

    def relabel_next_frames(self) -> bool:
        """Relabel a batch of the device frames that an earlier teacher labeled. Return whether there were any."""
        for group in self._registry.groups:
            if teacher := self.find_fitted_teacher(group):
                is_outdated_label = FrameRow.source.not_in([USER_SOURCE, teacher.name]) & FrameRow.device.is_not(None)
                is_eligible = (FrameRow.group == group) & FrameRow.id.not_in(self._skipped_frame_ids)
                frames = self._pool.list_frames(is_eligible, is_outdated_label, limit=self._batch_size)
                if self._label_batch(frames):
                    return True
        return False

    def _label_batch(self, frames: Sequence[FrameRow]) -> list[tuple[FrameRow, Annotation]]:
        """Label those of `frames` that are in the first one's group, and adapt the batch size to the time taken."""
        if not (frames := [frame for frame in frames if frame.group == frames[0].group]):
            return []
        spec = self._registry.get_spec(frames[0].group)
        start_s = time.monotonic()
        try:
            labeled_frames = self.label_frames(frames, spec.task, spec.classes)
        except StoreUnavailableError:
            raise
        except AcclimateError:
            self._batch_size = 1
            frame = frames[0]
            self._failure_counts = Counter({frame.id: self._failure_counts[frame.id] + (len(frames) == 1)})
            # A frame on which the teacher keeps failing must not block the queue. It keeps its labels if it has any.
            if self._failure_counts[frame.id] >= MAX_LABEL_ATTEMPTS:
                if frame.source:
                    self._skipped_frame_ids.add(frame.id)
                else:
                    self._pool.remove_frames(FrameRow.id == frame.id)
            raise
        affordable_count = MAX_BATCH_DURATION_S * len(frames) / (time.monotonic() - start_s)
        self._batch_size = min(2 ** max(0, int(math.log2(affordable_count))), MAX_BATCH_SIZE)
        return labeled_frames
