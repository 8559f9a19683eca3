"""Merges the detections of two models."""

import numpy as np

from acclimate.tasks import detect
from schemas.outputs import Detections

FUSION_IOU = 0.5


def fuse_detections(primary: Detections, secondary: Detections, keeps_unmatched: bool) -> Detections:
    """Merge each box of `secondary` into an overlapping box of `primary` of the same class.

    A merged box is the score-weighted mean, and its score is the noisy OR of both. The other boxes of `secondary` are
    appended if `keeps_unmatched` is set.
    """
    boxes, new_boxes = map(detect.get_box_array, (primary, secondary))
    scores = np.array(primary.scores, float)
    is_same_class = np.array(secondary.names, str)[:, None] == np.array(primary.names, str)
    ious = detect.compute_iou_matrix(new_boxes, boxes) * is_same_class
    unmatched_indices = []
    for index in np.argsort(-np.array(secondary.scores), kind="stable").tolist():
        if len(boxes) and ious[index, match := ious[index].argmax()] >= FUSION_IOU:
            new_score = secondary.scores[index]
            boxes[match] += (new_boxes[index] - boxes[match]) * new_score / (new_score + scores[match] + 1e-9)
            scores[match] = 1 - (1 - scores[match]) * (1 - new_score)
            ious[:, match] = 0
        elif keeps_unmatched:
            unmatched_indices.append(index)
    merged = Detections(boxes=boxes.round(1).tolist(), scores=scores.round(3).tolist(), names=primary.names)
    return concatenate_detections(merged, detect.select_detections(secondary, unmatched_indices))


def concatenate_detections(first: Detections, second: Detections) -> Detections:
    return Detections(
        boxes=first.boxes + second.boxes, scores=first.scores + second.scores, names=first.names + second.names
    )


def scale_scores(detections: Detections, factor: float, exponent: float = 1) -> Detections:
    """Return `detections` with each score s replaced by `factor * s ** exponent`."""
    return detections.model_copy(update={"scores": [round(factor * s**exponent, 3) for s in detections.scores]})
