"""The state that the engine keeps for each camera."""

import math
import time
from dataclasses import dataclass, field

from acclimate.media.camera_faults import FaultDetector
from edge_agent.pipeline.frame_sampler import FrameSampler, Prediction
from schemas.messages import CameraFault


@dataclass(frozen=True)
class CameraStatus:
    last_prediction: Prediction | None
    fault: CameraFault | None
    frame_count: int
    last_frame_monotonic_s: float


@dataclass
class CameraContext:
    sampler: FrameSampler = field(default_factory=FrameSampler)
    fault_detector: FaultDetector = field(default_factory=FaultDetector)
    fault: CameraFault | None = None
    last_prediction: Prediction | None = None
    frame_count: int = 0
    next_embedding_s: float = -math.inf
    clock_s: float = 0.0
    last_timestamp_s: float = math.inf
    last_frame_monotonic_s: float = 0.0

    def advance_clock(self, timestamp_s: float) -> float:
        """Return the camera's clock, which never decreases, even if `timestamp_s` does (as in a looped video)."""
        self.clock_s += max(0.0, timestamp_s - self.last_timestamp_s)
        self.last_timestamp_s = timestamp_s
        self.last_frame_monotonic_s = time.monotonic()
        return self.clock_s

    def get_status(self) -> CameraStatus:
        return CameraStatus(self.last_prediction, self.fault, self.frame_count, self.last_frame_monotonic_s)
