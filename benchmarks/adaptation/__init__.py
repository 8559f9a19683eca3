"""Measure how much a camera's model improves at night, with real processes, default settings and day labels only."""

import statistics
from collections import Counter
from dataclasses import dataclass, field

from acclimate.inference.predictor import Predictor
from acclimate.media.images import decode_image
from acclimate.tasks import get_task
from acclimate.tasks.score import Score
from benchmarks.adaptation.scenarios import SCENARIO_LOADERS, Scenario
from benchmarks.adaptation.trials import Trial, TrialRunner
from benchmarks.data import MIN_CLASS_OBJECTS, BenchmarkData
from schemas.manifest import ModelSpec

MIN_SERVING_S = 3  # A model that serves for less time after a change of lighting is the camera's reaction time.
COMPARED_SCENARIOS = "toll", "bdd"  # These also run the baseline and the oracle.
GAIN_KEYS = {"rain": "rain_gain", "yolo": "yolo_night_gain", "classify": "classify_gain", "segment": "segment_gain"}


@dataclass
class Scorer:
    """Scores the models that one release produces in one scenario, on the test frames."""

    runner: TrialRunner
    _scores: dict[tuple[str, str | None, str], Score] = field(default_factory=dict)

    def score_model(self, trial: Trial, model: dict, lighting: str) -> Score:
        key = model["expert"], model.get("adapter"), lighting
        if key not in self._scores:
            spec = ModelSpec(**self.runner.run_day().report["spec"])
            predictor = Predictor(trial.load_graph(*key[:2]), spec)
            frames = ((decode_image(jpeg), labels) for jpeg, labels in self.runner.scenario.tests[lighting])
            self._scores[key] = predictor.task.compute_score(predictor.collect_frame_stats(frames))
        return self._scores[key]

    def score_trained_expert(self, trial: Trial, lighting: str = "night") -> Score:
        return self.score_model(trial, trial.report, lighting)

    def score_final_model(self, seed: int) -> Score:
        """Score the model that serves at the end of the night."""
        trial = self.runner.run_night(seed)
        night_models = [model for model in trial.report["served"] if model["lighting"] == "night"]
        return self.score_model(trial, night_models[-1], "night")

    def measure_worst_class_change(self, seed: int) -> float:
        """Return the largest fall from the day expert's score, over all served models and all frequent classes."""
        trial = self.runner.run_night(seed)
        changes = []
        for model in trial.report["served"]:
            lighting = model["lighting"]
            if model["start_s"] < MIN_SERVING_S > model["end_s"]:
                continue
            old_scores = self.score_trained_expert(self.runner.run_day(), lighting).class_scores
            new_scores = self.score_model(trial, model, lighting).class_scores
            classes = _list_frequent_classes(self.runner.scenario, lighting)
            changes += [100 * (new_scores[name] - old_scores[name]) for name in classes]
        return min(changes)


def _list_frequent_classes(scenario: Scenario, lighting: str) -> list[str]:
    counts = Counter[str]()
    for _, annotation in scenario.tests[lighting]:
        counts.update(get_task(scenario.task).count_objects(annotation.output))
    return [name for name, count in counts.items() if count >= MIN_CLASS_OBJECTS]


def measure_scenario(scenario: Scenario, seed_count: int) -> dict[str, object]:
    """Return the results of `scenario`. A score is the mean over the seeds, in points."""

    def to_points(*scores: Score) -> float:
        classes = scenario.scored_classes
        values = (
            statistics.mean(score.class_scores[name] for name in classes) if classes else score.overall
            for score in scores
        )
        return round(100 * statistics.mean(values), 1)

    def format_classes(*scores: Score) -> str:
        means = {name: statistics.mean(score.class_scores[name] for score in scores) for name in scores[0].class_scores}
        return ", ".join(f"{name} {100 * mean:.1f}" for name, mean in means.items())

    seeds = range(seed_count)
    scorer = Scorer(TrialRunner(scenario))
    day_trial = scorer.runner.run_day()
    initial_score = scorer.score_trained_expert(day_trial)
    final_scores = list(map(scorer.score_final_model, seeds))
    results: dict[str, object] = {
        "day": to_points(scorer.score_trained_expert(day_trial, "day")),
        "night_before": to_points(initial_score),
        "night_before_by_class": format_classes(initial_score),
        "night": to_points(*final_scores),
        "night_by_class": format_classes(*final_scores),
        "night_by_seed": str(list(map(to_points, final_scores))),
        "worst_class_change": round(min(map(scorer.measure_worst_class_change, seeds)), 1),
        "teacher_fit_minutes": round(scorer.runner.run_teacher_fit().report["duration_s"] / 60, 1),
    }
    print(scenario.name, results, flush=True)
    if scenario.name in COMPARED_SCENARIOS:
        baseline = Scorer(TrialRunner(scenario, is_baseline=True))
        baseline_before = to_points(baseline.score_trained_expert(baseline.runner.run_day()))
        baseline_scores = list(map(baseline.score_final_model, seeds))
        oracle = to_points(*(scorer.score_trained_expert(scorer.runner.run_oracle(seed)) for seed in seeds))
        gain = to_points(*final_scores) - baseline_before
        # A baseline that gains less than a point counts as gaining one, which keeps the ratio finite.
        baseline_gain = max(1, to_points(*baseline_scores) - baseline_before)
        results |= {
            "baseline_night_before": baseline_before,
            "baseline_night": to_points(*baseline_scores),
            "baseline_night_by_class": format_classes(*baseline_scores),
            "oracle_night": oracle,
            "gain_ratio": round(gain / baseline_gain, 2),
            "oracle_share": round(gain / (oracle - baseline_before), 2),
        }
    return results


def run(data: BenchmarkData) -> dict[str, object]:
    results = {
        name: measure_scenario(SCENARIO_LOADERS[name](data), data.seed_count)
        for name in data.scenario_names or SCENARIO_LOADERS
    }
    summary = {f"{name}_{key}": value for name, values in results.items() for key, value in values.items()}
    for name, values in results.items():
        if name in GAIN_KEYS:
            summary[GAIN_KEYS[name]] = round(values["night"] - values["night_before"], 1)
        else:
            summary[f"{name}_night_ap50"] = summary.pop(f"{name}_night")
    for key in "gain_ratio", "oracle_share", "worst_class_change", "teacher_fit_minutes":
        if scenario_values := [values[key] for values in results.values() if key in values]:
            summary[key] = (max if key == "teacher_fit_minutes" else min)(scenario_values)
    return summary
