"""The Rockchip NPU backend, through rknn-toolkit-lite2, whose calls report failure by returning -1 or None."""

import logging
import re
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from acclimate.errors import AcclimateError
from acclimate.media.images import Image
from acclimate.runtimes import Runtime
from acclimate.runtimes.backend import Backend
from schemas.manifest import ModelVariant

CHIPS = ("rk3562", "rk3566", "rk3568", "rk3576", "rk3588", "rv1126b")
DEVICE_TREE_PATH = Path("/proc/device-tree/compatible")
LIBRARY_PATH = Path("/usr/lib/librknnrt.so")


def detect_chip() -> str | None:
    compatible_strings = DEVICE_TREE_PATH.read_text(errors="replace") if DEVICE_TREE_PATH.exists() else ""
    return next((chip for chip in CHIPS if f"rockchip,{chip}" in compatible_strings), None)


def _import_rknn_lite() -> Any:
    """Return the RKNNLite class. Importing it overwrites the level names of `logging`, so restore them."""
    level_tables: list[dict] = [logging._nameToLevel, logging._levelToName]
    saved_tables = [dict(table) for table in level_tables]
    try:
        from rknnlite.api import RKNNLite
    except ImportError:
        raise AcclimateError("rknn-toolkit-lite2 is not installed") from None
    finally:
        for table, saved_table in zip(level_tables, saved_tables, strict=True):
            table.clear()
            table.update(saved_table)
    return RKNNLite


def _parse_major_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


class RknnBackend(Backend):
    requires_compilation = True

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        if not (chip := detect_chip()):
            raise AcclimateError(f"no Rockchip NPU was detected: this machine has none of the chips {', '.join(CHIPS)}")
        self.accelerator = chip
        self._rknn_lite_class = _import_rknn_lite()
        # The library reports its version only after loading a model, which an old library fails to do.
        version_pattern = rb"librknnrt version: ([\d.]+)"
        if not LIBRARY_PATH.exists() or not (version_match := re.search(version_pattern, LIBRARY_PATH.read_bytes())):
            raise AcclimateError(f"{LIBRARY_PATH} is missing or is not the Rockchip runtime library")
        self._library_version = version_match[1].decode()

    def load_variant(self, variant: ModelVariant, graph_path: Path) -> Runtime:
        if _parse_major_minor(self._library_version) < _parse_major_minor(variant.version or ""):
            raise AcclimateError(
                f"{LIBRARY_PATH} is version {self._library_version}; replace it with {variant.version} or later"
            )
        return _NpuRuntime(self._rknn_lite_class(), graph_path, f"rknn-{self.accelerator}")


class _NpuRuntime:
    has_dynamic_shape = False

    def __init__(self, rknn_lite: Any, graph_path: Path, name: str) -> None:
        self.name = name
        self._rknn_lite = rknn_lite
        self._lock = threading.Lock()
        weakref.finalize(self, rknn_lite.release)
        if rknn_lite.load_rknn(str(graph_path)) or rknn_lite.init_runtime():  # `load_rknn` does not validate the file.
            raise AcclimateError("the NPU failed to load the model")

    def __call__(self, image: Image) -> Sequence[np.ndarray]:
        batch = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)[None]
        with self._lock:
            outputs = self._rknn_lite.inference([batch], data_format="nhwc")
        if outputs is None:
            raise AcclimateError("the NPU failed on a frame")
        return outputs
