"""Image classification, scored by accuracy."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from acclimate.media import images
from acclimate.media.images import Image
from acclimate.tasks.score import Score
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Classification

METRIC = "accuracy"
DEFAULT_SIZE = 128
DEFAULT_BACKBONE = "mobilenetv3_small_100.lamb_in1k"
MIN_CLASSES = 2
TOP_K = 5

# The true class and the predicted class, or None for a frame with no label.
FrameStats = tuple[str, str | None] | None


def prepare_image(image: Image, spec: ModelSpec) -> Image:
    if spec.crop:
        scale = min(image.shape[0] / spec.height, image.shape[1] / spec.width)
        top = int(image.shape[0] - scale * spec.height) // 2
        left = int(image.shape[1] - scale * spec.width) // 2
        image = image[top : image.shape[0] - top, left : image.shape[1] - left]
    return images.resize_image(image, spec.width, spec.height)


def decode_output(
    tensors: Sequence[np.ndarray], spec: ModelSpec, image_shape: tuple[int, ...], min_score: float = 0
) -> Classification:
    probabilities = tensors[0][0].astype(float)
    top_indices = np.argsort(-probabilities)[:TOP_K]
    return Classification(
        names=[spec.classes[index] for index in top_indices], scores=probabilities[top_indices].round(3).tolist()
    )


def filter_output(output: Classification, min_score: float, classes: Collection[str]) -> Classification:
    entries = zip(output.names, output.scores, strict=True)
    scores = {name: score for name, score in entries if score >= min_score and (not classes or name in classes)}
    return Classification(names=list(scores), scores=list(scores.values()))


def select_confident(output: Classification) -> Classification:
    return Classification(names=output.names[:1], scores=output.scores[:1])


def count_objects(output: Classification) -> Counter[str]:
    return Counter(output.names)


def rescale_output(output: Classification, scale: float) -> Classification:
    return output


def compute_frame_stats(output: Classification, ground_truth: Annotation) -> FrameStats:
    """Take the highest-scoring class in `ground_truth.known` as the prediction."""
    predicted_class = next((name for name in output.names if name in ground_truth.known), None)
    true_classes = ground_truth.output.names
    return (true_classes[0], predicted_class) if true_classes else None


def compute_score(frame_stats: Sequence[FrameStats]) -> Score:
    """Compute the accuracy, and each class's F1. Recall would reward a model that always predicts that class."""
    pairs = list(filter(None, frame_stats))
    true_counts = Counter(true_class for true_class, _ in pairs)
    predicted_counts = Counter(predicted_class for _, predicted_class in pairs)
    correct_counts = Counter(true_class for true_class, predicted_class in pairs if true_class == predicted_class)
    class_scores = {
        name: 2 * correct_counts[name] / (true_counts[name] + predicted_counts[name]) for name in sorted(true_counts)
    }
    return Score(correct_counts.total() / max(1, len(pairs)), class_scores)
