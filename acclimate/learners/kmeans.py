"""K-means on a table or on embeddings. An update holds each center's delta, then each cluster's fraction of rows."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from acclimate.errors import AcclimateError
from acclimate.learners import standardization, tables
from acclimate.learners.base import Contribution, Scorer, TrainFunction, clip_norm, validate_size
from acclimate.learners.tables import Table, TableOptions
from schemas.federation import Cluster, DataSummary, FeatureSchema, Learned

BATCH_SIZE = 256
FRACTION_SAMPLE_SIZE = 2048  # The number of rows from which the cluster fractions are estimated.
COUNT_DECAY = 0.5  # Each step multiplies the row counts of earlier batches by this factor.
MIN_DEVICE_FRACTION = 0.05  # An exported cluster lists the devices with at least this fraction of their rows in it.


class KMeansLearner(TableOptions):
    cluster_count: Annotated[int, Field(ge=2, le=100, alias="clusters")] = 3

    half_gain_steps: ClassVar[float] = 0.1  # A single step already moves each center to the mean of its rows.
    metric: ClassVar[str] = "variance explained"

    def read_table(self, path: Path) -> Table:
        return tables.read(path, self)

    def summarize_table(self, table: Table) -> DataSummary:
        return standardization.summarize_table(Table(table.features, table.values))

    def create_trainer(self, table: Table, feature_schema: FeatureSchema) -> TrainFunction:
        """Return a function that measures the cluster fractions first, and then trains.

        After training, a device with data from only one cluster would have divided that data among all the centers.
        """
        rows = standardization.standardize_table(table, feature_schema)
        one_hot = np.eye(self.cluster_count, dtype=np.float32)

        def train_model(model: np.ndarray, step_count: int, rng: np.random.Generator) -> np.ndarray:
            def sample_rows(max_count: int) -> np.ndarray:
                return rows if len(rows) <= max_count else rows[rng.integers(len(rows), size=max_count)]

            centers = model.reshape(self.cluster_count, -1).copy()
            fractions = one_hot[assign_clusters(sample_rows(FRACTION_SAMPLE_SIZE), centers)].mean(0)
            running_counts = np.zeros((self.cluster_count, 1), np.float32)
            for _ in range(step_count):
                batch = sample_rows(BATCH_SIZE)
                membership = one_hot[assign_clusters(batch, centers)].T
                batch_counts = membership.sum(1, keepdims=True)
                running_counts = COUNT_DECAY * running_counts + batch_counts
                centers += (membership.dot(batch) - batch_counts * centers) / np.maximum(running_counts, 1)
            delta = clip_norm(centers.ravel() - model, self.compute_max_update_norm(feature_schema, step_count))
            return np.concatenate([delta, fractions])

        return train_model

    def build_feature_schema(self, summaries: Sequence[DataSummary]) -> FeatureSchema:
        return standardization.build_feature_schema(summaries)

    def validate_summary(self, summary: DataSummary, feature_schema: FeatureSchema) -> None:
        standardization.validate_features(summary.features, feature_schema)

    def initialize_model(self, feature_schema: FeatureSchema, rng: np.random.Generator) -> np.ndarray:
        """Return centers that are all close to the mean, so that no cluster starts empty."""
        return rng.normal(0, 0.1, self.cluster_count * len(feature_schema.features)).astype(np.float32)

    def compute_max_update_norm(self, feature_schema: FeatureSchema, step_count: int) -> float:
        return 2 * math.sqrt(self.cluster_count * len(feature_schema.features))

    def decode_update(self, update: np.ndarray, feature_schema: FeatureSchema) -> tuple[np.ndarray, np.ndarray]:
        validate_size(update, self.cluster_count * (len(feature_schema.features) + 1))
        fractions = update[-self.cluster_count :].astype(float)
        if fractions.min() < 0 or abs(fractions.sum() - 1) > 1e-3:
            raise AcclimateError("invalid update: the cluster fractions must be non-negative and sum to 1")
        return update[: -self.cluster_count], fractions / fractions.sum()

    def create_scorer(self, table: Table, feature_schema: FeatureSchema) -> Scorer:
        rows = standardization.standardize_table(table, feature_schema)
        sum_of_squares = max(float((rows**2).sum()), 1e-9)

        def compute_explained_variance(model: np.ndarray) -> float:
            distances = _compute_relative_distances(rows, model.reshape(self.cluster_count, -1))
            return -float(distances.min(1).sum()) / sum_of_squares

        return compute_explained_variance

    def export_model(
        self, model: np.ndarray, feature_schema: FeatureSchema, contributions: Mapping[str, Contribution]
    ) -> Learned:
        """Return the clusters in descending order of size, with their centers in the data's original units."""
        total_row_count = sum(contribution.row_count for contribution in contributions.values())

        def build_cluster(index: int, center: np.ndarray) -> Cluster:
            fleet_fraction = sum(
                contribution.row_count * contribution.part_fractions[index] / total_row_count
                for contribution in contributions.values()
            )
            return Cluster(
                centre=(center * feature_schema.spreads + feature_schema.means).tolist(),
                share=round(fleet_fraction, 4),
                devices={
                    device: round(contribution.part_fractions[index], 4)
                    for device, contribution in contributions.items()
                    if contribution.part_fractions[index] >= MIN_DEVICE_FRACTION
                },
            )

        clusters = [build_cluster(index, center) for index, center in enumerate(model.reshape(self.cluster_count, -1))]
        clusters.sort(key=lambda cluster: -cluster.share)
        return Learned(
            **dict(feature_schema), learner="kmeans", clip=standardization.MAX_Z_SCORE, clusters=tuple(clusters)
        )


def assign_clusters(rows: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the index of the nearest center for each row."""
    return _compute_relative_distances(rows, centers).argmin(1)


def _compute_relative_distances(rows: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the squared distance from each row to each center, minus the row's squared norm."""
    return (centers * centers).sum(1) - 2 * rows.dot(centers.T)
