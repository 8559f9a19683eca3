"""Uploads for initial training, on real SQLite and MinIO, with stubs for the labeler and the training job."""

from types import SimpleNamespace

import pytest
from sqlalchemy.orm import sessionmaker

from acclimate import AcclimateError
from cloud_hub.retraining.initial_training import InitialTrainingService
from cloud_hub.retraining.jobs import InitialModel
from cloud_hub.retraining.service import TrainingOutcome
from cloud_hub.settings import HubSettings
from cloud_hub.storage.database import open_engine
from cloud_hub.storage.frame_pool import FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.tables import ExpertRow
from schemas.api import TrainingExample, TrainingRequest, UploadBatch
from schemas.model_options import TrainingConfig
from schemas.rollouts import Rollout
from tests.harness.support import SPEC, make_annotation, make_expert
from tests.harness.tiny_models import DAY, build_embedding_model, make_jpeg

REQUEST = TrainingRequest(task=SPEC.task, classes=SPEC.classes)
TRAINED_EXPERT = make_expert(*DAY)


@pytest.fixture
def service(object_store, tmp_path):
    settings = HubSettings()
    session_factory = sessionmaker(open_engine(tmp_path / "records"), expire_on_commit=False)
    labeling = SimpleNamespace(
        build_embedding_model=build_embedding_model,
        labeler_name="stub",
        is_infrared=lambda *_: False,
        classify_domain=lambda *_, depth: DAY,
    )
    retraining = SimpleNamespace(train_expert=lambda *_, is_curated: TrainingOutcome("published", "", TRAINED_EXPERT))
    pool = FramePool(settings.pool, session_factory, object_store)
    registry = ModelRegistry(session_factory, object_store)
    return InitialTrainingService(settings, pool, registry, object_store, labeling, retraining, None)


def add_frames(service, upload_id, seeds):
    annotation = make_annotation((SPEC.classes[0], (2, 2, 20, 20)))
    examples = [TrainingExample(jpeg=make_jpeg(DAY, seed), annotation=annotation) for seed in seeds]
    service.add_batch("g", upload_id, UploadBatch(examples=examples, held_out=False))


def push_first_expert(service):
    """Make the changes that the push route makes."""
    service.initialize_group("g")
    rollout = Rollout(group="g", expert=make_expert(), pushed=True, stage="done", detail="pushed", started=0)
    service.registry.record_result(None, ExpertRow(rollout=rollout, is_curated=True, has_user_labels=True))


def train_upload(service, upload_id):
    service.submit_upload("g", upload_id)
    assert service.train_next_upload() and not service.train_next_upload()
    return service.get_progress("g", upload_id)


def test_push_during_first_upload_retains_uploaded_frames(service):
    upload_id = service.begin_upload("g", REQUEST)
    add_frames(service, upload_id, range(4))
    push_first_expert(service)
    add_frames(service, upload_id, range(4, 8))
    assert train_upload(service, upload_id).experts == (TRAINED_EXPERT,)
    assert service.pool.count_frames_by_domain("g") == {DAY: (8, 8)}


@pytest.mark.parametrize("changes", [{"task": "classify"}, {"classes": (*SPEC.classes, "tram")}, {"weights": b"onnx"}])
def test_training_fails_if_push_during_upload_created_incompatible_group(service, changes):
    user_spec = SPEC.model_copy(update={"classes": (*SPEC.classes, "tram")})
    service.retraining.import_user_model = lambda *_: InitialModel(TrainingConfig(), user_spec)
    upload_id = service.begin_upload("g", REQUEST.model_copy(update=changes))
    push_first_expert(service)
    add_frames(service, upload_id, range(8))
    assert "does not match the group g" in train_upload(service, upload_id).error


@pytest.mark.parametrize("reset_group", [push_first_expert, lambda service: service.begin_upload("g", REQUEST)])
def test_frames_of_failed_first_training_are_discarded(service, reset_group):
    service.retraining.train_expert = lambda *_, is_curated: TrainingOutcome("failed", "out of memory")
    upload_id = service.begin_upload("g", REQUEST)
    add_frames(service, upload_id, range(8))
    assert train_upload(service, upload_id).error == "out of memory"
    reset_group(service)
    assert not service.pool.list_frames() and not service.registry.groups["g"].taxonomy.nodes


def test_upload_submitted_while_another_begins_retains_its_frames(service):
    upload_id = service.begin_upload("g", REQUEST)
    add_frames(service, upload_id, range(8))

    def submit_and_build_model():
        service.submit_upload("g", upload_id)
        return build_embedding_model()

    service.labeling.build_embedding_model = submit_and_build_model
    with pytest.raises(AcclimateError, match="already being trained"):
        service.begin_upload("g", REQUEST)
    assert service.has_pending_upload and service.pool.count_frames() == 8
