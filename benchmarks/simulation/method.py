"""The base class of simulated adaptation methods, with their configuration and per-device traces."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.data import HUB_SETTINGS
from benchmarks.simulation.clock import FPS, OperationCosts, SimulatedFrame, VirtualClock
from benchmarks.simulation.environment import LazyModel, SimulationEnvironment
from cloud_hub.labeling.siglip import select_domain
from schemas.domain import Domain

Drives = Sequence[Sequence[SimulatedFrame]]  # One frame sequence for each device.


@dataclass(frozen=True)
class SimulationConfig:
    environment: SimulationEnvironment
    costs: OperationCosts
    known_scenes: Sequence[Domain]  # The scenes whose experts are in the registry at the start.
    dimension_count: int = 1  # The number of taxonomy dimensions that the labeler classifies.

    def classify_domain(self, frames: Sequence[SimulatedFrame], force_time_of_day: bool = False) -> Domain:
        """Return the labeler's domain. `force_time_of_day` returns the likeliest time of day at any confidence."""
        logits = [np.concatenate(rows) for rows in zip(*(frame.image.logits for frame in frames), strict=True)]
        if force_time_of_day:
            return (list(HUB_SETTINGS.dimensions[0].values)[logits[0].mean(0).argmax()],)
        return select_domain(logits[: self.dimension_count], HUB_SETTINGS.dimensions)

    def compute_job_duration_s(self, steps: int) -> float:
        return self.costs.job_overhead_s + steps * self.costs.training_step_s


@dataclass
class DeviceTrace:
    frames: Sequence[SimulatedFrame]
    served_models: list[LazyModel] = field(default_factory=list)  # One for each frame so far.
    detection_timestamps_s: list[float] = field(default_factory=list)  # When the device or the cloud suspected a shift.
    retraining_durations_s: list[float] = field(default_factory=list)  # From a job's start to its model's arrival.
    uploaded_bytes: int = 0


class Method:
    def __init__(self, config: SimulationConfig, drives: Drives) -> None:
        self.config = config
        self.environment = config.environment
        self.costs = config.costs
        self.clock = VirtualClock()
        self.traces = [DeviceTrace(frames) for frames in drives]

    def serve_frame(self, device_index: int, frame: SimulatedFrame) -> LazyModel:
        """Process `frame` on one device, and return the model that serves it."""
        raise NotImplementedError

    def run_periodic_tasks(self) -> None:
        """Run the cloud's work. This is called after every device has served the current frame."""

    def run(self) -> list[DeviceTrace]:
        for frame_index in range(len(self.traces[0].frames)):
            self.clock.advance_to(frame_index / FPS)
            for device_index, trace in enumerate(self.traces):
                trace.served_models.append(self.serve_frame(device_index, trace.frames[frame_index]))
            self.run_periodic_tasks()
        return self.traces
