"""Compare the default detector, trained by `train` on the dataset's ground truth, with pretrained YOLOv5n."""

import statistics
import tempfile
import time
from pathlib import Path

from acclimate import AcclimateError, Fleet
from acclimate.inference.predictor import Predictor
from benchmarks.data import (
    HUB_SETTINGS,
    BenchmarkData,
    filter_by_time,
    hash_source,
    hash_trainer_source,
    load_or_compute,
    score_detector,
    time_call,
)
from benchmarks.yolov5n import YoloDetector
from cloud_hub.storage.object_store import MODELS
from deploy.services.local_stack import assign_free_ports, run_local_stack

TRAINING_STEPS = 6000
TIMED_FRAME_COUNT = 20
ROUND_COUNT = 12
YOLO_SCORING_MIN_SCORE = 0.001
YOLO_TIMING_MIN_SCORE = 0.25  # This is YOLOv5's default.


def load_or_train_experts(data: BenchmarkData) -> dict:
    """Return the graphs that serve "day" and "night", their "spec", and the "minutes" that `train` took."""

    def train_experts() -> dict:
        with (
            tempfile.TemporaryDirectory() as state_directory,
            run_local_stack(Path(state_directory), assign_free_ports(HUB_SETTINGS)) as (_, hub),
            Fleet(state_directory) as fleet,
        ):
            start_s = time.monotonic()
            spec = fleet.train(data.train, steps=TRAINING_STEPS)[0].bundle.spec
            metadata = {"minutes": (time.monotonic() - start_s) / 60, "spec": spec}
            for attempt in fleet.status().groups[0].attempts:
                print(attempt)
            experts = {
                name: hub.model_registry.select_serving_expert("default", (name,)).expert for name in ("day", "night")
            }
            graphs = {name: hub.object_store.get_object(MODELS, expert.hash) for name, expert in experts.items()}
            return metadata | graphs

    key = "experts", hash_trainer_source("detect"), hash_source("cloud_hub/retraining"), TRAINING_STEPS
    return load_or_compute(key, train_experts)


def run(data: BenchmarkData) -> dict[str, object]:
    if not data.yolo_file:
        raise AcclimateError("missing option --yolo: expected the path of yolov5n.onnx")
    experts = load_or_train_experts(data)
    results: dict[str, object] = {"training_minutes": round(experts["minutes"], 1)}
    for domain_name, time_of_day in ("day", "daytime"), ("night", "night"):
        dataset = filter_by_time(data.test, time_of_day)
        expert_scores = score_detector(Predictor(experts[domain_name], experts["spec"]), dataset)
        yolo_scores = score_detector(YoloDetector(data.yolo_file, 0, YOLO_SCORING_MIN_SCORE), dataset)
        results |= {f"{metric}_{domain_name}": round(score, 1) for metric, score in expert_scores.items()}
        results[f"yolov5n_car_ap50_{domain_name}"] = round(yolo_scores["car_ap50"], 1)

    test_images = [data.test.load_item(item)[0] for item in data.test.items[:TIMED_FRAME_COUNT]]
    speedups = []
    for thread_count in 1, 2:
        detectors = (
            Predictor(experts["day"], experts["spec"], thread_count),
            YoloDetector(data.yolo_file, thread_count, YOLO_TIMING_MIN_SCORE),
        )
        timings = [
            [time_call(lambda detector=detector: list(map(detector, test_images))) for detector in detectors]
            for _ in range(ROUND_COUNT)
        ]
        speedups.append(statistics.median(yolo_s / expert_s for expert_s, yolo_s in timings))
        for prefix, durations_s in zip(("ms", "yolov5n_ms"), zip(*timings, strict=True), strict=True):
            latency_ms = 1000 * statistics.median(durations_s) / len(test_images)
            results[f"{prefix}_{thread_count}_threads"] = round(latency_ms, 1)
        results[f"speedup_{thread_count}_threads"] = round(speedups[-1], 2)
    return results | {"speedup_vs_yolov5n": round(min(speedups), 2)}
