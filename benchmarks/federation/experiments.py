"""The three OL4EL experiments: the score at equal budget as a function of heterogeneity, budget and device count."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.federation.baselines import (
    ACCLIMATE_ASYNC,
    ACCLIMATE_SYNC,
    INTERVALS,
    LITERAL_OL4EL,
    create_fixed_method,
)
from benchmarks.federation.grid import HETEROGENEITIES, tune_ac_sync
from benchmarks.federation.problems import Problem
from benchmarks.federation.simulation import Method, RunResult, Scenario, simulate_all_seeds

ROUND_COST = 100
BUDGET = 5000
DEVICE_SWEEP_BUDGET = 1000
HETEROGENEITY_SWEEP = 1, 3, 6, 10, 15
BUDGET_SWEEP = 250, 500, 1000, 2500, 5000
DEVICE_SWEEP = 3, 10, 30, 100
ASYNC_LABEL = "Acclimate, async"
FIXED_LABEL = "best fixed interval, sync"
AC_SYNC_LABEL = "AC-sync"
METRIC_LABELS = {"svm": "SVM accuracy (%)", "kmeans": "K-means F1 (%)"}
ScoreSeries = Mapping[str, Sequence[float]]  # the scores along a sweep, by legend label


class Experiments:
    def __init__(self) -> None:
        self._results: list[RunResult] = []

    def run(self, problems: Sequence[Problem], output_directory: Path) -> dict[str, float]:
        """Run the sweeps, save their plots in `output_directory`, and return the metrics."""
        heterogeneity_panels = {}
        budget_panels = {}
        device_panels = {}
        metrics = {}
        for problem in problems:
            name = problem.name
            base_scenario = Scenario(problem, 3, False, 6, ROUND_COST, BUDGET)
            heterogeneity_panels[name] = self._compare_methods(
                [replace(base_scenario, heterogeneity=heterogeneity) for heterogeneity in HETEROGENEITY_SWEEP]
            )
            budget_panels[name] = self._compare_methods(
                [replace(base_scenario, budget=budget) for budget in BUDGET_SWEEP]
            )
            device_scenario = replace(base_scenario, budget=DEVICE_SWEEP_BUDGET)
            device_panels[name] = {
                f"{method.mode}, H = {heterogeneity}": [
                    self._measure_score(
                        method, replace(device_scenario, device_count=device_count, heterogeneity=heterogeneity)
                    )
                    for device_count in DEVICE_SWEEP
                ]
                for method in (ACCLIMATE_ASYNC, ACCLIMATE_SYNC)
                for heterogeneity in HETEROGENEITIES
            }
            heterogeneity_margins = _compute_margins(heterogeneity_panels[name])
            margins = np.concatenate([heterogeneity_margins, _compute_margins(budget_panels[name])])
            metrics[f"{name}_lead_points"] = round(float(heterogeneity_margins.mean()), 1)
            metrics[f"{name}_largest_lead_points"] = round(float(margins.max()), 1)
            metrics[f"{name}_least_lead_points"] = round(float(margins.min()), 1)
        output_directory.mkdir(parents=True, exist_ok=True)
        _save_plot(
            output_directory / "heterogeneity.png",
            f"heterogeneity (3 devices, budget {BUDGET:,})",
            HETEROGENEITY_SWEEP,
            heterogeneity_panels,
        )
        _save_plot(output_directory / "budget.png", "budget (3 devices, heterogeneity 6)", BUDGET_SWEEP, budget_panels)
        _save_plot(
            output_directory / "devices.png", f"devices (budget {DEVICE_SWEEP_BUDGET:,})", DEVICE_SWEEP, device_panels
        )
        return metrics | {"over_budget": sum(result.over_budget_count for result in self._results)}

    def _measure_score(self, method: Method, scenario: Scenario) -> float:
        """Return the percent score at the end of the budget, averaged over uniform and skewed data and all seeds."""
        results = [
            result
            for is_skewed in (False, True)
            for result in simulate_all_seeds(replace(scenario, is_skewed=is_skewed), method, stop_at_target=False)
        ]
        self._results += results
        return 100 * float(np.mean([result.score for result in results]))

    def _compare_methods(self, scenarios: Sequence[Scenario]) -> ScoreSeries:
        methods_by_label = {
            ASYNC_LABEL: [ACCLIMATE_ASYNC],
            "Acclimate, sync": [ACCLIMATE_SYNC],
            "OL4EL as published, async": [LITERAL_OL4EL],
            FIXED_LABEL: [create_fixed_method("sync", interval) for interval in INTERVALS],
            AC_SYNC_LABEL: [tune_ac_sync(scenarios[0].problem)],
        }
        return {
            label: [max(self._measure_score(method, scenario) for method in methods) for scenario in scenarios]
            for label, methods in methods_by_label.items()
        }


def _compute_margins(series: ScoreSeries) -> np.ndarray:
    """Return Acclimate's asynchronous scores minus those of the better synchronous baseline."""
    return series[ASYNC_LABEL] - np.maximum(series[FIXED_LABEL], series[AC_SYNC_LABEL])


def _save_plot(path: Path, x_label: str, ticks: Sequence[int], panels: Mapping[str, ScoreSeries]) -> None:
    figure = Figure((11, 4.2), layout="constrained")
    figure.suptitle(f"Simulated, with a round cost of {ROUND_COST}; mean of uniform and skewed data over five seeds")
    for axes, (problem_name, series) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for label, scores in series.items():
            axes.plot(list(map(str, ticks)), scores, "o-" if "async" in label else "s--", label=label)
        axes.set(xlabel=x_label, ylabel=METRIC_LABELS[problem_name])
        axes.legend(fontsize="small")
    figure.savefig(path)
