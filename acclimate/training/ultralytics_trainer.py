"""The trainer plug-in for Ultralytics detectors. It trains their networks with Acclimate's training loop and loss.

A `.pt` file is a pickle, so `convert_checkpoint` converts it to safetensors on the user's machine, and the hub never
opens one.
"""

import importlib.util
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import onnx
import safetensors.torch
import torch
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.training import yolo_loss
from acclimate.training.export import export_onnx
from acclimate.training.loop import fit_network, serialize_weights
from acclimate.training.plugin_api import TrainingJob
from schemas.base import to_single_line

# Without these, Ultralytics resolves external hosts, sends telemetry, installs packages and runs code from checkpoints.
OFFLINE_ENVIRONMENT = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0", "ULTRALYTICS_SAFE_LOAD": "1"}


def import_ultralytics() -> Any:
    """Import and return `ultralytics.nn.tasks`, with OFFLINE_ENVIRONMENT set."""
    if not importlib.util.find_spec("ultralytics"):
        raise AcclimateError(
            "ultralytics is not installed; install Acclimate's 'yolo' extra on the hub and where you run `train`"
        )
    os.environ.update(OFFLINE_ENVIRONMENT)
    os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())
    return importlib.import_module("ultralytics.nn.tasks")


class Network(nn.Module):
    def __init__(self, weights: bytes) -> None:
        super().__init__()
        header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
        self.metadata: dict[str, str] = header["__metadata__"]
        self.model = import_ultralytics().DetectionModel(json.loads(self.metadata["architecture"]), verbose=False)
        self.model.load_state_dict(safetensors.torch.load(weights))
        self.head = self.model.model[-1]
        self.head.export = self.head.dynamic = True
        for name, layer in self.head.named_modules():  # Decoding in bfloat16 would cause box errors of whole pixels.
            if isinstance(layer, nn.Conv2d) and (layer.bias is not None or name.startswith("dfl")):
                layer.register_forward_hook(lambda _, __, output: output.float())

    def forward(self, images: Tensor) -> Tensor:
        self.head.training = False  # The head then decodes its boxes, while its layers stay in training mode.
        return self.model(images)

    def forward_raw(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class scores and the xyxy boxes."""
        output = self(images)
        boxes = torch.cat([output[:, :2] - output[:, 2:4] / 2, output[:, :2] + output[:, 2:4] / 2], 1)
        return output[:, 4:], boxes


def convert_checkpoint(path: Path, size: tuple[int, int] | None = None) -> bytes:
    """Convert the `.pt` file at `path` to safetensors. `size` (width, height) defaults to the model's training size."""
    load_checkpoint = import_ultralytics().load_checkpoint
    path.stat()  # Raise if the file is missing, because Ultralytics would download a model of that name.
    try:
        model = load_checkpoint(path.resolve())[0]
    except Exception as error:  # Ultralytics raises many exception types.
        reason = to_single_line(error)
        raise AcclimateError(f"Ultralytics cannot load {path}; pass an ONNX export or --trainer ({reason})") from None
    if model.task != "detect" or type(model.model[-1]).__name__ != "Detect":
        raise AcclimateError(f"{path} is not a detector with the standard Detect head; pass its ONNX export")
    input_size = torch.tensor(size[::-1] if size else model.args["imgsz"]).expand(2)
    stride = int(model.stride.max())
    properties = {"names": dict(model.names), "stride": stride, "imgsz": (-(-input_size // stride) * stride).tolist()}
    metadata = {"architecture": json.dumps(model.yaml)} | {key: str(value) for key, value in properties.items()}
    return serialize_weights(model, metadata)


def train(weights: bytes, work: TrainingJob) -> bytes:
    network = Network(weights)
    fit_network(network, work, yolo_loss.RETRAINING_LEARNING_RATE)
    return serialize_weights(network.model, network.metadata)


def export(weights: bytes) -> bytes:
    network = Network(weights)
    height, width = json.loads(network.metadata["imgsz"])
    model = onnx.load_from_string(export_onnx(network, width, height, ["output0"]))
    onnx.helper.set_model_props(model, {key: network.metadata[key] for key in ("names", "stride")})
    return model.SerializeToString()
