"""The learners of federated jobs. Each is a frozen model of its options that implements `base.Learner`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from acclimate.errors import AcclimateError
from acclimate.learners.adapter import AdapterLearner
from acclimate.learners.base import Learner, TableLearner
from acclimate.learners.kmeans import KMeansLearner, assign_clusters
from acclimate.learners.standardization import standardize_table
from acclimate.learners.svm import SvmLearner
from acclimate.learners.tables import Table
from schemas.base import format_validation_error
from schemas.federation import JobPlan, Learned, TestSet

LEARNERS: dict[str, Callable[..., Learner]] = {
    "svm": SvmLearner,
    "kmeans": KMeansLearner,
    "environments": KMeansLearner,  # It clusters the result of `tables.build_embedding_table`.
    "adapter": AdapterLearner,
}


def create_learner(plan: JobPlan) -> Learner:
    if plan.learner not in LEARNERS:
        raise AcclimateError(f"unknown learner {plan.learner!r}: expected one of {', '.join(LEARNERS)}")
    try:
        return LEARNERS[plan.learner](**plan.options)
    except ValidationError as error:
        raise AcclimateError(f"invalid {plan.learner} options: {format_validation_error(error)}") from None


def read_test_set(plan: JobPlan, path: Path) -> TestSet:
    if plan.learner not in ("svm", "kmeans") or not isinstance(learner := create_learner(plan), TableLearner):
        raise AcclimateError(f"the {plan.learner} learner takes no test table: only svm and kmeans support one")
    table = learner.read_table(path)
    return TestSet(features=table.features, values=table.values.astype("<f8").tobytes(), labels=tuple(table.labels))


def predict(learned: Learned, table: Table) -> list[str] | list[int]:
    """Apply an exported SVM or K-means model to each row of a table.

    Args:
        learned: The model, as returned by `Fleet.learned`.
        table: The rows in their original units, as returned by `tables.read`. Columns are matched by name.

    Returns:
        For each row, its class name (SVM) or the index of its cluster in `learned.clusters` (K-means).

    Raises:
        AcclimateError: If `learned` is an adapter, or if `table` lacks one of its features.
    """
    if learned.clip is None:
        raise AcclimateError(f"cannot predict on a table with a model from the {learned.learner} learner")
    rows = standardize_table(table, learned, learned.clip)
    if learned.clusters:
        centers = (np.array([cluster.centre for cluster in learned.clusters]) - learned.means) / learned.spreads
        return assign_clusters(rows, centers).tolist()
    scores = rows @ np.array(learned.weights).T + learned.biases
    return [learned.classes[index] for index in scores.argmax(1)]
