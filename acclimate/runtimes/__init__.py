"""Inference runtimes, which execute a graph on a CPU or an accelerator."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from acclimate.media.images import Image
from acclimate.runtimes.onnx import OnnxRuntime

__all__ = ["ChainedRuntime", "OnnxRuntime", "Runtime"]


class Runtime(Protocol):
    """Maps an image of the graph's input size to the graph's outputs. It must be thread-safe."""

    name: str
    has_dynamic_shape: bool  # Whether it also accepts the smaller images that `ModelSpec.stride` allows.

    def __call__(self, image: Image) -> Sequence[np.ndarray]: ...


class ChainedRuntime:
    """Runs the first part of a graph on an accelerator, and the remainder on ONNX Runtime."""

    has_dynamic_shape = False

    def __init__(self, accelerator_runtime: Runtime, host_runtime: OnnxRuntime) -> None:
        self.name = accelerator_runtime.name
        self._accelerator_runtime = accelerator_runtime
        self._host_runtime = host_runtime

    def __call__(self, image: Image) -> Sequence[np.ndarray]:
        return self._host_runtime.run(*self._accelerator_runtime(image))
