"""Splits a graph into a trunk, which a runtime executes, and a tail, which is rebuilt in torch from the graph alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn import functional as F

from acclimate.errors import AcclimateError
from acclimate.graphs import editor, partition
from acclimate.training.task_registry import get_task_module
from schemas.manifest import ModelSpec

OUTPUT_ACTIVATIONS = ("Sigmoid", "Softmax")


def _run_resize(
    x: Tensor, roi: Any, scales: Tensor | None, sizes: Tensor | None = None, *, mode: bytes, **_: Any
) -> Tensor:
    factors = sizes[2:] / torch.tensor(x.shape[2:]) if sizes is not None else scales[2:]  # type: ignore[index]
    output_size = [round(side * factor) for side, factor in zip(x.shape[2:], factors.tolist(), strict=True)]
    return F.interpolate(x, output_size, mode="nearest" if mode == b"nearest" else "bilinear")


def _run_reshape(x: Tensor, shape: Tensor, **_: Any) -> Tensor:
    """Reshape `x` but keep its batch dimension: the graph has batch size 1, and the tail trains on larger batches."""
    return x.reshape(len(x), *(size or x.shape[axis] for axis, size in enumerate(shape.tolist()) if axis))


def _run_slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    slices = [slice(None)] * x.ndim
    for index, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        slices[axis] = slice(int(starts[index]), int(ends[index]), None if steps is None else int(steps[index]))
    return x[tuple(slices)]


def _run_split(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 2) -> Sequence[Tensor]:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)


def _run_reduce_mean(
    x: Tensor, axes_input: Tensor | None = None, *, axes: Sequence[int] = (), keepdims: int = 1, **_: Any
) -> Tensor:
    return x.mean(list(axes) if axes_input is None else axes_input.tolist(), keepdim=bool(keepdims))


# Each function takes the ONNX node's inputs as positional arguments, and its attributes as keyword arguments.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Clip": lambda x, minimum=None, maximum=None: x.clamp(minimum, maximum),
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Div": torch.div,
    "Exp": torch.exp,
    "Flatten": lambda x, axis=1: x.flatten(axis),
    "Gather": lambda x, indices, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Mul": torch.mul,
    "Pow": torch.pow,
    "ReduceMax": lambda x, axes=(), keepdims=1, **_: x.amax(list(map(int, axes)), bool(keepdims)),
    "ReduceMean": _run_reduce_mean,
    "ReduceSum": lambda x, axes, keepdims=1, **_: x.sum(axes.tolist(), keepdim=bool(keepdims)),
    "Relu": F.relu,
    "Reshape": _run_reshape,
    "Resize": _run_resize,
    "Sigmoid": torch.sigmoid,
    "Slice": _run_slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": _run_split,
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
}


class GraphTail(nn.Module):
    """Maps the trunk's outputs to the graph's outputs, without a final sigmoid or softmax.

    It covers the last `layer_count` learned layers (by default the task module's TUNED_LAYER_COUNT), or fewer if it
    reaches an operator that it cannot rebuild.
    """

    def __init__(self, graph: bytes, spec: ModelSpec, layer_count: int | None = None) -> None:
        super().__init__()
        self._graph = graph
        self._model = editor.load_static_model(graph, spec.width, spec.height)
        constants = editor.get_constants(self._model)
        producers = editor.get_producers(self._model)
        outputs = [(name, producers[name]) for name in editor.get_output_names(self._model)]
        self._output_names = [node.input[0] if node.op_type in OUTPUT_ACTIVATIONS else name for name, node in outputs]
        self._nodes, self._input_names = partition.find_tail(
            self._model,
            self._output_names,
            layer_count or get_task_module(spec).TUNED_LAYER_COUNT,
            lambda node: node.op_type in OPERATORS or _build_layer(node, constants) is not None,
        )
        self._operations = [
            _build_layer(node, constants) or partial(OPERATORS[node.op_type], **_get_attributes(node))
            for node in self._nodes
        ]
        learned_layers = [
            (node, operation)
            for node, operation in zip(self._nodes, self._operations, strict=True)
            if partition.is_learned_layer(node, constants)
        ]
        if not learned_layers:
            raise AcclimateError("cannot tune this model: its graph does not end in a supported trainable layer")
        self.layers = nn.ModuleList(layer for _, layer in learned_layers if isinstance(layer, nn.Module))
        self.weight_names = [list(node.input[1:]) for node, _ in learned_layers]  # Each layer's weight and bias.
        self._layer_indices = {node.output[0]: index for index, (node, _) in enumerate(learned_layers)}
        self._base_weights = [weight.detach().clone() for layer in self.dense_layers for weight in layer.parameters()]
        self._transposed_names = {
            node.input[1] for node, _ in learned_layers if not _get_attributes(node).get("transB")
        }
        self._constants = {
            name: _to_torch_tensor(constants[name]) for node in self._nodes for name in node.input if name in constants
        }
        # The nodes after the last layers decode the boxes, where bfloat16 would cause errors of whole pixels.
        self._float32_names = {node.output[0] for node in partition.find_tail(self._model, self._output_names, 0)[0]}

    @property
    def dense_layers(self) -> list[Any]:
        """The layers that can take a low-rank update, which excludes grouped convolutions."""
        return [layer for layer in self.layers if getattr(layer, "groups", 1) == 1]

    @torch.no_grad()
    def set_weight_change(self, weight_change: np.ndarray) -> None:
        """Set `dense_layers` to the graph's weights plus `weight_change`, which has each layer's weight, then bias."""
        weights = [weight for layer in self.dense_layers for weight in layer.parameters()]
        changes = torch.tensor(weight_change).split([weight.numel() for weight in weights])
        for weight, base_weight, change in zip(weights, self._base_weights, changes, strict=True):
            weight.copy_(base_weight + change.view(base_weight.shape))

    @torch.no_grad()
    def scale_weight_change(self, factor: float) -> None:
        """Multiply the difference between `dense_layers` and the graph's weights by `factor`."""
        weights = (weight for layer in self.dense_layers for weight in layer.parameters())
        for weight, base_weight in zip(weights, self._base_weights, strict=True):
            weight.lerp_(base_weight, 1 - factor)

    def split_graph(self) -> tuple[bytes, bytes | None]:
        """Return the ONNX graphs of the trunk and of everything after it."""
        return partition.split_graph(self._model, self._input_names)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        tensors = self._constants | dict(zip(self._input_names, inputs, strict=True))
        for node, operation in zip(self._nodes, self._operations, strict=True):
            output_name = node.output[0]
            requires_float32 = output_name in self._float32_names
            input_names = node.input[:1] if isinstance(operation, nn.Module) else node.input
            arguments = [tensors.get(name) for name in input_names]
            arguments = [
                tensor.float() if requires_float32 and tensor is not None and tensor.is_floating_point() else tensor
                for tensor in arguments
            ]
            # Look layers up in `self.layers`, because peft replaces them there with LoRA wrappers.
            function = (
                self.layers[self._layer_indices[output_name]] if output_name in self._layer_indices else operation
            )
            with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu") and not requires_float32):
                result = function(*arguments)
            tensors |= zip(node.output, [result] if isinstance(result, Tensor) else result, strict=True)
        return [tensors[name] for name in self._output_names]

    def export_graph(self) -> bytes:
        """Return the full graph with the tail's current weights, each at the byte offset of the original."""
        model = onnx.load_from_string(self._graph)
        constants = editor.get_constants(model)
        for layer, names in zip(self.layers, self.weight_names, strict=True):
            for name, weight in zip(names, layer.parameters(), strict=True):
                onnx_weight = weight.T if weight.ndim == 2 and name in self._transposed_names else weight
                constants[name].raw_data = onnx_weight.detach().contiguous().numpy().tobytes()
        return model.SerializeToString()


def _to_torch_tensor(tensor: onnx.TensorProto) -> Tensor:
    return torch.tensor(numpy_helper.to_array(tensor))


def _get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _build_layer(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> nn.Module | None:
    """Return `node` as a torch layer, or None unless it is a supported layer with constant weights."""
    if node.op_type not in ("Conv", "Gemm", "MatMul") or not set(node.input[1:]) <= constants.keys():
        return None
    weights = [_to_torch_tensor(constants[name]) for name in node.input[1:]]
    attributes = _get_attributes(node)
    if weights[0].ndim == 2 and not attributes.get("transB"):
        weights[0] = weights[0].T
    out_channels, in_channels, *kernel_size = weights[0].shape
    pads = attributes.get("pads", [0] * 4)
    groups = attributes.get("group", 1)
    has_bias = len(weights) > 1
    layer: nn.Module
    if (
        not kernel_size
        and not attributes.get("transA")
        and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
    ):
        layer = nn.Linear(in_channels, out_channels, has_bias)
    elif len(kernel_size) == 2 and pads[:2] == pads[2:] and attributes.get("auto_pad", b"NOTSET") == b"NOTSET":
        geometry = kernel_size, attributes.get("strides", 1), pads[:2], attributes.get("dilations", 1)
        layer = nn.Conv2d(in_channels * groups, out_channels, *geometry, groups, has_bias)  # type: ignore[arg-type]
    else:
        return None
    layer.load_state_dict(dict(zip(("weight", "bias"), weights, strict=False)))
    return layer
