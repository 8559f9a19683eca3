"""The two learning problems, and the partitioning of their data among devices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np

from acclimate.learners import create_learner, svm
from acclimate.learners.base import Scorer, TableLearner
from acclimate.learners.kmeans import assign_clusters
from acclimate.learners.standardization import standardize_table
from acclimate.learners.tables import Table, build_embedding_table
from acclimate.utils.filesystem import describe_blob
from benchmarks.data import BenchmarkData, hash_source, load_embedding_graph, load_or_compute
from benchmarks.simulation.scenes import flatten_rides, group_rides_by_time
from schemas.federation import FeatureSchema, JobPlan

HUB_ROW_COUNT = 300  # These rows are withheld from the devices, as the hub's optional test set.
DIRICHLET_ALPHA = 0.5  # The concentration of the distribution that divides each class among the devices.
SOURCE_PATHS = (
    "schemas/federation.py",
    "acclimate/learners",
    "cloud_hub/federation",
    "edge_agent/federation",
    *(f"benchmarks/federation/{name}.py" for name in ("problems", "simulation", "baselines", "acsync")),
)
Objective = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]  # (model, row_indices) -> (loss, gradient)


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    plan: JobPlan
    train_table: Table
    test_table: Table
    required_step_count: int  # The approximate number of steps to convergence. It sets the grid's budgets.

    @cached_property
    def learner(self) -> TableLearner:
        return create_learner(self.plan)

    @cached_property
    def cache_key(self) -> tuple[str, str]:
        """The hashes of the data and the source code, so that a change to either invalidates cached results."""
        buffers = (
            np.asarray(array).tobytes()
            for table in (self.train_table, self.test_table)
            for array in (table.values, table.labels)
        )
        return describe_blob(b"".join(buffers)).sha256, hash_source(*SOURCE_PATHS)

    def create_test_scorer(self, feature_schema: FeatureSchema) -> Scorer:
        """Return a scorer for accuracy or, for clusters, for the mean F1 under the best matching to times of day."""
        if feature_schema.classes:
            return self.learner.create_scorer(self.test_table, feature_schema)
        rows = standardize_table(self.test_table, feature_schema)
        ground_truth = np.unique(self.test_table.labels, return_inverse=True)[1]
        matchings = np.array(list(permutations(range(3))))

        def compute_f1(model: np.ndarray) -> float:
            cluster_indices = assign_clusters(rows, model.reshape(3, -1))
            confusion_matrix = np.bincount(3 * ground_truth + cluster_indices, minlength=9).reshape(3, 3)
            pair_f1 = 2 * confusion_matrix / (confusion_matrix.sum(0) + confusion_matrix.sum(1)[:, None])
            return float(pair_f1[range(3), matchings].mean(1).max())

        return compute_f1

    @cached_property
    def centralized_score(self) -> float:
        """The score of the same learner trained on all the data. K-means uses the lowest inertia of ten restarts."""
        learner = self.learner
        rng = np.random.default_rng(0)
        feature_schema = learner.build_feature_schema([learner.summarize_table(self.train_table)])
        train_model = learner.create_trainer(self.train_table, feature_schema)
        restart_count, step_count = (1, 2**16) if feature_schema.classes else (10, 100)
        initial_models = [learner.initialize_model(feature_schema, rng) for _ in range(restart_count)]
        models = [
            model + learner.decode_update(train_model(model, step_count, rng), feature_schema)[0]
            for model in initial_models
        ]
        best_model = max(models, key=learner.create_scorer(self.train_table, feature_schema))
        return self.create_test_scorer(feature_schema)(best_model)

    def partition_rows(self, device_count: int, is_skewed: bool, seed: int) -> tuple[Table, list[Table]]:
        """Return the hub's test table and each device's training table."""
        rng = np.random.default_rng(seed)
        labels = np.array(self.train_table.labels)
        permutation = rng.permutation(len(labels))
        owners = np.arange(len(permutation)) % device_count
        for class_name in np.unique(labels) if is_skewed else ():
            class_mask = labels[permutation] == class_name
            probabilities = rng.dirichlet([DIRICHLET_ALPHA] * device_count)
            owners[class_mask] = rng.choice(device_count, class_mask.sum(), p=probabilities)
        owners[:device_count] = range(device_count)  # Each device gets at least one row.
        owners[-HUB_ROW_COUNT:] = -1
        hub_indices, *shard_indices = (permutation[owners == owner] for owner in range(-1, device_count))
        return self._select_rows(hub_indices), [self._select_rows(row_indices) for row_indices in shard_indices]

    def create_objective(self, table: Table, feature_schema: FeatureSchema) -> Objective:
        """Return the loss function that the learner minimizes, which AC-sync needs to evaluate."""
        if not feature_schema.classes:
            points = standardize_table(table, feature_schema)

            def compute_inertia(model: np.ndarray, row_indices: np.ndarray) -> tuple[float, np.ndarray]:
                centers = model.reshape(3, -1)
                batch = points[row_indices]
                cluster_indices = assign_clusters(batch, centers)
                errors = centers[cluster_indices] - batch
                gradient = (np.eye(3)[cluster_indices].T @ errors).ravel() / len(row_indices)
                return float((errors**2).sum()) / 2 / len(row_indices), gradient

            return compute_inertia
        rows, ground_truth = svm.build_examples(table, feature_schema)

        def compute_hinge_loss(model: np.ndarray, row_indices: np.ndarray) -> tuple[float, np.ndarray]:
            batch = rows[row_indices]
            targets = np.eye(len(feature_schema.classes))[ground_truth[row_indices]]
            scores = batch @ model.reshape(rows.shape[1], -1)
            margins = (1 - targets + scores - (scores * targets).sum(1, keepdims=True)).clip(0)
            loss = np.where(margins < 1, margins**2 / 2, margins - 0.5).sum()
            gradient = (batch.T @ svm.compute_score_gradients(scores, targets)).ravel() / len(row_indices)
            return float(loss) / len(row_indices), gradient

        return compute_hinge_loss

    def _select_rows(self, row_indices: np.ndarray) -> Table:
        table = self.train_table
        return Table(table.features, table.values[row_indices], [table.labels[index] for index in row_indices])


def load_wafer_problem(data: BenchmarkData) -> Problem:
    plan = JobPlan(learner="svm", options={"label": "defect"}, budget=1)
    train_table, test_table = (
        create_learner(plan).read_table(data.directory / f"wafer/{split}.csv") for split in ("train", "test")
    )
    return Problem("svm", plan, train_table, test_table, 256)


def load_time_of_day_problem(data: BenchmarkData) -> Problem:
    def build_table(split: str) -> Table:
        images = [
            image for rides in group_rides_by_time(getattr(data, split)).values() for image in flatten_rides(rides)
        ]
        table = build_embedding_table(np.array([image.embedding for image in images]))
        return Table(table.features, table.values, [image.scene[0] for image in images])

    cache_key = (
        "signatures",
        hash_source("acclimate/inference/embeddings.py"),
        describe_blob(load_embedding_graph()),
        data.directory,
        data.evaluation_file,
    )
    train_table, test_table = load_or_compute(cache_key, lambda: (build_table("train"), build_table("test")))
    plan = JobPlan(learner="environments", options={"clusters": 3}, budget=1)
    return Problem("kmeans", plan, train_table, test_table, 2)
