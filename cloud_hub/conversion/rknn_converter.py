"""The functions that run in rknn-toolkit2's separate environment, where this project's packages are not installed.

That environment has NumPy 1, which cannot load NumPy 2 pickles, so arrays are passed in the .npy and .npz formats.
"""

import io
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
from rknn.api import RKNN

# The simulator works only directly after a conversion, and cannot load an exported file.
_rknn = RKNN()


def convert_model(directory_name: str, chip: str) -> str:
    """Convert front.onnx in `directory_name` to front.rknn for `chip`, and return the toolkit's version.

    The result is int8 if calibration.txt lists images. If a step fails, the process exits with the reason in its log.
    """
    directory = Path(directory_name)
    calibration_path = directory / "calibration.txt"
    steps = (
        lambda: _rknn.config(mean_values=[[0] * 3], std_values=[[255] * 3], target_platform=chip),
        lambda: _rknn.load_onnx(str(directory / "front.onnx")),
        lambda: _rknn.build(do_quantization=bool(calibration_path.read_text()), dataset=str(calibration_path)),
        lambda: _rknn.export_rknn(str(directory / "front.rknn")),
        _rknn.init_runtime,
    )
    if any(step() for step in steps):  # Successful conversions also print errors, so only the return codes count.
        sys.exit(1)
    return version("rknn-toolkit2")


def run_inference(input_npy: bytes) -> bytes:
    """Simulate the converted model on one NHWC batch, and return its outputs as an .npz file."""
    np.savez(output_file := io.BytesIO(), *_rknn.inference([np.load(io.BytesIO(input_npy))], data_format="nhwc"))
    return output_file.getvalue()
