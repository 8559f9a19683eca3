"""Object detection: letterboxing, decoding of grid and box-list outputs, and average precision at an IoU of 0.5."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import cv2
import numpy as np

from acclimate.media import images
from acclimate.media.images import Image
from acclimate.tasks.score import Score
from schemas.manifest import ModelSpec
from schemas.outputs import CONFIDENT_SCORE, Annotation, Detections, Output

METRIC = "mAP50"
DEFAULT_SIZE = 640
DEFAULT_BACKBONE = "mobilenetv3_large_100.ra_in1k"
MIN_CLASSES = 1
PADDING_VALUE = 114
GRID_MIN_SCORE = 0.03
GRID_MAX_CANDIDATES = 600
GRID_MAX_DETECTIONS = 100
LIST_MIN_SCORE = 0.001
LIST_MAX_CANDIDATES = 3000
LIST_MAX_DETECTIONS = 300
SCORE_ROUNDING_ERROR = 0.0005
MIN_SOFT_SCORE = 0.15
NMS_IOU = 0.45
MATCH_IOU = 0.5
RECALL_POINTS = np.linspace(0, 1, 101)

# For each class: the detections' scores, whether each is a true positive, and the number of ground-truth objects.
FrameStats = dict[str, tuple[np.ndarray, np.ndarray, int]]


def compute_letterbox_scale(image_shape: tuple[int, ...], spec: ModelSpec) -> float:
    return min(spec.height / image_shape[0], spec.width / image_shape[1])


def prepare_image(image: Image, spec: ModelSpec) -> Image:
    scaled_image = images.scale_image(image, compute_letterbox_scale(image.shape, spec))
    bottom_padding = spec.height - scaled_image.shape[0]
    right_padding = spec.width - scaled_image.shape[1]
    if spec.stride:
        bottom_padding = bottom_padding % spec.stride
        right_padding = right_padding % spec.stride
    return cv2.copyMakeBorder(
        scaled_image, 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT, value=(PADDING_VALUE,) * 3
    )


def _select_top_indices(scores: np.ndarray, min_score: float, max_count: int) -> np.ndarray:
    indices = np.flatnonzero(scores > min_score)
    return indices[np.argpartition(scores[indices], -max_count)[-max_count:]] if len(indices) > max_count else indices


def _decode_grid(
    heatmap: np.ndarray, edge_distances: np.ndarray, spec: ModelSpec, min_score: float
) -> tuple[np.ndarray, ...]:
    """Decode a score per class and cell, and each cell's distances to the four box edges, measured in cells."""
    scores = heatmap.ravel()
    indices = _select_top_indices(scores, max(min_score, GRID_MIN_SCORE), GRID_MAX_CANDIDATES)
    class_indices, rows, columns = np.unravel_index(indices, heatmap.shape)
    centers = np.stack([columns, rows], 1) + 0.5
    distances = edge_distances[:, rows, columns].T
    boxes = np.hstack([centers - distances[:, :2], centers + distances[:, 2:]]) * (spec.width / heatmap.shape[2])
    return scores[indices], class_indices, boxes


def _decode_box_list(scores: np.ndarray, boxes: np.ndarray, _: ModelSpec, min_score: float) -> tuple[np.ndarray, ...]:
    """Decode a score per class and box, and each box's corners. As in YOLO, a box gets only its best class."""
    best_scores = scores.max(0)
    indices = _select_top_indices(best_scores, max(min_score, LIST_MIN_SCORE), LIST_MAX_CANDIDATES)
    return best_scores[indices].clip(0, 1), scores[:, indices].argmax(0), boxes[:, indices].T.astype(float)


def decode_output(
    tensors: Sequence[np.ndarray], spec: ModelSpec, image_shape: tuple[int, ...], min_score: float = 0
) -> Detections:
    decode_tensors = _decode_box_list if spec.listed else _decode_grid
    scores, class_indices, boxes = decode_tensors(tensors[0][0], tensors[1][0], spec, min_score - SCORE_ROUNDING_ERROR)
    scores = scores.astype(float)
    boxes = (boxes / compute_letterbox_scale(image_shape, spec)).clip(0, [image_shape[1], image_shape[0]] * 2)
    xywh_boxes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    nms_indices = cv2.dnn.NMSBoxesBatched(xywh_boxes.tolist(), scores.tolist(), class_indices.tolist(), 0, NMS_IOU)
    indices = np.asarray(nms_indices, int)
    max_detections = LIST_MAX_DETECTIONS if spec.listed else GRID_MAX_DETECTIONS
    indices = indices[(xywh_boxes[indices, 2:] > 0).all(1)][:max_detections]
    return Detections(
        boxes=boxes[indices].round(1).tolist(),
        scores=scores[indices].round(3).tolist(),
        names=[spec.classes[class_index] for class_index in class_indices[indices]],
    )


def filter_output(output: Detections, min_score: float, classes: Collection[str]) -> Detections:
    indices = [
        index
        for index, (score, name) in enumerate(zip(output.scores, output.names, strict=True))
        if score >= min_score and (not classes or name in classes)
    ]
    return select_detections(output, indices)


def select_detections(output: Detections, indices: Sequence[int]) -> Detections:
    return Detections(
        boxes=[output.boxes[index] for index in indices],
        scores=[output.scores[index] for index in indices],
        names=[output.names[index] for index in indices],
    )


def select_confident(output: Detections) -> Detections:
    return filter_output(output, CONFIDENT_SCORE, ())


def count_objects(output: Detections) -> Counter[str]:
    return Counter(output.names)


def rescale_output(output: Detections, scale: float) -> Detections:
    return Detections(boxes=(get_box_array(output) * scale).round(1).tolist(), scores=output.scores, names=output.names)


def get_box_array(output: Output) -> np.ndarray:
    """Return the boxes as an N x 4 array of left, top, right and bottom."""
    assert isinstance(output, Detections)
    return np.array(output.boxes, float).reshape(-1, 4)


def compute_iou_matrix(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each box in `boxes_a` with each box in `boxes_b`."""
    top_left = np.maximum(boxes_a[:, None, :2], boxes_b[:, :2])
    bottom_right = np.minimum(boxes_a[:, None, 2:], boxes_b[:, 2:])
    intersections = (bottom_right - top_left).clip(0).prod(2)
    area_sums = (boxes_a[:, 2:] - boxes_a[:, :2]).prod(1)[:, None] + (boxes_b[:, 2:] - boxes_b[:, :2]).prod(1)
    return intersections / np.maximum(area_sums - intersections, 1e-9)


def compute_frame_stats(output: Detections, ground_truth: Annotation) -> FrameStats:
    """Match as COCO does: in descending score order, each detection takes the unmatched object of highest IoU."""
    order = np.argsort(-np.array(output.scores), kind="stable")
    scores = np.array(output.scores)[order]
    names = np.array(output.names, str)[order]
    true_names = np.array(ground_truth.output.names, str)
    is_same_class = names[:, None] == true_names
    ious = compute_iou_matrix(get_box_array(output)[order], get_box_array(ground_truth.output)) * is_same_class
    is_true_positive = np.zeros(len(order), bool)
    for detection_index in np.flatnonzero((ious >= MATCH_IOU).any(1)):
        object_index = ious[detection_index].argmax()
        if ious[detection_index, object_index] >= MATCH_IOU:
            is_true_positive[detection_index] = True
            ious[:, object_index] = 0
    is_counted = is_true_positive | ~_match_uncertain_labels(output, ground_truth)[order]
    scores, names, is_true_positive = scores[is_counted], names[is_counted], is_true_positive[is_counted]
    scored_classes = {*output.names, *ground_truth.output.names}.intersection(ground_truth.known)
    return {
        name: (scores[names == name], is_true_positive[names == name], int((true_names == name).sum()))
        for name in scored_classes
    }


def _match_uncertain_labels(output: Detections, ground_truth: Annotation) -> np.ndarray:
    """Return whether each detection matches a soft label that is not among the confident labels."""
    if not (soft_labels := ground_truth.soft_labels):
        return np.zeros(len(output.names), bool)
    soft_boxes = get_box_array(soft_labels)
    is_uncertain = ~(soft_boxes[:, None] == get_box_array(ground_truth.output)).all(2).any(1)
    is_same_class = np.array(output.names, str)[:, None] == np.array(soft_labels.names, str)
    return ((compute_iou_matrix(get_box_array(output), soft_boxes) >= MATCH_IOU) & is_same_class & is_uncertain).any(1)


def compute_score(frame_stats: Sequence[FrameStats]) -> Score:
    """Compute COCO's 101-point average precision."""
    stats_by_class = defaultdict(list)
    for stats in frame_stats:
        for name, class_stats in stats.items():
            stats_by_class[name].append(class_stats)
    class_scores = {}
    for name in sorted(stats_by_class):
        scores, is_true_positive, object_counts = zip(*stats_by_class[name], strict=True)
        if object_count := sum(object_counts):
            order = np.argsort(-np.concatenate(scores), kind="stable")
            true_positives = np.concatenate(is_true_positive)[order].cumsum()
            precision = np.maximum.accumulate((true_positives / np.arange(1, len(true_positives) + 1))[::-1])[::-1]
            recall_indices = np.searchsorted(true_positives / object_count, RECALL_POINTS)
            class_scores[name] = float(np.append(precision, 0)[recall_indices].mean())
    return Score.from_class_scores(class_scores)
