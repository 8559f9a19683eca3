"""The default segmenter: DeepLabv3+ on a timm backbone."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.segmentation.deeplabv3 import ASPP

from acclimate.media.images import Image
from acclimate.tasks.segment import decode_mask
from acclimate.training.layers import Normalize, build_conv_block, build_feature_pyramid
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Mask

OUTPUT_NAMES = ["logits"]
BATCH_SCHEDULE = ((6, (256, 192)),)
VIEWS_PER_FRAME = 1
INITIAL_LEARNING_RATE = 5e-3
RETRAINING_LEARNING_RATE = 2e-3
TUNED_LAYER_COUNT = 4
TUNING_BATCH_SIZE = 2
CONTEXT_CHANNELS = 64
DETAIL_CHANNELS = 24
ATROUS_RATES = (2, 4, 6)  # Smaller than in the paper, because the training crops are only 16 cells wide.
MAX_ZOOM = 1.3


class Network(nn.Module):
    def __init__(self, spec: ModelSpec, backbone: str, pretrained: bool) -> None:
        super().__init__()
        self.normalise = Normalize()
        self.backbone, channel_counts = build_feature_pyramid(backbone, pretrained, (4, 16, 32))
        fine_channels, middle_channels, coarse_channels = channel_counts
        self.detail = build_conv_block(fine_channels, DETAIL_CHANNELS, 1)
        self.middle = build_conv_block(middle_channels, CONTEXT_CHANNELS, 1)
        self.coarse = build_conv_block(coarse_channels, CONTEXT_CHANNELS, 1)
        self.context = ASPP(CONTEXT_CHANNELS, ATROUS_RATES, CONTEXT_CHANNELS)
        self.head = nn.Sequential(
            build_conv_block(CONTEXT_CHANNELS + DETAIL_CHANNELS, CONTEXT_CHANNELS // 2, 3),
            nn.Conv2d(CONTEXT_CHANNELS // 2, len(spec.classes), 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return logits at half the input resolution."""
        fine_level, middle_level, coarse_level = self.backbone(self.normalise(images))
        context = self.context(self.middle(middle_level) + F.interpolate(self.coarse(coarse_level), scale_factor=2.0))
        features = torch.cat([F.interpolate(context, scale_factor=4.0, mode="bilinear"), self.detail(fine_level)], 1)
        return F.interpolate(self.head(features), scale_factor=2.0, mode="bilinear")

    def forward_raw(self, images: Tensor) -> tuple[Tensor]:
        return (self(images),)


def compute_loss(raw_outputs: Sequence[Tensor], class_indices: Tensor, known_mask: Tensor) -> Tensor:
    """Return the sum of the cross-entropy and the Dice loss. A class index of -1 is no label.

    The classes outside `known_mask` get no gradient.
    """
    logits = raw_outputs[0]
    target_size = class_indices.shape[1:]
    logits = logits if logits.shape[2:] == target_size else F.interpolate(logits, target_size, mode="bilinear")
    masked_logits = logits.float().masked_fill(~known_mask[..., None, None], -1e4)
    is_labeled = class_indices >= 0
    log_probabilities = masked_logits.permute(0, 2, 3, 1)[is_labeled].log_softmax(1)
    labels = class_indices[is_labeled]
    cross_entropy = F.nll_loss(log_probabilities, labels, reduction="sum") / max(1, len(labels))
    return cross_entropy + _compute_dice_loss(log_probabilities.exp(), labels)


def _compute_dice_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the mean Dice loss of the classes in `labels`. `probabilities` is (pixels, classes).

    Each class weighs the same, as in mIoU. With cross-entropy alone, a short job forgets the classes of small objects.
    """
    pixel_counts = labels.bincount(minlength=probabilities.shape[1])
    label_probabilities = probabilities.gather(1, labels[:, None])[:, 0]
    intersections = probabilities.new_zeros(len(pixel_counts)).index_add(0, labels, label_probabilities)
    losses = (1 - 2 * intersections / (probabilities.sum(0) + pixel_counts + 1))[pixel_counts > 0]
    return losses.sum() / max(1, len(losses))


def make_example(
    image: Image, ground_truth: Annotation, spec: ModelSpec, crop_size: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Return a randomly zoomed and flipped crop, its class indices at half resolution, and the known-class mask."""
    assert isinstance(ground_truth.output, Mask)
    crop_extent = np.minimum(crop_size, (spec.width, spec.height))
    zoomed_size = np.array([spec.width, spec.height]) * MAX_ZOOM ** rng.uniform(-1, 1)
    origin = rng.uniform(size=2) * (zoomed_size - crop_extent)
    is_flipped = rng.random() < 0.5

    def extract_crop(source: np.ndarray, stride: int, interpolation: int, border_value: int) -> np.ndarray:
        scale = zoomed_size / source.shape[1::-1] / stride
        transform = np.column_stack([np.diag(scale), (scale - 1) / 2 - origin / stride])
        output_size = (crop_extent // stride).tolist()
        crop = cv2.warpAffine(source, transform, output_size, flags=interpolation, borderValue=(border_value,) * 3)
        return cv2.flip(crop, 1) if is_flipped else crop

    class_indices = extract_crop(decode_mask(ground_truth.output, spec.classes), 2, cv2.INTER_NEAREST, -1)
    known_mask = np.isin(spec.classes, ground_truth.known)
    return extract_crop(image, 1, cv2.INTER_LINEAR, 0), class_indices.astype(np.int64), known_mask
