"""Combines the predictions of a fitted teacher's components, and selects the components of each class by score."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from acclimate.inference.box_fusion import fuse_detections, scale_scores
from acclimate.tasks import Task, detect, get_task
from schemas.outputs import Annotation, Classification, Detections, Output
from schemas.teachers import TeacherClass, TeacherComponent, list_known_classes

Predictions = Mapping[TeacherComponent, Output]
Components = tuple[TeacherComponent, ...]

PRETRAINED_CALIBRATION = 0.6, 3  # The factor and the exponent for DETR's scores, which are far above its precision.
PRETRAINED_MIN_SCORE = 0.4
DEFAULT_MIN_SCORE = 0.4
CANDIDATE_MIN_SCORES = np.arange(0.25, 0.65, 0.05).round(2)
MIN_OBJECT_COUNT = 10  # With fewer held-out objects, a class gets the default components and minimum score.
MIN_CLASS_SCORE = 0.05
HEAD_ONLY: Components = ("head",)
FUSED: Components = "head", "pretrained"
# The pretrained model takes twice as long as the rest, so it runs only if it gains MIN_PRETRAINED_GAIN on some class.
# It is then used for each class on which it gains MIN_CLASS_GAIN.
MIN_PRETRAINED_GAIN = 0.04
MIN_CLASS_GAIN = 0.02


@dataclass(frozen=True)
class EvaluatedView:
    """A held-out frame's labels, and each component's prediction on the frame or on a copy with degraded lighting."""

    ground_truth: Annotation
    predictions: Predictions
    expert_output: Output
    is_degraded: bool


def combine_predictions(predictions: Predictions, components_by_class: Mapping[str, Components]) -> Output:
    """Fuse detections class by class. For the other tasks, the head is the only component."""
    if not isinstance(head_output := predictions["head"], Detections):
        return head_output
    head_labels, pretrained_labels = (
        _select_component_classes(predictions.get(component), component, components_by_class) for component in FUSED
    )
    output = fuse_detections(head_labels, scale_scores(pretrained_labels, *PRETRAINED_CALIBRATION), True)
    return detect.select_detections(output, np.argsort(output.scores)[::-1][: detect.LIST_MAX_DETECTIONS].tolist())


def _select_component_classes(
    output: Output | None, component: TeacherComponent, components_by_class: Mapping[str, Components]
) -> Detections:
    classes = [name for name, components in components_by_class.items() if component in components]
    return detect.filter_output(output, 0, classes) if isinstance(output, Detections) and classes else Detections()


def build_annotation(task: Task, output: Output, classes: Mapping[str, TeacherClass], source: str) -> Annotation:
    """Split a combined prediction into the confident labels and the soft labels."""
    known_classes = list_known_classes(classes)
    if isinstance(output, Classification):
        is_confident = output.names[0] in known_classes and output.scores[0] >= classes[output.names[0]].min_score
        labels = Classification(names=output.names[:is_confident], scores=output.scores[:is_confident])
        soft_labels = task.filter_output(output, 0, known_classes)
        return Annotation(output=labels, known=known_classes, source=source, soft_labels=soft_labels)
    output = task.filter_output(output, detect.MIN_SOFT_SCORE, known_classes)
    if not isinstance(output, Detections):
        return Annotation(output=output, known=known_classes, source=source)
    is_label = [score >= classes[name].min_score for score, name in zip(output.scores, output.names, strict=True)]
    confident_output = detect.select_detections(output, np.flatnonzero(is_label).tolist())
    return Annotation(output=confident_output, known=known_classes, source=source, soft_labels=output)


def select_components(
    views: Sequence[EvaluatedView], classes: Sequence[str], pretrained_classes: Collection[str]
) -> dict[str, tuple[Components, float]]:
    """Return the components and the minimum score of each of a detector's `classes` that the teacher can label."""
    options: list[Components] = [HEAD_ONLY, FUSED, ("pretrained",)] if pretrained_classes else [HEAD_ONLY]
    stats_by_option = {
        option: [
            get_task("detect").compute_frame_stats(
                combine_predictions(view.predictions, dict.fromkeys(classes, option)), view.ground_truth
            )
            for view in views
        ]
        for option in options
    }
    scores = {option: Counter(detect.compute_score(stats).class_scores) for option, stats in stats_by_option.items()}
    object_counts = Counter(name for view in views for name in view.ground_truth.output.names)
    best_options = {
        name: max((scores[option][name] - scores[HEAD_ONLY][name], option) for option in options[1:])
        for name in pretrained_classes
        if object_counts[name] >= MIN_OBJECT_COUNT
    }
    selected_options = dict.fromkeys(classes, HEAD_ONLY)
    if any(gain >= MIN_PRETRAINED_GAIN for gain, _ in best_options.values()):
        selected_options |= dict.fromkeys(pretrained_classes, FUSED)
        for name, (gain, option) in best_options.items():
            selected_options[name] = option if gain > MIN_CLASS_GAIN else HEAD_ONLY
    return {
        name: (option, _select_min_score([stats[name] for stats in stats_by_option[option] if name in stats]))
        for name, option in selected_options.items()
        if scores[option][name] >= MIN_CLASS_SCORE
    }


def _select_min_score(class_stats: Sequence[tuple[np.ndarray, np.ndarray, int]]) -> float:
    """Return the minimum score with the highest F1."""
    score_arrays, flag_arrays, object_counts = zip(*class_stats, strict=True)
    if (object_count := sum(object_counts)) < MIN_OBJECT_COUNT:
        return DEFAULT_MIN_SCORE
    is_selected = np.concatenate(score_arrays) >= CANDIDATE_MIN_SCORES[:, None]
    f1_scores = 2 * (is_selected & np.concatenate(flag_arrays)).sum(1) / (is_selected.sum(1) + object_count)
    return float(CANDIDATE_MIN_SCORES[f1_scores.argmax()])
