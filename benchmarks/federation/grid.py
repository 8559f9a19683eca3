"""Measures the budget that each method needs to reach the target score. A run that misses it counts its full budget."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from statistics import geometric_mean

from benchmarks.federation.acsync import create_ac_sync_method
from benchmarks.federation.baselines import ACCLIMATE_ASYNC, INTERVALS, VARIANTS, create_fixed_method
from benchmarks.federation.problems import Problem
from benchmarks.federation.simulation import Method, Scenario, simulate_all_seeds

DEVICE_COUNTS = 3, 10, 100
HETEROGENEITIES = 1, 6, 15
ROUND_COSTS = 10, 100, 1000
MIN_REPORTED_HETEROGENEITY = 6  # Lower values count only in the breakdown of the speedup by heterogeneity.
MAX_VARIANT_DEVICE_COUNT = 10  # Variants are compared only on scenarios with at most this many devices.
BUDGET_MULTIPLIER = 20  # It multiplies the slowest device's cost of taking all the required steps in one round.
MAX_ROUNDS = 400
# The candidates for AC-sync's control parameter. Its authors use the last, which yields too short intervals here.
PHI_VALUES = 2.5e-12, 2.5e-10, 2.5e-8, 2.5e-6, 2.5e-2
COST_JITTER = 0.4
# Maps each `Scenario` field by which the speedup is broken down to its name in the metric keys.
BREAKDOWN_FIELDS = {
    "heterogeneity": "heterogeneity",
    "round_cost": "round_cost",
    "device_count": "devices",
    "is_skewed": "skewed",
}


def list_scenarios(problem: Problem) -> list[Scenario]:
    return [
        Scenario(
            problem,
            device_count,
            is_skewed,
            heterogeneity,
            round_cost,
            BUDGET_MULTIPLIER * (round_cost + heterogeneity * problem.required_step_count),
        )
        for device_count, is_skewed, heterogeneity, round_cost in product(
            DEVICE_COUNTS, (False, True), HETEROGENEITIES, ROUND_COSTS
        )
    ]


def measure_budget(method: Method, scenarios: Iterable[Scenario]) -> float:
    """Return the geometric mean of the budget that `method` needs to reach the target score."""
    return geometric_mean(
        result.budget_used
        for scenario in scenarios
        for result in simulate_all_seeds(scenario, method, stop_at_target=True)
    )


def tune_ac_sync(problem: Problem) -> Method:
    """Return AC-sync with the control parameter that needs the least budget on three devices."""
    scenarios = [scenario for scenario in list_scenarios(problem) if scenario.device_count == 3]
    return min(map(create_ac_sync_method, PHI_VALUES), key=lambda method: measure_budget(method, scenarios))


def measure_fixed_sync_budget(scenario: Scenario) -> float:
    """Return the budget that the best fixed synchronous interval needs in `scenario`.

    The number of rounds that an interval needs does not depend on the costs, so it is measured once, at unit costs.
    """
    min_budget = scenario.budget
    for interval in INTERVALS:
        if (cost_per_round := scenario.round_cost + scenario.heterogeneity * interval) < min_budget:
            max_round_count = max(
                grid_scenario.budget // (grid_scenario.round_cost + grid_scenario.heterogeneity * interval)
                for grid_scenario in list_scenarios(scenario.problem)
            )
            unit_cost_scenario = replace(
                scenario, heterogeneity=1, round_cost=1, budget=min(max_round_count, MAX_ROUNDS) * (1 + interval)
            )
            results = simulate_all_seeds(unit_cost_scenario, create_fixed_method("sync", interval), stop_at_target=True)
            round_counts = [result.merge_count + (not result.has_reached_target) for result in results]
            budget = geometric_mean(min(round_count * cost_per_round, scenario.budget) for round_count in round_counts)
            min_budget = min(min_budget, budget)
    return min_budget


def find_best_async_interval(scenarios: Sequence[Scenario], start_interval: int) -> int:
    """Search INTERVALS locally from `start_interval`, until both adjacent intervals need more budget."""
    candidates = [interval for interval in INTERVALS if start_interval / 2 <= interval <= 2 * start_interval]
    best_interval = min(
        candidates, key=lambda interval: measure_budget(create_fixed_method("async", interval), scenarios)
    )
    return best_interval if best_interval == start_interval else find_best_async_interval(scenarios, best_interval)


def run_grid(problems: Sequence[Problem]) -> dict[str, float]:
    all_scenarios = [scenario for problem in problems for scenario in list_scenarios(problem)]
    reported_scenarios = [
        scenario for scenario in all_scenarios if scenario.heterogeneity >= MIN_REPORTED_HETEROGENEITY
    ]
    ac_sync_methods = {problem: tune_ac_sync(problem) for problem in problems}
    acclimate_budgets = {}
    fixed_sync_budgets = {}
    ac_sync_budgets = {}
    for scenario in all_scenarios:
        acclimate_budgets[scenario] = measure_budget(ACCLIMATE_ASYNC, [scenario])
        fixed_sync_budgets[scenario] = measure_fixed_sync_budget(scenario)
        ac_sync_budgets[scenario] = measure_budget(ac_sync_methods[scenario.problem], [scenario])
    best_sync_budgets = {
        scenario: min(fixed_sync_budgets[scenario], ac_sync_budgets[scenario]) for scenario in all_scenarios
    }
    async_interval = find_best_async_interval(reported_scenarios, 32)
    fixed_async_method = create_fixed_method("async", async_interval)

    def compute_speedup(get_baseline_budget: Callable[[Scenario], float], scenarios: Iterable[Scenario]) -> float:
        ratios = (get_baseline_budget(scenario) / acclimate_budgets[scenario] for scenario in scenarios)
        return round(geometric_mean(ratios), 2)

    def compute_speedup_over(method: Method, scenarios: Iterable[Scenario]) -> float:
        return compute_speedup(lambda scenario: measure_budget(method, [scenario]), scenarios)

    results = [
        result
        for scenario in all_scenarios
        for result in simulate_all_seeds(scenario, ACCLIMATE_ASYNC, stop_at_target=True)
    ]
    metrics = {
        "budget_speedup": compute_speedup(best_sync_budgets.get, reported_scenarios),
        "speedup_vs_async_fixed": compute_speedup_over(fixed_async_method, reported_scenarios),
        "async_fixed_interval": async_interval,
        "speedup_vs_sync_fixed": compute_speedup(fixed_sync_budgets.get, reported_scenarios),
        "speedup_vs_ac_sync": compute_speedup(ac_sync_budgets.get, reported_scenarios),
        "over_budget": sum(result.over_budget_count for result in results),
        "runs": len(results),
        "runs_never_near": sum(not result.has_reached_target for result in results),
    }
    for problem in problems:
        name = problem.name
        problem_scenarios = [scenario for scenario in reported_scenarios if scenario.problem is problem]
        variant_scenarios = [
            scenario for scenario in problem_scenarios if scenario.device_count <= MAX_VARIANT_DEVICE_COUNT
        ]
        metrics[f"{name}_central"] = round(100 * problem.centralized_score, 1)
        metrics[f"{name}_budget_speedup"] = compute_speedup(best_sync_budgets.get, problem_scenarios)
        metrics[f"{name}_speedup_vs_async_fixed"] = compute_speedup_over(fixed_async_method, problem_scenarios)
        for field_name, key_name in BREAKDOWN_FIELDS.items():
            breakdown_scenarios = (
                [scenario for scenario in all_scenarios if scenario.problem is problem]
                if field_name == "heterogeneity"
                else problem_scenarios
            )
            for value in sorted({getattr(scenario, field_name) for scenario in breakdown_scenarios}):
                subset = (scenario for scenario in breakdown_scenarios if getattr(scenario, field_name) == value)
                metric_key = f"{name}_budget_speedup_{key_name}_{value}".lower()
                metrics[metric_key] = compute_speedup(best_sync_budgets.get, subset)
        tuned_async_method = create_fixed_method("async", find_best_async_interval(variant_scenarios, async_interval))
        metrics[f"{name}_speedup_vs_own_async_fixed"] = compute_speedup_over(tuned_async_method, variant_scenarios)
        metrics |= {
            f"{name}_speedup_vs_{method.name}": compute_speedup_over(method, variant_scenarios) for method in VARIANTS
        }
        metrics[f"{name}_measured_costs_ratio"] = compute_speedup(
            lambda scenario: measure_budget(ACCLIMATE_ASYNC, [replace(scenario, jitter=COST_JITTER)]), variant_scenarios
        )
        metrics[f"{name}_sync_needs_in_shortest_rounds"] = round(
            geometric_mean(best_sync_budgets[scenario] / (scenario.round_cost + 1) for scenario in problem_scenarios), 2
        )
    return metrics
