"""Measure the agent's memory, and its throughput relative to a bare decode-and-infer loop, on real servers."""

import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

from acclimate import AcclimateError
from acclimate.inference.predictor import Predictor
from acclimate.media.video import VideoReader
from benchmarks.data import BenchmarkData, time_call
from benchmarks.harness import Harness, run_harness
from benchmarks.simulation.environment import SimulationEnvironment
from benchmarks.simulation.scenes import DAY, NIGHT, load_detection_scenes
from edge_agent import Agent
from edge_agent.capture.sources import open_source
from edge_agent.tuning.jobs import LORA_MODULE, TuningJob, run_tuning_job
from edge_agent.worker_process import WorkerProcess

FRAMES_PER_BLOCK = 50
ROUND_COUNT = 12
MEMORY_FRAME_COUNT = 1500


def loop_video(video_file: Path) -> Iterator:
    while True:
        yield from VideoReader(video_file).iter_frames()


class BackgroundTuner:
    """Runs a real tuning job repeatedly, each time in a new worker process."""

    def __init__(self, job: TuningJob) -> None:
        self.finished_count = 0
        self._job = job
        self._worker_process = WorkerProcess(LORA_MODULE)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_jobs)
        self._thread.start()

    def _run_jobs(self) -> None:
        while not self._stop_event.is_set():
            with suppress(AcclimateError):
                self._worker_process.call_function(run_tuning_job, self._job)
                self.finished_count += 1
            self._worker_process.close()
            self._worker_process = WorkerProcess(LORA_MODULE)
        self._worker_process.close()

    def call_while_suspended(self, function: Callable[[], None]) -> None:
        """Call `function` with the worker process suspended, so that tuning does not affect its timing."""
        process = self._worker_process.process
        process.send_signal(signal.SIGSTOP)
        function()
        process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._stop_event.set()
        self._worker_process.close()
        self._thread.join()


def measure_throughput(harness: Harness, environment: SimulationEnvironment, video_file: Path) -> dict[str, float]:
    """Time the bare loop and the agent in alternating short blocks, so that system noise affects both equally."""
    day_graph = environment.get_oracle(DAY).trained_model.graph
    predictor = Predictor(day_graph, environment.spec)
    bare_frames = loop_video(video_file)
    agent_frames = open_source(str(video_file), directory_fps=1, loop=True, paced=False).read_frames(threading.Event())
    with Agent(harness.state_directory / "car") as agent:

        def run_bare_block() -> None:
            for _, image in islice(bare_frames, FRAMES_PER_BLOCK):
                predictor(image)

        def run_agent_block() -> None:
            for timestamp_s, image in islice(agent_frames, FRAMES_PER_BLOCK):
                agent.process(image, at=timestamp_s)

        steady_timings = [(time_call(run_bare_block), time_call(run_agent_block)) for _ in range(ROUND_COUNT)]
        samples = environment.build_samples(environment.scenes[NIGHT].pool[:36])
        tuner = BackgroundTuner(TuningJob(day_graph, environment.spec, None, samples[:24], samples[24:]))
        tuning_timings = [
            (time_call(lambda: tuner.call_while_suspended(run_bare_block)), time_call(run_agent_block))
            for _ in range(2 * ROUND_COUNT)
        ]
        finished_count = tuner.finished_count
        tuner.close()
    return {
        "bare_fps": round(FRAMES_PER_BLOCK / statistics.median(bare_s for bare_s, _ in steady_timings), 1),
        "steady_ratio": round(statistics.median(bare_s / agent_s for bare_s, agent_s in steady_timings), 2),
        "tuning_ratio": round(statistics.median(bare_s / agent_s for bare_s, agent_s in tuning_timings), 2),
        "tunings_finished": finished_count,
    }


def measure_peak_rss_mb(harness: Harness, video_file: Path) -> float:
    """Return the peak RSS of `acclimate agent` and its children over `MEMORY_FRAME_COUNT` frames, with 3 experts."""
    token = harness.fleet.provision("car")["car"]
    results_file = harness.state_directory / "results.jsonl"
    device_directory = harness.state_directory / "car"
    command = [Path(sys.executable).with_name("acclimate"), "agent", "--source", video_file, "--loop", "--fast"]
    device_directory.mkdir()
    (device_directory / "acclimate.toml").write_text(f"[agent]\nresults.file = '{results_file}'")
    agent_process = psutil.Popen([*command, "--join", token, "--dir", device_directory], stderr=subprocess.DEVNULL)
    peak_bytes = 0
    try:
        while not results_file.exists() or results_file.read_bytes().count(b"\n") < MEMORY_FRAME_COUNT:
            processes = agent_process, *agent_process.children(recursive=True)
            peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))
            time.sleep(0.5)
        assert len(harness.hub.state_tracker.get_state("car").state.held) == 3
    finally:
        agent_process.terminate()
        agent_process.wait()
    return round(peak_bytes / 1e6)


def run(data: BenchmarkData) -> dict[str, object]:
    environment = SimulationEnvironment(*load_detection_scenes(data))
    video_file = data.directory / "video/solidWhiteRight.mp4"
    with run_harness(data, environment) as harness:
        rss_mb = measure_peak_rss_mb(harness, video_file)
        # Stop the hub. Unlike a deployed hub, it would share the interpreter and the CPU cores with the agent.
        harness.hub_exit_stack.close()
        return {"rss_mb": rss_mb, **measure_throughput(harness, environment, video_file)}
