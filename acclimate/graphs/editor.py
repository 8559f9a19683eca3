"""Primitive ONNX graph operations that the other graph modules build on."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

INPUT_NAME = "image"
Shape = tuple[int, ...]  # A dynamic dimension is 0.


class GraphEditor:
    """Appends nodes to a graph in any order. `extract_subgraph` then sorts them and drops the unused ones."""

    def __init__(self, model: ModelProto) -> None:
        self._graph = model.graph
        self._used_names = {*get_constants(model), *get_producers(model)}

    def add_node(self, op_type: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        """Append a node and return the name of its output. An input that is not a tensor name becomes a constant."""
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        node = helper.make_node(op_type, input_names, [name or self._generate_name()], **attributes)
        self._graph.node.append(node)
        return node.output[0]

    def add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        name = self._generate_name()
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def slice_rows(self, tensor_name: str, start: int, end: int) -> str:
        """Append a node that slices `start:end` on axis 1."""
        return self.add_node("Slice", tensor_name, [start], [end], [1])

    def release_name(self, name: str) -> str:
        """Rename the tensor called `name`, so that the name can be reused, and return its new name."""
        new_name = self._generate_name()
        for tensor_names in (names for node in self._graph.node for names in (node.input, node.output)):
            tensor_names[:] = [new_name if tensor_name == name else tensor_name for tensor_name in tensor_names]
        for value in *self._graph.initializer, *self._graph.input, *self._graph.output:
            value.name = new_name if value.name == name else value.name
        return new_name

    def _generate_name(self) -> str:
        numbers = range(len(self._used_names), 2**31)
        name = next(candidate for number in numbers if (candidate := f"added{number}") not in self._used_names)
        self._used_names.add(name)
        return name


def get_constants(model: ModelProto) -> dict[str, TensorProto]:
    """Return the initializers and the values of Constant nodes, by tensor name."""
    node_values = {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    return {tensor.name: tensor for tensor in model.graph.initializer} | node_values


def get_producers(model: ModelProto) -> dict[str, NodeProto]:
    """Return the node that produces each tensor, by tensor name."""
    return {name: node for node in model.graph.node for name in node.output}


def iter_nodes(graph: onnx.GraphProto) -> Iterator[NodeProto]:
    """Yield every node of `graph`, including the nodes of control-flow subgraphs."""
    for node in graph.node:
        yield node
        subgraphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
        yield from (nested_node for subgraph in subgraphs for nested_node in iter_nodes(subgraph))


def get_opset_version(model: ModelProto) -> int:
    return next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))


def get_shape(value: onnx.ValueInfoProto) -> Shape:
    return tuple(max(0, dimension.dim_value) for dimension in value.type.tensor_type.shape.dim)


def infer_shapes(model: ModelProto) -> dict[str, Shape]:
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {value.name: get_shape(value) for value in (*graph.input, *graph.value_info, *graph.output)}


def sort_nodes(model: ModelProto) -> None:
    """Sort the nodes topologically in place, as `infer_shapes` requires."""
    nodes = extract_subgraph(model, {INPUT_NAME: None}, get_output_names(model)).graph.node
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


def extract_subgraph(
    model: ModelProto, input_shapes: Mapping[str, Sequence[int | str] | None], output_names: Sequence[str]
) -> ModelProto:
    """Return the nodes between the float tensors `input_shapes` and `output_names` as a standalone model."""
    nodes = list(model.graph.node)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    producer_indices = {
        name: index for index, node in enumerate(nodes) for name in node.output if name not in input_shapes
    }
    predecessors: dict[int, list[int]] = {}
    used_names = dict.fromkeys(output_names)
    pending_indices = [producer_indices[name] for name in output_names if name in producer_indices]
    while pending_indices:
        if (index := pending_indices.pop()) not in predecessors:
            nested_nodes = iter_nodes(onnx.GraphProto(node=[nodes[index]]))
            input_names = [name for node in nested_nodes for name in node.input if name]
            predecessors[index] = [producer_indices[name] for name in input_names if name in producer_indices]
            used_names |= dict.fromkeys(input_names)
            pending_indices += predecessors[index]
    graph = helper.make_graph(
        [nodes[index] for index in TopologicalSorter(predecessors).static_order()],
        "expert",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in input_shapes.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names],
        [initializers[name] for name in used_names if name in initializers],
    )
    domains = {"", *(node.domain for node in iter_nodes(graph)), *(function.domain for function in model.functions)}
    opsets = [opset for opset in model.opset_import if opset.domain in domains]
    submodel = helper.make_model(
        graph, opset_imports=opsets, ir_version=max(4, model.ir_version), functions=model.functions
    )
    submodel = onnx.shape_inference.infer_shapes(submodel, data_prop=True)
    submodel.graph.ClearField("value_info")
    return submodel


def get_output_names(model: ModelProto) -> list[str]:
    return [output.name for output in model.graph.output]


def fold_constants(model: ModelProto, width: int, height: int) -> ModelProto:
    """Fix the input size at `width` x `height`, and precompute every tensor that does not depend on the pixels."""
    input_shapes = {INPUT_NAME: (1, 3, height, width)}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as temporary_directory:
        optimized_path = Path(temporary_directory, "model.onnx")
        options.optimized_model_filepath = str(optimized_path)
        graph = extract_subgraph(model, input_shapes, get_output_names(model)).SerializeToString()
        onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        folded_model = onnx.load(optimized_path)
    for tensor in folded_model.graph.initializer:  # Weight deltas require the weights to be stored as `raw_data`.
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    return extract_subgraph(folded_model, input_shapes, get_output_names(model))


def load_static_model(graph: bytes, width: int, height: int) -> ModelProto:
    """Parse an expert's `graph`. If its input shape is dynamic, fix it at `width` x `height`."""
    model = onnx.load_from_string(graph)
    return model if all(get_shape(model.graph.input[0])) else fold_constants(model, width, height)
