"""Compare the demo's night expert, on real frames, with one trained offline on the same teacher's labels."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from acclimate.inference.predictor import Predictor
from acclimate.tasks import detect
from acclimate.utils.filesystem import describe_blob
from benchmarks.data import (
    CACHE_DIRECTORY,
    HUB_SETTINGS,
    BenchmarkData,
    filter_by_time,
    hash_product_source,
    hash_trainer_source,
    label_with_teacher,
    load_or_compute,
    score_detector,
)
from cloud_hub.retraining.sampling import MAX_REPLAY_FRAMES, compute_replay_fraction
from cloud_hub.storage.object_store import CHECKPOINTS, MODELS
from deploy.services.local_stack import assign_free_ports, run_local_stack
from schemas.manifest import ModelSpec

OFFLINE_FRAME_COUNT = 1000
OFFLINE_STEPS = 1600


def _run_demo(data: BenchmarkData) -> dict:
    """Run `acclimate demo` as a subprocess, and return its initial day expert and its final night expert."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        state_directory = Path(temporary_directory) / "state"
        executable = Path(sys.executable).with_name("acclimate")
        command = [executable, "demo", data.train_file, "--json", "--dir", state_directory]
        start_s = time.monotonic()
        subprocess.run([*command, "--out", CACHE_DIRECTORY / "demo-images"], check=True, stdout=subprocess.DEVNULL)
        duration_s = time.monotonic() - start_s
        with run_local_stack(state_directory, assign_free_ports(HUB_SETTINGS)) as (_, hub):
            expert_rows = hub.model_registry.get_current_experts("default")
            day_row = expert_rows["day",]
            night_row = expert_rows["night",]
            return {
                "day": hub.object_store.get_object(MODELS, day_row.expert.hash),
                "night": hub.object_store.get_object(MODELS, night_row.expert.hash),
                "checkpoint": hub.object_store.get_object(CHECKPOINTS, day_row.checkpoint),
                "seconds": duration_s,
                "spec": day_row.expert.bundle.spec,
            }


def _train_offline_expert(data: BenchmarkData, spec: ModelSpec, checkpoint: bytes) -> bytes:
    """Train from the demo's day `checkpoint` with the same trainer, but on a full frame pool and for more steps."""
    from acclimate.training.loop import train_expert

    night_dataset = filter_by_time(data.train, "night")
    night_items = sorted(night_dataset.items, key=lambda item: str(item.source))[:OFFLINE_FRAME_COUNT]
    jpegs = [night_dataset.load_item(item)[1].jpeg for item in night_items]
    night_samples = [(jpeg, label_with_teacher(jpeg, spec.classes)) for jpeg in jpegs]
    day_dataset = filter_by_time(data.train, "daytime")
    replay_samples = [
        (example.jpeg, example.annotation)
        for item in day_dataset.items[:MAX_REPLAY_FRAMES]
        if (example := day_dataset.load_item(item)[1]).annotation
    ]
    replay_fraction = compute_replay_fraction(len(night_samples))
    strata = [(1 - replay_fraction, night_samples), (replay_fraction, replay_samples)]
    return train_expert(spec, detect.DEFAULT_BACKBONE, strata, OFFLINE_STEPS, checkpoint).graph


def run(data: BenchmarkData) -> dict[str, object]:
    demo = load_or_compute(("demo", hash_product_source()), lambda: _run_demo(data))
    spec = demo["spec"]
    offline_key = "offline", hash_trainer_source("detect"), describe_blob(demo["checkpoint"]).sha256, OFFLINE_STEPS
    offline_graph = load_or_compute(offline_key, lambda: _train_offline_expert(data, spec, demo["checkpoint"]))
    day_dataset = filter_by_time(data.test, "daytime")
    night_dataset = filter_by_time(data.test, "night")
    scores_by_case = {
        "day": score_detector(Predictor(demo["day"], spec), day_dataset),
        "night_before": score_detector(Predictor(demo["day"], spec), night_dataset),
        "night_after": score_detector(Predictor(demo["night"], spec), night_dataset),
        "night_offline": score_detector(Predictor(offline_graph, spec), night_dataset),
    }
    results: dict[str, object] = {"demo_minutes": round(demo["seconds"] / 60, 1)}
    for metric in scores_by_case["day"]:
        results |= {f"{case}_{metric}": round(scores[metric], 1) for case, scores in scores_by_case.items()}
        initial_score, adapted_score, offline_score = (
            scores_by_case[case][metric] for case in ("night_before", "night_after", "night_offline")
        )
        results[f"gap_closed_{metric}"] = round((adapted_score - initial_score) / (offline_score - initial_score), 2)
    return results
