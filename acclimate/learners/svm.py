"""A multiclass linear SVM (Weston and Watkins) with a smoothed hinge loss. The model's last row holds the biases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.learners import standardization, tables
from acclimate.learners.base import SINGLE_PART_FRACTIONS, Contribution, Scorer, TrainFunction, clip_norm, validate_size
from acclimate.learners.tables import Table, TableOptions
from schemas.base import Text
from schemas.federation import DataSummary, FeatureSchema, Learned

BATCH_SIZE = 32
LEARNING_RATE = 0.2
STEPS_PER_CHUNK = 64  # The batches for this many steps are gathered in one indexing operation.


class SvmLearner(TableOptions):
    label: Text

    half_gain_steps: ClassVar[float] = 256
    metric: ClassVar[str] = "accuracy"

    def read_table(self, path: Path) -> Table:
        return tables.read(path, self, self.label)

    def summarize_table(self, table: Table) -> DataSummary:
        return standardization.summarize_table(table)

    def create_trainer(self, table: Table, feature_schema: FeatureSchema) -> TrainFunction:
        """Return a function that averages the weights over the second half of its steps, which reduces SGD noise."""
        rows, ground_truth = build_examples(table, feature_schema)
        one_hot = np.eye(len(feature_schema.classes), dtype=np.float32)

        def train_model(model: np.ndarray, step_count: int, rng: np.random.Generator) -> np.ndarray:
            weights = model.reshape(-1, len(one_hot)).copy()
            weight_sum = np.zeros_like(weights)
            for first_step in range(0, step_count, STEPS_PER_CHUNK):
                row_indices = rng.integers(len(rows), size=(min(STEPS_PER_CHUNK, step_count - first_step), BATCH_SIZE))
                batches = rows[row_indices]
                scaled_batches = batches * (LEARNING_RATE / BATCH_SIZE)
                chunk = zip(batches, scaled_batches, one_hot[ground_truth[row_indices]], strict=True)
                for step, (batch, scaled_batch, targets) in enumerate(chunk, first_step):
                    weights -= scaled_batch.T.dot(compute_score_gradients(batch.dot(weights), targets))
                    if step >= step_count // 2:
                        weight_sum += weights
            delta = weight_sum.ravel() / (step_count - step_count // 2) - model
            return clip_norm(delta, self.compute_max_update_norm(feature_schema, step_count))

        return train_model

    def build_feature_schema(self, summaries: Sequence[DataSummary]) -> FeatureSchema:
        feature_schema = standardization.build_feature_schema(summaries)
        if len(feature_schema.classes) < 2:
            raise AcclimateError(f"the devices have fewer than two classes in the label column {self.label}")
        return feature_schema

    def validate_summary(self, summary: DataSummary, feature_schema: FeatureSchema) -> None:
        standardization.validate_features(summary.features, feature_schema)
        _encode_labels(summary.classes, feature_schema)

    def initialize_model(self, feature_schema: FeatureSchema, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(_compute_model_size(feature_schema), np.float32)

    def compute_max_update_norm(self, feature_schema: FeatureSchema, step_count: int) -> float:
        return 4 * step_count**0.25

    def decode_update(self, update: np.ndarray, feature_schema: FeatureSchema) -> tuple[np.ndarray, np.ndarray]:
        validate_size(update, _compute_model_size(feature_schema))
        return update, SINGLE_PART_FRACTIONS

    def create_scorer(self, table: Table, feature_schema: FeatureSchema) -> Scorer:
        """Return an accuracy function. A row whose class is not in `feature_schema` counts as misclassified."""
        rows, ground_truth = build_examples(table, feature_schema)
        row_count = len(table.values)

        def compute_accuracy(model: np.ndarray) -> float:
            predictions = rows.dot(model.reshape(rows.shape[1], -1)).argmax(1)
            return int(np.count_nonzero(predictions == ground_truth)) / row_count

        return compute_accuracy

    def export_model(
        self, model: np.ndarray, feature_schema: FeatureSchema, contributions: Mapping[str, Contribution]
    ) -> Learned:
        weights = model.reshape(-1, len(feature_schema.classes))
        return Learned(
            **dict(feature_schema),
            learner="svm",
            clip=standardization.MAX_Z_SCORE,
            weights=weights[:-1].T.tolist(),
            biases=weights[-1].tolist(),
        )


def build_examples(table: Table, feature_schema: FeatureSchema) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardized rows of the job's classes, with a bias input of 1 appended, and their class indices."""
    rows = standardization.standardize_table(table, feature_schema)
    ground_truth = _encode_labels(table.labels, feature_schema)
    return np.pad(rows, ((0, 0), (0, 1)), constant_values=1)[ground_truth >= 0], ground_truth[ground_truth >= 0]


def compute_score_gradients(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the gradient of the loss with respect to `scores`. `targets` holds each row's class, one-hot encoded."""
    ones = np.ones((targets.shape[1], 1), np.float32)  # On arrays this small, a dot product is faster than `sum`.
    gradients = scores - ((scores * targets).dot(ones) - 1)
    np.minimum(np.maximum(gradients, 0, out=gradients), 1, out=gradients)
    gradients -= gradients.dot(ones) * targets
    return gradients


def _encode_labels(labels: Sequence[str], feature_schema: FeatureSchema) -> np.ndarray:
    """Return the class index of each label, or -1 for an unknown class. Raise AcclimateError if all are unknown."""
    index_by_class = {name.casefold(): index for index, name in enumerate(feature_schema.classes)}
    indices = np.array([index_by_class.get(name.casefold(), -1) for name in labels])
    if not (indices >= 0).any():
        raise AcclimateError(f"the table has none of the job's classes, such as {feature_schema.classes[0]}")
    return indices


def _compute_model_size(feature_schema: FeatureSchema) -> int:
    return (len(feature_schema.features) + 1) * len(feature_schema.classes)
