"""Measure the delay until the correct expert serves: a real agent on real servers, against MOCHA on a virtual clock."""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from acclimate.inference.predictor import Predictor
from acclimate.inference.weight_deltas import apply_delta
from acclimate.media.images import Image
from acclimate.training.loop import TrainedModel
from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import create_tls_context
from benchmarks.data import BenchmarkData, time_call
from benchmarks.harness import Harness, run_harness
from benchmarks.simulation.clock import FPS, LINK_BYTES_PER_S, generate_frames
from benchmarks.simulation.costs import measure_costs
from benchmarks.simulation.environment import SimulationEnvironment
from benchmarks.simulation.method import SimulationConfig
from benchmarks.simulation.metrics import iter_shift_spans
from benchmarks.simulation.mocha import Mocha
from benchmarks.simulation.scenes import DAY, NIGHT, PAN_STEP_COUNT, load_test_stream_scenes, pan_image
from cloud_hub.settings import LOOPBACK
from cloud_hub.storage.object_store import MODELS
from edge_agent import Agent
from edge_agent.storage.blob_cache import BlobCache
from schemas.domain import Domain
from schemas.messages import InferenceResult
from schemas.topics import TOPIC_BY_MESSAGE_TYPE
from tests.harness.tcp_relay import RelayControl, run_relay

SWITCH_COUNT = 200
CAMERA_FPS = 25
SEGMENT_DURATION_S = 20
SWITCH_TIMEOUT_S = 5
CACHE_MISS_COUNT = 5


class SimulatedCamera:
    """Feeds frames to an agent and records its latencies.

    The onset of a scene plays in real time. The rest of the segment is fast-forwarded at 2 frames per video second.
    """

    def __init__(self, agent: Agent, harness: Harness, environment: SimulationEnvironment) -> None:
        self.frame_count = 0
        self.decision_latencies_ms: list[float] = []  # From the policy's decision to the start of the new expert.
        self.switching_latencies_ms: list[float] = []
        self.steady_latencies_ms: list[float] = []
        self._agent = agent
        self._experts = harness.experts
        self._stream_images = environment.stream_images
        self._video_timestamp_s = 0.0
        self._seeds = count()
        self._last_expert_hash: str | None = None
        self._event_timestamps_s: dict[str, float] = {}
        engine = agent._engine
        policy = engine.policy
        policy.process_embedding = self._instrument_function("decided", policy.process_embedding, on_return=True)
        for predictor in engine.model_manager.predictors.values():
            predictor.runtime = self._instrument_function("running", predictor.runtime, on_return=False)

    def enter_scene(self, scene: Domain) -> float:
        """Play a segment of `scene`, and return the seconds from its first frame until its expert's first result."""
        segments = [(scene, SWITCH_TIMEOUT_S + SEGMENT_DURATION_S)]
        frames = generate_frames(self._stream_images, segments, next(self._seeds), CAMERA_FPS)
        decoded_images = {frame.image: frame.image.pixels for frame in frames}
        start_s = time.perf_counter()
        expected_hash = self._experts[scene].hash
        for index, frame in enumerate(frames[: SWITCH_TIMEOUT_S * CAMERA_FPS]):
            time.sleep(max(0, start_s + index / CAMERA_FPS - time.perf_counter()))
            panned_image = pan_image(decoded_images[frame.image], frame.pan_step / PAN_STEP_COUNT)
            expert_hash, latency_ms = self._process_frame(panned_image, 1 / CAMERA_FPS)
            if expert_hash == expected_hash:
                break
            self.steady_latencies_ms.append(latency_ms)
        delay_s = time.perf_counter() - start_s
        for frame in frames[index :: CAMERA_FPS // 2]:
            self._process_frame(decoded_images[frame.image], 0.5)
        return delay_s

    def _process_frame(self, image: Image, interval_s: float) -> tuple[str, float]:
        """Advance the video clock by `interval_s`, and return the serving expert's hash and the latency in ms."""
        self._video_timestamp_s += interval_s
        self.frame_count += 1
        start_s = time.perf_counter()
        expert_hash = self._agent.process(image, at=self._video_timestamp_s).expert
        latency_ms = 1000 * (time.perf_counter() - start_s)
        if self._last_expert_hash not in (None, expert_hash):
            self.switching_latencies_ms.append(latency_ms)
            decision_latency_s = self._event_timestamps_s["running"] - self._event_timestamps_s["decided"]
            self.decision_latencies_ms.append(1000 * decision_latency_s)
        self._last_expert_hash = expert_hash
        return expert_hash, latency_ms

    def _instrument_function(self, event_name: str, function: Callable, on_return: bool) -> Callable:
        """Wrap `function` to record the time of each call, or with `on_return` of each return, as `event_name`."""

        def call_with_timestamp(*arguments):
            self._event_timestamps_s[event_name] = time.perf_counter()
            result = function(*arguments)
            if on_return:
                self._event_timestamps_s[event_name] = time.perf_counter()
            return result

        call_with_timestamp.name = getattr(function, "name", event_name)  # A runtime must have a `name`.
        return call_with_timestamp


def measure_switches(harness: Harness, environment: SimulationEnvironment) -> dict[str, float]:
    """Alternate between night and day, first with the hub running and then with the hub stopped."""
    authority = harness.servers.authority
    broker_port = harness.servers.settings.broker.port
    tls_context = create_tls_context(authority.ca_file, authority.observer_file)
    results_topic = TOPIC_BY_MESSAGE_TYPE[InferenceResult].build_path("car")
    received_sequences = set()
    with MqttClient(LOOPBACK, broker_port, tls_context, [results_topic]) as mqtt_client:
        mqtt_client.connected.wait()
        with Agent(harness.state_directory / "car", harness.fleet.provision("car")["car"]) as agent:
            while len(agent._engine.model_manager.predictors) < 3:
                time.sleep(0.1)
            camera = SimulatedCamera(agent, harness, environment)
            camera.enter_scene(DAY)
            camera.decision_latencies_ms.clear()
            delays_by_hub_state = {}
            for hub_state in "up", "down":
                delays_by_hub_state[hub_state] = []
                for index in range(SWITCH_COUNT // 2):
                    delays_by_hub_state[hub_state].append(camera.enter_scene((NIGHT, DAY)[index % 2]))
                    queued_results = iter(lambda: mqtt_client.receive_message(0), None)
                    received_sequences |= {result.message.sequence for result in queued_results}
                harness.hub_exit_stack.close()
        while result := mqtt_client.receive_message(2) or mqtt_client.receive_message(2):
            received_sequences.add(result.message.sequence)
    median_delays_s = {
        f"onset_hub_{hub_state}_s": round(statistics.median(delays_s), 2)
        for hub_state, delays_s in delays_by_hub_state.items()
    }
    return median_delays_s | {
        "onset_to_switch_s": max(median_delays_s.values()),
        "onset_p95_s": round(float(np.percentile([*delays_by_hub_state["up"], *delays_by_hub_state["down"]], 95)), 2),
        "switch_ms": round(float(np.percentile(camera.decision_latencies_ms, 99)), 2),
        "switching_frame_ms": round(statistics.median(camera.switching_latencies_ms), 1),
        "other_frame_ms": round(statistics.median(camera.steady_latencies_ms), 1),
        "frames_lost": camera.frame_count - len(received_sequences),
    }


def simulate_mocha_delays(data: BenchmarkData, environment: SimulationEnvironment) -> Iterator[float]:
    """Yield, for each shift, the seconds until MOCHA serves the correct expert."""
    config = SimulationConfig(environment, measure_costs(data, environment, NIGHT, None), [DAY, NIGHT])
    durations_s = np.linspace(90, 120, SWITCH_COUNT + 1)
    segments = [((DAY, NIGHT)[index % 2], duration_s) for index, duration_s in enumerate(durations_s)]
    frames = generate_frames(environment.stream_images, segments, 0)
    (trace,) = Mocha(config, [frames], frames_per_window=30, min_image_count=None, lora=None).run()
    for _, frame_range in iter_shift_spans([trace]):
        correct_indices = (
            index for index in frame_range if trace.served_models[index].scene == frames[index].image.scene
        )
        yield (next(correct_indices, frame_range.stop) - frame_range.start) / FPS


def measure_cache_miss(harness: Harness, environment: SimulationEnvironment) -> dict[str, float]:
    """Time the download and loading of the night expert through a throttled relay, in full and as a weight delta."""
    bundle = harness.experts[NIGHT].bundle
    tls_context = create_tls_context(harness.servers.authority.ca_file)
    base_graph = harness.hub.object_store.get_object(MODELS, bundle.deltas[0].base.sha256)
    stop_event = threading.Event()
    with run_relay(harness.servers.settings.store.port, RelayControl(bytes_per_s=LINK_BYTES_PER_S)) as relay:
        object_store = replace(harness.hub.object_store, public_endpoint=f"{LOOPBACK}:{relay.port}")

        def fetch_expert(use_delta: bool) -> None:
            with tempfile.TemporaryDirectory() as cache_directory:
                blob_cache = BlobCache(Path(cache_directory), tls_context)
                blob = bundle.deltas[0].patch if use_delta else bundle.graph
                content = blob_cache.download_blob(blob, object_store.presign_url(blob.sha256), stop_event)
                if use_delta:
                    content = apply_delta(base_graph, content)
                    blob_cache.write_blob(bundle.graph, content)
                Predictor(content, bundle.spec)

        def time_fetch(use_delta: bool) -> float:
            return statistics.median(time_call(lambda: fetch_expert(use_delta)) for _ in range(CACHE_MISS_COUNT))

        full_download_s = time_fetch(use_delta=False)
        delta_download_s = time_fetch(use_delta=True)
    graph = harness.hub.object_store.get_object(MODELS, bundle.graph.sha256)
    patched_model = environment.register_model(
        ("rebuilt", bundle.graph.sha256), NIGHT, lambda: TrainedModel(graph, b"")
    )
    oracle_scores = environment.get_test_scores(environment.get_oracle(NIGHT), NIGHT)
    return {
        "miss_whole_s": round(full_download_s, 2),
        "miss_delta_s": round(delta_download_s, 2),
        "miss_speedup": round(full_download_s / delta_download_s, 1),
        "miss_points_lost": round(float((oracle_scores - environment.get_test_scores(patched_model, NIGHT))[0]), 2),
    }


def run(data: BenchmarkData) -> dict[str, object]:
    environment = SimulationEnvironment(*load_test_stream_scenes(data))
    mocha_delay_s = statistics.median(simulate_mocha_delays(data, environment))
    with run_harness(data, environment) as harness:
        results = measure_cache_miss(harness, environment) | measure_switches(harness, environment)
    return results | {
        "mocha_onset_s": round(mocha_delay_s, 1),
        "onset_speedup": round(mocha_delay_s / results["onset_to_switch_s"], 1),
        "simulated": "MOCHA's clock and link",
    }
