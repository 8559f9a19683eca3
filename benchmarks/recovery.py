"""Compare the accuracy of Acclimate, MOCHA and MOCHA's baselines while fleets recover from domain shifts.

Frames, models, training and decisions are real. The clock and the 10 Mbit/s link are simulated.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np

from benchmarks.data import BenchmarkData
from benchmarks.simulation import metrics
from benchmarks.simulation.acclimate_method import AcclimateMethod
from benchmarks.simulation.baselines import Ekya, Generalist, NoAdaptation, Odin, Oracle, Recl
from benchmarks.simulation.clock import FPS, SimulatedFrame, generate_frames
from benchmarks.simulation.costs import TUNING_IMAGE_COUNT, measure_costs, search_lora_config
from benchmarks.simulation.environment import SINGLE_JOB_STEPS, SimulationEnvironment
from benchmarks.simulation.method import DeviceTrace, Method, SimulationConfig
from benchmarks.simulation.mocha import LoraConfig, Mocha
from benchmarks.simulation.scenes import (
    DAY,
    NIGHT,
    TWILIGHT,
    load_classification_scenes,
    load_detection_scenes,
    load_segmentation_scenes,
)
from benchmarks.simulation.teachers import build_fitted_environment, build_pretrained_environment
from schemas.domain import Domain

SEEDS = 0, 1, 2
DRIVE_DURATION_S = 900
SEGMENT_DURATION_RANGE_S = 90, 210
FRAMES_PER_WINDOW = 10, 30
ABLATIONS = {"no_cache": {"cache_slots": 1}, "no_tuning": {"use_tuning": False}, "fifo": {"use_fifo": True}}
MethodFactory = Callable[..., Method]
Results = dict[str, object]


@cache
def generate_drive(environment: SimulationEnvironment, seed: int) -> list[SimulatedFrame]:
    """Return the frames of one drive, which starts by day and then changes scenes at random."""
    rng = np.random.default_rng(seed)
    max_segment_s = SEGMENT_DURATION_RANGE_S[1]
    segments = [(DAY, rng.uniform(20, max_segment_s))]
    while (remaining_s := DRIVE_DURATION_S - sum(duration_s for _, duration_s in segments)) > 0:
        other_scenes = [scene for scene in environment.scenes if scene != segments[-1][0]]
        next_scene = other_scenes[rng.integers(len(other_scenes))]
        segment_s = rng.uniform(*SEGMENT_DURATION_RANGE_S) if remaining_s > max_segment_s else remaining_s + 1
        segments.append((next_scene, segment_s))
    return generate_frames(environment.stream_images, segments, seed)[: DRIVE_DURATION_S * FPS]


def simulate_fleets(config: SimulationConfig, create_method: MethodFactory, device_count: int) -> list[DeviceTrace]:
    """Simulate one fleet for each seed, and return the traces of all devices."""
    fleets = (
        [generate_drive(config.environment, 100 * seed + device_index) for device_index in range(device_count)]
        for seed in SEEDS
    )
    return [trace for drives in fleets for trace in create_method(config, drives).run()]


def expand_parameter_grid(method_class: MethodFactory, **grid: Iterable) -> list[MethodFactory]:
    return [partial(method_class, **dict(zip(grid, values, strict=True))) for values in product(*grid.values())]


def build_baselines(lora: LoraConfig) -> dict[str, list[MethodFactory]]:
    return {
        "odin": expand_parameter_grid(
            Odin, frames_per_window=FRAMES_PER_WINDOW, min_image_count=[25, 50], radius_percentile=[90, 100]
        ),
        "ekya": expand_parameter_grid(Ekya, frames_per_window=FRAMES_PER_WINDOW),
        "recl": expand_parameter_grid(Recl, frames_per_window=FRAMES_PER_WINDOW, switch_margin=[0, 0.2]),
        "mocha": expand_parameter_grid(
            Mocha,
            frames_per_window=FRAMES_PER_WINDOW,
            min_image_count=SINGLE_JOB_STEPS,
            lora=[lora],
            force_time_of_day=[False, True],
        ),
    }


def compare_methods(
    config: SimulationConfig,
    device_count: int,
    baselines: Mapping[str, list[MethodFactory]],
    extra_methods: Mapping[str, MethodFactory],
    baseline_config: SimulationConfig | None = None,
) -> tuple[Results, dict[str, list[MethodFactory]]]:
    """Return the results, and `baselines` reduced to the parameters that did best in hindsight.

    Acclimate and `baselines` determine the recovery windows. `extra_methods` are only scored on those windows.
    `baselines` run on `baseline_config`, if there is one.
    """
    environment = config.environment
    traces_by_method = {"ours": simulate_fleets(config, AcclimateMethod, device_count)}
    shift_spans = list(metrics.iter_shift_spans(traces_by_method["ours"]))
    tuned_baselines = {}
    for name, factories in baselines.items():
        trials = ((factory, simulate_fleets(baseline_config or config, factory, device_count)) for factory in factories)
        best_factory, traces_by_method[name] = max(
            trials, key=lambda trial: metrics.compute_accuracy(environment, trial[1], shift_spans)[0]
        )
        tuned_baselines[name] = [best_factory]
    recovery_spans = metrics.find_recovery_spans(traces_by_method)
    results = {}
    for name, traces in traces_by_method.items():
        results[f"{name}_response_delay_s"] = metrics.compute_median(metrics.compute_response_delays(traces))
        retraining_durations_s = [duration_s for trace in traces for duration_s in trace.retraining_durations_s]
        results[f"{name}_retraining_s"] = metrics.compute_median(retraining_durations_s)
    reference_methods = {"none": NoAdaptation, "oracle": Oracle, **extra_methods}
    traces_by_method |= {
        name: simulate_fleets(config, factory, device_count) for name, factory in reference_methods.items()
    }
    accuracies = {
        name: metrics.compute_accuracy(environment, traces, recovery_spans) for name, traces in traces_by_method.items()
    }
    losses = {name: accuracies["oracle"] - accuracy for name, accuracy in accuracies.items()}
    for name, traces in traces_by_method.items():
        results[f"{name}_recovery_accuracy"] = round(float(accuracies[name][0]), 2)
        drive_accuracy = metrics.compute_accuracy(environment, traces, shift_spans)[0]
        results[f"{name}_drive_accuracy"] = round(float(drive_accuracy), 2)
    best_baseline = min(baselines, key=lambda name: losses[name][0])
    for prefix, name in ("ours", "ours"), ("best_baseline", best_baseline):
        lower_bound, upper_bound = np.percentile(losses[name][1:], [2.5, 97.5])
        results[f"{prefix}_loss"] = f"{losses[name][0]:.2f} ({lower_bound:.2f} to {upper_bound:.2f})"
    loss_ratio = metrics.compute_loss_ratio(losses["ours"], losses[best_baseline])
    return results | {"best_baseline": best_baseline, "loss_ratio": loss_ratio}, tuned_baselines


def compare_retraining(config: SimulationConfig, lora: LoraConfig) -> Results:
    """Time the recovery of 4 devices from their first night. MOCHA uses the parameters that minimize its time."""
    environment = config.environment
    fleets = [
        [
            generate_frames(
                environment.stream_images, [(DAY, 40 + 10 * seed), (NIGHT, DRIVE_DURATION_S)], 4 * seed + index
            )
            for index in range(4)
        ]
        for seed in SEEDS
    ]

    def measure_half_gain_s(create_method: MethodFactory) -> float:
        durations_s = [
            metrics.compute_time_to_half_gain(environment, create_method(config, drives).run(), NIGHT)
            for drives in fleets
        ]
        return float(np.mean(durations_s))

    mocha_factories = expand_parameter_grid(
        Mocha, frames_per_window=FRAMES_PER_WINDOW, min_image_count=SINGLE_JOB_STEPS, lora=[lora]
    )
    acclimate_s = measure_half_gain_s(AcclimateMethod)
    mocha_s = min(map(measure_half_gain_s, mocha_factories))
    return {
        "ours_half_gain_s": round(acclimate_s),
        "mocha_half_gain_s": round(mocha_s),
        "retrain_speedup": round(mocha_s / acclimate_s, 2),
    }


def compare_tuning(config: SimulationConfig, lora: LoraConfig) -> Results:
    """Tune the day expert on the same labeled night frames with Acclimate's tuner and with MOCHA's LoRA."""
    environment = config.environment
    day_oracle = environment.get_oracle(DAY)
    models = {
        "untuned": day_oracle,
        "ours": environment.get_tuned_model(day_oracle, NIGHT, TUNING_IMAGE_COUNT),
        "mocha": lora.get_tuned_model(environment, day_oracle, NIGHT, TUNING_IMAGE_COUNT),
    }
    scores = {name: float(environment.get_test_scores(model, NIGHT)[0]) for name, model in models.items()}
    speedup = round(config.costs.lora_s / config.costs.tuning_s, 1) if scores["ours"] >= scores["mocha"] else None
    return {f"tune_{name}_accuracy": round(score, 2) for name, score in scores.items()} | {"tune_speedup": speedup}


def compare_teachers(config: SimulationConfig, baselines: Mapping[str, list[MethodFactory]]) -> Results:
    """Let Acclimate adapt on its fitted teacher's labels, and `baselines` first on DETR's and then on the same."""
    environment, labeling_s = build_fitted_environment(config.environment)
    fitted_config = replace(config, environment=environment, costs=replace(config.costs, labeling_s=labeling_s))
    pretrained_config = replace(config, environment=build_pretrained_environment(config.environment))
    results = {}
    for name, baseline_config in ("detr", pretrained_config), ("fitted", fitted_config):
        comparison = compare_methods(fitted_config, 4, baselines, {}, baseline_config)[0]
        results |= report_results(f"{name}_stocked_4", comparison)
    return results


def report_results(prefix: str, results: Mapping[str, object]) -> Results:
    """Print `results` as a progress line, and return them with `prefix` added to each key."""
    print(prefix, results, flush=True)
    return {f"{prefix}_{key}": value for key, value in results.items()}


def prepare_simulation(
    data: BenchmarkData, environment: SimulationEnvironment, hardest_scene: Domain
) -> tuple[SimulationConfig, LoraConfig, Results]:
    lora = search_lora_config(environment, hardest_scene)
    costs = measure_costs(data, environment, hardest_scene, lora)
    durations_s = {
        "name_s": costs.domain_classification_s,
        "label_s": costs.labeling_s,
        "step_s": costs.training_step_s,
        "job_s": costs.job_overhead_s,
        "load_s": costs.model_load_s,
        "tuner_start_s": costs.tuner_start_s,
        "tune_s": costs.tuning_s,
        "lora_s": costs.lora_s,
    }
    results = {key: round(duration_s, 3) for key, duration_s in durations_s.items()} | {"lora": repr(lora)}
    config = SimulationConfig(environment, costs, environment.list_pretrained_scenes())
    return config, lora, report_results(f"{environment.spec.task}_cost", results)


def evaluate_detection(data: BenchmarkData) -> Results:
    spec, scenes = load_detection_scenes(data)
    base_config, lora, results = prepare_simulation(data, SimulationEnvironment(spec, scenes), NIGHT)
    ablations = {name: partial(AcclimateMethod, **options) for name, options in ABLATIONS.items()}
    # The registry starts with every pretrained expert ("stocked"), or with only the day expert ("empty").
    for registry_name, known_scenes in ("stocked", base_config.known_scenes), ("empty", [DAY]):
        config = SimulationConfig(base_config.environment, base_config.costs, known_scenes)
        for device_count in 1, 8, 4:  # 4 is last, because the run on teacher labels reuses its `tuned_baselines`.
            extra_methods = {"generalist": Generalist} | (ablations if device_count == 4 else {})
            comparison, tuned_baselines = compare_methods(config, device_count, build_baselines(lora), extra_methods)
            results |= report_results(f"detect_{registry_name}_{device_count}", comparison)
        if registry_name == "stocked":
            results |= compare_teachers(config, tuned_baselines)
    results |= compare_retraining(config, lora) | compare_tuning(config, lora)
    return results | {"loss_ratio_detect": results["detect_stocked_4_loss_ratio"]}


def evaluate_task(data: BenchmarkData, environment: SimulationEnvironment, hardest_scene: Domain) -> Results:
    """Run the reduced comparison for classification or segmentation: 4 devices, against RECL and MOCHA."""
    config, lora, results = prepare_simulation(data, environment, hardest_scene)
    comparison = compare_methods(config, 4, {name: build_baselines(lora)[name] for name in ("recl", "mocha")}, {})[0]
    task_name = environment.spec.task
    return (
        results
        | report_results(f"{task_name}_stocked_4", comparison)
        | {f"loss_ratio_{task_name}": comparison["loss_ratio"]}
    )


def run(data: BenchmarkData) -> Results:
    return {
        "simulated": "the clock and the link",
        **evaluate_detection(data),
        **evaluate_task(data, SimulationEnvironment(*load_classification_scenes(data)), NIGHT),
        **evaluate_task(data, SimulationEnvironment(*load_segmentation_scenes(data)), TWILIGHT),
    }
