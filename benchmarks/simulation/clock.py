"""The virtual clock, the durations of simulated operations, and seeded frame sequences."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from benchmarks.simulation.scenes import PAN_STEP_COUNT, SceneImage
from schemas.domain import Domain

FPS = 5
LINK_BYTES_PER_S = 10e6 / 8
ROUND_TRIP_S = 0.05
DISPLAY_DURATION_RANGE_S = 1.0, 2.0
MEAN_DISPLAY_DURATION_S = sum(DISPLAY_DURATION_RANGE_S) / 2


@dataclass(frozen=True)
class OperationCosts:
    """The duration of each simulated operation, measured on this machine."""

    domain_classification_s: float  # Per batch.
    labeling_s: float  # Per frame.
    training_step_s: float
    job_overhead_s: float  # A training job's time outside its steps: loading, export and the model comparison.
    model_load_s: float
    tuner_start_s: float
    tuning_s: float  # Acclimate's tuner.
    lora_s: float  # MOCHA's one-layer LoRA.


def compute_transfer_s(byte_count: int) -> float:
    return ROUND_TRIP_S + byte_count / LINK_BYTES_PER_S


class VirtualClock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._sequence_numbers = count()

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now_s + delay_s, next(self._sequence_numbers), callback))

    def advance_to(self, timestamp_s: float) -> None:
        while self._events and self._events[0][0] <= timestamp_s:
            self.now_s, _, callback = heapq.heappop(self._events)
            callback()
        self.now_s = timestamp_s


class FifoWorker:
    """A simulated worker that runs one job at a time, in order of submission."""

    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._busy_until_s = 0.0

    def submit_job(self, duration_s: float, on_finished: Callable[[], None]) -> None:
        self._busy_until_s = max(self._busy_until_s, self._clock.now_s) + duration_s
        self._clock.call_later(self._busy_until_s - self._clock.now_s, on_finished)


@dataclass(frozen=True)
class SimulatedFrame:
    """One camera frame. Consecutive frames with the same `display_id` are one pan across `image`."""

    image: SceneImage
    pan_step: int
    display_id: tuple[int, int]

    @property
    def embedding(self) -> np.ndarray:
        return self.image.pan_embeddings[self.pan_step]


def generate_frames(
    images_by_scene: Mapping[Domain, Sequence[SceneImage]],
    segments: Sequence[tuple[Domain, float]],
    seed: int,
    fps: float = FPS,
) -> list[SimulatedFrame]:
    """For each (scene, seconds) of `segments`, display that scene's images in random order, for 1 to 2 s each."""
    rng = np.random.default_rng(seed)
    frames = []
    for scene, duration_s in segments:
        end_index = len(frames) + round(duration_s * fps)
        image_indices = []
        while len(frames) < end_index:
            image_indices = image_indices or rng.permutation(len(images_by_scene[scene])).tolist()
            image = images_by_scene[scene][image_indices.pop()]
            frame_count = round(rng.uniform(*DISPLAY_DURATION_RANGE_S) * fps)
            display_id = seed, len(frames)
            pan_frames = [
                SimulatedFrame(image, index * PAN_STEP_COUNT // frame_count, display_id) for index in range(frame_count)
            ]
            frames += pan_frames[: end_index - len(frames)]
    return frames


def count_distinct_images(frames: Sequence[SimulatedFrame]) -> int:
    """Count the distinct `display_id` values, so an image that is displayed again later counts again."""
    return len({frame.display_id for frame in frames})


def find_most_common_scene(frames: Sequence[SimulatedFrame]) -> Domain:
    scenes = [frame.image.scene for frame in frames]
    return max(sorted(set(scenes)), key=scenes.count)
