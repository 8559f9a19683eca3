"""The default classifier: any timm model with a new output layer."""

from collections.abc import Sequence

import cv2
import numpy as np
import timm
from torch import Tensor, nn

from acclimate.media.images import Image
from acclimate.tasks.classify import prepare_image
from acclimate.training.layers import Normalize
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Classification

OUTPUT_NAMES = ["chances"]
BATCH_SCHEDULE = ((32, (0, 0)),)  # The crop size is unused: examples are full images at the spec's size.
VIEWS_PER_FRAME = 1
INITIAL_LEARNING_RATE = 1e-3
RETRAINING_LEARNING_RATE = 5e-4
TUNED_LAYER_COUNT = 3
TUNING_BATCH_SIZE = 16
MAX_TRIM_FRACTION = 0.12


class Network(nn.Module):
    def __init__(self, spec: ModelSpec, backbone: str, pretrained: bool) -> None:
        super().__init__()
        self.normalise = Normalize()
        self.model = timm.create_model(backbone, pretrained=pretrained, num_classes=len(spec.classes))

    def forward_raw(self, images: Tensor) -> tuple[Tensor]:
        return (self.model(self.normalise(images)),)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_raw(images)[0].softmax(1)


def compute_loss(raw_outputs: Sequence[Tensor], probabilities: Tensor, known_mask: Tensor) -> Tensor:
    """Return the cross-entropy over the classes in `known_mask`. A frame without a label has no probabilities."""
    log_probabilities = raw_outputs[0].float().masked_fill(~known_mask, -1e4).log_softmax(1)
    return -(probabilities * log_probabilities).sum() / probabilities.sum().clamp(min=1)


def make_example(
    image: Image, ground_truth: Annotation, spec: ModelSpec, crop_size: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Return a randomly trimmed and flipped `image`, its class probabilities, and the known-class mask."""
    height, width = image.shape[:2]
    top, bottom, left, right = (rng.uniform(0, MAX_TRIM_FRACTION, 4) * [height, height, width, width]).astype(int)
    crop = prepare_image(image[top : height - bottom, left : width - right], spec)
    labels = ground_truth.soft_labels or ground_truth.output
    assert isinstance(labels, Classification)
    probabilities = np.zeros(len(spec.classes), np.float32)
    scores = labels.scores if ground_truth.soft_labels else [1.0]
    for name, score in zip(labels.names, scores, strict=False):
        probabilities[spec.classes.index(name)] = score
    known_mask = np.isin(spec.classes, ground_truth.known)
    return cv2.flip(crop, 1) if rng.random() < 0.5 else crop, probabilities * known_mask, known_mask
