"""Measure the real operations' durations on this machine, and search for the best hyperparameters of MOCHA's LoRA."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

from acclimate.inference.predictor import Predictor
from acclimate.inference.weight_deltas import apply_delta
from acclimate.training.loop import train_expert
from acclimate.training.lora import LEARNING_RATE
from benchmarks.data import HUB_SETTINGS, BenchmarkData, time_call
from benchmarks.simulation.clock import OperationCosts
from benchmarks.simulation.environment import TUNING_IMAGE_COUNTS, SimulationEnvironment
from benchmarks.simulation.mocha import LoraConfig
from benchmarks.simulation.scenes import DAY, load_siglip_labeler
from cloud_hub.labeling.jobs import label_with_pretrained_teacher
from cloud_hub.labeling.service import DOMAIN_SAMPLE_SIZE
from edge_agent.tuning.jobs import LORA_MODULE, TuningJob, run_tuning_job
from edge_agent.worker_process import WorkerProcess
from schemas.domain import Domain

TUNING_IMAGE_COUNT = TUNING_IMAGE_COUNTS[1]
HELD_OUT_IMAGE_COUNT = 12
LORA_LAYER_INDICES = (0, 8, -4, -3, -2, -1)
LORA_STEP_COUNTS = (30, 60, 120, 240, 480)


def time_after_warmup(function: Callable[[], object], run_count: int = 3) -> float:
    """Call `function` once to warm up, then return the median seconds of `run_count` calls."""
    function()
    return statistics.median(time_call(function) for _ in range(run_count))


def search_lora_config(environment: SimulationEnvironment, scene: Domain) -> LoraConfig:
    """Select the layer, then the learning rate, then the steps that best adapt the day oracle to the scene's stream."""

    def score_config(lora: LoraConfig) -> float:
        tuned_model = lora.get_tuned_model(environment, environment.get_oracle(DAY), scene, TUNING_IMAGE_COUNT)
        frame_stats = environment.get_frame_stats(tuned_model, environment.scenes[scene].stream)
        return round(environment.task.compute_score(frame_stats).overall, 3)

    layer_configs = (LoraConfig(index, LEARNING_RATE, LORA_STEP_COUNTS[1]) for index in LORA_LAYER_INDICES)
    layer_index = max(layer_configs, key=score_config).layer_index
    rate_configs = (LoraConfig(layer_index, LEARNING_RATE * factor, LORA_STEP_COUNTS[1]) for factor in (1, 1 / 3, 3))
    learning_rate = max(rate_configs, key=score_config).learning_rate
    return max((LoraConfig(layer_index, learning_rate, steps) for steps in LORA_STEP_COUNTS), key=score_config)


def measure_labeling_costs(data: BenchmarkData) -> tuple[float, float]:
    """Return the seconds to classify the domain of one alarm's frames, and for the teacher to label one frame."""
    loaded_items = [data.train.load_item(item) for item in data.train.items[:DOMAIN_SAMPLE_SIZE]]
    images = [image for image, _ in loaded_items]
    jpeg = loaded_items[0][1].jpeg
    return (
        time_after_warmup(lambda: load_siglip_labeler().compute_logits(images, HUB_SETTINGS.dimensions)),
        time_after_warmup(
            lambda: label_with_pretrained_teacher(HUB_SETTINGS.teacher, "detect", data.train.classes, [jpeg])
        ),
    )


def measure_tuner_start_s() -> float:
    """Return the seconds until a new tuning worker process answers its first call."""
    start_s = time.perf_counter()
    with closing(WorkerProcess(LORA_MODULE)) as worker_process:
        worker_process.call_function(int)
        return time.perf_counter() - start_s


def measure_costs(
    data: BenchmarkData, environment: SimulationEnvironment, scene: Domain, lora: LoraConfig | None
) -> OperationCosts:
    """Time hub operations on all cores, and device operations on one torch thread. All tasks use DETR's time."""
    day_oracle = environment.get_oracle(DAY)
    spec = environment.spec
    pool_images = environment.scenes[scene].pool
    day_graph = day_oracle.trained_model.graph
    samples = environment.build_samples(pool_images[: TUNING_IMAGE_COUNT + HELD_OUT_IMAGE_COUNT])
    tuning_samples = samples[:TUNING_IMAGE_COUNT]
    held_out_images = [image.pixels for image in pool_images[:HELD_OUT_IMAGE_COUNT]]

    def run_training_job(steps: int) -> None:
        checkpoint = day_oracle.trained_model.checkpoint
        trained_model = train_expert(spec, environment.task.DEFAULT_BACKBONE, [(1, samples)], steps, checkpoint)
        for graph in day_graph, trained_model.graph:
            list(map(Predictor(graph, spec), held_out_images))

    def tune_and_load() -> None:
        patch = run_tuning_job(TuningJob(day_graph, spec, None, tuning_samples, samples[TUNING_IMAGE_COUNT:]))[1]
        Predictor(apply_delta(day_graph, patch), spec)

    # The durations of two jobs of different lengths give the time per step and the fixed overhead.
    short_job_s = time_after_warmup(partial(run_training_job, 8), 1)
    long_job_s = time_call(partial(run_training_job, 56))
    domain_classification_s, labeling_s = measure_labeling_costs(data)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    costs = OperationCosts(
        domain_classification_s=domain_classification_s,
        labeling_s=labeling_s,
        training_step_s=(long_job_s - short_job_s) / 48,
        job_overhead_s=max(0, short_job_s - (long_job_s - short_job_s) / 6),
        model_load_s=time_after_warmup(lambda: Predictor(day_graph, spec)),
        tuner_start_s=measure_tuner_start_s(),
        tuning_s=time_after_warmup(tune_and_load, 1),
        lora_s=(
            time_call(lambda: Predictor(lora.train_graph(environment, day_oracle, tuning_samples), spec)) if lora else 0
        ),
    )
    torch.set_num_threads(original_thread_count)
    return costs
