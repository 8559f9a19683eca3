"""Time the operator's commands, each as a separate process, and measure how many devices a pushed model reaches."""

import statistics
import threading
import time

from acclimate.utils.filesystem import describe_blob
from benchmarks.candidates import build_noisy_model
from benchmarks.data import BenchmarkData, time_call
from benchmarks.harness import Harness, run_harness
from benchmarks.load_generator import LoadGenerator
from benchmarks.pushes import measure_rollouts
from benchmarks.simulation.environment import SimulationEnvironment
from benchmarks.simulation.scenes import NIGHT, load_detection_scenes
from edge_agent import Agent
from tests.harness.processes import run_checked_command

DEVICE_COUNT = 1000
RUN_COUNT = 5


def time_provisioning(harness: Harness, name_prefix: str, device_count: int) -> float:
    rows = (
        f"{name_prefix}-{index},site-{index % 20},RK3588,rtsp://192.0.2.1/{index},0.4" for index in range(device_count)
    )
    csv_file = harness.state_directory / f"{name_prefix}.csv"
    csv_file.write_text("\n".join(["name,tags,hardware,source,results.min_score", *rows]))
    return time_call(lambda: run_checked_command(harness.state_directory, "provision", csv_file))


def time_push_to_serving(harness: Harness, environment: SimulationEnvironment) -> float:
    """Return the median seconds from starting `push --now` until an agent serves the pushed model."""
    night_image = environment.scenes[NIGHT].pretraining[0].pixels
    model_file = harness.state_directory / "model.onnx"
    push_arguments = harness.state_directory, "push", model_file, "--domain", "night", "--now"
    durations_s = []
    with Agent(harness.state_directory / "car", harness.fleet.provision("car")["car"]) as agent:

        def wait_for_expert(expert_hash: str) -> None:
            while not (result := agent.process(night_image)) or result.expert != expert_hash:
                time.sleep(0.04)

        wait_for_expert(harness.experts[NIGHT].hash)
        for seed in range(RUN_COUNT):
            graph = build_noisy_model(environment, 0.001, seed).trained_model.graph
            model_file.write_bytes(graph)
            push_thread = threading.Thread(target=run_checked_command, args=push_arguments)
            start_s = time.perf_counter()
            push_thread.start()
            wait_for_expert(describe_blob(graph).sha256)
            durations_s.append(time.perf_counter() - start_s)
            push_thread.join()
    return statistics.median(durations_s)


def run(data: BenchmarkData) -> dict[str, object]:
    environment = SimulationEnvironment(*load_detection_scenes(data))
    with run_harness(data, environment) as harness:
        state_directory = harness.state_directory
        fleet = harness.fleet
        durations_s = {
            "push_to_serving_s": time_push_to_serving(harness, environment),
            "provision_1000_s": time_provisioning(harness, "cam", DEVICE_COUNT),
        }
        with LoadGenerator(state_directory / "simulated-devices", fleet.enrol(state_directory / "cam.csv").tokens):
            while sum(bool(device.reports and device.in_step) for device in fleet.status().devices) < DEVICE_COUNT:
                time.sleep(1)
            durations_s["status_s"] = statistics.median(
                time_call(lambda: run_checked_command(state_directory, "status")) for _ in range(RUN_COUNT)
            )
        durations_s["provision_10000_s"] = time_provisioning(harness, "more", 10 * DEVICE_COUNT)
    results = {key: round(duration_s, 2) for key, duration_s in durations_s.items()}
    return results | measure_rollouts(environment) | {"simulated": "the 100 devices of the rollouts, and their clock"}
