"""Selects the inference backend for this machine."""

from pathlib import Path
from typing import Literal

from acclimate.errors import AcclimateError
from acclimate.runtimes import nvidia, rknn
from acclimate.runtimes.backend import Backend

BackendPreference = Literal["auto", "cpu", "cuda", "tensorrt", "rknn"]


def select_backend(preference: BackendPreference, threads: int, cache_directory: Path) -> Backend:
    """Return the fastest working backend. Set its `fallback_reason` if `preference` or the hardware implies another."""
    try:
        if preference == "rknn" or (preference == "auto" and rknn.detect_chip()):
            return rknn.RknnBackend(threads)
        if preference in ("cuda", "tensorrt") or (
            preference == "auto" and (nvidia.detect_gpu() or nvidia.has_provider(nvidia.CUDA))
        ):
            cuda_backend = nvidia.CudaBackend(threads)
            try:
                return cuda_backend if preference == "cuda" else nvidia.TensorRtBackend(threads, cache_directory)
            except AcclimateError as error:
                cuda_backend.fallback_reason = f"running on CUDA instead of TensorRT: {error}"
                return cuda_backend
    except AcclimateError as error:
        return Backend(threads, f"running on the CPU: {error}")
    return Backend(threads)
