"""The learner protocols and their shared array functions. A model is one flat float32 array."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.learners.tables import Table
from schemas.federation import DataSummary, FeatureSchema, Learned

TrainFunction = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]  # (model, step_count, rng) -> update
Scorer = Callable[[np.ndarray], float]
SINGLE_PART_FRACTIONS = np.ones(1)  # The `part_fractions` of a model that is merged as a single part.


@dataclass(frozen=True)
class Contribution:
    """A device's row count, and the fraction of its rows that belongs to each part of the model."""

    row_count: float
    part_fractions: Sequence[float]


class Learner(Protocol):
    """The operations of a learner that the hub needs."""

    @property
    def half_gain_steps(self) -> float:
        """The approximate step count that yields half of a round's maximum gain. It sets the bandit's prior."""

    def build_feature_schema(self, summaries: Sequence[DataSummary]) -> FeatureSchema: ...

    def validate_summary(self, summary: DataSummary, feature_schema: FeatureSchema) -> None:
        """Raise AcclimateError if the data that `summary` describes is incompatible with `feature_schema`."""

    def initialize_model(self, feature_schema: FeatureSchema, rng: np.random.Generator) -> np.ndarray: ...

    def compute_max_update_norm(self, feature_schema: FeatureSchema, step_count: int) -> float:
        """Return the largest L2 norm that a model delta may have after `step_count` steps."""

    def decode_update(self, update: np.ndarray, feature_schema: FeatureSchema) -> tuple[np.ndarray, np.ndarray]:
        """Return the dense model delta, and the fraction of the device's data for each equal-sized part of the model.

        Raise AcclimateError if `update` is malformed.
        """

    def export_model(
        self, model: np.ndarray, feature_schema: FeatureSchema, contributions: Mapping[str, Contribution]
    ) -> Learned: ...


@runtime_checkable
class TableLearner(Learner, Protocol):
    """A learner that also trains and scores in NumPy.

    For any other learner, the caller supplies the `DataSummary` and the `TrainFunction`.
    """

    @property
    def metric(self) -> str:
        """The name of the metric that the scorer computes."""

    def read_table(self, path: Path) -> Table: ...

    def summarize_table(self, table: Table) -> DataSummary: ...

    def create_trainer(self, table: Table, feature_schema: FeatureSchema) -> TrainFunction: ...

    def create_scorer(self, table: Table, feature_schema: FeatureSchema) -> Scorer:
        """Return a function that scores a model on `table`. Higher is better, and the maximum is 1."""


def pack_floats(values: np.ndarray) -> bytes:
    return values.astype("<f4", copy=False).tobytes()


def unpack_floats(packed_values: bytes) -> np.ndarray:
    if len(packed_values) % 4:
        raise AcclimateError(f"invalid float32 array: {len(packed_values):,} bytes is not a multiple of 4")
    return np.frombuffer(packed_values, "<f4")


def validate_size(update: np.ndarray, expected_size: int) -> None:
    if len(update) != expected_size:
        raise AcclimateError(f"invalid update size: {len(update):,} numbers, not {expected_size:,}")


def clip_norm(delta: np.ndarray, max_norm: float) -> np.ndarray:
    """Limit the L2 norm of `delta` to slightly less than `max_norm`, so that rounding cannot exceed `max_norm`."""
    norm = float(np.linalg.norm(delta))
    return delta if norm <= 0.999 * max_norm else delta * (0.999 * max_norm / norm)
