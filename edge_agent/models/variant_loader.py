"""Loads the accelerator-specific variants that the hub builds for each expert."""

from pathlib import Path

from acclimate.errors import AcclimateError
from acclimate.inference.predictor import Predictor
from acclimate.inference.weight_deltas import apply_delta, apply_delta_to_subgraph
from acclimate.runtimes import ChainedRuntime, Runtime, conformance
from acclimate.runtimes.backend import Backend
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.decision_log import DecisionLog
from schemas.base import to_single_line
from schemas.manifest import Expert, GraphPartition, Manifest, ModelVariant

TIMING_RUN_COUNT = 8
MAX_LATENCY_RATIO = 0.9  # An int8 variant is used only if its latency is at most this fraction of the base model's.


class VariantLoader:
    def __init__(self, backend: Backend, blob_cache: BlobCache, decision_log: DecisionLog) -> None:
        self.backend = backend
        self.active_variants: dict[str, ModelVariant] = {}  # By expert hash.
        # The latency without int8 by expert hash, which is the baseline that a new expert is compared with.
        self.base_latencies_s: dict[str, float] = {}
        self._blob_cache = blob_cache
        self._decision_log = decision_log
        self._rejected_variants: dict[str, tuple[ModelVariant, str]] = {}  # Expert hash -> (variant, reason).
        self._graph_sizes_without_speedup: set[int] = set()  # Experts with the same architecture have the same size.

    def find_usable_variant(self, expert: Expert, manifest: Manifest) -> ModelVariant | None:
        variant = manifest.find_variant(expert.hash, self.backend.accelerator)
        is_rejected = self._rejected_variants.get(expert.hash, (None,))[0] == variant
        may_be_faster = expert.bundle.graph.size not in self._graph_sizes_without_speedup
        return variant if variant and variant.whole and not is_rejected and may_be_faster else None

    def is_variant_expected(self, expert: Expert, manifest: Manifest) -> bool:
        """Return whether the backend requires a variant of `expert`, and one is usable or may still be published."""
        is_unpublished = not manifest.find_variant(expert.hash, self.backend.accelerator)
        return self.backend.requires_compilation and (
            is_unpublished or self.find_usable_variant(expert, manifest) is not None
        )

    def is_variant_ready(self, variant: ModelVariant) -> bool:
        paths = map(self._blob_cache.get_path, variant.list_blobs())
        return all(path.exists() for path in paths) and not self._list_unbuilt_graphs(variant)

    def build_variant(self, expert: Expert, variant: ModelVariant) -> None:
        try:
            for graph_path in self._list_unbuilt_graphs(variant):
                self.backend.build_variant(graph_path)
        except (AcclimateError, OSError) as error:
            self.reject_variant(expert, variant, error)

    def _list_unbuilt_graphs(self, variant: ModelVariant) -> list[Path]:
        graph_paths = (
            self._blob_cache.get_path(partition.front) for partition in (variant.whole, variant.tunable) if partition
        )
        return [graph_path for graph_path in graph_paths if not self.backend.is_built(graph_path)]

    def load_variant(self, expert: Expert, variant: ModelVariant, base_predictor: Predictor) -> Predictor:
        """Return a predictor for `variant`, or `base_predictor` if the outputs differ or there is no speedup."""
        assert variant.whole
        spec = expert.bundle.spec
        try:
            variant_predictor = Predictor(self._load_runtime(variant, variant.whole), spec)
            conformance.check_outputs_match(variant_predictor.runtime, base_predictor.runtime, spec.width, spec.height)
        except Exception as error:  # A runtime can raise any exception type.
            self.reject_variant(expert, variant, error)
            return base_predictor
        if not self.backend.requires_compilation:
            for predictor in (base_predictor, variant_predictor) * TIMING_RUN_COUNT:
                predictor.warm_up()
            if variant_predictor.min_latency_s > MAX_LATENCY_RATIO * base_predictor.min_latency_s:
                self._graph_sizes_without_speedup.add(expert.bundle.graph.size)
                return base_predictor
            self.base_latencies_s[expert.hash] = base_predictor.min_latency_s
        self.active_variants[expert.hash] = variant
        self._decision_log.log_decision(f"expert {expert.hash[:8]} runs on {variant_predictor.runtime.name}")
        return variant_predictor

    def load_with_adapter(self, expert: Expert, graph: bytes, patch: bytes) -> Predictor:
        """Return a predictor with `patch` applied. In a variant only the host graph changes, so nothing recompiles."""
        variant = self.active_variants.get(expert.hash)
        if variant and variant.tunable:
            return Predictor(self._load_runtime(variant, variant.tunable, (graph, patch)), expert.bundle.spec)
        return Predictor(self.backend.load_onnx(apply_delta(graph, patch)), expert.bundle.spec)

    def reject_variant(self, expert: Expert, variant: ModelVariant, reason: object) -> None:
        self._rejected_variants[expert.hash] = variant, str(reason)
        self.active_variants.pop(expert.hash, None)
        self._decision_log.log_decision(
            f"expert {expert.hash[:8]} cannot use its {variant.accelerator} variant: {reason}"
        )

    def remove_expert(self, expert_hash: str) -> None:
        for mapping in self.active_variants, self.base_latencies_s, self._rejected_variants:
            mapping.pop(expert_hash, None)

    def get_fallback_reason(self, expert_hash: str, runtime: Runtime, manifest: Manifest | None) -> str | None:
        """Return why the expert runs on a slower runtime than the hardware supports, or None if it does not."""
        if not self.backend.requires_compilation or expert_hash in self.active_variants:
            return self.backend.fallback_reason
        variant = manifest.find_variant(expert_hash, self.backend.accelerator) if manifest else None
        reason = "its variant is not ready yet" if not variant or variant.whole else variant.detail
        reason = self._rejected_variants[expert_hash][1] if expert_hash in self._rejected_variants else reason
        return to_single_line(f"expert {expert_hash[:8]} is on {runtime.name}: {reason}")

    def _load_runtime(
        self, variant: ModelVariant, partition: GraphPartition, graph_and_patch: tuple[bytes, bytes] | None = None
    ) -> Runtime:
        with self._blob_cache.protect_blobs(*variant.list_blobs()):
            host_graph = self._blob_cache.read_blob(partition.back) if partition.back else None
            if not self._blob_cache.read_blob(partition.front) or (partition.back and not host_graph):
                raise AcclimateError("a cached file of the variant is missing or corrupt")
            accelerator_runtime = self.backend.load_variant(variant, self._blob_cache.get_path(partition.front))
        if not host_graph:
            return accelerator_runtime
        if graph_and_patch:
            host_graph = apply_delta_to_subgraph(*graph_and_patch, host_graph)
        return ChainedRuntime(accelerator_runtime, self.backend.load_onnx(host_graph))
