"""Semantic segmentation, scored by mean intersection over union."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import cv2
import numpy as np

from acclimate.errors import AcclimateError
from acclimate.media import images
from acclimate.media.images import Image
from acclimate.tasks.score import Score
from schemas.manifest import ModelSpec
from schemas.outputs import UNLABELED_INDEX, Annotation, Mask

METRIC = "mIoU"
DEFAULT_SIZE = 480
DEFAULT_BACKBONE = "mobilenetv3_small_100.lamb_in1k"
MIN_CLASSES = 2
MAX_PIXELS = 4096**2
OBJECT_AREA_FRACTION = 0.05  # This fraction of a frame counts as one object.

# For each class: the pixel counts of the intersection, the union and the ground truth.
FrameStats = dict[str, np.ndarray]


def encode_mask(indices: np.ndarray, names: Sequence[str | None]) -> Mask:
    """Build a mask from each pixel's index into `names`. A pixel whose index has no name is unlabeled."""
    used_indices = np.flatnonzero(np.bincount(indices.ravel())[: len(names)]).tolist()
    used_classes = [(index, names[index]) for index in used_indices]
    mask_names = list(dict.fromkeys(name for _, name in used_classes if name))
    lookup_table = np.full(max(len(names), int(indices.max()) + 1), UNLABELED_INDEX, np.uint8)
    for index, name in used_classes:
        lookup_table[index] = mask_names.index(name) if name else UNLABELED_INDEX
    return Mask(names=mask_names, png=cv2.imencode(".png", lookup_table[indices])[1].tobytes())


def decode_mask(mask: Mask, classes: Sequence[str]) -> np.ndarray:
    """Return each pixel's index into `classes`, or -1 if it is unlabeled or its class is not in `classes`."""
    with images.open_image(mask.png, MAX_PIXELS) as image:
        if (image.format, image.mode) != ("PNG", "L"):
            raise AcclimateError(f"invalid mask: expected an 8-bit grayscale PNG, got {image.format} mode {image.mode}")
        mask_indices = np.asarray(image)
    lookup_table = np.full(UNLABELED_INDEX + 1, -1, np.int16)
    lookup_table[: len(mask.names)] = [classes.index(name) if name in classes else -1 for name in mask.names]
    return lookup_table[mask_indices]


def prepare_image(image: Image, spec: ModelSpec) -> Image:
    return images.resize_image(image, spec.width, spec.height)


def decode_output(
    tensors: Sequence[np.ndarray], spec: ModelSpec, image_shape: tuple[int, ...], min_score: float = 0
) -> Mask:
    return encode_mask(tensors[0][0].argmax(0), spec.classes)


def filter_output(output: Mask, min_score: float, classes: Collection[str]) -> Mask:
    if not classes or set(output.names) <= set(classes):
        return output
    return encode_mask(decode_mask(output, list(classes)) + 1, [None, *classes])


def select_confident(output: Mask) -> Mask:
    return output


def count_objects(output: Mask) -> dict[str, float]:
    indices = decode_mask(output, output.names)
    fractions = np.bincount(indices.ravel() + 1, minlength=len(output.names) + 1)[1:] / indices.size
    return dict(zip(output.names, (fractions / OBJECT_AREA_FRACTION).tolist(), strict=True))


def rescale_output(output: Mask, scale: float) -> Mask:
    return output


def compute_frame_stats(output: Mask, ground_truth: Annotation) -> FrameStats:
    """Count only the pixels that are labeled and whose predicted class is in `ground_truth.known`."""
    assert isinstance(ground_truth.output, Mask)
    true_indices = decode_mask(ground_truth.output, ground_truth.known)
    predicted_indices = cv2.resize(
        decode_mask(output, ground_truth.known), true_indices.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT
    )
    is_counted = (true_indices >= 0) & (predicted_indices >= 0)
    true_indices = true_indices[is_counted]
    predicted_indices = predicted_indices[is_counted]
    intersections, true_counts, predicted_counts = (
        np.bincount(indices, minlength=len(ground_truth.known))
        for indices in (true_indices[true_indices == predicted_indices], true_indices, predicted_indices)
    )
    class_counts = np.stack([intersections, true_counts + predicted_counts - intersections, true_counts], 1)
    return {name: counts for name, counts in zip(ground_truth.known, class_counts, strict=True) if counts[1]}


def compute_score(frame_stats: Sequence[FrameStats]) -> Score:
    total_counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for stats in frame_stats:
        for name, counts in stats.items():
            total_counts[name] += counts
    class_scores = {name: float(counts[0] / counts[1]) for name, counts in sorted(total_counts.items()) if counts[2]}
    return Score.from_class_scores(class_scores)
