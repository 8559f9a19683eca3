"""Converts a user's ONNX file to an expert graph, so that every model has the same input and outputs on a device."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import ModelProto, TensorProto, numpy_helper
from pydantic import TypeAdapter, ValidationError

from acclimate.errors import AcclimateError
from acclimate.graphs import dynamic_shapes, editor, heads, preprocessing
from acclimate.graphs.editor import INPUT_NAME, GraphEditor
from acclimate.inference.predictor import Predictor
from acclimate.tasks import get_task
from acclimate.tasks.class_mapping import match_classes
from acclimate.utils.validation import validate_fields
from schemas.base import ClassNames, to_single_line
from schemas.manifest import ModelSpec
from schemas.model_options import ModelOptions

SPEC_KEY = "acclimate"
MIN_OPSET = 13
MAX_NAMES_METADATA_LENGTH = 200_000


@dataclass(frozen=True)
class ImportedModel:
    """An expert graph and its spec. `source_classes` are the original file's class names, in the original order."""

    graph: bytes
    spec: ModelSpec
    source_classes: tuple[str, ...]


def embed_spec(graph: bytes, spec: ModelSpec) -> bytes:
    """Return `graph` with `spec` in its metadata, so that any hub can import it again."""
    model = onnx.load_from_string(graph)
    onnx.helper.set_model_props(model, {SPEC_KEY: spec.model_dump_json()})
    return model.SerializeToString()


def import_model(model_bytes: bytes, options: ModelOptions, group_spec: ModelSpec | None = None) -> ImportedModel:
    """Convert an ONNX file to an expert, with the classes of `group_spec` if there is one.

    Raise AcclimateError, and never guess, if the file and `options` leave a property of the model ambiguous.
    """
    try:
        model = onnx.load_from_string(model_bytes)
    except Exception:  # protobuf raises its own error type.
        raise AcclimateError("cannot parse the model: not an ONNX file") from None
    if not model.graph.output:
        raise AcclimateError("the model has no graph outputs: not an ONNX file")
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in _list_tensors(model)):
        raise AcclimateError(
            "cannot import the model: its weights are in another file; upload it with `acclimate push` or `Fleet.push`"
        )
    try:
        imported_model = _convert_model(model_bytes, model, options, group_spec)
        Predictor(imported_model.graph, imported_model.spec, threads=1)
    except AcclimateError:
        raise
    except Exception as error:  # onnx and ONNX Runtime raise many exception types for a malformed graph.
        raise AcclimateError(f"the model failed to run: {to_single_line(error)}") from None
    return imported_model


def _convert_model(
    model_bytes: bytes, model: ModelProto, options: ModelOptions, group_spec: ModelSpec | None
) -> ImportedModel:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    embedded_spec = ModelSpec.model_validate_json(metadata[SPEC_KEY]) if SPEC_KEY in metadata else None
    source_classes = options.classes or (embedded_spec.classes if embedded_spec else _parse_class_names(metadata))
    class_count = len(source_classes)
    if duplicate := next((name for name in source_classes if source_classes.count(name) > 1), None):
        raise AcclimateError(f"duplicate class name {duplicate!r} in the model; list unique names with --classes")
    task = embedded_spec.task if embedded_spec else heads.infer_task(model, metadata, options)
    if group_spec and task != group_spec.task:
        raise AcclimateError(
            f"the model's task is {task}, but the group's task is {group_spec.task}; pass a new --group"
        )
    if not source_classes:
        raise AcclimateError("the model's metadata has no class names; list them in order with --classes")
    classes = group_spec.classes if group_spec else source_classes
    class_indices = _map_class_indices(source_classes, group_spec) if group_spec else list(range(class_count))
    if embedded_spec and class_count != len(embedded_spec.classes):
        raise AcclimateError(f"the model has {len(embedded_spec.classes)} classes, but --classes lists {class_count}")
    if embedded_spec and class_indices == list(range(class_count)):
        return ImportedModel(model_bytes, embedded_spec.model_copy(update={"classes": classes}), source_classes)
    if embedded_spec:
        raise AcclimateError(
            f"the expert's ordered classes ({', '.join(source_classes)}) differ from the group's; pass a new --group"
        )

    model = convert_to_float32(model)
    is_yolo = task == "detect" or "stride" in metadata
    width, height = preprocessing.attach_preprocessing(model, metadata, options, is_yolo)
    model = editor.fold_constants(model, width, height)
    head_config = heads.HeadConfig(class_count, class_indices, width, height, metadata, options)
    head_outputs = heads.HEAD_BUILDERS[task](model, head_config)
    graph_editor = GraphEditor(model)
    outputs = {name: graph_editor.add_node("Identity", tensor_name) for name, tensor_name in head_outputs.items()}
    for name, tensor_name in outputs.items():
        graph_editor.release_name(name)
        graph_editor.add_node("Identity", tensor_name, name=name)
    model = editor.extract_subgraph(model, {INPUT_NAME: (1, 3, height, width)}, list(outputs))
    model = editor.fold_constants(model, width, height)
    dynamic_result = dynamic_shapes.make_input_dynamic(model, width, height) if task == "detect" else None
    model, stride = dynamic_result or (model, None)
    spec = validate_fields(
        ModelSpec,
        task=task,
        classes=classes,
        width=width,
        height=height,
        listed=task == "detect",
        stride=stride,
        crop=task == "classify" and (options.crop or "stride" in metadata),
    )
    return ImportedModel(embed_spec(model.SerializeToString(), spec), spec, source_classes)


def _parse_class_names(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """Parse the `names` entry that YOLO exporters write. Return () if it is missing or invalid."""
    try:
        names = ast.literal_eval(metadata.get("names", "()")[:MAX_NAMES_METADATA_LENGTH])
        if isinstance(names, dict):
            names_by_index = {int(index): name for index, name in names.items()}
            names = [names_by_index[index] for index in range(len(names_by_index))]
        return TypeAdapter(ClassNames).validate_python([str(name) for name in names])
    except (ValueError, SyntaxError, TypeError, KeyError, ValidationError):
        return ()


def _map_class_indices(source_classes: Sequence[str], group_spec: ModelSpec) -> list[int]:
    """Return the index in `source_classes` of each of the group's classes. Only a detector may have extra classes."""
    class_mapping = match_classes(source_classes, group_spec.classes, {})
    indices = {group_class: source_classes.index(source_class) for source_class, group_class in class_mapping.items()}
    if missing_classes := [name for name in group_spec.classes if name not in indices]:
        raise AcclimateError(
            f"the model has no class {', '.join(missing_classes[:8])}; "
            "rename its classes with --classes, or pass a new --group"
        )
    if len(source_classes) > len(indices) and get_task(group_spec.task).MIN_CLASSES > 1:
        raise AcclimateError(f"the model has {len(source_classes)} classes, but the group has {len(indices)}")
    return [indices[name] for name in group_spec.classes]


def _list_tensors(model: ModelProto) -> list[TensorProto]:
    """Return every stored tensor, including those in node attributes and subgraphs."""
    attributes = [attribute for node in editor.iter_nodes(model.graph) for attribute in node.attribute]
    attribute_tensors = (
        tensor for attribute in attributes for tensor in (attribute.t, *attribute.tensors, *attribute.g.initializer)
    )
    return [*model.graph.initializer, *attribute_tensors]


def convert_to_float32(model: ModelProto) -> ModelProto:
    """Convert float16 to float32 and raise the opset to at least MIN_OPSET.

    float16 is slow on a CPU, and an accelerator chooses its own precision.
    """
    for tensor in _list_tensors(model):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f4"), tensor.name))
    for node in editor.iter_nodes(model.graph):
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
    for value in *model.graph.input, *model.graph.output:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    model.graph.ClearField("value_info")
    has_old_opset = editor.get_opset_version(model) < MIN_OPSET
    return onnx.version_converter.convert_version(model, MIN_OPSET) if has_old_opset else model
