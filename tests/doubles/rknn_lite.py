"""A test double for Rockchip's `rknnlite` package. `test_boards` checks its signatures against the vendor's source."""

import logging
from pathlib import Path

import numpy as np


class RKNNLite:
    """No NPU is available, so a test sets `load_source_runtime` to map an RKNN file to a runtime for its ONNX graph."""

    load_source_runtime = None
    is_failing = False

    def __init__(self, verbose=False, verbose_file=None):
        self._model_bytes = self._runtime = None

    def load_rknn(self, path, key_path=None):
        try:
            self._model_bytes = Path(path).read_bytes()
        except OSError:
            return -1
        return 0

    def init_runtime(self, target=None, device_id=None, async_mode=False, core_mask=0):
        model_bytes = self._model_bytes
        self._runtime = model_bytes and model_bytes.startswith(b"RKNN") and self.load_source_runtime(model_bytes)
        return 0 if self._runtime else -1

    def inference(
        self,
        inputs,
        data_type=None,
        data_format=None,
        inputs_pass_through=None,
        get_frame_id=False,
        reuse_outputs=False,
    ):
        (batch,) = inputs
        if not self._runtime or self.is_failing or data_format != "nhwc" or batch.dtype != np.uint8 or batch.ndim != 4:
            return None
        return list(self._runtime.run(batch.transpose(0, 3, 1, 2).astype(np.float32) / 255))

    def release(self):
        self._runtime = None


class FakeApiModule:
    """Replaces the module `rknnlite.api`. Like the real one, it corrupts the level names of `logging` on import."""

    @property
    def RKNNLite(self):
        logging._nameToLevel.clear()
        return RKNNLite
