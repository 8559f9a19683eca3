"""Train a typical user model: Ultralytics' YOLOv5nu on BDD100K's daytime frames, saved in the `best.pt` format.

Its backbone and neck are initialized from pretrained YOLOv5n, because a user would start from pretrained weights.
"""

import io
import json
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import nn

from acclimate import AcclimateError
from acclimate.media import images
from acclimate.training import ultralytics_trainer
from acclimate.training.loop import fit_network, serialize_weights
from acclimate.training.plugin_api import TrainingJob
from acclimate.utils.filesystem import describe_blob
from benchmarks.data import BenchmarkData, filter_by_time, hash_source, hash_trainer_source, load_or_compute
from schemas.manifest import ModelSpec

TRAINING_STEPS = 1400
LEARNING_RATE = 2.5e-3
INPUT_SIZE = 640


def _load_pretrained_weights(model: nn.Module, onnx_file: Path, calibration_batch: torch.Tensor) -> None:
    """Copy the convolution weights of `onnx_file` into `model`.

    The file has its batch norms folded into the convolutions. Each batch norm of `model` is therefore set to cancel
    its own normalization of `calibration_batch` and to add the folded bias.
    """
    initializers = {
        tensor.name: torch.tensor(numpy_helper.to_array(tensor)).float()
        for tensor in onnx.load(onnx_file).graph.initializer
    }

    def cancel_normalization(batch_norm: nn.BatchNorm2d, bias: torch.Tensor, features: torch.Tensor) -> None:
        batch_norm.weight.copy_((features.var((0, 2, 3)) + batch_norm.eps).sqrt())
        batch_norm.bias.copy_(features.mean((0, 2, 3)) + bias)

    hooks = []
    with torch.no_grad():
        for name, block in model.named_modules():
            if (bias := initializers.get(f"{name}.conv.bias")) is not None:
                block.conv.weight.copy_(initializers[f"{name}.conv.weight"])
                hook = block.bn.register_forward_pre_hook(
                    lambda batch_norm, inputs, bias=bias: cancel_normalization(batch_norm, bias, *inputs)
                )
                hooks.append(hook)
        model.train()(calibration_batch)
    for hook in hooks:
        hook.remove()


def load_or_train_checkpoint(data: BenchmarkData) -> bytes:
    if not (yolo_file := data.yolo_file):
        raise AcclimateError("missing option --yolo: expected the path of yolov5n.onnx")

    def train_checkpoint() -> bytes:
        dataset = filter_by_time(data.train, "daytime")
        ultralytics_tasks = ultralytics_trainer.import_ultralytics()
        model = ultralytics_tasks.DetectionModel("yolov5n.yaml", nc=len(dataset.classes), verbose=False)
        calibration_tensors = [
            images.to_tensor(dataset.load_item(item)[0][:352]) for item in dataset.items[:: len(dataset.items) // 16]
        ]
        _load_pretrained_weights(model, yolo_file, torch.from_numpy(np.concatenate(calibration_tensors)))
        network = ultralytics_trainer.Network(serialize_weights(model, {"architecture": json.dumps(model.yaml)}))
        spec = ModelSpec(task="detect", classes=dataset.classes, width=INPUT_SIZE, height=INPUT_SIZE, listed=True)
        samples = [(example.jpeg, example.annotation) for example in dataset.iter_examples()]
        fit_network(network, TrainingJob(spec, [(1, samples)], TRAINING_STEPS), LEARNING_RATE)
        model.load_state_dict(network.model.state_dict())
        model.names = dict(enumerate(dataset.classes))
        buffer = io.BytesIO()
        torch.save({"model": model.half(), "train_args": {"imgsz": INPUT_SIZE, "task": "detect"}}, buffer)
        return buffer.getvalue()

    source_hash = hash_source(
        "benchmarks/user_yolo.py", "acclimate/training/ultralytics_trainer.py", "acclimate/training/yolo_loss.py"
    )
    key = "users-yolo", hash_trainer_source("detect"), source_hash, describe_blob(yolo_file.read_bytes())
    return load_or_compute(key, train_checkpoint)
