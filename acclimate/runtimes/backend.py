"""The CPU backend, which is also the base class of the accelerator backends."""

from collections.abc import Collection
from pathlib import Path

from acclimate.runtimes import OnnxRuntime, Runtime
from schemas.manifest import ModelVariant


class Backend:
    """Creates runtimes for this machine. `fallback_reason`, if set, says why it is slower than the hardware allows."""

    accelerator = "cpu"  # The `ModelVariant.accelerator` that it loads.
    requires_compilation = False  # Whether a graph runs far slower without its compiled variant.

    def __init__(self, threads: int, fallback_reason: str | None = None) -> None:
        self.threads = threads
        self.fallback_reason = fallback_reason

    def load_onnx(self, graph: bytes) -> OnnxRuntime:
        """Load any ONNX graph, without a build step."""
        return OnnxRuntime(graph, self.threads)

    def is_built(self, graph_path: Path) -> bool:
        """Return whether `load_variant` can load `graph_path` without a slow build."""
        return True

    def build_variant(self, graph_path: Path) -> None:
        """Advance the background build of `graph_path`. Call it repeatedly until `is_built` is true or it raises."""

    def load_variant(self, variant: ModelVariant, graph_path: Path) -> Runtime:
        """Load the accelerator graph of `variant` from `graph_path`, whose file name is its hash."""
        return OnnxRuntime(graph_path.read_bytes(), self.threads, name="onnxruntime-cpu-int8")

    def prune_cache(self, retained_hashes: Collection[str]) -> None:
        """Delete the build artifacts of every graph that is not in `retained_hashes`."""

    def close(self) -> None:
        pass
