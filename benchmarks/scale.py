"""Measure one hub with 1,000 devices through a broker restart and a burst of alarms from unknown domains."""

import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from acclimate import Fleet
from acclimate.inference.embeddings import EmbeddingModel
from acclimate.media import images
from benchmarks.data import BenchmarkData, filter_by_time, load_embedding_graph, time_call
from benchmarks.load_generator import LoadGenerator, SimulatedDevice
from benchmarks.simulation.costs import measure_labeling_costs
from cloud_hub.ingest.alarm_queue import SHARED_LABELER
from cloud_hub.labeling.service import sample_evenly
from edge_agent.pipeline.frame_sampler import ALARM_FRAME_COUNT
from schemas.messages import Alarm
from tests.harness.processes import poll_until, run_stack_process, write_settings

BURST_DURATION_S = 10
ASSIGNMENT_TIMEOUT_S = 180
DOWNLOADING_DEVICE_FRACTION = 0.2
DOMAIN_BY_TIME_OF_DAY = {"daytime": "day", "night": "night"}


def prepare_alarm(device: SimulatedDevice, image: images.Image, embedding_model: EmbeddingModel) -> None:
    """Give `device` an alarm whose frames are a horizontal pan across `image`."""
    frames = [image[:, 4 * step : image.shape[1] - 4 * (ALARM_FRAME_COUNT - step)] for step in range(ALARM_FRAME_COUNT)]
    device.jpegs = list(map(images.encode_jpeg, frames))
    device.alarm = Alarm(
        id="sunset",
        camera="main",
        reason="novel",
        domain=("day",),
        frames=ALARM_FRAME_COUNT,
        signature=np.mean(list(map(embedding_model, frames)), 0).tolist(),
        probe=device.manifest.probe.sha256,
    )


def count_results(fleet: Fleet, message_counts: Counter[str], stop_event: threading.Event) -> None:
    """Count the results on the broker until `stop_event` is set and the topic is idle."""
    with fleet.monitor("results", idle_s=0.2) as observed_messages:
        for message in observed_messages:
            message_counts["results"] += bool(message)
            if stop_event.is_set() and not message:
                return


def measure_alarm_burst(data: BenchmarkData, fleet: Fleet, devices: list[SimulatedDevice]) -> dict[str, float]:
    """Make every device raise an alarm within `BURST_DURATION_S`, as at sunset, while results and downloads go on."""
    rng = random.Random(0)
    embedding_model = EmbeddingModel(load_embedding_graph())
    items = rng.sample([item for item in data.test.items if item.attributes["time"] != "undefined"], len(devices))
    for device, item in zip(devices, items, strict=True):
        prepare_alarm(device, data.test.load_item(item)[0], embedding_model)
    message_counts = Counter[str]()
    stop_event = threading.Event()
    counter_thread = threading.Thread(target=count_results, args=(fleet, message_counts, stop_event))
    counter_thread.start()
    start_s = time.monotonic() + 2
    for device in devices:
        device.next_alarm_s = start_s + rng.uniform(0, BURST_DURATION_S)
        device.next_result_s = start_s + rng.random()
    downloading_devices = devices[: round(DOWNLOADING_DEVICE_FRACTION * len(devices))]
    for device in downloading_devices:
        device.next_download_s = start_s + rng.uniform(0, 2 * BURST_DURATION_S)

    def is_burst_finished() -> bool:
        return (
            all(device.assignment for device in devices)
            and all(device.download_count for device in downloading_devices)
        ) or time.monotonic() > start_s + ASSIGNMENT_TIMEOUT_S

    poll_until(is_burst_finished, 2 * ASSIGNMENT_TIMEOUT_S, 0.5)
    for device in devices:
        device.next_result_s = float("inf")
    time.sleep(1)
    stop_event.set()
    counter_thread.join()
    delays_s = [
        device.assignment_timestamp_s - device.alarm_timestamp_s if device.assignment else ASSIGNMENT_TIMEOUT_S
        for device in devices
    ]
    outcomes = [
        (device.assignment, DOMAIN_BY_TIME_OF_DAY.get(item.attributes["time"]))
        for device, item in zip(devices, items, strict=True)
    ]
    is_correct = [
        bool(assignment) and assignment.domain[:1] == (ground_truth,)
        for assignment, ground_truth in outcomes
        if ground_truth
    ]
    is_opposite = [
        bool(assignment) and assignment.domain[:1] in {("day",), ("night",)} - {(ground_truth,)}
        for assignment, ground_truth in outcomes
        if ground_truth
    ]
    device_counts_by_domain = Counter(tuple(item.attributes.values()) for item in items)
    return {
        "lost_alarms": sum(not device.assignment for device in devices),
        "storm_verdict_p50_s": np.median(delays_s),
        "storm_verdict_p95_s": np.percentile(delays_s, 95),
        "storm_verdict_accuracy": np.mean(is_correct),
        "storm_opposite_share": np.mean(is_opposite),
        "storm_domains": sum(device_count >= 10 for device_count in device_counts_by_domain.values()),
        "labelled_alarms": sum(
            bool(device.assignment) and device.assignment.labeller != SHARED_LABELER for device in devices
        ),
        "downloads": sum(device.download_count for device in devices),
        "results_sent": sum(device.result_count for device in devices),
        "results_seen": message_counts["results"],
    }


def measure_cpu_cores(process: psutil.Process, function: Callable[[], object]) -> float:
    """Return the mean number of CPU cores that `process` uses while `function` runs."""
    initial_cpu_s = sum(process.cpu_times()[:2])
    duration_s = time_call(function)
    return (sum(process.cpu_times()[:2]) - initial_cpu_s) / duration_s


def measure_fleet(data: BenchmarkData, device_count: int) -> dict[str, float]:
    day_dataset = filter_by_time(data.train, "daytime")
    with tempfile.TemporaryDirectory() as temporary_directory:
        state_directory = Path(temporary_directory)
        write_settings(state_directory)
        with run_stack_process(state_directory) as (stack_process, fleet):
            fleet.train(replace(day_dataset, items=sample_evenly(day_dataset.items, 300)), steps=2)
            poll_until(lambda: fleet.status().groups[0].untaught is not None)
            hub_process = psutil.Process(stack_process.pid)
            tokens = fleet.provision(*(f"cam-{index}" for index in range(device_count)))
            with LoadGenerator(state_directory / "simulated-devices", tokens) as load_generator:
                devices = load_generator.devices

                def count_synchronized_devices() -> int:
                    return sum(device.presence == "online" and device.in_step for device in fleet.status().devices)

                def find_broker_process() -> psutil.Process:
                    return next(child for child in hub_process.children() if child.name() == "mosquitto")

                poll_until(lambda: count_synchronized_devices() == device_count, interval_s=1)
                find_broker_process().kill()
                start_s = time.monotonic()
                poll_until(lambda: not any(device.is_connected for device in devices[:20]), interval_s=0.005)
                poll_until(lambda: all(device.is_connected for device in devices), 300)
                results = {"reconnect_storm_s": time.monotonic() - start_s}
                broker_process = find_broker_process()
                results |= {"hub_steady_cores": measure_cpu_cores(hub_process, lambda: time.sleep(BURST_DURATION_S))}
                results["broker_cores"] = measure_cpu_cores(
                    broker_process, lambda: results.update(measure_alarm_burst(data, fleet, devices))
                )
                memory_results = {
                    "hub_rss_mb": hub_process.memory_info().rss / 1e6,
                    "broker_rss_mb": broker_process.memory_info().rss / 1e6,
                }
                online_count = sum(device.presence == "online" for device in fleet.status().devices)
                return {"devices": online_count} | results | memory_results


def run(data: BenchmarkData) -> dict[str, object]:
    large_fleet_results = measure_fleet(data, 1000)
    small_fleet_results = measure_fleet(data, 100)
    hub_rss_ratio = large_fleet_results["hub_rss_mb"] / small_fleet_results["hub_rss_mb"]
    results = large_fleet_results | {"hub_rss_ratio": hub_rss_ratio}
    compared_keys = "hub_rss_mb", "broker_rss_mb", "hub_steady_cores", "broker_cores", "storm_verdict_p95_s"
    results |= {f"{key}_at_100": small_fleet_results[key] for key in compared_keys}
    domain_classification_s, labeling_s = measure_labeling_costs(data)
    results |= {"name_s": domain_classification_s, "label_s": labeling_s}
    rounded_results = {
        key: round(value, 3) if isinstance(value, int) else round(float(value), 3) for key, value in results.items()
    }
    return rounded_results | {
        "simulated": "the devices run no model; their keys, connections, frames and downloads are real"
    }
