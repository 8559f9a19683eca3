"""Loads and evicts models as the selection policy requires."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from acclimate.inference.embeddings import EmbeddingModel
from acclimate.inference.predictor import Predictor
from acclimate.runtimes.backend import Backend
from edge_agent.models.adapter_store import AdapterStore
from edge_agent.models.selection_policy import SelectionPolicy
from edge_agent.models.variant_loader import VariantLoader
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.decision_log import DecisionLog
from edge_agent.storage.state_store import LoadFailureCounts, StateStore, StoredExperts
from schemas.base import to_single_line
from schemas.domain import Domain, format_domain
from schemas.manifest import Blob, Expert, Manifest, ModelVariant, WeightDelta

MAX_LOAD_FAILURES = 2
TRIAL_RUN_COUNT = 60
# Evicted experts stay on disk within these limits, so that returning to their domain needs no download.
MAX_SPARE_EXPERTS = 16
MAX_SPARE_BYTES = 2**29


@dataclass(frozen=True)
class RequiredBlob:
    """A blob to obtain, the callback that receives its contents, and the deltas from which it can be rebuilt."""

    blob: Blob
    on_available: Callable[[bytes], None]
    deltas: Sequence[WeightDelta] = ()


@dataclass
class ModelPlan:
    """The next steps toward the models that `manifest` and the selection policy require."""

    manifest: Manifest | None = None
    unused_hashes: list[str] = field(default_factory=list)  # The loaded experts to evict.
    retained_experts: list[Expert] = field(default_factory=list)  # Their files stay on disk, as loaded experts' do.
    delta_base_hashes: set[str] = field(default_factory=set)  # The graphs that missing experts can be rebuilt from.
    unbuilt_variants: list[tuple[Expert, ModelVariant]] = field(default_factory=list)
    required_blobs: list[RequiredBlob] = field(default_factory=list)  # In priority order.


@dataclass(frozen=True)
class ModelStatus:
    manifest_serial: int | None
    accelerator: str
    runtime_names: set[str]
    fallback_reason: str | None
    latencies_s: dict[str, float]  # The minimum latency without int8 of each loaded expert, by hash.
    rejected_experts: dict[str, str]


class ModelManager:
    """The part of the engine that owns the loaded models. `lock` guards `policy`, which both use, and `predictors`."""

    def __init__(
        self,
        policy: SelectionPolicy,
        lock: threading.RLock,
        decision_log: DecisionLog,
        state_store: StateStore,
        blob_cache: BlobCache,
        backend: Backend,
        on_change: Callable[[], None],
    ) -> None:
        self.predictors: dict[str, Predictor] = {}
        self.embedding_model: tuple[str, EmbeddingModel] | None = None  # The graph's hash and the model.
        self.variant_loader = VariantLoader(backend, blob_cache, decision_log)
        self.adapter_store = AdapterStore(state_store, blob_cache, self.variant_loader)
        self.ready = threading.Event()
        self._last_prune_key: tuple[int, set[str]] | None = None  # The manifest's serial and the delta bases.
        self._policy = policy
        self._lock = lock
        # Held while an expert's variant and predictors are replaced. Acquire it before `lock`.
        self._load_lock = threading.RLock()
        self._decision_log = decision_log
        self._state_store = state_store
        self._blob_cache = blob_cache
        self._on_change = on_change

    def get_status(self, serving_hashes: Iterable[str]) -> ModelStatus:
        """The runtimes and the fallback reason are those of the serving experts, or of all if none is serving."""
        variant_loader = self.variant_loader
        with self._lock:
            manifest = self._policy.manifest
            hashes = [expert_hash for expert_hash in serving_hashes if expert_hash in self.predictors]
            runtimes = {
                expert_hash: self.predictors[expert_hash].runtime for expert_hash in hashes or sorted(self.predictors)
            }
            fallback_reasons = (
                variant_loader.get_fallback_reason(expert_hash, runtime, manifest)
                for expert_hash, runtime in runtimes.items()
            )
            return ModelStatus(
                manifest_serial=manifest.serial if manifest else None,
                accelerator=variant_loader.backend.accelerator,
                runtime_names={runtime.name for runtime in runtimes.values()},
                fallback_reason=next(filter(None, fallback_reasons), variant_loader.backend.fallback_reason),
                latencies_s={
                    expert_hash: variant_loader.base_latencies_s.get(expert_hash, predictor.min_latency_s)
                    for expert_hash, predictor in self.predictors.items()
                },
                rejected_experts=dict(self._policy.rejected_experts),
            )

    def build_plan(self) -> ModelPlan:
        """Return what to evict, retain, build and load next. This changes nothing."""
        with self._lock:
            if not (manifest := self._policy.manifest):
                return ModelPlan()
            unused_hashes = self._policy.list_unused_experts()
            required_experts = self._policy.list_required_experts()
            loaded_hashes = set(self._policy.loaded_experts)
        spare_experts = _select_spare_experts(manifest, required_experts[0].domain) if required_experts else []
        plan = ModelPlan(manifest, unused_hashes, [*required_experts, *spare_experts])
        if not self.embedding_model or self.embedding_model[0] != manifest.probe.sha256:
            load_model = partial(self._load_embedding_model, manifest.probe.sha256)
            plan.required_blobs.append(RequiredBlob(manifest.probe, load_model))
        for expert in sorted(required_experts, key=lambda expert: expert.hash in loaded_hashes):
            self._plan_next_step(plan, manifest, expert, expert.hash in loaded_hashes)
        return plan

    def _plan_next_step(self, plan: ModelPlan, manifest: Manifest, expert: Expert, is_loaded: bool) -> None:
        """Add the next step in loading `expert` to `plan`.

        If another expert is serving, `expert` waits for its compiled variant, because it would be too slow without it.
        """

        def require_graph(variant: ModelVariant | None) -> None:
            load_graph = partial(self._load_with_crash_guard, expert, variant)
            plan.required_blobs.append(RequiredBlob(expert.bundle.graph, load_graph, expert.bundle.deltas))

        if not is_loaded:
            plan.delta_base_hashes.update(delta.base.sha256 for delta in expert.bundle.deltas)
        variant = self.variant_loader.find_usable_variant(expert, manifest)
        must_wait_for_variant = self.ready.is_set() and self.variant_loader.is_variant_expected(expert, manifest)
        if not is_loaded and not must_wait_for_variant:
            require_graph(None)
        elif variant and self.variant_loader.active_variants.get(expert.hash) != variant:
            if missing_blobs := [blob for blob in variant.list_blobs() if not self._blob_cache.get_path(blob).exists()]:
                plan.required_blobs += [RequiredBlob(blob, lambda _: None) for blob in missing_blobs]
            elif self.variant_loader.is_variant_ready(variant):
                require_graph(variant)
            else:
                plan.unbuilt_variants.append((expert, variant))

    def apply_plan(self, plan: ModelPlan) -> None:
        """Evict experts, delete files and advance builds. The caller then obtains `plan.required_blobs`."""
        if not (manifest := plan.manifest):
            return
        with self._lock:
            # The policy selects them again, because a camera may have switched to one since the plan was built.
            evicted_hashes = self._policy.evict_unused_experts() if plan.unused_hashes else []
            for expert_hash in evicted_hashes:
                del self.predictors[expert_hash]
                self.variant_loader.remove_expert(expert_hash)
            loaded_experts = dict(self._policy.loaded_experts)
        prune_key = manifest.serial, plan.delta_base_hashes
        if evicted_hashes or prune_key != self._last_prune_key:
            self._last_prune_key = prune_key
            self._save_loaded_experts()
            self.adapter_store.retain_adapters(loaded_experts)
            self._prune_files(manifest, [*plan.retained_experts, *loaded_experts.values()], plan.delta_base_hashes)
            self._on_change()
        for expert, variant in plan.unbuilt_variants:
            self.variant_loader.build_variant(expert, variant)

    def _prune_files(self, manifest: Manifest, retained_experts: list[Expert], delta_base_hashes: set[str]) -> None:
        hashes = {
            *manifest.kept,
            *(blob_hash for expert in retained_experts for blob_hash in expert.bundle.list_blob_hashes()),
        }
        variants = [
            *self.variant_loader.active_variants.values(),
            *(variant for blob_hash in hashes for variant in manifest.forms.get(blob_hash, ())),
        ]
        hashes |= {blob.sha256 for variant in variants for blob in variant.list_blobs()}
        self._blob_cache.prune_files(
            lambda: {manifest.probe.sha256, *hashes, *delta_base_hashes, *self.adapter_store.collect_patch_hashes()}
        )
        self.variant_loader.backend.prune_cache(hashes)

    def measure_trial_latencies(self) -> None:
        """Run each expert that is being rolled out once more, so that a brief load spike cannot skew its latency."""
        with self._lock:
            trial_hashes = self._policy.manifest.trials if self._policy.manifest else ()
            trials = [
                (self._policy.loaded_experts[expert_hash], self.predictors[expert_hash])
                for expert_hash in trial_hashes
                if expert_hash in self.predictors
            ]
        for expert, predictor in trials:
            if predictor.run_count < TRIAL_RUN_COUNT and expert.hash not in self._policy.rejected_experts:
                try:
                    predictor.warm_up()
                except Exception as error:  # A runtime can raise any exception type.
                    self.handle_inference_error(expert, predictor, error, "the model failed to run")

    def _load_embedding_model(self, graph_hash: str, graph: bytes) -> None:
        self.embedding_model = graph_hash, EmbeddingModel(graph)

    def _load_expert(self, expert: Expert, variant: ModelVariant | None, graph: bytes) -> None:
        try:
            predictor = Predictor(self.variant_loader.backend.load_onnx(graph), expert.bundle.spec)
        except Exception as error:  # A runtime can raise any exception type.
            self._reject_expert(expert, f"the model failed to run: {error}")
            return
        with self._load_lock:
            if variant:
                predictor = self.variant_loader.load_variant(expert, variant, predictor)
            with self._lock:
                is_replacement = expert.hash in self.predictors
                self.predictors[expert.hash] = predictor
                self._policy.add_loaded_expert(expert)
            if variant or is_replacement:
                self.adapter_store.reload_adapters(expert.hash)
        self.ready.set()

    def _load_with_crash_guard(self, expert: Expert, variant: ModelVariant | None, graph: bytes) -> None:
        """Record the attempt on disk before loading, so that a model that crashes the process causes no crash loop."""
        failure_counts = (self._state_store.load_record(LoadFailureCounts) or LoadFailureCounts()).models
        model_hash = variant.list_blobs()[0].sha256 if variant else expert.hash
        failure_count = failure_counts.pop(model_hash, 0)
        failure_reason = f"the agent crashed {failure_count} times while loading this model"
        if failure_count < MAX_LOAD_FAILURES:
            self._state_store.save_record(LoadFailureCounts(models=failure_counts | {model_hash: failure_count + 1}))
            self._load_expert(expert, variant, graph)
            self._save_loaded_experts()
        elif variant:
            self.variant_loader.reject_variant(expert, variant, failure_reason)
        else:
            self._reject_expert(expert, failure_reason)
        # A power failure also counts as a crash, so clear the count: the model is retried with the next manifest.
        self._state_store.save_record(LoadFailureCounts(models=failure_counts))

    def handle_inference_error(self, expert: Expert, predictor: Predictor, error: Exception, context: str) -> None:
        """Fall back from the active variant of `expert` to its base model, or reject `expert` if that is impossible.

        The error is ignored if `predictor` has been replaced, for example after it failed on another camera's thread.
        """
        with self._load_lock:
            if predictor is not self.predictors.get(expert.hash) and not self.adapter_store.has_predictor(predictor):
                return
            variant = self.variant_loader.active_variants.get(expert.hash)
            if variant and (graph := self._blob_cache.read_blob(expert.bundle.graph)):
                self.variant_loader.reject_variant(expert, variant, error)
                self._load_expert(expert, None, graph)
                self._on_change()
            else:
                self._reject_expert(expert, f"{context}: {error}")

    def _save_loaded_experts(self) -> None:
        with self._lock:
            record = StoredExperts(experts=tuple(expert for _, expert in sorted(self._policy.loaded_experts.items())))
        self._state_store.save_record(record)

    def _reject_expert(self, expert: Expert, reason: str) -> None:
        self._decision_log.log_decision(
            f"rejected the {format_domain(expert.domain)} expert {expert.hash[:8]}: {reason}"
        )
        with self._lock:
            self._policy.rejected_experts[expert.hash] = to_single_line(reason)
        self._on_change()

    def load_cached_models(self) -> None:
        if (manifest := self._policy.manifest) and (graph := self._blob_cache.read_blob(manifest.probe)):
            self._load_embedding_model(manifest.probe.sha256, graph)
        for expert in (self._state_store.load_record(StoredExperts) or StoredExperts(experts=())).experts:
            if graph := self._blob_cache.read_blob(expert.bundle.graph):
                self._load_expert(expert, None, graph)


def _select_spare_experts(manifest: Manifest, domain: Domain) -> list[Expert]:
    """Return the best experts for `domain` that fit in MAX_SPARE_EXPERTS and MAX_SPARE_BYTES."""
    experts = manifest.rank_experts(domain)[:MAX_SPARE_EXPERTS]
    cumulative_sizes = accumulate(expert.bundle.graph.size for expert in experts)
    return [expert for expert, size in zip(experts, cumulative_sizes, strict=True) if size <= MAX_SPARE_BYTES]
