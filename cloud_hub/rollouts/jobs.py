"""Jobs for the scoring worker. A pushed model is first loaded there, so that a crash does not affect the hub."""

from cloud_hub.storage.object_store import MODELS, ObjectStore
from schemas.manifest import ModelBundle, ModelSpec
from schemas.model_options import ModelOptions


def import_pushed_model(
    object_store: ObjectStore, model_bytes: bytes, options: ModelOptions, group_spec: ModelSpec | None
) -> ModelBundle:
    """Check that `model_bytes` runs and matches `group_spec`, and store the imported graph."""
    from acclimate.graphs.importer import import_model

    model = import_model(model_bytes, options, group_spec)
    return ModelBundle(graph=object_store.put_object(MODELS, model.graph), spec=model.spec)


def warm_up() -> None:
    import acclimate.graphs.importer  # noqa: F401
