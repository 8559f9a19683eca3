"""AC-sync, reimplemented from Wang et al., "Adaptive Federated Learning in Resource Constrained Edge Computing
Systems". Its extra gradient computations and its final round are not charged, which favors it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from acclimate.learners import svm
from benchmarks.federation.baselines import MAX_INTERVAL, clip_interval_to_budget
from benchmarks.federation.simulation import Method, Scenario
from cloud_hub.federation.bandit import BanditStats
from schemas.federation import CostModel

BATCH_SIZE = 100
MAX_INTERVAL_GROWTH = 10  # The next interval is at most this multiple of the previous one.


@dataclass(frozen=True)
class SmoothnessEstimate:
    """The Lipschitz constants of one device's loss (`rho`) and gradient (`beta`), and its global-model gradient."""

    rho: float
    beta: float
    gradient: np.ndarray


def estimate_smoothness(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], local_model: np.ndarray, global_model: np.ndarray
) -> SmoothnessEstimate:
    local_loss, local_gradient = objective(local_model)
    global_loss, global_gradient = objective(global_model)
    distance = float(np.linalg.norm(local_model - global_model))
    rho, beta = (
        (abs(local_loss - global_loss) / distance, np.linalg.norm(local_gradient - global_gradient) / distance)
        if distance > 1e-10
        else (0, 0)
    )
    return SmoothnessEstimate(rho, max(float(beta), 1e-5), global_gradient)


def compute_best_interval(
    estimates: Sequence[SmoothnessEstimate],
    row_counts: Sequence[int],
    previous_interval: int,
    cost_model: CostModel,
    budget: float,
    learning_rate: float,
    phi: float,
) -> int:
    """Return the interval `tau` that minimizes the upper bound on the final loss. Greek names follow the paper."""
    rho, beta = np.average([(estimate.rho, estimate.beta) for estimate in estimates], 0, row_counts)
    gradients = np.array([estimate.gradient for estimate in estimates])
    delta = np.average(np.linalg.norm(gradients - np.average(gradients, 0, row_counts), axis=1), 0, row_counts)
    tau = np.arange(1, MAX_INTERVAL_GROWTH * previous_interval + 1)
    with np.errstate(over="ignore", invalid="ignore"):
        drift = np.maximum(0, delta / beta * ((1 + learning_rate * beta) ** tau - 1) - learning_rate * delta * tau)
        cost_per_step = cost_model.step + cost_model.round / tau
        cost_term = cost_per_step / (budget - cost_model.compute_cost(1)) / (2 * learning_rate * phi)
        loss_bound = cost_term + np.sqrt(cost_term**2 + rho * drift / (learning_rate * phi * tau)) + rho * drift
    return min(int(tau[np.nanargmin(loss_bound)]), MAX_INTERVAL)


class AcSyncPolicy:
    def __init__(self, scenario: Scenario, phi: float) -> None:
        fleet = scenario.fleet
        self._problem = scenario.problem
        self._feature_schema = fleet.feature_schema
        self._budget = scenario.budget
        self._phi = phi
        self._objectives = [self._problem.create_objective(table, fleet.feature_schema) for table in fleet.tables]
        self._row_counts = [len(table.values) for table in fleet.tables]
        self._rng = np.random.default_rng(scenario.seed)
        self._local_models: dict[int, np.ndarray] = {}
        self._estimates: dict[int, SmoothnessEstimate] = {}
        self._interval = 1

    def observe_update(self, device_index: int, global_model: np.ndarray, update: np.ndarray) -> None:
        if device_index in self._local_models:
            row_indices = self._rng.integers(self._row_counts[device_index], size=BATCH_SIZE)
            objective = self._objectives[device_index]
            self._estimates[device_index] = estimate_smoothness(
                lambda model: objective(model, row_indices), self._local_models[device_index], global_model
            )
        model_delta = self._problem.learner.decode_update(update, self._feature_schema)[0]
        self._local_models[device_index] = global_model + model_delta

    def select_interval(
        self, stats: BanditStats, arms: Sequence[int], cost_model: CostModel, remaining_budget: float
    ) -> int:
        if self._estimates:
            estimates = list(self._estimates.values())
            row_counts = [self._row_counts[device_index] for device_index in self._estimates]
            learning_rate = svm.LEARNING_RATE if self._feature_schema.classes else 1
            self._interval = compute_best_interval(
                estimates, row_counts, self._interval, cost_model, self._budget, learning_rate, self._phi
            )
        return clip_interval_to_budget(self._interval, cost_model, remaining_budget)

    def record_utility(self, stats: BanditStats, interval: int, utility: float) -> None:
        """Ignore `utility`. This policy adapts in `observe_update`."""


def create_ac_sync_method(phi: float) -> Method:
    return Method(f"ac_sync_{phi}", "sync", lambda scenario: AcSyncPolicy(scenario, phi))
