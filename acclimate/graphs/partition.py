"""Splits a graph in two, either before the layers that tuning changes or after the last learned layer."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from acclimate.graphs import editor

WEIGHTED_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


def is_learned_layer(node: NodeProto, constants: Mapping[str, TensorProto]) -> bool:
    """Return whether `node` has learned weights, unlike the fixed convolution that averages YOLOv8's box bins."""
    if node.op_type not in WEIGHTED_OPS or not set(node.input[1:]) <= constants.keys():
        return False
    weight = constants[node.input[1]]
    return weight.dims[0] > 1 or not np.array_equal(values := numpy_helper.to_array(weight).ravel(), range(len(values)))


def find_tail(
    model: ModelProto,
    output_names: Sequence[str],
    layer_count: int,
    is_supported: Callable[[NodeProto], bool] = lambda _: True,
) -> tuple[list[NodeProto], list[str]]:
    """Return the nodes from the last `layer_count` learned layers to `output_names`, and the names of their inputs.

    Layers are taken in order of distance from the outputs, so that every branch of a head contributes. The search
    stops at the first node for which `is_supported` is false.
    """
    constants = editor.get_constants(model)
    depths = defaultdict[str, int](int)
    ranked_nodes = []
    for node in reversed(model.graph.node):
        depth = max(depths[name] for name in node.output)
        depths.update({name: max(depths[name], depth + is_learned_layer(node, constants)) for name in node.input})
        ranked_nodes.append((depth, is_learned_layer(node, constants), node))
    tail_nodes = []
    required_names = set(output_names)
    remaining_layer_count = layer_count
    for _, is_learned, node in sorted(ranked_nodes, key=lambda entry: entry[:2]):
        if required_names.isdisjoint(node.output) or node.output[0] in constants:
            continue
        if (not remaining_layer_count and (layer_count or is_learned)) or not is_supported(node):
            break
        remaining_layer_count -= is_learned
        tail_nodes.append(node)
        required_names = (required_names - set(node.output)) | set(filter(None, node.input))
    return tail_nodes[::-1], sorted(required_names - constants.keys())


def split_graph(model: ModelProto, boundary_names: Sequence[str]) -> tuple[bytes, bytes | None]:
    """Return the graphs before and after the tensors `boundary_names`. The second is None if they are the outputs."""
    shapes = editor.infer_shapes(model)
    output_names = editor.get_output_names(model)
    image_input = model.graph.input[0]
    trunk = editor.extract_subgraph(model, {image_input.name: editor.get_shape(image_input)}, boundary_names)
    trunk_graph = trunk.SerializeToString()
    if list(boundary_names) == output_names:
        return trunk_graph, None
    input_shapes = {name: shape if all(shape := shapes.get(name) or (0,)) else None for name in boundary_names}
    return trunk_graph, editor.extract_subgraph(model, input_shapes, output_names).SerializeToString()
