"""Rebuilding a graph's tail in torch, and training an adapter on it."""

import numpy as np
import pytest
import torch

from acclimate.inference import weight_deltas
from acclimate.inference.predictor import Predictor
from acclimate.media import images
from acclimate.runtimes import OnnxRuntime
from acclimate.tasks import get_task
from acclimate.training.export import export_onnx
from acclimate.training.lora import train_adapter
from acclimate.training.onnx_tail import GraphTail
from acclimate.training.task_registry import TASK_MODULES
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Classification


def build_untrained_model(task, backbone=None):
    torch.manual_seed(0)
    spec = ModelSpec(task=task, classes=("dark", "light"), width=96, height=64)
    network = TASK_MODULES[task].Network(spec, backbone or get_task(task).DEFAULT_BACKBONE, pretrained=True).eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and not layer.bias.any():  # The exporter deduplicates equal biases.
            torch.nn.init.normal_(layer.bias, std=0.1)
    return spec, network, export_onnx(network, spec.width, spec.height, TASK_MODULES[task].OUTPUT_NAMES)


@pytest.mark.parametrize(
    ("task", "backbone"),
    [
        ("detect", None),
        ("detect", "resnet18.a1_in1k"),
        ("classify", None),
        ("classify", "resnet18.a1_in1k"),
        ("segment", None),
    ],
)
def test_trunk_and_rebuilt_tail_match_torch_network(task, backbone):
    spec, network, graph = build_untrained_model(task, backbone)
    tail = GraphTail(graph, spec)
    image = torch.rand(1, 3, 64, 96)
    tail_outputs = tail(*map(torch.from_numpy, OnnxRuntime(tail.split_graph()[0]).run(image.numpy())))
    assert len(tail.layers) >= min(20, TASK_MODULES[task].TUNED_LAYER_COUNT) and tail.export_graph() == graph
    torch.testing.assert_close(tail_outputs, list(network.forward_raw(image)), atol=2e-3, rtol=2e-3)


def test_weight_change_is_scaled_toward_the_graph():
    spec, _, graph = build_untrained_model("classify")
    scaled_tail, expected_tail = GraphTail(graph, spec), GraphTail(graph, spec)
    change = np.ones(sum(weight.numel() for layer in scaled_tail.dense_layers for weight in layer.parameters()), "f4")
    scaled_tail.set_weight_change(change)
    scaled_tail.scale_weight_change(0.25)
    expected_tail.set_weight_change(change / 4)
    torch.testing.assert_close(list(scaled_tail.parameters()), list(expected_tail.parameters()))


def test_adapter_learns_labels_and_changes_only_tail():
    spec, _, graph = build_untrained_model("classify")
    rng = np.random.default_rng(0)
    frames = [
        (
            images.encode_jpeg(rng.integers(*pixel_range, (64, 96, 3), np.uint8)),
            Annotation(output=Classification(names=[name], scores=[1]), known=spec.classes),
        )
        for _ in range(8)
        for name, pixel_range in (("dark", (0, 60)), ("light", (120, 255)))
    ]
    patch = train_adapter(graph, spec, frames[:10])
    tuned_graph = weight_deltas.apply_delta(graph, patch)
    predicted_classes = [Predictor(tuned_graph, spec)(images.decode_image(jpeg)).names[0] for jpeg, _ in frames[10:]]
    assert predicted_classes == ["dark", "light"] * 3
    base_trunk, base_tail = GraphTail(graph, spec).split_graph()
    tuned_trunk, tuned_tail = GraphTail(tuned_graph, spec).split_graph()
    assert base_trunk == tuned_trunk
    assert weight_deltas.apply_delta_to_subgraph(graph, patch, base_tail) == tuned_tail != base_tail
