"""CUDA and TensorRT backends, through ONNX Runtime's providers. Run as a script, this module builds one engine."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

import onnxruntime

from acclimate.errors import AcclimateError
from acclimate.runtimes import OnnxRuntime, Runtime
from acclimate.runtimes.backend import Backend
from acclimate.runtimes.onnx import Provider
from acclimate.utils import filesystem
from schemas.base import to_single_line
from schemas.manifest import ModelVariant

CUDA: Provider = "CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"}
TENSORRT: Provider = "TensorrtExecutionProvider", {"trt_fp16_enable": "True"}
BUILT_MARKER_FILE = "built"
BUILD_NICENESS = 10


def has_provider(provider: Provider) -> bool:
    return provider[0] in onnxruntime.get_available_providers()


def detect_gpu() -> str | None:
    """Return the first GPU's name and its driver version, or None if no GPU is available."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    version = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, 256, device):
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{name.value.decode()} {version.value}"


def get_tensorrt_version() -> int:
    try:
        return int(ctypes.CDLL("libnvinfer.so.10").getInferLibVersion())
    except OSError:
        raise AcclimateError("cannot load libnvinfer.so.10: TensorRT 10 is not installed") from None


class CudaBackend(Backend):
    accelerator = "cuda"

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        if not has_provider(CUDA):
            raise AcclimateError("this onnxruntime build has no CUDA provider; install onnxruntime-gpu for this device")
        if not detect_gpu():
            raise AcclimateError("no NVIDIA GPU was detected")

    def load_onnx(self, graph: bytes) -> OnnxRuntime:
        try:
            return OnnxRuntime(graph, self.threads, [CUDA], "onnxruntime-cuda")
        except Exception as error:  # ONNX Runtime raises its own types. An invalid graph also fails on the CPU.
            runtime = super().load_onnx(graph)
            self.fallback_reason = to_single_line(f"running on the CPU: {error}")
            return runtime


class TensorRtBackend(CudaBackend):
    """Caches each graph's engine in a separate directory, because the provider's cache key ignores the weights."""

    accelerator = "tensorrt"
    requires_compilation = True

    def __init__(self, threads: int, cache_directory: Path) -> None:
        super().__init__(threads)
        if not has_provider(TENSORRT):
            raise AcclimateError("this onnxruntime build has no TensorRT provider")
        platform_key = repr((detect_gpu(), get_tensorrt_version(), onnxruntime.__version__))
        self._platform_directory = cache_directory / hashlib.sha256(platform_key.encode()).hexdigest()[:16]
        self._current_build: tuple[Path, subprocess.Popen[bytes]] | None = None  # Engine directory and process.
        self._attempted_directories: set[Path] = set()
        self._platform_directory.mkdir(parents=True, exist_ok=True)

    def is_built(self, graph_path: Path) -> bool:
        return (self._platform_directory / graph_path.name / BUILT_MARKER_FILE).exists()

    def build_variant(self, graph_path: Path) -> None:
        """Build the engine in a subprocess, because a build takes minutes and would hold the GIL throughout."""
        engine_directory = self._platform_directory / graph_path.name
        if (self._current_build and self._current_build[1].poll() is None) or self.is_built(graph_path):
            return
        if (log_path := engine_directory / "log").exists() and engine_directory in self._attempted_directories:
            last_lines = log_path.read_text(errors="replace").strip().splitlines()[-1:] or ["the process was killed"]
            raise AcclimateError(f"TensorRT engine build failed: {last_lines[0]}")
        shutil.rmtree(engine_directory, ignore_errors=True)  # A power loss may have left a partial build.
        engine_directory.mkdir()
        with log_path.open("wb") as log_file:
            command = [sys.executable, "-m", __name__, str(graph_path), str(engine_directory)]
            self._current_build = engine_directory, subprocess.Popen(command, stdout=log_file, stderr=log_file)
        self._attempted_directories.add(engine_directory)

    def load_variant(self, variant: ModelVariant, graph_path: Path) -> Runtime:
        return _create_tensorrt_runtime(graph_path, self._platform_directory / graph_path.name, self.threads)

    def prune_cache(self, retained_hashes: Collection[str]) -> None:
        if self._current_build and self._current_build[0].name not in retained_hashes:
            self.close()
        for path in self._platform_directory.parent.glob("*/*"):  # Includes engines for earlier drivers and versions.
            if path.is_dir() and (path.parent != self._platform_directory or path.name not in retained_hashes):
                shutil.rmtree(path)

    def close(self) -> None:
        if self._current_build:
            self._current_build[1].kill()
            self._current_build[1].wait()


def _create_tensorrt_runtime(graph_path: Path, engine_directory: Path, threads: int) -> Runtime:
    cache_options = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(engine_directory)}
    cache_options |= {"trt_timing_cache_enable": "True", "trt_timing_cache_path": str(engine_directory.parent)}
    return OnnxRuntime(graph_path.read_bytes(), threads, [(TENSORRT[0], TENSORRT[1] | cache_options), CUDA], "tensorrt")


def _build_engine(graph_path: Path, engine_directory: Path) -> None:
    os.nice(BUILD_NICENESS)
    _create_tensorrt_runtime(graph_path, engine_directory, 1)  # With static shapes, creating the session builds it.
    for path in list(engine_directory.iterdir()):
        filesystem.commit_file(path, path)
    filesystem.write_atomically(engine_directory / BUILT_MARKER_FILE, b"")


if __name__ == "__main__":
    _build_engine(*map(Path, sys.argv[1:]))
