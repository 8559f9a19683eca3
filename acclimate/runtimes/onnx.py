"""The ONNX Runtime wrapper, which runs on the CPU unless other execution providers are passed."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime

from acclimate.errors import AcclimateError
from acclimate.media import images
from acclimate.media.images import Image

Provider = tuple[str, dict[str, str]]  # An execution provider's name and options.

# All sessions share one memory arena. Each camera runs one model at a time, and a private arena costs about 40 MB.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    onnxruntime.OrtArenaCfg({}),
)


CPU: Provider = "CPUExecutionProvider", {}


@cache
def _has_vnni() -> bool:
    """Return whether the CPU has VNNI. Without it, int8 overflows on x86 unless a kernel of half the speed is used."""
    return (cpuinfo_path := Path("/proc/cpuinfo")).exists() and "_vnni" in cpuinfo_path.read_text()


class OnnxRuntime:
    """An inference session. `threads=0` uses one thread per core. The first of `providers` must accept the graph."""

    def __init__(
        self, graph: bytes, threads: int = 0, providers: Sequence[Provider] = (), name: str = "onnxruntime-cpu"
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.enable_mem_pattern = False  # It would allocate a second block as large as the first run's total.
        # Several loaded experts share the cores, so the threads of an idle session must not spin.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.x64quantprecision", "0" if _has_vnni() else "1")
        self._session = onnxruntime.InferenceSession(graph, options, [*providers, CPU], enable_fallback=False)
        # ONNX Runtime silently skips a provider that fails to initialize.
        if providers and providers[0][0] not in self._session.get_providers():
            raise AcclimateError(f"ONNX Runtime could not initialize {providers[0][0]}")
        inputs = self._session.get_inputs()
        self._input_names = [graph_input.name for graph_input in inputs]
        self.name = name
        self.has_dynamic_shape = not all(isinstance(dimension, int) for dimension in inputs[0].shape)

    def __call__(self, image: Image) -> Sequence[np.ndarray]:
        return self.run(images.to_tensor(image))

    def run(self, *tensors: np.ndarray) -> Sequence[np.ndarray]:
        return self._session.run(None, dict(zip(self._input_names, tensors, strict=True)))
