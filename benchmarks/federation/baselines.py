"""Alternative interval policies. They run in the same coordinator, with the same aggregation and validation."""

from collections.abc import Sequence

import numpy as np

from benchmarks.federation.simulation import Method, Scenario
from cloud_hub.federation.bandit import Bandit, BanditStats, list_intervals
from schemas.federation import CostModel, JobConfig

MAX_INTERVAL = JobConfig.model_fields["longest_interval"].default
INTERVALS = list_intervals(MAX_INTERVAL)


def clip_interval_to_budget(interval: int, cost_model: CostModel, remaining_budget: float) -> int:
    """Shorten `interval` so that the final round fits in `remaining_budget`."""
    return max(1, min(interval, int((remaining_budget - cost_model.round) / cost_model.step)))


class FixedIntervalPolicy:
    def __init__(self, interval: int) -> None:
        self._interval = interval

    def select_interval(
        self, stats: BanditStats, arms: Sequence[int], cost_model: CostModel, remaining_budget: float
    ) -> int:
        return clip_interval_to_budget(self._interval, cost_model, remaining_budget)

    def record_utility(self, stats: BanditStats, interval: int, utility: float) -> None:
        """Ignore `utility`."""


class LiteralOl4elPolicy:
    """OL4EL as published: try each arm once, then sample arms by how often each fits in the remaining budget."""

    def __init__(self, scenario: Scenario) -> None:
        self._rng = np.random.default_rng(scenario.seed)

    def select_interval(
        self, stats: BanditStats, arms: Sequence[int], cost_model: CostModel, remaining_budget: float
    ) -> int:
        if untried_arms := [arm for arm in arms if arm not in stats.pull_counts]:
            return int(self._rng.choice(untried_arms))
        round_counts = np.array([max(1, remaining_budget // cost_model.compute_cost(arm)) for arm in arms])
        return int(self._rng.choice(arms, p=round_counts / round_counts.sum()))

    def record_utility(self, stats: BanditStats, interval: int, utility: float) -> None:
        stats.pull_counts[interval] = 1


class SmallChangeBandit(Bandit):
    """Acclimate's bandit with the OL4EL reward, which is higher for a smaller change of the model."""

    def record_utility(self, stats: BanditStats, interval: int, utility: float) -> None:
        super().record_utility(stats, interval, 1 / (utility + 1e-9))


class PriorOnlyBandit(Bandit):
    """Acclimate's bandit with only its prior. This ablation measures the benefit of learning from rewards."""

    def record_utility(self, stats: BanditStats, interval: int, utility: float) -> None:
        """Ignore `utility`."""


def create_fixed_method(mode: str, interval: int) -> Method:
    return Method(f"fixed_{mode}_{interval}", mode, lambda _: FixedIntervalPolicy(interval))


ACCLIMATE_ASYNC = Method("ours", "async")
ACCLIMATE_SYNC = Method("ours_sync", "sync")
LITERAL_OL4EL = Method("literal", "async", LiteralOl4elPolicy)
VARIANTS = (
    ACCLIMATE_SYNC,
    LITERAL_OL4EL,
    Method("small_change", "async", lambda scenario: SmallChangeBandit(scenario.problem.learner.half_gain_steps)),
    Method("first_guess", "async", lambda scenario: PriorOnlyBandit(scenario.problem.learner.half_gain_steps)),
    Method("test_set", "async", has_test_set=True),
)
