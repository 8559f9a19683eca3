"""Runs Rockchip's converter in a subprocess, and exposes its simulator as a Runtime."""

import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx

from acclimate.errors import AcclimateError
from acclimate.media.images import Image
from acclimate.utils.rpc_process import ProcessExitError, RemoteCallError, RpcProcess

MAX_OPSET = 19
CONVERTER_TIMEOUT_S = 1800


class RknnSimulator:
    name = "rknn-simulator"
    has_dynamic_shape = False

    def __init__(self, converter: RpcProcess, directory: Path, chip: str) -> None:
        self._converter = converter
        self._directory = directory
        self.version: str = self._call_converter("convert_model", str(directory), chip)
        self.converted_graph = (directory / "front.rknn").read_bytes()

    def __call__(self, image: Image) -> Sequence[np.ndarray]:
        np.save(input_file := io.BytesIO(), image[None, ..., ::-1])
        return list(np.load(io.BytesIO(self._call_converter("run_inference", input_file.getvalue()))).values())

    def _call_converter(self, function_name: str, *arguments: str | bytes) -> Any:
        try:
            return self._converter.call_function(f"rknn_converter:{function_name}", *arguments)
        except RemoteCallError as error:
            output = error.traceback_text
            default_reason = str(error)
        except ProcessExitError:
            output = (self._directory / "log").read_text(errors="replace")
            default_reason = "the process was terminated"
        error_lines = re.findall(r"^[\w.: \[]*Error.*|^E .*", output, re.MULTILINE)
        raise AcclimateError(f"the RKNN converter failed: {error_lines[-1] if error_lines else default_reason}")


@contextmanager
def convert_and_simulate(
    rknn_python: Path, chip: str, graph: bytes, calibration_images: Sequence[Image]
) -> Iterator[RknnSimulator]:
    """Convert `graph` for `chip`, to int8 or, if `calibration_images` is empty, to float16, and yield its simulator."""
    model = onnx.load_from_string(graph)
    if any(not opset.domain and opset.version > MAX_OPSET for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, MAX_OPSET)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        onnx.save(model, directory / "front.onnx")
        for index, image in enumerate(calibration_images):
            cv2.imwrite(str(directory / f"{index}.png"), image)
        image_list = "".join(f"{index}.png\n" for index in range(len(calibration_images)))
        (directory / "calibration.txt").write_text(image_list)
        with (directory / "log").open("wb") as log_file:
            converter = RpcProcess(
                "RKNN converter",
                timeout_s=CONVERTER_TIMEOUT_S,
                python=rknn_python,
                import_paths=[Path(__file__).parent],
                cwd=directory,
                stdout=log_file,
                stderr=log_file,
            )
        with closing(converter):
            yield RknnSimulator(converter, directory, chip)
