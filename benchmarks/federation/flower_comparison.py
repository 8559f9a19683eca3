"""Times three real agents and three real Flower clients from the first round to the same accuracy on the wafer data."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from acclimate import Fleet
from acclimate.utils.filesystem import get_cache_directory
from benchmarks.data import HUB_SETTINGS, REPOSITORY_ROOT, BenchmarkData
from deploy.services.local_stack import assign_free_ports, run_local_stack
from schemas.federation import RoundRequest
from tests.harness.processes import ACCLIMATE_EXECUTABLE, poll_until

CLIENT_COUNT = 3
RUN_COUNT = 7
INTERVALS = 32, 64, 128, 256, 512, 1024
FLOWER_REQUIREMENT = "flwr==1.42.0"
FLOWER_ENVIRONMENT = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "OMP_NUM_THREADS": "1"}


def write_shards(data: BenchmarkData, output_directory: Path) -> list[Path]:
    header, *rows = (data.directory / "wafer/train.csv").read_text().splitlines()
    for index in range(CLIENT_COUNT):
        (output_directory / f"{index}.csv").write_text("\n".join([header, *rows[index::CLIENT_COUNT]]))
    return [output_directory / f"{index}.csv" for index in range(CLIENT_COUNT)]


def time_flower(test_path: Path, shard_paths: list[Path], target_accuracy: float) -> dict[int, float]:
    """Return the median time to `target_accuracy` in seconds, by interval. A run that never reaches it takes inf."""
    if not (package_directory := get_cache_directory() / FLOWER_REQUIREMENT).exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", package_directory, FLOWER_REQUIREMENT]
        subprocess.run(command, check=True)
    environment = os.environ | FLOWER_ENVIRONMENT | {"PYTHONPATH": f"{package_directory}{os.pathsep}{REPOSITORY_ROOT}"}
    port = assign_free_ports(HUB_SETTINGS).port
    interval_list = ",".join(map(str, INTERVALS * RUN_COUNT))

    def start_process(role: str, *arguments: object) -> subprocess.Popen:
        script_path = Path(__file__).with_name("flower.py")
        command = [sys.executable, "-P", script_path, role, port, *arguments, test_path, *shard_paths]
        return subprocess.Popen(
            map(str, command), env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )

    with ExitStack() as exit_stack:
        server = exit_stack.enter_context(start_process("server", f"{target_accuracy} {interval_list}"))
        exit_stack.callback(server.kill)
        server.stdout.readline()
        for index in range(CLIENT_COUNT):
            exit_stack.callback(exit_stack.enter_context(start_process("client", index)).kill)
        runs = [server.stdout.readline().split() for _ in INTERVALS * RUN_COUNT]
    return {
        interval: statistics.median(
            float(duration_s) for run_interval, duration_s in runs if int(run_interval) == interval
        )
        for interval in INTERVALS
    }


def time_acclimate(test_path: Path, shard_paths: list[Path], target_accuracy: float, state_directory: Path) -> float:
    """Return the median time to `target_accuracy` in seconds."""
    with (
        run_local_stack(state_directory, assign_free_ports(HUB_SETTINGS)) as (_, hub),
        Fleet(state_directory) as fleet,
        ExitStack() as exit_stack,
    ):
        tokens = fleet.provision(*map(str, range(CLIENT_COUNT)))
        for shard_path, (device, token) in zip(shard_paths, tokens.items(), strict=True):
            arguments = "--join", token, "--table", shard_path, "--dir", state_directory / device
            process = subprocess.Popen([ACCLIMATE_EXECUTABLE, "agent", *arguments], stderr=subprocess.DEVNULL)
            exit_stack.callback(exit_stack.enter_context(process).terminate)
        hub.labeling_service.warm_up()
        poll_until(lambda: all(device.presence == "online" for device in fleet.status().devices))
        service = hub.federation_service
        original_publish = service.publish
        timestamps_s = dict[str, float]()
        durations_s = []

        def publish_with_timing(device: str, request: RoundRequest) -> bool:
            if request.steps:
                timestamps_s.setdefault("started", time.perf_counter())
                if any(point.value >= target_accuracy for point in service.get_job(request.job).curve[-1:]):
                    timestamps_s.setdefault("reached", time.perf_counter())
            return original_publish(device, request)

        service.publish = publish_with_timing
        for _ in range(RUN_COUNT):
            timestamps_s.clear()
            job = fleet.federate("svm", 60, label="defect", test=test_path)
            durations_s.append(poll_until(lambda: timestamps_s.get("reached")) - timestamps_s["started"])
            fleet.stop_job(job)
    return statistics.median(durations_s)


def compare_with_flower(data: BenchmarkData, target_accuracy: float) -> dict[str, float | None]:
    """Return the times and their ratio. Flower's values are None if it reaches `target_accuracy` at no interval."""
    with tempfile.TemporaryDirectory() as directory:
        test_path = data.directory / "wafer/test.csv"
        shard_paths = write_shards(data, Path(directory))
        acclimate_s = time_acclimate(test_path, shard_paths, target_accuracy, Path(directory))
        flower_s_by_interval = time_flower(test_path, shard_paths, target_accuracy)
    best_interval = min(flower_s_by_interval, key=flower_s_by_interval.__getitem__)
    flower_s = flower_s_by_interval[best_interval]
    if math.isinf(flower_s):
        return {
            "speedup_vs_flower": None,
            "flower_s": None,
            "ours_s": round(acclimate_s, 3),
            "flower_best_interval": None,
        }
    metrics = {"speedup_vs_flower": flower_s / acclimate_s, "flower_s": flower_s, "ours_s": acclimate_s}
    return {key: round(value, 3) for key, value in metrics.items()} | {"flower_best_interval": best_interval}
