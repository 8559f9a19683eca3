"""Fits a teacher: computes the features of the labeled frames, trains the head, and measures each class."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from acclimate.errors import AcclimateError
from acclimate.media.images import Image, decode_image
from acclimate.media.photometry import augment_lighting, degrade_lighting
from acclimate.tasks import get_task, measure_accuracy
from acclimate.training.loop import optimize_network, serialize_weights
from acclimate.training.task_registry import get_task_module
from cloud_hub.labeling.fitted import combination
from cloud_hub.labeling.fitted.backbone import load_backbone, select_backbone
from cloud_hub.labeling.fitted.combination import EvaluatedView, Predictions
from cloud_hub.labeling.fitted.heads import build_head
from cloud_hub.labeling.fitted.plan import FitPlan, PlannedFrame
from cloud_hub.labeling.pretrained_teachers import load_pretrained_teacher
from cloud_hub.storage.model_loader import load_predictor
from cloud_hub.storage.object_store import CHECKPOINTS, get_frames_directory
from cloud_hub.workers.base import report_progress
from schemas.outputs import USER_SOURCE, Annotation, Output, get_label_source
from schemas.teachers import FittedTeacher, TeacherClass, TeacherComponent

SLICE_DURATION_S = 10
BATCH_SIZE = 8
EXPERT_SOURCE = "the expert"


@dataclass(frozen=True)
class _View:
    """One version of a frame. `variant` numbers a frame's training views. A held-out view is degraded if it is 1."""

    frame: PlannedFrame
    is_held_out: bool
    variant: int


@dataclass(frozen=True)
class _HeldOutData:
    """A held-out view's labels, the head's input, the pretrained teacher's prediction and the expert's."""

    ground_truth: Annotation
    input_image: Image
    frame_shape: tuple[int, ...]
    predictions: Predictions
    expert_output: Output


class _CachedView(NamedTuple):
    tokens: np.ndarray
    view_data: Any  # A _HeldOutData, or for a training view the result of `Head.make_view`.


@lru_cache(maxsize=1)
def _get_view_cache(context: str) -> dict[bytes, _CachedView | None]:
    """Return the views of the latest fit, so that a refit computes only new ones. None marks a deleted frame."""
    return {}


class TeacherFit:
    def __init__(self, plan: FitPlan) -> None:
        self._plan = plan
        self._task = get_task(plan.spec.task)
        self._backbone_name = plan.settings.backbone or select_backbone()
        self._backbone = load_backbone(self._backbone_name)
        torch.manual_seed(0)
        self._head = build_head(plan.spec, self._backbone.channel_count)
        self._expert = load_predictor(plan.object_store, plan.expert)
        self._pretrained = load_pretrained_teacher(plan.spec.task, plan.settings) if plan.pretrained_classes else None
        annotations = [frame.annotation for frame in plan.held_out_frames if frame.annotation]
        self._label_source = get_label_source(annotations) if annotations else EXPERT_SOURCE
        training_views = [
            _View(frame, False, index // len(plan.training_frames))
            for index, frame in enumerate(islice(cycle(plan.training_frames), plan.view_count))
        ]
        # A model's labels are no reference for the unchanged frames, so then only degraded views are evidence.
        degraded_frames = plan.held_out_frames[:: 2 if self._label_source == USER_SOURCE else 1]
        held_out_views = [_View(frame, True, 1) for frame in degraded_frames]
        held_out_views += [_View(frame, True, 0) for frame in plan.held_out_frames if self._label_source == USER_SOURCE]
        self._views = {self._compute_key(view): view for view in (*training_views, *held_out_views)}
        self._cache = _get_view_cache(f"{plan.group}{self._backbone_name}{plan.spec!r}{plan.settings!r}")
        for key in self._cache.keys() - self._views:
            del self._cache[key]

    def compute_missing_views(self) -> float:
        """Compute uncached views for about SLICE_DURATION_S, and return the cached fraction of all views."""
        deadline_s = time.monotonic() + SLICE_DURATION_S
        missing_keys = iter([key for key in self._views if key not in self._cache])
        while time.monotonic() < deadline_s and (keys := list(islice(missing_keys, BATCH_SIZE))):
            prepared_views = {key: prepared for key in keys if (prepared := self._prepare_view(key))}
            inputs = [input_image for input_image, _ in prepared_views.values()]
            features = dict(zip(prepared_views, self._backbone.extract_features(inputs), strict=True)) if inputs else {}
            for key in keys:
                self._cache[key] = _CachedView(features[key], prepared_views[key][1]) if key in features else None
            report_progress(0)  # This also updates the worker's share of the cores.
        return len(self._cache) / len(self._views)

    def finish_fit(self) -> FittedTeacher:
        """Train, measure and store the head. All views must be cached."""
        plan = self._plan
        self._train_head()
        views = [
            self._evaluate_view(*cached, is_degraded=bool(view.variant))
            for key, view in self._views.items()
            if view.is_held_out and (cached := self._cache[key])
        ]
        options = self._select_components(views)
        components_by_class = {name: components for name, (components, _) in options.items()}
        scored_views = [view for view in views if not view.is_degraded] or views
        teacher_stats, expert_stats = (
            [self._task.compute_frame_stats(predict(view), view.ground_truth) for view in scored_views]
            for predict in (
                lambda view: combination.combine_predictions(view.predictions, components_by_class),
                lambda view: view.expert_output,
            )
        )
        teacher_score, expert_score = map(self._task.compute_score, (teacher_stats, expert_stats))
        if self._label_source == EXPERT_SOURCE and teacher_score.overall <= expert_score.overall:
            options = {}  # A copy of the expert that is no more robust than the expert has nothing to teach it.
        classes = {}
        for name in plan.spec.classes:
            components, min_score = options.get(name, ((), combination.DEFAULT_MIN_SCORE))
            classes[name] = TeacherClass(
                components=components,
                min_score=min_score if plan.settings.min_score is None else plan.settings.min_score,
                score=teacher_score.class_scores.get(name),
                expert_score=expert_score.class_scores.get(name),
            )
        return FittedTeacher(
            version=plan.version,
            created=time.time(),
            domain=plan.domain,
            backbone=self._backbone_name,
            spec=plan.spec,
            checkpoint=plan.object_store.put_object(CHECKPOINTS, serialize_weights(self._head)).sha256,
            classes=classes,
            validation=measure_accuracy(self._task, teacher_stats, self._label_source, time.time()),
            expert_validation=measure_accuracy(self._task, expert_stats, self._label_source, time.time()),
            frames=len(plan.training_frames),
            label_digest=plan.label_digest,
        )

    def _compute_key(self, view: _View) -> bytes:
        annotation = view.frame.annotation
        expert_hash = self._plan.expert.graph.sha256 if view.is_held_out or not annotation else None
        fields = view.frame.sha256, view.is_held_out, view.variant, annotation and annotation.model_dump_json()
        return hashlib.sha256(repr((*fields, expert_hash)).encode()).digest()

    def _prepare_view(self, key: bytes) -> tuple[Image, Any] | None:
        """Return a view's backbone input and its `view_data`, or None for a deleted frame."""
        plan = self._plan
        view = self._views[key]
        if not (jpeg := plan.object_store.find_object(get_frames_directory(plan.group), view.frame.sha256)):
            return None
        image = decode_image(jpeg)
        classes = plan.spec.classes
        annotation = view.frame.annotation or Annotation(
            output=self._task.select_confident(self._expert(image)), known=classes, source=EXPERT_SOURCE
        )
        rng = np.random.default_rng(list(key))
        if not view.is_held_out:
            input_image, view_data = self._head.make_view(image, annotation, rng)
            return augment_lighting(input_image, image, rng), view_data
        image = degrade_lighting(image, rng) if view.variant else image
        predictions: dict[TeacherComponent, Output] = {}
        if self._pretrained:
            predictions["pretrained"] = self._pretrained.label_image(
                image, classes, combination.PRETRAINED_MIN_SCORE
            ).output
        input_image = self._task.prepare_image(image, plan.spec)
        return input_image, _HeldOutData(annotation, input_image, image.shape, predictions, self._expert(image))

    def _train_head(self) -> None:
        head = self._head
        views = [cached for key, view in self._views.items() if not view.is_held_out and (cached := self._cache[key])]
        if not views:
            raise AcclimateError("no labeled frames remain in the pool")
        rng = np.random.default_rng(0)

        def sample_examples(_: int) -> list[tuple[np.ndarray, ...]]:
            batch = (views[index] for index in rng.integers(len(views), size=head.batch_size))
            return [head.make_example(*view, rng) for view in batch]

        compute_loss = get_task_module(head.spec).compute_loss
        optimize_network(
            head,
            sample_examples,
            compute_loss,
            self._plan.step_count,
            head.learning_rate,
            report_progress,
            head.input_count,
        )

    def _evaluate_view(self, tokens: np.ndarray, data: _HeldOutData, is_degraded: bool) -> EvaluatedView:
        head_output = self._head.predict_output(tokens, data.input_image, data.frame_shape)
        return EvaluatedView(
            data.ground_truth, {"head": head_output, **data.predictions}, data.expert_output, is_degraded
        )

    def _select_components(self, views: Sequence[EvaluatedView]) -> dict[str, tuple[combination.Components, float]]:
        plan = self._plan
        if plan.spec.task == "detect":
            return combination.select_components(views, plan.spec.classes, plan.pretrained_classes)
        labeled_classes = {
            name
            for frame in plan.training_frames
            for name in (frame.annotation.output.names if frame.annotation else plan.spec.classes)
        }
        return dict.fromkeys(labeled_classes, (("head",), combination.DEFAULT_MIN_SCORE))
