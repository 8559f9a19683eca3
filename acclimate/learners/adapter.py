"""The hub side of federated LoRA. The model is the dense delta of each layer's weight, followed by that of its bias.

A device adds the model to its expert and trains new LoRA factors on top. For each layer it sends B (outputs by rank,
multiplied by the LoRA scale), A (rank by the remaining weight dimensions) and the bias delta.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from acclimate.learners.base import SINGLE_PART_FRACTIONS, Contribution, pack_floats, validate_size
from schemas.base import Model
from schemas.federation import MAX_MODEL_VALUES, MAX_UPDATE_VALUES, DataSummary, FeatureSchema, Layer, Learned

# The limit on the root mean square of the weight delta of one step. It is several times the LoRA learning rate.
MAX_STEP_RMS = 0.01


class AdapterLearner(Model):
    model_config = ConfigDict(extra="forbid")

    layers: Annotated[tuple[Layer, ...], Field(min_length=1, max_length=100)]
    rank: Annotated[int, Field(ge=1, le=64)] = 8

    half_gain_steps: ClassVar[float] = 60

    @model_validator(mode="after")
    def _validate_size_limits(self) -> "AdapterLearner":
        for size, limit in (self._model_size, MAX_MODEL_VALUES), (sum(self._update_segment_sizes), MAX_UPDATE_VALUES):
            if size > limit:
                raise ValueError(f"the layers need {size:,} values, over the limit of {limit:,}")
        return self

    def build_feature_schema(self, summaries: Sequence[DataSummary]) -> FeatureSchema:
        return FeatureSchema()

    def validate_summary(self, summary: DataSummary, feature_schema: FeatureSchema) -> None:
        """Accept any summary, because each device already selects its frames by the job's domain."""

    def initialize_model(self, feature_schema: FeatureSchema, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(self._model_size, np.float32)

    def compute_max_update_norm(self, feature_schema: FeatureSchema, step_count: int) -> float:
        return MAX_STEP_RMS * math.sqrt(self._model_size * step_count)

    def decode_update(self, update: np.ndarray, feature_schema: FeatureSchema) -> tuple[np.ndarray, np.ndarray]:
        """Return the products BA. Factors cannot be averaged: (-B)(-A) equals BA, but their mean factors are 0."""
        segment_sizes = self._update_segment_sizes
        validate_size(update, sum(segment_sizes))
        segments = np.split(update.astype(float), np.cumsum(segment_sizes)[:-1])
        deltas = []
        for factor_b, factor_a, bias_delta in zip(segments[::3], segments[1::3], segments[2::3], strict=True):
            deltas += [(factor_b.reshape(-1, self.rank) @ factor_a.reshape(self.rank, -1)).ravel(), bias_delta]
        return np.concatenate(deltas), SINGLE_PART_FRACTIONS

    def export_model(
        self, model: np.ndarray, feature_schema: FeatureSchema, contributions: Mapping[str, Contribution]
    ) -> Learned:
        return Learned(learner="adapter", layers=self.layers, change=pack_floats(model))

    def split_model(self, model: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the reshaped weight delta and the bias delta of each layer. The latter is empty without a bias."""
        segments = np.split(model, np.cumsum(self._model_segment_sizes)[:-1])
        return [
            (segments[2 * index].reshape(layer.shape), segments[2 * index + 1])
            for index, layer in enumerate(self.layers)
        ]

    @property
    def _model_size(self) -> int:
        return sum(self._model_segment_sizes)

    @property
    def _model_segment_sizes(self) -> list[int]:
        return [size for layer in self.layers for size in (math.prod(layer.shape), layer.bias * layer.shape[0])]

    @property
    def _update_segment_sizes(self) -> list[int]:
        sizes = []
        for layer in self.layers:
            output_count, *input_shape = layer.shape
            sizes += [output_count * self.rank, self.rank * math.prod(input_shape), layer.bias * output_count]
        return sizes
