"""Improves a teacher's labels with an expert's predictions. The gate must use the teacher's labels unchanged."""

from collections.abc import Callable, Sequence
from functools import cache

from acclimate.inference.box_fusion import concatenate_detections, fuse_detections, scale_scores
from acclimate.inference.gate import LabeledJpegs, Model
from acclimate.media.images import decode_image
from acclimate.tasks import detect
from schemas.outputs import USER_SOURCE, Annotation, Classification, Detections, Output

EXPERT_SCORE_FACTOR = 0.6
EXPERT_CLASS_WEIGHT = 1 / 3
JpegModel = Callable[[bytes], Output]


def cache_predictions(model: Model) -> JpegModel:
    """Return a function that runs `model` on a JPEG, and at most once for each."""
    return cache(lambda jpeg: model(decode_image(jpeg)))


def refine_labels(labeled_jpegs: LabeledJpegs, expert: JpegModel) -> LabeledJpegs:
    """Combine each frame's soft labels with the prediction of `expert`.

    The errors of an expert that was trained on the user's labels differ from the teacher's, so their agreement is more
    reliable than either. The expert adds no box or class, because in a new domain most of its own may be false.
    """

    def refine_annotation(jpeg: bytes, annotation: Annotation) -> Annotation:
        if not annotation.soft_labels:
            return annotation
        return annotation.model_copy(update={"soft_labels": _combine_outputs(annotation.soft_labels, expert(jpeg))})

    return [(jpeg, refine_annotation(jpeg, annotation)) for jpeg, annotation in labeled_jpegs]


def _combine_outputs(soft_labels: Output, prediction: Output) -> Output:
    """Average class probabilities, or raise the weight and correct the box of each object that both outputs have."""
    if isinstance(soft_labels, Classification) and isinstance(prediction, Classification):
        expert_scores = dict(zip(prediction.names, prediction.scores, strict=True))
        scores = {
            name: score + EXPERT_CLASS_WEIGHT * (expert_scores.get(name, 0) - score)
            for name, score in zip(soft_labels.names, soft_labels.scores, strict=True)
        }
        names = sorted(scores, key=scores.__getitem__, reverse=True)
        return Classification(names=names, scores=[scores[name] for name in names])
    if isinstance(soft_labels, Detections) and isinstance(prediction, Detections):
        return fuse_detections(soft_labels, scale_scores(prediction, EXPERT_SCORE_FACTOR), False)
    return soft_labels


def complete_labels(labeled_jpegs: LabeledJpegs, incumbent: JpegModel, classes: Sequence[str]) -> LabeledJpegs:
    """Label each class that a teacher left out with the detections of `incumbent`, so that training preserves them.

    Without any label, nothing constrains such a class in a new domain, and it drifts toward false detections.
    """
    return [(jpeg, _complete_annotation(jpeg, annotation, incumbent, classes)) for jpeg, annotation in labeled_jpegs]


def _complete_annotation(
    jpeg: bytes, annotation: Annotation, incumbent: JpegModel, classes: Sequence[str]
) -> Annotation:
    missing_classes = set(classes).difference(annotation.known)
    if not missing_classes or annotation.source == USER_SOURCE or not isinstance(annotation.output, Detections):
        return annotation
    prediction = incumbent(jpeg)
    assert isinstance(prediction, Detections) and isinstance(annotation.soft_labels, Detections | None)
    soft_additions = detect.filter_output(prediction, detect.MIN_SOFT_SCORE, missing_classes)
    soft_labels = annotation.soft_labels or annotation.output.model_copy(
        update={"scores": [1.0] * len(annotation.output.scores)}
    )
    return Annotation(
        output=concatenate_detections(annotation.output, detect.select_confident(soft_additions)),
        known=tuple(classes),
        source=annotation.source,
        soft_labels=concatenate_detections(soft_labels, soft_additions),
    )
