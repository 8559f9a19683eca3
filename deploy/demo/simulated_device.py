"""A real agent that receives the scenario's frames instead of camera input."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from deploy.demo.scenario_data import FPS, Lighting, ScenarioData
from edge_agent import Agent
from edge_agent.settings import AgentSettings


@dataclass(frozen=True)
class FrameRecord:
    timestamp_s: float
    lighting: Lighting
    expert_hash: str


@dataclass
class SimulatedDevice:
    name: str
    lighting: Lighting = "day"
    history: list[FrameRecord] = field(default_factory=list)

    def is_serving(self, expert_hash: str) -> bool:
        """Return whether the latest frame had the current lighting and was processed by `expert_hash`."""
        if not self.history:
            return False
        record = self.history[-1]
        return (record.lighting, record.expert_hash) == (self.lighting, expert_hash)


@contextmanager
def run_simulated_device(
    name: str, state_directory: Path, token: str, scenario_data: ScenarioData, first_frame_index: int
) -> Iterator[SimulatedDevice]:
    device = SimulatedDevice(name)
    stop_event = threading.Event()

    def feed_frames(agent: Agent) -> None:
        frame_count = 0
        start_time_s = time.monotonic()
        while not stop_event.wait(start_time_s + frame_count / FPS - time.monotonic()):
            lighting = device.lighting
            image = scenario_data.render_frame(lighting, first_frame_index + frame_count)
            if result := agent.process(image, at=frame_count / FPS):
                device.history.append(FrameRecord(time.monotonic(), lighting, result.expert))
            frame_count += 1

    with Agent(state_directory, token, AgentSettings(threads=1, window_s=10)) as agent:
        camera_thread = threading.Thread(target=feed_frames, args=(agent,), name=name, daemon=True)
        camera_thread.start()
        try:
            yield device
        finally:
            stop_event.set()
            camera_thread.join()
