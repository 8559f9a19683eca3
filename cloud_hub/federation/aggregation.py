"""Validates, clips and averages the model updates of devices."""

import math
from dataclasses import dataclass
from statistics import median_high
from typing import Annotated

import numpy as np
from pydantic import Field

from acclimate.errors import AcclimateError
from acclimate.learners.base import Learner, pack_floats, unpack_floats
from schemas.federation import FeatureSchema

MAX_AGE_RATIO = 2  # For weighting, a model's age is capped at this multiple of the average's age.
MAX_PEER_COUNT = 31
MIN_PEER_COUNT = 3
MAX_PEER_NORM_RATIO = 2  # An update's norm is clipped at this multiple of the median over the peers.


@dataclass(frozen=True)
class WeightedAverage:
    """A weighted average of models. It is part of `state.Snapshot`, so aliases are stored JSON keys.

    `age` is the mean number of training steps that produced the models. `total_weights` has the accumulated weight of
    each equal-sized part of `model`.
    """

    model: bytes
    age: float = 0
    total_weights: Annotated[tuple[float, ...], Field(alias="mass")] = ()

    def merge_model(self, model: np.ndarray, age: float, weights: np.ndarray, decay: float) -> "WeightedAverage":
        """Return the average with `model` added, after reducing `total_weights` by the fraction `decay`.

        `weights` are scaled by the square of `age`, so an update from a stale model or few steps has little effect.
        """
        weights = weights * min(age, MAX_AGE_RATIO * self.age or age) ** 2
        total_weights = weights + (1 - decay) * np.array(self.total_weights or 0)
        parts = unpack_floats(self.model).reshape(len(total_weights), -1)
        mixing_rates = weights / np.maximum(total_weights, 1e-300)
        merged_parts = parts + mixing_rates[:, None] * (model.reshape(parts.shape) - parts)
        merged_age = self.age + float(weights.sum() / total_weights.sum()) * (age - self.age)
        return WeightedAverage(pack_floats(merged_parts), merged_age, tuple(total_weights.tolist()))


def validate_update(
    learner: Learner, feature_schema: FeatureSchema, packed_update: bytes, step_count: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the update's model delta, its part fractions, and its norm as a fraction of the learner's maximum."""
    update = unpack_floats(packed_update)
    if not np.isfinite(update).all():
        raise AcclimateError("invalid update: it contains values that are not finite")
    delta, part_fractions = learner.decode_update(update, feature_schema)
    delta = delta.astype(float, copy=False)
    update_norm = math.sqrt(delta.dot(delta)) / learner.compute_max_update_norm(feature_schema, step_count)
    if update_norm > 1:
        raise AcclimateError(
            f"invalid update: its norm is {update_norm:.3g} times as large as the maximum for {step_count} steps"
        )
    return delta, part_fractions, update_norm


def record_update_norm(update_norms: dict[str, float], device: str, update_norm: float) -> float:
    """Record `update_norm` among the peers' latest `update_norms`, and return the factor that clips the update.

    An outlier is scaled down and not rejected, because a correct device with atypical data also sends large updates.
    """
    update_norms.pop(device, None)
    update_norms[device] = update_norm
    if len(update_norms) > MAX_PEER_COUNT:
        del update_norms[next(iter(update_norms))]
    max_norm = MAX_PEER_NORM_RATIO * median_high(update_norms.values())
    return max_norm / update_norm if len(update_norms) >= MIN_PEER_COUNT and update_norm > max_norm else 1
