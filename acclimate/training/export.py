"""Exports torch networks to ONNX, and locates the weights in the exported file."""

import io
import warnings
from collections.abc import Collection

import onnx
import torch
from torch import nn

from acclimate.inference.weight_deltas import WeightSpan

OPSET = 17  # The RKNN converter supports opsets up to 19.


def export_onnx(network: nn.Module, width: int, height: int, output_names: list[str]) -> bytes:
    return export_graph(network, torch.zeros(1, 3, height, width), "image", output_names)


def export_graph(
    network: nn.Module, example: torch.Tensor, input_name: str, output_names: list[str], dynamic_axis: int | None = None
) -> bytes:
    """Trace `network` on the input `example`. The graph accepts any length along the input's `dynamic_axis`."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The tracing exporter takes one second where the dynamo exporter takes many, and writes OPSET directly.
        torch.onnx.export(
            network.cpu().eval(),
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=[input_name],
            output_names=output_names,
            dynamic_axes=None if dynamic_axis is None else {input_name: {dynamic_axis: "length"}},
            opset_version=OPSET,
            dynamo=False,
        )
    return buffer.getvalue()


def find_weight_spans(graph: bytes, tensor_names: Collection[str] | None = None) -> list[WeightSpan]:
    """Return the span of each float32 initializer, or of those in `tensor_names`, with one row per output channel."""
    spans = []
    search_offset = 0
    for tensor in onnx.load_from_string(graph).graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and (raw_data := tensor.raw_data):
            offset = graph.index(raw_data, search_offset)
            row_count = tensor.dims[0] if len(tensor.dims) > 1 else 1
            if tensor_names is None or tensor.name in tensor_names:
                spans.append((offset, row_count, len(raw_data) // 4 // row_count))
            search_offset = offset + len(raw_data)
    return spans
