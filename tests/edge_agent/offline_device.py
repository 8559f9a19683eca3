"""A real engine and cache with tiny models and no hub. Tests supply the manifests and the blobs."""

from types import SimpleNamespace

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from acclimate.errors import AcclimateError
from acclimate.inference.weight_deltas import apply_delta, create_delta
from acclimate.runtimes.backend import Backend
from acclimate.transport import crypto
from acclimate.utils.filesystem import describe_blob
from edge_agent.pipeline.engine import InferenceEngine
from edge_agent.settings import AgentSettings
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.state_store import StateStore
from schemas.manifest import Expert, GraphPartition, Manifest, ModelBundle, ModelVariant, WeightDelta
from schemas.messages import DesiredState
from tests.harness import tiny_models

SIGNING_KEY = Ed25519PrivateKey.generate()


class FakeAccelerator(Backend):
    """Runs variants on the CPU. Each variant's runtime calls `on_inference` first, which a test can make raise."""

    accelerator = "npu"
    requires_compilation = True

    def __init__(self):
        super().__init__(1)
        self.built_paths = []
        self.on_inference = lambda: None

    def is_built(self, graph_path):
        return graph_path in self.built_paths

    def build_variant(self, graph_path):
        self.built_paths.append(graph_path)

    def load_variant(self, variant, graph_path):
        cpu_runtime = self.load_onnx(graph_path.read_bytes())

        def run_graph(image):
            self.on_inference()
            return cpu_runtime(image)

        run_graph.name = "npu"
        run_graph.has_dynamic_shape = False
        return run_graph


def raise_inference_error(*_):
    raise AcclimateError("the runtime failed")


class OfflineDevice:
    """`contents` has the data of every blob that the `make_` methods have created."""

    def __init__(self, directory, backend=None, tls_context=None, **settings):
        self.contents = {}
        self.backend = backend or Backend(1)
        self.settings = AgentSettings(threads=1, **settings)
        self.state_store = StateStore(directory)
        self.blob_cache = BlobCache(directory / "cache", tls_context)
        self.embedding_model_blob = self.make_blob(tiny_models.build_embedding_model())
        self._serial = 0
        self.restart_engine()

    def restart_engine(self):
        credentials = SimpleNamespace(name="cam", signing_keys=[SIGNING_KEY.public_key().public_bytes_raw()])
        identity = SimpleNamespace(credentials=credentials)
        self.engine = InferenceEngine(
            self.settings, identity, "boot", self.state_store, self.blob_cache, self.backend, lambda: None
        )
        self.manager = self.engine.model_manager

    def make_blob(self, data):
        blob = describe_blob(data)
        self.contents[blob] = data
        return blob

    def make_expert(self, *domain, seed=0, graph=None, deltas=()):
        graph_blob = self.make_blob(graph or tiny_models.build_expert_graph(seed))
        return Expert(domain=domain, bundle=ModelBundle(graph=graph_blob, spec=tiny_models.SPEC, deltas=deltas))

    def make_patch(self, expert):
        """Return a patch that changes the weights of `expert`, which must have the seed 0."""
        base_graph = self.contents[expert.bundle.graph]
        weights = np.random.default_rng(0).random((3, 2)).astype("f4")
        new_graph = base_graph.replace(weights.tobytes(), (weights + 0.5).tobytes())
        return create_delta(base_graph, new_graph, [(base_graph.index(weights.tobytes()), 3, 2)])

    def make_successor(self, expert):
        """Return an expert for the same domain that can be rebuilt from `expert` and a delta."""
        patch = self.make_patch(expert)
        delta = WeightDelta(base=expert.bundle.graph, patch=self.make_blob(patch))
        graph = apply_delta(self.contents[expert.bundle.graph], patch)
        return self.make_expert(*expert.domain, graph=graph, deltas=(delta,))

    def make_variant(self, expert):
        graph = self.contents[expert.bundle.graph] + b"\x32\x01x"  # A doc_string field changes the hash.
        partition = GraphPartition(front=self.make_blob(graph))
        return ModelVariant(accelerator="npu", detail="fake", whole=partition)

    def set_manifest(self, *experts, **fields):
        self._serial += 1
        manifest = Manifest(
            device="cam", serial=self._serial, probe=self.embedding_model_blob, experts=experts, **fields
        )
        self.engine.apply_desired_state(DesiredState(manifest=crypto.sign_manifest(manifest, SIGNING_KEY)))

    def apply_plan(self):
        self.manager.apply_plan(plan := self.manager.build_plan())
        return plan

    def load_models(self):
        """Apply plans, and supply their blobs from `contents`, until nothing remains to be done."""
        while (plan := self.apply_plan()).required_blobs or plan.unbuilt_variants:
            for required_blob in plan.required_blobs[:1]:
                data = self.contents[required_blob.blob]
                self.blob_cache.write_blob(required_blob.blob, data)
                required_blob.on_available(data)

    def is_cached(self, blob):
        return self.blob_cache.get_path(blob).exists()

    def process_frame(self, camera="main"):
        """Return the prediction for one frame, or None if no expert is usable."""
        processed_frame = self.engine.process_frame(camera, tiny_models.make_image(tiny_models.DAY, 0), 0)
        return processed_frame and processed_frame[0]
