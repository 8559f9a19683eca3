"""Loads a stored expert for inference."""

from acclimate.inference.predictor import Predictor
from cloud_hub.storage.object_store import MODELS, ObjectStore
from schemas.manifest import ModelBundle


def load_predictor(object_store: ObjectStore, bundle: ModelBundle) -> Predictor:
    return Predictor(object_store.get_object(MODELS, bundle.graph.sha256), bundle.spec)
