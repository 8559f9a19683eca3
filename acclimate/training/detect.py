"""The default detector: a timm backbone, a top-down neck, and class scores and box edges for each cell at stride 8."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from acclimate.media.images import Image
from acclimate.tasks.detect import PADDING_VALUE, compute_letterbox_scale, get_box_array
from acclimate.training.layers import Normalize, build_conv_block, build_feature_pyramid
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Detections

OUTPUT_NAMES = ["scores", "edges"]
STRIDE = 8
NECK_CHANNELS = 48
EDGE_OFFSET = 1.0  # Edge distances can be negative, because a small box may not contain the center of any cell.
# Many small crops give the most accuracy per unit of compute. A few large crops contain large objects in full.
BATCH_SCHEDULE = (*[(20, (192, 128))] * 7, (6, (352, 224)))
VIEWS_PER_FRAME = 2
INITIAL_LEARNING_RATE = 7e-3
RETRAINING_LEARNING_RATE = 4e-3
TUNED_LAYER_COUNT = 22
TUNING_BATCH_SIZE = 2
MAX_ZOOM = 1.3
PEAK_SIGMA_FRACTION = 0.15  # The standard deviation of a target peak, as a fraction of the box size.
MIN_PEAK_SIGMA = 0.4  # In cells. An object near the border between two cells is then a target for both.
MIN_PEAK_VALUE = 0.05
# A soft label's weight is (score / FULL_WEIGHT_SCORE) ** SOFT_WEIGHT_EXPONENT, and at most 1. With a linear weight, the
# many low-scoring boxes dominate, and the result is worse than with hard labels.
FULL_WEIGHT_SCORE = 0.65
SOFT_WEIGHT_EXPONENT = 1.5
SCORE_LOSS_WEIGHT = 2.0
BOX_LOSS_WEIGHT = 3.0


class Network(nn.Module):
    edge_offset: Tensor

    def __init__(self, spec: ModelSpec, backbone: str, pretrained: bool) -> None:
        super().__init__()
        self.normalise = Normalize()
        self.backbone, channel_counts = build_feature_pyramid(backbone, pretrained, (8, 16))
        self.laterals = nn.ModuleList(build_conv_block(channels, NECK_CHANNELS, 1) for channels in channel_counts)
        self.blend = build_conv_block(NECK_CHANNELS, NECK_CHANNELS, 3)
        self.head = nn.Sequential(
            build_conv_block(NECK_CHANNELS, NECK_CHANNELS, 3), build_conv_block(NECK_CHANNELS, NECK_CHANNELS, 3)
        )
        self.scores, self.edges = build_output_layers(NECK_CHANNELS, len(spec.classes))
        self.register_buffer("edge_offset", torch.tensor(EDGE_OFFSET))
        # A checkpoint of format 0.1.0 has no offset.
        self.register_load_state_dict_pre_hook(lambda _, state, *__: state.setdefault("edge_offset", torch.tensor(0.0)))

    def forward_raw(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(self.normalise(images))
        fine_level, coarse_level = (lateral(level) for lateral, level in zip(self.laterals, features, strict=True))
        hidden = self.head(fine_level + F.interpolate(self.blend(coarse_level), scale_factor=2.0))
        return self.scores(hidden), decode_edges(self.edges(hidden), self.edge_offset)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # The outputs are separate tensors, because an int8 runtime would quantize one tensor at the coarser scale.
        logits, edge_distances = self.forward_raw(images)
        return logits.sigmoid(), edge_distances


def build_output_layers(channel_count: int, class_count: int) -> tuple[nn.Conv2d, nn.Conv2d]:
    """Return the layers for class logits and box edges. They start at a score of 0.01 and a small box."""
    scores = nn.Conv2d(channel_count, class_count, 1)
    edges = nn.Conv2d(channel_count, 4, 1)
    nn.init.constant_(scores.bias, -4.6)  # type: ignore[arg-type]
    nn.init.constant_(edges.bias, 0.8)  # type: ignore[arg-type]
    return scores, edges


def decode_edges(log_distances: Tensor, offset: float | Tensor) -> Tensor:
    return log_distances.clamp(max=6).exp() - offset


def compute_loss(
    raw_outputs: Sequence[Tensor],
    heatmap: Tensor,
    target_distances: Tensor,
    cell_weights: Tensor,
    object_weights: Tensor,
    known_mask: Tensor,
) -> Tensor:
    """Combine generalized IoU loss on the boxes of the cells around each center with quality focal loss on the scores.

    A cell's target score grows with the IoU of its predicted box, so that an object's best box ranks first.
    """
    logits, edge_distances = (tensor.float() for tensor in raw_outputs)
    is_positive = cell_weights > 0
    predicted, expected = (tensor.permute(0, 2, 3, 1)[is_positive] for tensor in (edge_distances, target_distances))
    ious = torch.zeros_like(cell_weights).masked_scatter_(is_positive, _compute_edge_iou(predicted.detach(), expected))
    target_scores = heatmap * ious[:, None]
    cross_entropies = F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    focal_losses = cross_entropies * (target_scores - logits.sigmoid()) ** 2
    score_loss = (focal_losses.sum((2, 3)) * known_mask).sum() / object_weights.sum().clamp(min=1)
    signs = edge_distances.new_tensor([-1, -1, 1, 1])
    giou_losses = generalized_box_iou_loss(predicted * signs, expected * signs)
    box_loss = (giou_losses * cell_weights[is_positive]).sum() / cell_weights.sum().clamp(min=1)
    return SCORE_LOSS_WEIGHT * score_loss + BOX_LOSS_WEIGHT * box_loss


def _compute_edge_iou(predicted: Tensor, expected: Tensor) -> Tensor:
    """Return the row-wise IoU of boxes that are encoded as four edge distances from a shared point."""
    predicted_area, expected_area, intersection = (
        (distances[:, :2] + distances[:, 2:]).clamp(min=0).prod(1)
        for distances in (predicted, expected, predicted.minimum(expected))
    )
    return intersection / (predicted_area + expected_area - intersection + 1e-6)


@dataclass(frozen=True)
class CropLabels:
    """The objects in a crop as parallel arrays, and a mask of the classes that are labeled."""

    boxes: np.ndarray
    class_indices: np.ndarray
    weights: np.ndarray
    known_mask: np.ndarray

    def sample_center(self, image_size: ArrayLike, crop_size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a random center for a crop. It is usually near an object, and then each class is equally likely.

        Background costs as much to train on and contributes far less.
        """
        if not len(self.boxes) or rng.random() >= 0.75:
            return rng.uniform(0, np.asarray(image_size))
        class_weights = np.bincount(self.class_indices, self.weights)
        probabilities = self.weights / class_weights.clip(1)[self.class_indices]
        box = rng.choice(self.boxes, p=probabilities / probabilities.sum())
        return box.reshape(2, 2).mean(0) + rng.uniform(-0.4, 0.4, 2) * crop_size


def make_example(
    image: Image, ground_truth: Annotation, spec: ModelSpec, crop_size: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    crop, labels = sample_crop(image, ground_truth, spec, crop_size, rng)
    return crop, *build_targets(labels, crop.shape[1::-1])


def sample_crop(
    image: Image, ground_truth: Annotation, spec: ModelSpec, crop_size: tuple[int, int], rng: np.random.Generator
) -> tuple[Image, CropLabels]:
    """Return a randomly zoomed and flipped crop, and its labels. Boxes may extend beyond the crop."""
    crop_size = min(crop_size[0], spec.width), min(crop_size[1], spec.height)
    scale = compute_letterbox_scale(image.shape, spec) * MAX_ZOOM ** rng.uniform(-1, 1)
    detections = ground_truth.soft_labels or ground_truth.output
    assert isinstance(detections, Detections)
    soft_weights = (np.array(detections.scores) / FULL_WEIGHT_SCORE).clip(0.01, 1) ** SOFT_WEIGHT_EXPONENT
    boxes = get_box_array(detections) * scale
    labels = CropLabels(
        boxes,
        np.array([spec.classes.index(name) for name in detections.names], int),
        soft_weights if ground_truth.soft_labels else np.ones(len(boxes)),
        np.isin(spec.classes, ground_truth.known).astype(np.float32),
    )
    scaled_size = np.array(image.shape[1::-1]) * scale
    crop_extent = np.array(crop_size)
    center = labels.sample_center(scaled_size, crop_extent, rng)
    margin = scaled_size - crop_extent
    origin = (center - crop_extent / 2).clip(np.minimum(0, margin), np.maximum(0, margin))
    translation = (scale - 1) / 2 - origin
    transform = np.array([[scale, 0, translation[0]], [0, scale, translation[1]]])
    crop = cv2.warpAffine(image, transform, crop_size, borderValue=(PADDING_VALUE,) * 3)
    boxes -= np.tile(origin, 2)
    if rng.random() < 0.5:
        crop = cv2.flip(crop, 1)
        boxes[:, [0, 2]] = crop_size[0] - boxes[:, [2, 0]]
    return crop, labels


def build_targets(labels: CropLabels, crop_size: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Return the target arguments of `compute_loss` for one crop.

    The heatmap has a Gaussian peak for each object, whose height is the object's weight. Each cell belongs to the
    object with the highest value there.
    """
    column_count = crop_size[0] // STRIDE
    row_count = crop_size[1] // STRIDE
    cell_y, cell_x = np.mgrid[:row_count, :column_count].astype(np.float32) + 0.5
    heatmap = np.zeros((len(labels.known_mask), row_count, column_count), np.float32)
    edge_distances = np.zeros((4, row_count, column_count), np.float32)
    cell_weights = np.zeros((row_count, column_count), np.float32)
    owner_values = np.zeros((row_count, column_count), np.float32)
    boxes = labels.boxes / STRIDE
    sizes = boxes[:, 2:] - boxes[:, :2]
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    is_target = ((centers > 0) & (centers < (column_count, row_count)) & (sizes > 0)).all(1)
    for index in np.flatnonzero(is_target):
        left, top, right, bottom = boxes[index]
        sigma_x, sigma_y = np.maximum(sizes[index] * PEAK_SIGMA_FRACTION, MIN_PEAK_SIGMA)
        center_x, center_y = centers[index]
        peak = np.exp(-(((cell_x - center_x) / sigma_x) ** 2 + ((cell_y - center_y) / sigma_y) ** 2) / 2)
        peak /= peak.max()
        weight = labels.weights[index]
        values = weight * np.sqrt(peak) * (peak > MIN_PEAK_VALUE)
        class_heatmap = heatmap[labels.class_indices[index]]
        np.maximum(class_heatmap, values, out=class_heatmap)
        is_owned = values > owner_values
        owner_values[is_owned] = values[is_owned]
        object_distances = np.stack([cell_x - left, cell_y - top, right - cell_x, bottom - cell_y])
        edge_distances[:, is_owned] = object_distances[:, is_owned]
        size_factor = math.log(math.e + sizes[index].prod())
        cell_weights[is_owned] = weight * size_factor * peak[is_owned] / max(1, peak[is_owned].sum())
    object_weight = np.array(labels.weights[is_target].sum(), np.float32)
    return heatmap, edge_distances, cell_weights, object_weight, labels.known_mask
