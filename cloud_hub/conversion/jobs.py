"""Jobs for the conversion worker. A variant is stored only after validation against the expert's original graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from acclimate.errors import AcclimateError
from acclimate.graphs import editor, partition
from acclimate.inference.model_comparison import PairedScores
from acclimate.inference.predictor import Predictor
from acclimate.media.images import Image, decode_image
from acclimate.runtimes import ChainedRuntime, OnnxRuntime, Runtime, conformance
from cloud_hub.conversion import rknn_simulator
from schemas.base import to_single_line
from schemas.manifest import Blob, GraphPartition, ModelSpec, ModelVariant
from schemas.outputs import Annotation

CALIBRATION_STRIDE = 4
GraphPair = tuple[bytes, bytes | None]  # The accelerator graph, and the host graph if there is one.


class VariantBuilder:
    """Builds the variants of `graph`. One in CALIBRATION_STRIDE `frames` calibrates them; the rest validate them."""

    def __init__(
        self,
        graph: bytes,
        spec: ModelSpec,
        frames: Sequence[tuple[bytes, Annotation]],
        store_blob: Callable[[bytes], Blob],
    ) -> None:
        self._graph = graph
        self._spec = spec
        self._store_blob = store_blob
        self._base_predictor = Predictor(graph, spec)
        samples = [(decode_image(jpeg), ground_truth) for jpeg, ground_truth in frames]
        self._calibration_images = [image for image, _ in samples[::CALIBRATION_STRIDE]]
        self._validation_samples = [sample for index, sample in enumerate(samples) if index % CALIBRATION_STRIDE]

    def build_int8_variant(self) -> ModelVariant:
        from acclimate.graphs.quantization import quantize_to_int8

        graph = quantize_to_int8(self._graph, self.prepare_calibration_images(dynamic_shape=True))
        detail = self._validate_runtime(OnnxRuntime(graph), check_accuracy=True)
        return ModelVariant(accelerator="cpu", detail=f"int8, {detail}", whole=self._store_partition((graph, None)))

    def build_tensorrt_variant(self) -> ModelVariant:
        """Build one partition for use with and without an adapter, since the host graph runs on CUDA."""
        tunable_graphs = self.partition_tunable_graph()
        accelerator_graph, host_graph = graphs = tunable_graphs or self.partition_full_graph()
        self._validate_runtime(_chain_host_graph(OnnxRuntime(accelerator_graph), host_graph), check_accuracy=False)
        stored_partition = self._store_partition(graphs)
        return ModelVariant(
            accelerator="tensorrt",
            detail="partitioned for TensorRT",
            whole=stored_partition,
            tunable=stored_partition if tunable_graphs else None,
        )

    def build_rknn_variant(self, chip: str, rknn_python: Path) -> ModelVariant:
        """Build an int8 variant if it passes validation, and a float16 variant otherwise."""
        if self._calibration_images:
            with suppress(AcclimateError):
                return self._convert_to_rknn(chip, rknn_python, self.prepare_calibration_images(dynamic_shape=False))
        return self._convert_to_rknn(chip, rknn_python, [])

    def _convert_to_rknn(self, chip: str, rknn_python: Path, calibration_images: Sequence[Image]) -> ModelVariant:
        converted_pairs = list[GraphPair]()
        details = []
        graph_pairs = filter(None, (self.partition_full_graph(), self.partition_tunable_graph()))
        for accelerator_graph, host_graph in graph_pairs:
            with rknn_simulator.convert_and_simulate(rknn_python, chip, accelerator_graph, calibration_images) as npu:
                # The tunable accelerator graph is a subgraph of the full one, so one accuracy check covers both.
                check_accuracy = bool(calibration_images) and not converted_pairs
                details.append(self._validate_runtime(_chain_host_graph(npu, host_graph), check_accuracy))
                converted_pairs.append((npu.converted_graph, host_graph))
        full_partition, tunable_partition = [*map(self._store_partition, converted_pairs), None][:2]
        detail = to_single_line(f"{'int8' if calibration_images else 'float16'}, {details[0]} in the simulator")
        return ModelVariant(
            accelerator=chip, detail=detail, whole=full_partition, tunable=tunable_partition, version=npu.version
        )

    def partition_full_graph(self) -> GraphPair:
        """Split the graph so that all learned layers are in the accelerator graph."""
        model = editor.load_static_model(self._graph, self._spec.width, self._spec.height)
        return partition.split_graph(model, partition.find_tail(model, editor.get_output_names(model), 0)[1])

    def partition_tunable_graph(self) -> GraphPair | None:
        """Split the graph so that the layers that an adapter changes are in the host graph."""
        from acclimate.training.onnx_tail import GraphTail

        with suppress(AcclimateError):  # The graph has no tunable tail, or consists only of its tail.
            return GraphTail(self._graph, self._spec).split_graph()
        return None

    def prepare_calibration_images(self, dynamic_shape: bool) -> list[Image]:
        spec = self._spec if dynamic_shape else self._spec.model_copy(update={"stride": None})
        return [self._base_predictor.task.prepare_image(image, spec) for image in self._calibration_images]

    @cached_property
    def _base_frame_stats(self) -> list[Any]:
        return self._base_predictor.collect_frame_stats(self._validation_samples)

    def _validate_runtime(self, runtime: Runtime, check_accuracy: bool) -> str:
        """Compare `runtime` with the original graph and return a summary. Raise AcclimateError if it deviates."""
        conformance.check_outputs_match(runtime, self._base_predictor.runtime, self._spec.width, self._spec.height)
        if not check_accuracy:
            return "agrees with ONNX"
        frame_stats = Predictor(runtime, self._spec).collect_frame_stats(self._validation_samples)
        scores = PairedScores(self._base_predictor.task, self._base_frame_stats, frame_stats, is_user_labeled=True)
        comparison = scores.check_variant_accuracy()
        if comparison.outcome != "published":
            raise AcclimateError(f"the int8 variant failed the accuracy check: {comparison.detail}")
        return comparison.detail.replace("held-out ", "")

    def _store_partition(self, graphs: GraphPair) -> GraphPartition:
        accelerator_graph, host_graph = graphs
        return GraphPartition(
            front=self._store_blob(accelerator_graph), back=self._store_blob(host_graph) if host_graph else None
        )


def _chain_host_graph(accelerator_runtime: Runtime, host_graph: bytes | None) -> Runtime:
    return ChainedRuntime(accelerator_runtime, OnnxRuntime(host_graph)) if host_graph else accelerator_runtime
