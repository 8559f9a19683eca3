"""Measure a device's memory growth over 1,000 replacements of a detector of the default size."""

import statistics
import subprocess
import sys
from pathlib import Path

import psutil

from tests.harness.faults.scene import build_model_variant, write_frames
from tests.harness.processes import poll_until, run_stack_process, write_settings

REPLACEMENT_COUNT = 1000
WINDOW_SIZE = 20


def measure_rss_growth_mb(
    data_directory: Path, work_directory: Path, replacement_count: int = REPLACEMENT_COUNT
) -> float:
    """Return the mean RSS over the last `WINDOW_SIZE` replacements minus the mean over the first `WINDOW_SIZE`."""
    state_directory = work_directory / "hub"
    write_settings(state_directory)
    (work_directory / "steady").touch()
    with run_stack_process(state_directory) as (_, fleet):
        (first_expert,) = fleet.train(write_frames(data_directory, work_directory), size=640, steps=2)
        fleet.set_mode("observe")
        token = fleet.provision("cam")["cam"]
        command = [sys.executable, "-m", "tests.harness.faults.device", work_directory / "cam", work_directory, token]
        graph = fleet.pull_model(first_expert.hash)
        model_file = work_directory / "model.onnx"
        rss_samples_mb = []
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as device_process:
            try:
                for index in range(replacement_count):
                    model_file.write_bytes(build_model_variant(graph, index))
                    expert_hash = fleet.push(model_file, domain="/".join(first_expert.domain), now=True).expert.hash
                    poll_until(lambda: expert_hash in device_process.stdout.readline(), interval_s=0)  # noqa: B023
                    rss_samples_mb.append(psutil.Process(device_process.pid).memory_info().rss / 1e6)
            finally:
                device_process.kill()
    return statistics.mean(rss_samples_mb[-WINDOW_SIZE:]) - statistics.mean(rss_samples_mb[:WINDOW_SIZE])
