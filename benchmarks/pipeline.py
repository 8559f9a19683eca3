"""Measure user-supplied YOLO models: throughput, accuracy loss of the int8 and RKNN variants, and adaptation."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from acclimate import AcclimateError, Fleet
from acclimate.datasets.dataset import Dataset
from acclimate.graphs.importer import import_model
from acclimate.inference.predictor import Predictor
from acclimate.runtimes import ChainedRuntime, OnnxRuntime
from acclimate.training.ultralytics_trainer import OFFLINE_ENVIRONMENT
from acclimate.utils.filesystem import describe_blob
from benchmarks.data import (
    HUB_SETTINGS,
    BenchmarkData,
    filter_by_time,
    hash_product_source,
    hash_source,
    load_or_compute,
    score_detector,
)
from benchmarks.experts import YOLO_SCORING_MIN_SCORE, load_or_train_experts
from benchmarks.user_yolo import load_or_train_checkpoint
from benchmarks.yolov5n import YoloDetector
from cloud_hub.conversion.jobs import VariantBuilder
from cloud_hub.conversion.rknn_simulator import convert_and_simulate
from cloud_hub.conversion.service import MAX_CALIBRATION_FRAMES
from cloud_hub.labeling.service import sample_evenly
from cloud_hub.retraining.jobs import LabeledJpegs
from deploy.services.local_stack import assign_free_ports, run_local_stack
from edge_agent import Agent
from edge_agent.capture.sources import open_source
from edge_agent.settings import AgentSettings
from schemas.manifest import Blob, ModelSpec
from schemas.model_options import ModelOptions
from schemas.outputs import Annotation

RKNN_CHIP = "rk3588"
UPLOADED_FRAME_COUNT = 500
ROUND_COUNT = 5
CAMERA_FPS = 4
TIME_OF_DAY_BY_DOMAIN = {"day": "daytime", "night": "night"}
ULTRALYTICS_SCRIPT = """
import sys, time
from ultralytics import YOLO
model = YOLO(sys.argv[1])
for line in sys.stdin:
    start_s = time.perf_counter()
    frame_count = sum(1 for _ in model.predict(line.strip(), stream=True, verbose=False))
    print(frame_count / (time.perf_counter() - start_s), flush=True)
"""


def sample_calibration_frames(dataset: Dataset, spec: ModelSpec) -> LabeledJpegs:
    """Return as many labeled frames as the hub uses to build a model variant."""
    examples = (dataset.load_item(item)[1] for item in sample_evenly(dataset.items, MAX_CALIBRATION_FRAMES))
    known_classes = tuple(name for name in dataset.classes if name in spec.classes)
    return [(example.jpeg, Annotation(output=example.annotation.output, known=known_classes)) for example in examples]


def measure_int8_gap(data: BenchmarkData) -> dict[str, object]:
    """Return the car AP50 that pretrained YOLOv5n loses when Acclimate serves it.

    The int8 variant is served only if it passes the hub's accuracy check. Otherwise the float model's gap counts.
    """
    model = import_model(data.yolo_file.read_bytes(), ModelOptions())
    stored_blobs = {}
    calibration_frames = sample_calibration_frames(data.train, model.spec)
    builder = VariantBuilder(model.graph, model.spec, calibration_frames, create_blob_writer(stored_blobs))
    reference_ap50 = score_detector(YoloDetector(data.yolo_file, 0, YOLO_SCORING_MIN_SCORE), data.test)["car_ap50"]
    float_ap50 = score_detector(Predictor(model.graph, model.spec), data.test)["car_ap50"]
    results = {"yolov5n_float_ap50_gap": reference_ap50 - float_ap50}
    try:
        variant = builder.build_int8_variant()
    except AcclimateError as error:
        return results | {"yolov5n_ap50_gap": results["yolov5n_float_ap50_gap"], "yolov5n_form": str(error)}
    int8_ap50 = score_detector(Predictor(stored_blobs[variant.whole.front], model.spec), data.test)["car_ap50"]
    return results | {"yolov5n_ap50_gap": reference_ap50 - int8_ap50, "yolov5n_form": variant.detail}


def create_blob_writer(stored_blobs: dict[Blob, bytes]) -> Callable[[bytes], Blob]:
    """Return a `store_blob` function for `VariantBuilder` that writes to `stored_blobs`."""
    return lambda content: stored_blobs.setdefault(describe_blob(content), content) and describe_blob(content)


def measure_rknn_gap(data: BenchmarkData, graph: bytes, spec: ModelSpec, time_of_day: str) -> tuple[float, str]:
    """Return the car AP50 that `graph` loses in the RKNN simulator, and the description of the variant.

    The simulator cannot load a stored RKNN file, so the variant that the hub selected is converted a second time.
    """
    calibration_frames = sample_calibration_frames(filter_by_time(data.train, time_of_day), spec)
    builder = VariantBuilder(graph, spec, calibration_frames, describe_blob)
    variant = builder.build_rknn_variant(RKNN_CHIP, HUB_SETTINGS.rknn_python)
    accelerator_graph, host_graph = builder.partition_full_graph()
    dataset = filter_by_time(data.test, time_of_day)
    is_int8 = variant.detail.startswith("int8")
    calibration_images = builder.prepare_calibration_images(dynamic_shape=False) if is_int8 else []
    with convert_and_simulate(HUB_SETTINGS.rknn_python, RKNN_CHIP, accelerator_graph, calibration_images) as simulator:
        runtime = ChainedRuntime(simulator, OnnxRuntime(host_graph))
        simulated_ap50 = score_detector(Predictor(runtime, spec), dataset)["car_ap50"]
    return score_detector(Predictor(graph, spec), dataset)["car_ap50"] - simulated_ap50, variant.detail


def adapt_to_night(data: BenchmarkData, checkpoint_file: Path) -> dict:
    """Feed night images to a real agent until the hub has trained on `target_frames` of them and no rollout is active.

    Return the graphs that serve "day", "night" and "root", their "spec", and the elapsed "minutes".
    """
    day_dataset = filter_by_time(data.train, "daytime")
    night_dataset = filter_by_time(data.train, "night")
    with (
        tempfile.TemporaryDirectory() as state_directory,
        run_local_stack(Path(state_directory), assign_free_ports(HUB_SETTINGS)),
        Fleet(state_directory) as fleet,
    ):
        uploaded_dataset = replace(day_dataset, items=sample_evenly(day_dataset.items, UPLOADED_FRAME_COUNT))
        (root_expert,) = fleet.train(uploaded_dataset, start=checkpoint_file)
        start_s = time.monotonic()
        agent_settings = AgentSettings(threads=1, tuning={"enabled": False})
        with Agent(Path(state_directory, "car"), fleet.provision("car")["car"], agent_settings) as agent:
            agent.wait_until_ready()
            for frame_index in count():
                item = night_dataset.items[frame_index // CAMERA_FPS % len(night_dataset.items)]
                image = night_dataset.load_item(item)[0]
                agent.process(image[:, 2 * (frame_index % CAMERA_FPS) :], at=frame_index / CAMERA_FPS)
                time.sleep(0.1)
                if frame_index % 40 == 0:
                    group = fleet.status().groups[0]
                    has_target_frames = any(
                        attempt.domain == ("night",) and attempt.frames >= HUB_SETTINGS.training.target_frames
                        for attempt in group.attempts
                    )
                    if has_target_frames and not any(
                        rollout.is_active for rollout in group.rollouts if rollout.expert.domain == ("night",)
                    ):
                        break
        print(*group.attempts, sep="\n")
        experts = {
            name: next((expert for expert in group.experts if expert.domain == (name,)), root_expert)
            for name in TIME_OF_DAY_BY_DOMAIN
        }
        graphs = {name: fleet.pull_model(expert.hash) for name, expert in (experts | {"root": root_expert}).items()}
        return graphs | {"spec": root_expert.bundle.spec, "minutes": (time.monotonic() - start_s) / 60}


def measure_throughput(data: BenchmarkData, checkpoint_file: Path) -> dict[str, object]:
    """Measure FPS from a video file to results on the broker, alternating with Ultralytics on the same weights."""
    day_dataset = filter_by_time(data.train, "daytime")
    video_files = sorted((data.directory / "video").glob("*.mp4"))
    ultralytics_command = [sys.executable, "-c", ULTRALYTICS_SCRIPT, checkpoint_file]
    pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as state_directory,
        run_local_stack(Path(state_directory), assign_free_ports(HUB_SETTINGS)),
        Fleet(state_directory) as fleet,
        subprocess.Popen(ultralytics_command, env=os.environ | OFFLINE_ENVIRONMENT, **pipe_options) as ultralytics,
    ):
        uploaded_dataset = replace(day_dataset, items=sample_evenly(day_dataset.items, UPLOADED_FRAME_COUNT))
        fleet.train(uploaded_dataset, start=checkpoint_file)
        fleet.set_mode("observe")
        agent_settings = AgentSettings(privacy={"never_upload": True})
        with Agent(Path(state_directory, "car"), fleet.provision("car")["car"], agent_settings) as agent:
            while not any((status := fleet.status()).groups[0].forms.values()) or not status.devices[0].in_step:
                time.sleep(1)

            def measure_agent_fps(video_file: Path) -> float:
                start_s = time.perf_counter()
                source = open_source(str(video_file), directory_fps=1, loop=False, paced=False)
                frames = source.read_frames(threading.Event())
                frame_count = sum(bool(agent.process(image, at=timestamp_s)) for timestamp_s, image in frames)
                return frame_count / (time.perf_counter() - start_s)

            def measure_ultralytics_fps(video_file: Path) -> float:
                print(video_file, file=ultralytics.stdin, flush=True)
                return float(ultralytics.stdout.readline())

            # The first round is a warm-up, and is discarded.
            fps_pairs_by_video = {
                file.stem: [(measure_agent_fps(file), measure_ultralytics_fps(file)) for _ in range(1 + ROUND_COUNT)][
                    1:
                ]
                for file in video_files
            }
            runtime_name = fleet.status().devices[0].state.runtime
    speedups = {
        name: statistics.median(agent_fps / ultralytics_fps for agent_fps, ultralytics_fps in fps_pairs)
        for name, fps_pairs in fps_pairs_by_video.items()
    }
    median_fps = {
        name: [round(statistics.median(fps_values)) for fps_values in zip(*fps_pairs, strict=True)]
        for name, fps_pairs in fps_pairs_by_video.items()
    }
    return {
        "speedup_vs_ultralytics": min(speedups.values()),
        "fps_ours_theirs": json.dumps(median_fps),
        "runtime": runtime_name,
    }


def run(data: BenchmarkData) -> dict[str, object]:
    evaluation_path = str(data.evaluation_file)
    source_hash = hash_source("cloud_hub/conversion", "acclimate")
    with tempfile.TemporaryDirectory() as temporary_directory:
        checkpoint = load_or_train_checkpoint(data)
        checkpoint_file = Path(temporary_directory, "best.pt")
        checkpoint_file.write_bytes(checkpoint)
        adaptation_key = "adapted_yolo", hash_product_source(), describe_blob(checkpoint)
        yolo_experts = load_or_compute(adaptation_key, lambda: adapt_to_night(data, checkpoint_file))
        results = measure_throughput(data, checkpoint_file)
        int8_key = "int8", evaluation_path, source_hash, describe_blob(data.yolo_file.read_bytes())
        results |= load_or_compute(int8_key, lambda: measure_int8_gap(data))
    for name, time_of_day in TIME_OF_DAY_BY_DOMAIN.items():
        for stage, graph in ("before", yolo_experts["root"]), ("after", yolo_experts[name]):
            scores = score_detector(Predictor(graph, yolo_experts["spec"]), filter_by_time(data.test, time_of_day))
            results |= {f"yolo_{metric}_{name}_{stage}": score for metric, score in scores.items()}
    default_experts = load_or_train_experts(data)
    rknn_cases = {
        name: (default_experts[name], default_experts["spec"], time_of_day)
        for name, time_of_day in TIME_OF_DAY_BY_DOMAIN.items()
    }
    rknn_cases["yolo"] = yolo_experts["night"], yolo_experts["spec"], "night"
    for name, (graph, spec, time_of_day) in rknn_cases.items():
        rknn_key = "rknn", evaluation_path, source_hash, describe_blob(graph), time_of_day
        ap50_gap, variant_detail = load_or_compute(rknn_key, partial(measure_rknn_gap, data, graph, spec, time_of_day))
        results[f"rknn_form_{name}"] = variant_detail
        results[f"rknn_ap50_gap_{name}"] = ap50_gap
    results |= {
        "rknn_ap50_gap": max(results[f"rknn_ap50_gap_{name}"] for name in TIME_OF_DAY_BY_DOMAIN),
        "yolo_minutes": yolo_experts["minutes"],
    }
    rounded_results = {key: round(value, 2) if isinstance(value, float) else value for key, value in results.items()}
    return rounded_results | {"simulated": "the NPU, by Rockchip's simulator"}
