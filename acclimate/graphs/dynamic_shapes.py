"""Makes the input shape of a YOLO exported at a square size dynamic. On 16:9 frames this saves 40% of the compute."""

import numpy as np
from onnx import ModelProto, NodeProto

from acclimate import runtimes
from acclimate.graphs import editor
from acclimate.graphs.editor import INPUT_NAME, GraphEditor
from acclimate.runtimes import conformance

PYRAMID_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32)
ARITHMETIC_OPS = frozenset({"Add", "Sub", "Mul", "Div"})


def find_pyramid_strides(cell_count: float, width: int, height: int) -> tuple[int, ...] | None:
    """Return the strides of the feature pyramid that has `cell_count` grid cells at `width` x `height`, or None."""
    candidates = (strides for strides in PYRAMID_STRIDES if not width % strides[-1] and not height % strides[-1])
    matches = (
        strides for strides in candidates if sum(width * height // stride**2 for stride in strides) == cell_count
    )
    return next(matches, None)


def make_input_dynamic(model: ModelProto, width: int, height: int) -> tuple[ModelProto, int] | None:
    """Return a copy of `model` that also accepts smaller images, and the stride that their sides must be multiples of.

    Return None unless the copy reproduces the original outputs at full size and runs correctly on a smaller image.
    """
    box_count = (editor.get_shape(model.graph.output[1]) or (0,))[-1]
    strides = find_pyramid_strides(box_count, width, height) or find_pyramid_strides(box_count / 3, width, height)
    if not strides:
        return None
    model_copy = ModelProto()
    model_copy.CopyFrom(model)
    rewriter = _DynamicShapeRewriter(model_copy, width, height, strides)
    for node in list(model_copy.graph.node):
        rewriter.rewrite_node(node)
    input_shapes: dict[str, tuple[int | str, ...]] = {INPUT_NAME: (1, 3, "height", "width")}
    dynamic_model = editor.extract_subgraph(model_copy, input_shapes, editor.get_output_names(model))
    full_image = conformance.make_test_image(width, height)
    small_image = full_image[: max(strides[-1], height - 2 * strides[-1]), : max(strides[-1], width - strides[-1])]
    try:
        static_runtime = runtimes.OnnxRuntime(model.SerializeToString(), 1)
        dynamic_runtime = runtimes.OnnxRuntime(dynamic_model.SerializeToString(), 1)
        output_pairs = zip(static_runtime(full_image), dynamic_runtime(full_image), strict=True)
        outputs_match = all(np.allclose(*pair, atol=1e-2, rtol=1e-3) for pair in output_pairs)
        box_count_scales = dynamic_runtime(small_image)[1].shape[-1] * full_image.size == box_count * small_image.size
    except Exception:  # ONNX Runtime raises its own types if the graph depends on its input size in another way.
        return None
    return (dynamic_model, strides[-1]) if outputs_match and box_count_scales else None


class _DynamicShapeRewriter:
    """Rewrites the two kinds of constant that encode the input size: Reshape targets and grid coordinate tables."""

    def __init__(self, model: ModelProto, width: int, height: int, strides: tuple[int, ...]) -> None:
        self._shapes = editor.infer_shapes(model)
        self._constants = editor.get_constants(model)
        self._editor = GraphEditor(model)
        add_node = self._editor.add_node
        input_size = add_node("Slice", add_node("Shape", INPUT_NAME), [2], [4])
        # Maps each level's full-size (rows, columns) to the tensor that holds its size at run time.
        self._grid_sizes = {
            (height // stride, width // stride): add_node("Div", input_size, stride) for stride in strides
        }
        self._coarsest_cell_count = width * height // strides[-1] ** 2
        self._cell_count = 0
        indices_by_level = []
        for (row_count, column_count), grid_size in self._grid_sizes.items():
            cell_indices = self._cell_count + np.arange(row_count * column_count).reshape(row_count, column_count)
            indices_by_level.append(add_node("Reshape", add_node("Slice", cell_indices, [0, 0], grid_size), [-1]))
            self._cell_count += cell_indices.size
        self._active_cell_indices = add_node("Concat", *indices_by_level, axis=0)

    def rewrite_node(self, node: NodeProto) -> None:
        if node.op_type == "Reshape" and all(shape := self._shapes.get(node.output[0]) or (0,)):
            if len(shape) > 3 and (grid_size := self._grid_sizes.get((shape[-2], shape[-1]))):
                node.input[1] = self._editor.add_node("Concat", shape[:-2], grid_size, axis=0)
            elif flat_axes := [
                axis for axis, size in enumerate(shape) if axis and size % self._coarsest_cell_count == 0
            ]:
                node.input[1] = self._editor.add_constant([*shape[: flat_axes[-1]], -1, *shape[flat_axes[-1] + 1 :]])
        elif node.op_type in ARITHMETIC_OPS:
            node.input[:] = map(self._crop_grid_constant, list(node.input))

    def _crop_grid_constant(self, name: str) -> str:
        """If tensor `name` is a per-cell constant, return a copy cropped to the run-time grid, else `name` itself."""
        shape = tuple(self._constants[name].dims) if name in self._constants else ()
        if self._cell_count in shape:
            return self._editor.add_node("Gather", name, self._active_cell_indices, axis=shape.index(self._cell_count))
        if len(shape) == 5 and (grid_size := self._grid_sizes.get((shape[2], shape[3]))):
            return self._editor.add_node("Slice", name, [0, 0], grid_size, [2, 3])
        return name
