"""Converts the input of a user's model to the standard expert input: one NCHW RGB image with values from 0 to 1."""

import ast
from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, TensorProto

from acclimate.errors import AcclimateError
from acclimate.graphs.editor import INPUT_NAME, GraphEditor, get_constants, get_output_names, get_shape
from schemas.model_options import ModelOptions

# Each value is "mean/standard deviation", for pixel values from 0 to 1.
NORMALIZATION_PRESETS = {
    "none": "0/1",
    "imagenet": "0.485,0.456,0.406/0.229,0.224,0.225",
    "signed": "0.5/0.5",
    "bytes": f"0/{1 / 255}",
}
LUMA_WEIGHTS = 0.299, 0.587, 0.114
MAX_INPUT_SIDE = 4096


def attach_preprocessing(
    model: ModelProto, metadata: Mapping[str, str], options: ModelOptions, is_yolo: bool
) -> tuple[int, int]:
    """Prepend the preprocessing that `model` expects to its graph, and return its input width and height."""
    constants = get_constants(model)
    inputs = [value for value in model.graph.input if value.name not in constants]
    if len(inputs) != 1 or len(shape := get_shape(inputs[0])) != 4:
        input_shapes = [get_shape(value) for value in inputs]
        raise AcclimateError(f"unsupported model input shapes {input_shapes}: expected one 4-dimensional image batch")
    if shape[0] > 1:
        raise AcclimateError(f"the model has a fixed batch size of {shape[0]}; export it for one image per batch")
    if (shape[1] in (1, 3)) == (is_channels_last := shape[3] in (1, 3)):
        raise AcclimateError(f"cannot find the channel axis of input shape {shape}: expected one axis of size 1 or 3")
    height, width, channel_count = shape[1:] if is_channels_last else (*shape[2:], shape[1])
    width, height = _resolve_input_size(width, height, metadata, options)
    element_type = inputs[0].type.tensor_type.elem_type
    default_normalization = "bytes" if element_type == TensorProto.UINT8 else "none" * is_yolo
    mean, std = _parse_normalization(options.normalise or default_normalization)

    graph_editor = GraphEditor(model)
    graph_editor.release_name(INPUT_NAME)
    image = INPUT_NAME
    if channel_count == 1:
        image = graph_editor.add_node("Conv", image, np.reshape(LUMA_WEIGHTS, (1, 3, 1, 1)))
    elif options.bgr:
        image = graph_editor.add_node("Gather", image, [2, 1, 0], axis=1)
    if len(mean) > channel_count or len(std) > channel_count:
        raise AcclimateError("the model takes grayscale images; pass --normalise one mean and one standard deviation")
    if mean.any() or (std != 1).any():
        image = graph_editor.add_node("Mul", graph_editor.add_node("Sub", image, mean), 1 / std)
    if is_channels_last:
        image = graph_editor.add_node("Transpose", image, perm=[0, 2, 3, 1])
    image = graph_editor.add_node("Round", image) if element_type == TensorProto.UINT8 else image
    graph_editor.add_node("Cast", image, name=inputs[0].name, to=element_type)
    for output, name in zip(model.graph.output, get_output_names(model), strict=True):
        if output.type.tensor_type.elem_type != TensorProto.FLOAT:
            output.name = graph_editor.add_node("Cast", name, to=TensorProto.FLOAT)
    return width, height


def _resolve_input_size(width: int, height: int, metadata: Mapping[str, str], options: ModelOptions) -> tuple[int, int]:
    """Return (width, height), taking a dynamic side (0) from `options.size` or else from the `imgsz` metadata."""
    declared_size = options.size or (
        tuple(ast.literal_eval(metadata["imgsz"]))[::-1] if "imgsz" in metadata else (0, 0)
    )
    size = width or declared_size[0], height or declared_size[1]
    if not all(size):
        raise AcclimateError("the model's input size is dynamic; pass its training size with --size")
    if options.size not in (None, size):
        raise AcclimateError("the model's input size is fixed at {}x{}; omit --size".format(*size))
    if max(size) > MAX_INPUT_SIDE:
        raise AcclimateError(f"the model's input size {size} is over the limit of {MAX_INPUT_SIDE} pixels per side")
    return size


def _parse_normalization(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Parse a preset name or MEAN/STD into per-channel mean and standard deviation arrays."""
    choices = f"{', '.join(NORMALIZATION_PRESETS)}, or MEAN/STD such as 0.5,0.5,0.5/0.25,0.25,0.25"
    if not text:
        raise AcclimateError(f"the model's input normalization is unknown; pass --normalise {choices}")
    try:
        parts = NORMALIZATION_PRESETS.get(text.lower(), text).split("/")
        mean, std = (np.array(part.split(","), float) for part in parts)
    except ValueError:
        mean = std = np.zeros(0)
    if not ({len(mean), len(std)} <= {1, 3} and np.isfinite([*mean, *std]).all() and (std > 0).all()):
        raise AcclimateError(f"--normalise cannot be {text!r}: expected {choices}")
    return mean.reshape(-1, 1, 1), std.reshape(-1, 1, 1)
