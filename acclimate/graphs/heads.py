"""Converts the outputs of a user's model to the standard expert outputs for its task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto

from acclimate.errors import AcclimateError
from acclimate.graphs import dynamic_shapes, editor
from acclimate.graphs.editor import INPUT_NAME, GraphEditor, Shape
from acclimate.runtimes import OnnxRuntime, conformance
from acclimate.tasks import get_task
from schemas.model_options import ModelOptions

SELECTION_OPS = frozenset({"NonMaxSuppression", "TopK"})
PASS_THROUGH_OPS = frozenset({"Cast", "Squeeze", "Unsqueeze", "Identity"})
MAX_NORMALIZED_COORDINATE = 2  # If no box coordinate exceeds this, the boxes are not in pixels.
# The Ultralytics tasks whose output has extra values for each box, and what those values are.
EXTRA_OUTPUTS_BY_TASK = {"segment": "instance masks", "pose": "keypoints"}


@dataclass(frozen=True)
class HeadConfig:
    """The model has `class_count` classes. `class_indices` lists the ones to keep, in output order."""

    class_count: int
    class_indices: Sequence[int]
    width: int
    height: int
    metadata: Mapping[str, str]
    options: ModelOptions


def infer_task(model: ModelProto, metadata: Mapping[str, str], options: ModelOptions) -> str:
    """Return the task name from `options`, else from `metadata`, else from the operators and the output shape."""
    declared_task = metadata.get("task")
    shape = editor.get_shape(model.graph.output[0])
    if declared_task == "obb":
        raise AcclimateError("unsupported model task 'obb': results hold axis-aligned boxes, not oriented boxes")
    if declared_task in EXTRA_OUTPUTS_BY_TASK and len(shape) == 3 and "stride" in metadata and options.task != "detect":
        raise AcclimateError(
            f"the model outputs {EXTRA_OUTPUTS_BY_TASK[declared_task]}, which results cannot hold; "
            "pass --task detect to use only its boxes"
        )
    if options.task:
        get_task(options.task)
        return options.task
    if options.layout or declared_task in HEAD_BUILDERS:
        return "detect" if options.layout else str(declared_task)
    op_types = {node.op_type for node in model.graph.node}
    if "NonMaxSuppression" in op_types or (len(shape) == 3 and "ArgMax" not in op_types):
        return "detect"
    if len(shape) == 2 or shape[2:] == (1, 1):
        return "classify"
    if len(shape) in (3, 4):
        return "segment"
    raise AcclimateError(f"cannot infer the task from the model's output shape {shape}; pass --task")


def _find_logits(model: ModelProto, final_op_types: set[str]) -> tuple[str, str | None]:
    """Trace the first output back through `final_op_types`. Return the tensor they start from and the earliest type."""
    tensor_name = model.graph.output[0].name
    producers = editor.get_producers(model)
    result: tuple[str, str | None] = tensor_name, None
    while (node := producers.get(tensor_name)) and node.op_type in final_op_types | PASS_THROUGH_OPS:
        tensor_name = node.input[0]
        result = (tensor_name, node.op_type) if node.op_type in final_op_types else result
    return result


def _make_class_count_error(shape: Shape, class_count: int) -> AcclimateError:
    return AcclimateError(
        f"the model's output shape {shape} does not fit {class_count} classes; list the model's classes with --classes"
    )


def _build_classifier_head(model: ModelProto, config: HeadConfig) -> dict[str, str]:
    logits, activation = _find_logits(model, {"Softmax", "LogSoftmax", "Sigmoid"})
    shape = editor.infer_shapes(model)[logits]
    graph_editor = GraphEditor(model)
    logits = graph_editor.add_node("Reshape", logits, [1, -1])
    logit_count = np.prod(shape)
    if logit_count == 1 and config.class_count == 2:  # A binary classifier's single logit is for the second class.
        logits = graph_editor.add_node("Mul", logits, [[0.0, 1.0]])
        activation = None
    elif logit_count != config.class_count:
        raise _make_class_count_error(shape, config.class_count)
    logits = graph_editor.add_node("Gather", logits, config.class_indices, axis=1)
    return {"chances": graph_editor.add_node("Sigmoid" if activation == "Sigmoid" else "Softmax", logits)}


def _build_segmenter_head(model: ModelProto, config: HeadConfig) -> dict[str, str]:
    logits = _find_logits(model, {"Softmax", "LogSoftmax", "Sigmoid", "ArgMax"})[0]
    shape = editor.infer_shapes(model)[logits]
    graph_editor = GraphEditor(model)
    valid_channel_counts = {config.class_count, 1} if config.class_count == 2 else {config.class_count}
    if len(shape) != 4 or (shape[1] in valid_channel_counts) == (shape[3] in valid_channel_counts):
        raise _make_class_count_error(shape, config.class_count)
    if shape[3] in valid_channel_counts:
        logits = graph_editor.add_node("Transpose", logits, perm=[0, 3, 1, 2])
    if 1 in (shape[1], shape[3]):
        logits = graph_editor.add_node("Mul", logits, np.reshape([0.0, 1.0], (2, 1, 1)))
    return {"logits": graph_editor.add_node("Gather", logits, config.class_indices, axis=1)}


def _build_detector_head(model: ModelProto, config: HeadConfig) -> dict[str, str]:
    layout = config.options.layout
    output_name = model.graph.output[0].name
    _decompose_dfl_softmax(model)
    if layout == "nms" or (not layout and any(node.op_type in SELECTION_OPS for node in model.graph.node)):
        return _build_nms_detector_head(model, config)
    shape = editor.infer_shapes(model)[output_name]
    matches = [match for match in _match_layouts(shape, config, require_grid=False) if layout in (None, match[0])]
    if not matches:
        raise _make_class_count_error(shape, config.class_count)
    is_confirmed = (
        layout
        or "stride" in config.metadata
        or _match_layouts(shape, config, require_grid=True)
        or ("names" in config.metadata and shape[2] != 6)
    )
    if len(matches) > 1 or not is_confirmed:
        raise AcclimateError(f"the layout of output shape {shape} is ambiguous; pass --layout yolov5, yolov8 or nms")
    if not _is_decoded(_evaluate_tensor(model, output_name, matches[0][1], config), config):
        raise AcclimateError("unsupported detector output: expected boxes in pixels and scores from 0 to 1")
    return _split_predictions(model, output_name, *matches[0], config, is_xyxy=False)


def _decompose_dfl_softmax(model: ModelProto) -> None:
    """Replace YOLOv8's softmax over the 16 bins of each box edge with elementary operators.

    That Softmax node takes a tenth of ONNX Runtime's time per frame, and the equivalent operators do not.
    """
    shapes = editor.infer_shapes(model)
    add_node = GraphEditor(model).add_node
    for node in list(model.graph.node):
        is_axis_1_softmax = node.op_type == "Softmax" and [attribute.i for attribute in node.attribute] == [1]
        if is_axis_1_softmax and shapes.get(node.input[0], ())[1:3] == (16, 4):
            logits = node.input[0]
            has_axes_input = editor.get_opset_version(model) >= 18
            maximum = add_node("ReduceMax", logits, [1]) if has_axes_input else add_node("ReduceMax", logits, axes=[1])
            exponentials = add_node("Exp", add_node("Sub", logits, maximum))
            node.op_type = "Div"
            node.input[:] = [exponentials, add_node("ReduceSum", exponentials, [1])]
            node.ClearField("attribute")
    editor.sort_nodes(model)


def _build_nms_detector_head(model: ModelProto, config: HeadConfig) -> dict[str, str]:
    """Remove the built-in non-maximum suppression if possible: no accelerator runs it, and it has no gradient."""
    shapes = editor.infer_shapes(model)
    output_name = model.graph.output[0].name
    for tensor_name in [node.output[0] for node in reversed(model.graph.node) if node.op_type == "Concat"]:
        for layout, axis in _match_layouts(shapes.get(tensor_name, ()), config, require_grid=True):
            if _is_decoded(predictions := _evaluate_tensor(model, tensor_name, axis, config), config):
                # Exporters emit either xyxy or xywh. Across grid cells, x2 grows with x1, but a width does not.
                finest_level = predictions[:, : config.width * config.height // 64]
                slope = np.polyfit(finest_level[0], finest_level[2], 1)[0]
                return _split_predictions(model, tensor_name, layout, axis, config, is_xyxy=bool(slope > 0.5))
    if shapes[output_name][-1:] != (6,) or not (config.options.layout or "names" in config.metadata):
        raise AcclimateError(
            f"unknown layout of output shape {shapes[output_name]}; "
            "for rows of x1, y1, x2, y2, score and class, pass --layout nms"
        )
    return _split_nms_detections(model, output_name, config)


def _match_layouts(shape: Shape, config: HeadConfig, require_grid: bool) -> list[tuple[str, int]]:
    """Return each layout that `shape` matches, with the axis that holds one box's values.

    With `require_grid`, the number of boxes must also match the cell count of a known feature pyramid.
    """
    if len(shape) != 3:
        return []
    has_extra_outputs = config.metadata.get("task") in EXTRA_OUTPUTS_BY_TASK
    layouts = ("yolov5", 5 + config.class_count, 3), ("yolov8", 4 + config.class_count, 1)
    matches = []
    for layout, value_count, anchor_count in layouts:
        for axis in 1, 2:
            strides = dynamic_shapes.find_pyramid_strides(shape[3 - axis] / anchor_count, config.width, config.height)
            is_exact_match = shape[axis] == value_count and (strides or not require_grid)
            if is_exact_match or (has_extra_outputs and strides and shape[axis] > value_count):
                matches.append((layout, axis))
    return matches


def _evaluate_tensor(model: ModelProto, tensor_name: str, axis: int, config: HeadConfig) -> np.ndarray:
    """Return the value of `tensor_name` for a test image, with one column per box."""
    subgraph = editor.extract_subgraph(model, {INPUT_NAME: (1, 3, config.height, config.width)}, [tensor_name])
    value = OnnxRuntime(subgraph.SerializeToString(), 1)(conformance.make_test_image(config.width, config.height))[0][0]
    return value if axis == 1 else value.T


def _is_decoded(predictions: np.ndarray, config: HeadConfig) -> bool:
    """Return whether the boxes are in pixels and the scores are from 0 to 1."""
    scores = predictions[4 : 4 + config.class_count]
    return bool(predictions[:4].max() > MAX_NORMALIZED_COORDINATE and 0 <= scores.min() <= scores.max() <= 1)


def _split_predictions(
    model: ModelProto, tensor_name: str, layout: str, axis: int, config: HeadConfig, is_xyxy: bool
) -> dict[str, str]:
    """Split a yolov5 or yolov8 output into class scores and xyxy boxes."""
    graph_editor = GraphEditor(model)
    add_node = graph_editor.add_node
    predictions = tensor_name if axis == 1 else add_node("Transpose", tensor_name, perm=[0, 2, 1])
    scores = add_node("Gather", predictions, np.add(config.class_indices, 5 if layout == "yolov5" else 4), axis=1)
    if layout == "yolov5":
        scores = add_node("Mul", scores, graph_editor.slice_rows(predictions, 4, 5))
    if is_xyxy:
        return {"scores": scores, "boxes": graph_editor.slice_rows(predictions, 0, 4)}
    centers = graph_editor.slice_rows(predictions, 0, 2)
    half_sizes = add_node("Mul", graph_editor.slice_rows(predictions, 2, 4), 0.5)
    corners = add_node("Sub", centers, half_sizes), add_node("Add", centers, half_sizes)
    return {"scores": scores, "boxes": add_node("Concat", *corners, axis=1)}


def _split_nms_detections(model: ModelProto, tensor_name: str, config: HeadConfig) -> dict[str, str]:
    """Split rows of (x1, y1, x2, y2, score, class) into class scores and xyxy boxes."""
    graph_editor = GraphEditor(model)
    add_node = graph_editor.add_node
    detections = add_node("Transpose", add_node("Reshape", tensor_name, [1, -1, 6]), perm=[0, 2, 1])
    class_ids = graph_editor.slice_rows(detections, 5, 6)
    class_mask = add_node("Equal", class_ids, np.array(config.class_indices, float)[:, None])
    one_hot_classes = add_node("Cast", class_mask, to=TensorProto.FLOAT)
    scores = add_node("Mul", one_hot_classes, graph_editor.slice_rows(detections, 4, 5))
    return {"scores": scores, "boxes": graph_editor.slice_rows(detections, 0, 4)}


# Each builder appends nodes to the model, and returns the tensor that holds each standard output, by output name.
HEAD_BUILDERS: dict[str, Callable[[ModelProto, HeadConfig], dict[str, str]]] = {
    "detect": _build_detector_head,
    "classify": _build_classifier_head,
    "segment": _build_segmenter_head,
}
