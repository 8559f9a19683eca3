"""A loaded model that maps an image to a prediction."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.media.images import Image
from acclimate.runtimes import OnnxRuntime, Runtime
from acclimate.tasks import get_task
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Output


class Predictor:
    def __init__(self, graph: bytes | Runtime, spec: ModelSpec, threads: int = 0) -> None:
        self.runtime = OnnxRuntime(graph, threads) if isinstance(graph, bytes) else graph
        self.spec = spec if self.runtime.has_dynamic_shape else spec.model_copy(update={"stride": None})
        self.task = get_task(spec.task)
        self.run_count = 0
        # Scaled to a full-size input. The minimum is the statistic that other load on the machine affects least.
        self.min_latency_s = math.inf
        self.warm_up()

    def __call__(self, image: Image) -> Output:
        return self.run_inference(image)(0)

    def run_inference(self, image: Image) -> Callable[[float], Output]:
        """Run the graph, and return a function that decodes its outputs down to a `min_score`. Higher is faster."""
        return partial(self.task.decode_output, self._run_graph(image), self.spec, image.shape)

    def warm_up(self) -> None:
        """Run the graph on a gray image, which also verifies that its outputs are finite and match the spec."""
        gray_image = np.full((self.spec.height, self.spec.width, 3), 128, np.uint8)
        tensors = self._run_graph(gray_image)
        if not all(np.isfinite(tensor).all() for tensor in tensors):
            raise AcclimateError("the model's outputs are not finite on a gray test image")
        self.task.decode_output(tensors, self.spec, gray_image.shape)

    def _run_graph(self, image: Image) -> Sequence[np.ndarray]:
        input_image = self.task.prepare_image(image, self.spec)
        start_s = time.perf_counter()
        tensors = self.runtime(input_image)
        area_fraction = input_image.shape[0] * input_image.shape[1] / (self.spec.height * self.spec.width)
        self.min_latency_s = min(self.min_latency_s, (time.perf_counter() - start_s) / area_fraction)
        self.run_count += 1
        return tensors

    def collect_frame_stats(self, frames: Iterable[tuple[Image, Annotation]]) -> list[Any]:
        """Predict each labeled frame, and return the per-frame statistics that `task.compute_score` aggregates."""
        return [self.task.compute_frame_stats(self(image), ground_truth) for image, ground_truth in frames]
