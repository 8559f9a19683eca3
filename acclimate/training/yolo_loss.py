"""The task module for detectors that output a box list, such as YOLO. It is independent of anchors and levels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou, complete_box_iou_loss

from acclimate.media.images import Image
from acclimate.training.detect import sample_crop
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation

BATCH_SCHEDULE = (*[(12, (256, 160))] * 3, (6, (384, 224)))
VIEWS_PER_FRAME = 2
RETRAINING_LEARNING_RATE = 1.5e-3
TUNED_LAYER_COUNT = 18
TUNING_BATCH_SIZE = 2
MAX_OBJECTS = 128
MIN_VISIBLE_FRACTION = 0.3
MAX_MATCHES_PER_OBJECT = 10
CENTER_MARGIN_PIXELS = 4  # How far outside an object the center of a matched box may lie.
SCORE_LOSS_WEIGHT = 1.0
BOX_LOSS_WEIGHT = 7.5


def make_example(
    image: Image, ground_truth: Annotation, spec: ModelSpec, crop_size: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Return a crop, its objects as (x1, y1, x2, y2, class, weight) rows padded with -1, and the known mask."""
    crop, labels = sample_crop(image, ground_truth, spec, crop_size, rng)
    boxes = labels.boxes
    clipped_boxes = boxes.clip(0, crop.shape[1::-1] * 2)
    visible_areas, full_areas = ((corners[:, 2:] - corners[:, :2]).prod(1) for corners in (clipped_boxes, boxes))
    is_visible = visible_areas > MIN_VISIBLE_FRACTION * full_areas
    objects = np.column_stack([clipped_boxes, labels.class_indices, labels.weights])[is_visible][:MAX_OBJECTS]
    padded_objects = np.pad(objects, ((0, MAX_OBJECTS - len(objects)), (0, 0)), constant_values=-1)
    return crop, padded_objects.astype(np.float32), labels.known_mask


def compute_loss(raw_outputs: Sequence[Tensor], batch_objects: Tensor, known_mask: Tensor) -> Tensor:
    scores = raw_outputs[0].float()
    boxes = raw_outputs[1].float().transpose(1, 2)
    target_scores = torch.zeros_like(scores)
    box_loss = boxes.sum() * 0
    for image_index, padded_objects in enumerate(batch_objects):
        if len(objects := padded_objects[padded_objects[:, 4] >= 0]):
            box_indices, object_indices, matched_scores = _assign_targets(
                scores[image_index].detach(), boxes[image_index].detach(), objects
            )
            target_scores[image_index, objects[object_indices, 4].long(), box_indices] = matched_scores
            ciou_losses = complete_box_iou_loss(boxes[image_index, box_indices], objects[object_indices, :4])
            box_loss = box_loss + (ciou_losses * matched_scores).sum()
    cross_entropies = F.binary_cross_entropy(scores.clamp(1e-7, 1 - 1e-6), target_scores, reduction="none")
    score_losses = cross_entropies.sum(2) * known_mask
    return (SCORE_LOSS_WEIGHT * score_losses.sum() + BOX_LOSS_WEIGHT * box_loss) / target_scores.sum().clamp(min=1)


def _assign_targets(scores: Tensor, boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Match each object to the boxes with both a high score and a high IoU (task-aligned, Feng et al., 2021).

    Return the indices of the matched boxes, the object index of each, and the target score of each.
    """
    ious = box_iou(objects[:, :4], boxes).nan_to_num().double()
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    top_left = objects[:, None, :2] - CENTER_MARGIN_PIXELS
    bottom_right = objects[:, None, 2:4] + CENTER_MARGIN_PIXELS
    is_inside = ((centers > top_left) & (centers < bottom_right)).all(2)
    alignments = scores[objects[:, 4].long()].sqrt() * ious.clamp(min=0) ** 6 * is_inside
    top_alignments = alignments.topk(min(MAX_MATCHES_PER_OBJECT, len(boxes)))
    is_matched = torch.zeros_like(is_inside).scatter_(1, top_alignments.indices, top_alignments.values > 0)
    box_indices = is_matched.any(0).nonzero()[:, 0]
    object_indices = (ious * is_matched)[:, box_indices].argmax(0)
    relative_alignments = alignments[object_indices, box_indices] / alignments.amax(1)[object_indices]
    target_scores = relative_alignments * ((ious * is_matched).amax(1) * objects[:, 5])[object_indices]
    return box_indices, object_indices, target_scores.float()
