"""The budget-limited bandit. An arm is an interval: the number of local steps between two updates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Protocol

from pydantic import Field

from schemas.federation import CostModel

EXPLORATION_WEIGHT = 0.5
DISCOUNT_FACTOR = 0.95  # It applies in each round, because the best interval changes as the model converges.
MAX_REWARD = 3.0


@dataclass
class BanditStats:
    """The discounted statistics of one bandit, by arm. It is part of `state.Snapshot`, so aliases are stored JSON keys.

    A reward is a round's utility as a multiple of `baseline_utility`, the moving average over recent rounds.
    """

    pull_counts: Annotated[dict[int, float], Field(alias="pulls")] = field(default_factory=dict)
    reward_sums: Annotated[dict[int, float], Field(alias="rewards")] = field(default_factory=dict)
    baseline_utility: Annotated[float, Field(alias="par")] = 0
    round_count: Annotated[int, Field(alias="rounds")] = 0

    def estimate_reward(self, arm: int) -> float:
        """Return the mean reward of `arm`, including one pseudo-observation at the mean reward of the adjacent arms."""
        get_reward = self.reward_sums.get
        get_pull_count = self.pull_counts.get
        lower_arm = arm // 2
        upper_arm = arm * 2
        prior_reward_sum = 1 + get_reward(lower_arm, 0) + get_reward(upper_arm, 0)
        prior_pull_count = 1 + get_pull_count(lower_arm, 0) + get_pull_count(upper_arm, 0)
        return (prior_reward_sum / prior_pull_count + get_reward(arm, 0)) / (1 + get_pull_count(arm, 0))


class IntervalPolicy(Protocol):
    def select_interval(
        self, stats: BanditStats, arms: Sequence[int], cost_model: CostModel, remaining_budget: float
    ) -> int:
        """Return one of `arms`, all of which are affordable within `remaining_budget`."""

    def record_utility(self, stats: BanditStats, interval: int, utility: float) -> None: ...


def list_intervals(max_interval: int) -> list[int]:
    """Return the powers of two up to `max_interval`, and `max_interval` itself."""
    return sorted({*(2**exponent for exponent in range(max_interval.bit_length())), max_interval})


class Bandit:
    """Fractional KUBE: it selects the arm with the highest upper confidence bound on utility per unit of cost.

    A job may last only three rounds, too few to try every arm. Each arm therefore starts from a prior gain with
    diminishing returns, and the bandit learns a multiplier of that gain.
    """

    def __init__(self, half_gain_steps: float) -> None:
        self._half_gain_steps = half_gain_steps

    def select_interval(
        self, stats: BanditStats, arms: Sequence[int], cost_model: CostModel, remaining_budget: float
    ) -> int:
        log_round_count = math.log1p(stats.round_count)

        def compute_utility_density(arm: int) -> float:
            exploration_bonus = EXPLORATION_WEIGHT * math.sqrt(log_round_count / (1 + stats.pull_counts.get(arm, 0)))
            upper_bound = stats.estimate_reward(arm) * (1 + exploration_bonus)
            return upper_bound * self._compute_prior_gain(arm) / cost_model.compute_cost(arm)

        return max(arms, key=compute_utility_density)

    def record_utility(self, stats: BanditStats, interval: int, utility: float) -> None:
        """Reward `interval` relative to recent rounds, because every arm's utility falls as the model converges."""
        normalized_utility = max(utility, 0) / self._compute_prior_gain(interval)
        baseline_utility = stats.baseline_utility or normalized_utility
        reward = min(normalized_utility / baseline_utility, MAX_REWARD) if baseline_utility else 0
        for totals, increment in (stats.pull_counts, 1), (stats.reward_sums, reward):
            for arm in totals:
                totals[arm] *= DISCOUNT_FACTOR
            totals[interval] = totals.get(interval, 0) + increment
        stats.round_count += 1
        stats.baseline_utility = (baseline_utility + normalized_utility / stats.estimate_reward(interval)) / 2

    def _compute_prior_gain(self, interval: int) -> float:
        return interval / (interval + self._half_gain_steps)
