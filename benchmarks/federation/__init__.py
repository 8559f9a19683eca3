"""Measures the score that a federated job reaches per budget. Training is real; the clock and costs are simulated."""

from pathlib import Path

from benchmarks.data import BenchmarkData
from benchmarks.federation.experiments import Experiments
from benchmarks.federation.flower_comparison import compare_with_flower
from benchmarks.federation.grid import run_grid
from benchmarks.federation.problems import load_time_of_day_problem, load_wafer_problem
from benchmarks.federation.simulation import SCORE_TOLERANCE

PLOT_DIRECTORY = Path("federation-figures")


def run(data: BenchmarkData) -> dict[str, float | str | None]:
    problems = load_wafer_problem(data), load_time_of_day_problem(data)
    grid_metrics = run_grid(problems)
    experiment_metrics = Experiments().run(problems, PLOT_DIRECTORY)
    return {
        **compare_with_flower(data, problems[0].centralized_score - SCORE_TOLERANCE),
        **grid_metrics,
        **experiment_metrics,
        "over_budget": grid_metrics["over_budget"] + experiment_metrics["over_budget"],
        "accuracy_lead_points": max(experiment_metrics[f"{problem.name}_largest_lead_points"] for problem in problems),
        "simulated": "the clock and all costs, except against Flower; the coordinator and the training are real",
    }
