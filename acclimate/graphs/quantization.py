"""int8 quantization for ONNX Runtime on a CPU."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization

from acclimate.graphs import editor, partition
from acclimate.media import images
from acclimate.media.images import Image


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, input_name: str, calibration_images: Sequence[Image]) -> None:
        self._input_feeds = ({input_name: images.to_tensor(image)} for image in calibration_images)

    def get_next(self) -> dict | None:
        return next(self._input_feeds, None)


def _duplicate_shared_weights(model: onnx.ModelProto) -> None:
    """Give each layer a private copy of its weights. ONNX Runtime cannot load an int8 graph that shares them."""
    constants = editor.get_constants(model)
    graph_editor = editor.GraphEditor(model)
    seen_names = set()
    for node in model.graph.node:
        for input_index in range(1, len(node.input)) if partition.is_learned_layer(node, constants) else ():
            if (name := node.input[input_index]) in seen_names:
                node.input[input_index] = graph_editor.add_constant(onnx.numpy_helper.to_array(constants[name]))
            seen_names.add(name)


def quantize_to_int8(graph: bytes, calibration_images: Sequence[Image]) -> bytes:
    """Quantize `graph` up to its last learned layers.

    Later nodes stay in float32, because there scores and boxes share a tensor, and would share a quantization scale.
    """
    model = onnx.load_from_string(graph)
    _duplicate_shared_weights(model)
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    float_node_names = [node.name for node in partition.find_tail(model, editor.get_output_names(model), 0)[0]]
    return _run_quantizer(
        quantization.quantize_static,
        model,
        calibration_data_reader=_CalibrationReader(model.graph.input[0].name, calibration_images),
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=float_node_names,
        extra_options={"CalibMovingAverage": True},
    )


def quantize_matrix_products(graph: bytes) -> bytes:
    """Quantize the weights of a transformer. Its activations are quantized at run time, so it needs no calibration."""
    model = onnx.load_from_string(graph)
    # 7-bit weights cannot overflow the fast kernel of a CPU without VNNI.
    return _run_quantizer(quantization.quantize_dynamic, model, op_types_to_quantize=["MatMul"], reduce_range=True)


def _run_quantizer(quantize: Callable[..., None], model: onnx.ModelProto, **options: Any) -> bytes:
    # The quantizer warns on the root logger that the model should be preprocessed, which has already been done.
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            output_path = Path(temporary_directory, "int8.onnx")
            quantize(model, output_path, per_channel=True, **options)
            return output_path.read_bytes()
    finally:
        logging.disable(logging.NOTSET)
