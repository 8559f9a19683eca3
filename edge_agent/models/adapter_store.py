"""Stores the adapters trained on this device, each merged into a loaded copy of its expert."""

import threading
from collections.abc import Collection

import numpy as np

from acclimate.inference.embeddings import EmbeddingRegion
from acclimate.inference.predictor import Predictor
from acclimate.utils import filesystem
from edge_agent.models.variant_loader import VariantLoader
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.state_store import StateStore
from schemas.base import Model, StoredModel
from schemas.domain import Domain, list_ancestors
from schemas.manifest import Blob, Expert

MAX_ADAPTERS = 4


class Adapter(Model):
    """An adapter serves only the frames of `domain` that are in `region`, which its tuning frames define.

    A domain can contain other conditions, such as daylight beside a dusk that the labeler also calls "day". An adapter
    of format 0.1.0 has no region.
    """

    expert: Expert
    domain: Domain
    patch: Blob
    region: EmbeddingRegion | None = None

    def can_serve(self, embedding: np.ndarray | None) -> bool:
        return not self.region or (embedding is not None and self.region.contains_embedding(embedding))


class StoredAdapters(StoredModel):
    file_name = "tuned.json"

    adapters: tuple[Adapter, ...]


class AdapterStore:
    """Each adapter belongs to one expert and domain, and is removed when that expert is evicted."""

    def __init__(self, state_store: StateStore, blob_cache: BlobCache, variant_loader: VariantLoader) -> None:
        self._state_store = state_store
        self._blob_cache = blob_cache
        self._variant_loader = variant_loader
        # The key is (expert hash, domain). The dict is replaced and never mutated, so reads need no lock.
        self._entries: dict[tuple[str, Domain], tuple[Adapter, Predictor]] = {}
        self._lock = threading.Lock()
        for adapter in (state_store.load_record(StoredAdapters) or StoredAdapters(adapters=())).adapters:
            if patch := blob_cache.read_blob(adapter.patch):
                self._load_adapter(adapter, patch)

    def find_adapter(
        self, expert_hash: str, domain: Domain, embedding: np.ndarray | None = None
    ) -> tuple[Adapter, Predictor] | None:
        """Return the expert's adapter for `embedding` in `domain`, or in its nearest ancestor that has one."""
        entries = (self._entries.get((expert_hash, ancestor)) for ancestor in list_ancestors(domain))
        return next((entry for entry in entries if entry and entry[0].can_serve(embedding)), None)

    def has_predictor(self, predictor: Predictor) -> bool:
        return any(predictor is adapter_predictor for _, adapter_predictor in self._entries.values())

    def collect_patch_hashes(self) -> set[str]:
        return {adapter.patch.sha256 for adapter, _ in self._entries.values()}

    def add_adapter(self, expert: Expert, domain: Domain, patch: bytes, region: EmbeddingRegion | None = None) -> None:
        adapter = Adapter(expert=expert, domain=domain, patch=filesystem.describe_blob(patch), region=region)
        with self._lock:
            self._load_adapter(adapter, patch)
            self._blob_cache.write_blob(adapter.patch, patch)
            self._save_adapters()

    def reload_adapters(self, expert_hash: str) -> None:
        """Merge the expert's adapters again, after its active variant has changed."""
        with self._lock:
            for adapter, _ in self._entries.values():
                if adapter.expert.hash == expert_hash and (patch := self._blob_cache.read_blob(adapter.patch)):
                    self._load_adapter(adapter, patch)

    def retain_adapters(self, expert_hashes: Collection[str]) -> None:
        """Remove the adapters of every expert that is not in `expert_hashes`."""
        with self._lock:
            if any(expert_hash not in expert_hashes for expert_hash, _ in self._entries):
                self._entries = {key: entry for key, entry in self._entries.items() if key[0] in expert_hashes}
                self._save_adapters()

    def _load_adapter(self, adapter: Adapter, patch: bytes) -> None:
        if graph := self._blob_cache.read_blob(adapter.expert.bundle.graph):
            predictor = self._variant_loader.load_with_adapter(adapter.expert, graph, patch)
            new_key = adapter.expert.hash, adapter.domain
            other_entries = [(key, entry) for key, entry in self._entries.items() if key != new_key]
            self._entries = dict([*other_entries, (new_key, (adapter, predictor))][-MAX_ADAPTERS:])

    def _save_adapters(self) -> None:
        self._state_store.save_record(StoredAdapters(adapters=tuple(adapter for adapter, _ in self._entries.values())))
