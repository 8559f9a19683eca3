"""Tests of the interval bandit with synthetic utilities."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cloud_hub.federation.bandit import Bandit, BanditStats, list_intervals
from schemas.federation import CostModel

ARMS = list_intervals(1024)


def find_most_selected_arm(compute_utility, cost_model):
    bandit = Bandit(64)
    stats = BanditStats()
    selected_arms = []
    for round_index in range(200):
        selected_arms.append(bandit.select_interval(stats, ARMS, cost_model, 1e9))
        bandit.record_utility(stats, selected_arms[-1], compute_utility(selected_arms[-1]) * 0.98**round_index)
    return Counter(selected_arms[100:]).most_common(1)[0][0]


@pytest.mark.parametrize("best_arm", [16, 64, 256])
def test_bandit_converges_to_best_utility_per_cost_while_utility_decays(best_arm):
    cost_model = CostModel(step=1, round=100)
    assert find_most_selected_arm(lambda arm: min(arm / best_arm, best_arm / arm), cost_model) == best_arm


def test_initial_interval_increases_with_round_cost_and_decreases_with_step_cost():
    def select_arm(step_cost, round_cost):
        return Bandit(64).select_interval(BanditStats(), ARMS, CostModel(step=step_cost, round=round_cost), 1e9)

    assert select_arm(15, 10) < select_arm(1, 10) < select_arm(1, 1000) < select_arm(0, 1000) == 1024


@given(st.lists(st.floats(-1e12, 1e12), max_size=30), st.integers(1, 2000))
def test_bandit_bounds_arms_and_rewards_for_any_utility(utilities, max_interval):
    bandit = Bandit(64)
    stats = BanditStats()
    arms = list_intervals(max_interval)
    for utility in utilities:
        arm = bandit.select_interval(stats, arms, CostModel(step=1, round=10), 1e9)
        assert 1 <= arm <= max_interval
        bandit.record_utility(stats, arm, utility)
    assert all(0 <= stats.reward_sums[arm] <= 3.001 * pull_count for arm, pull_count in stats.pull_counts.items())
