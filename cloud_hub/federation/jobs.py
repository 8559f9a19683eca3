"""The functions that the hub's worker runs for federated adapters."""

from acclimate.learners.base import unpack_floats
from cloud_hub.storage.object_store import MODELS, ObjectStore
from schemas.federation import Layer
from schemas.manifest import ModelBundle


def list_adapter_layers(object_store: ObjectStore, bundle: ModelBundle) -> list[Layer]:
    from acclimate.training.onnx_tail import GraphTail

    tail = GraphTail(object_store.get_object(MODELS, bundle.graph.sha256), bundle.spec)
    return [Layer(shape=layer.weight.shape, bias=layer.bias is not None) for layer in tail.dense_layers]


def merge_adapter(object_store: ObjectStore, bundle: ModelBundle, packed_delta: bytes) -> bytes:
    """Return the ONNX graph of `bundle` with `packed_delta` added to its adapter layers."""
    from acclimate.training.onnx_tail import GraphTail

    tail = GraphTail(object_store.get_object(MODELS, bundle.graph.sha256), bundle.spec)
    tail.set_weight_change(unpack_floats(packed_delta))
    return tail.export_graph()
