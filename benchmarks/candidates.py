"""Night experts with many types of defect and of harmless change, and their classification by the true labels."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count

import numpy as np
import onnx
from onnx import numpy_helper

from acclimate.inference.weight_deltas import apply_delta
from acclimate.training.loop import TrainedModel, train_expert
from acclimate.training.lora import train_adapter
from benchmarks.data import BDD_FREQUENT_CLASSES, MIN_CLASS_OBJECTS
from benchmarks.simulation.environment import LazyModel, SimulationEnvironment, hash_tuner_source
from benchmarks.simulation.scenes import DAY, NIGHT

WeightTransform = Callable[[str, np.ndarray], np.ndarray]
# In points of the test score.
MIN_BAD_LOSS = 5
MIN_BAD_CLASS_LOSS = 10
MAX_GOOD_CLASS_LOSS = 3
TUNED_MODEL_COUNT = 4
RETRAINED_MODEL_COUNT = 4
RETRAINING_STEPS = 200
# The change to the logarithm of a box's distance to its left, top, right and bottom edge.
EDGE_BIASES = {
    "oversized": (1, 1, 1, 1),
    "undersized": (-1, -1, -1, -1),
    "shifted": (1, 0, -1, 0),
    "wide": (2, 0, 2, 0),
}


def transform_weights(graph: bytes, transform: WeightTransform) -> TrainedModel:
    """Replace each float initializer of `graph` with `transform(name, weights)`."""
    model = onnx.load_from_string(graph)
    for tensor in model.graph.initializer:
        if tensor.data_type == tensor.FLOAT:
            tensor.raw_data = transform(tensor.name, numpy_helper.to_array(tensor)).astype("f4").tobytes()
    return TrainedModel(model.SerializeToString(), b"")


def _transform_oracle(environment: SimulationEnvironment, key: tuple, transform: WeightTransform) -> LazyModel:
    oracle = environment.get_oracle(NIGHT)
    return environment.register_model(
        (*key, oracle.key), NIGHT, lambda: transform_weights(oracle.trained_model.graph, transform)
    )


def build_noisy_model(environment: SimulationEnvironment, noise_std: float, seed: int = 0) -> LazyModel:
    """Return the night oracle with multiplicative Gaussian noise on its weights."""
    rng = np.random.default_rng(seed)

    def add_noise(_: str, weights: np.ndarray) -> np.ndarray:
        return weights * rng.normal(1, noise_std, weights.shape) if weights.size > 64 else weights

    return _transform_oracle(environment, ("noisy", noise_std, seed), add_noise)


def _build_biased_model(environment: SimulationEnvironment, key: tuple, layer: str, bias: np.ndarray) -> LazyModel:
    return _transform_oracle(
        environment, key, lambda name, weights: weights + bias if name == f"{layer}.bias" else weights
    )


def _build_swapped_model(environment: SimulationEnvironment, *class_names: str) -> LazyModel:
    order = np.arange(len(environment.spec.classes))
    indices = list(map(environment.spec.classes.index, class_names))
    order[indices] = indices[::-1]
    return _transform_oracle(
        environment,
        ("swapped", *class_names),
        lambda name, weights: weights[order] if name.startswith("scores.") else weights,
    )


def _build_tuned_model(environment: SimulationEnvironment, shard_index: int) -> LazyModel:
    """Return the night oracle tuned on one shard of its own training images."""
    oracle = environment.get_oracle(NIGHT)
    shard_images = environment.scenes[NIGHT].pretraining[shard_index::TUNED_MODEL_COUNT][:120]

    def tune_oracle() -> TrainedModel:
        graph = oracle.trained_model.graph
        patch = train_adapter(graph, environment.spec, environment.build_samples(shard_images))
        return TrainedModel(apply_delta(graph, patch), b"")

    return environment.register_model(("retuned", shard_index, hash_tuner_source(), oracle.key), NIGHT, tune_oracle)


def _build_retrained_model(
    environment: SimulationEnvironment, initial_model: LazyModel | None, steps: int, image_count: int | None = None
) -> LazyModel:
    """Return a model that is trained on the first `image_count` of the night oracle's images, with true labels."""

    def train_model() -> TrainedModel:
        samples = environment.build_samples(environment.scenes[NIGHT].pretraining[:image_count])
        checkpoint = initial_model and initial_model.trained_model.checkpoint
        backbone = environment.task.DEFAULT_BACKBONE
        return train_expert(environment.spec, backbone, [(1, samples)], steps, checkpoint, seed=seed)

    seed = initial_model.retraining_steps + 1 if initial_model else 0
    key = "trained", steps, image_count, initial_model and initial_model.key
    return environment.register_model(key, NIGHT, train_model, seed + steps)


def generate_defective_models(environment: SimulationEnvironment) -> Iterator[LazyModel]:
    """Yield the mildest bad model of each graded defect, and then each ungraded defect, even if it is not bad."""
    oracle = environment.get_oracle(NIGHT)
    series = [
        [build_noisy_model(environment, round(0.04 * level, 2), seed) for level in range(2, 13)] for seed in range(5)
    ]
    series += [
        [
            _build_biased_model(environment, (defect, level), "edges", 0.05 * level * np.array(biases))
            for level in range(2, 20)
        ]
        for defect, biases in EDGE_BIASES.items()
    ]
    for models in series:
        yield next(model for model in models if is_bad_model(environment, model, oracle))
    for index, name in enumerate(BDD_FREQUENT_CLASSES):
        bias = -20.0 * (np.array(environment.spec.classes) == name)
        yield _build_biased_model(environment, ("missing", name), "scores", bias)
        yield from (_build_swapped_model(environment, name, other) for other in BDD_FREQUENT_CLASSES[:index])
    yield _build_swapped_model(environment, "car", "truck")
    yield environment.get_oracle(DAY)
    yield _build_retrained_model(environment, None, RETRAINING_STEPS // 2)  # It is undertrained.
    yield _build_retrained_model(environment, oracle, RETRAINING_STEPS, 4)  # It is overfitted.


def generate_harmless_models(environment: SimulationEnvironment) -> Iterator[LazyModel]:
    """Yield an unlimited number of models that should be as accurate as the night oracle. Some are not good."""
    model = environment.get_oracle(NIGHT)
    for _ in range(RETRAINED_MODEL_COUNT):
        yield (model := _build_retrained_model(environment, model, RETRAINING_STEPS))
    yield from (_build_tuned_model(environment, shard_index) for shard_index in range(TUNED_MODEL_COUNT))
    yield _transform_oracle(environment, ("float16",), lambda _, weights: weights.astype("f2"))
    yield from (build_noisy_model(environment, 0.005 * (1 + seed % 4), seed) for seed in count())


def is_bad_model(environment: SimulationEnvironment, model: LazyModel, incumbent: LazyModel) -> bool:
    loss, class_loss = measure_losses(environment, model, incumbent)
    return loss >= MIN_BAD_LOSS or class_loss >= MIN_BAD_CLASS_LOSS


def is_good_model(environment: SimulationEnvironment, model: LazyModel, incumbent: LazyModel) -> bool:
    loss, class_loss = measure_losses(environment, model, incumbent)
    return loss <= 0 and class_loss <= MAX_GOOD_CLASS_LOSS


@cache
def measure_losses(environment: SimulationEnvironment, model: LazyModel, incumbent: LazyModel) -> tuple[float, float]:
    """Return the points by which `model` is below `incumbent` on the night's test images, and the most for a class."""
    images = environment.scenes[NIGHT].test
    object_counts = Counter(name for image in images for name in image.ground_truth.output.names)
    old_score, new_score = (
        environment.task.compute_score(environment.compute_test_stats(scored_model, NIGHT))
        for scored_model in (incumbent, model)
    )
    class_loss = max(
        old_score.class_scores[name] - new_score.class_scores[name]
        for name, object_count in object_counts.items()
        if object_count >= MIN_CLASS_OBJECTS
    )
    return 100 * (old_score.overall - new_score.overall), 100 * class_loss
