"""Fitting, storing and refitting a teacher, with the real backbone on small images, SQLite and MinIO."""

from types import SimpleNamespace

import pytest
from sqlalchemy.orm import sessionmaker

from acclimate import AcclimateError
from acclimate.media.images import encode_jpeg
from acclimate.tasks import detect
from acclimate.training.loop import train_expert
from cloud_hub.labeling.fitted.backbone import Backbone
from cloud_hub.labeling.service import MAX_LABEL_ATTEMPTS, LabelingService
from cloud_hub.retraining.service import RetrainingService
from cloud_hub.retraining.teacher_fitting import TeacherFittingService
from cloud_hub.settings import HubSettings
from cloud_hub.storage.database import open_engine
from cloud_hub.storage.frame_pool import FrameBatch, FramePool
from cloud_hub.storage.model_registry import ModelRegistry, list_referenced_objects
from cloud_hub.storage.object_store import CHECKPOINTS, MODELS
from cloud_hub.storage.tables import ExpertRow, FrameRow, GroupRow
from deploy.output.formatting import format_teacher
from schemas.api import TrainingExample, UploadBatch
from schemas.manifest import Expert, ModelBundle
from schemas.rollouts import Rollout
from tests.harness import tiny_models
from tests.harness.inline_worker import InlineWorker
from tests.harness.support import SPEC, make_annotation, make_box_image

DAY = ("day",)
NIGHT = ("night",)


def make_labeled_jpeg(seed):
    image, box = make_box_image(seed)
    return encode_jpeg(image), make_annotation(("car", box))


@pytest.fixture(scope="module")
def expert_graph():
    return train_expert(SPEC, detect.DEFAULT_BACKBONE, [(1, list(map(make_labeled_jpeg, range(20))))], 30).graph


@pytest.fixture
def hub(object_store, expert_graph, tmp_path, monkeypatch):
    """A group with a pushed expert and no frames. The pretrained teacher knows none of its classes."""
    monkeypatch.setattr("cloud_hub.retraining.teacher_fitting.CHECK_INTERVAL_S", 0)
    monkeypatch.setattr("cloud_hub.labeling.fitted.plan.MIN_STEPS", 40)
    settings = HubSettings(teacher={"side": 112}, training={"min_frames": 12, "target_frames": 20})
    session_factory = sessionmaker(open_engine(tmp_path / "records"), expire_on_commit=False)
    pool = FramePool(settings.pool, session_factory, object_store)
    registry = ModelRegistry(session_factory, object_store)
    embedding_model = object_store.put_object(MODELS, tiny_models.build_embedding_model())
    registry.save_group(GroupRow(name="g", dimensions=("time",), embedding_model=embedding_model))
    expert = Expert(domain=(), bundle=ModelBundle(graph=object_store.put_object(MODELS, expert_graph), spec=SPEC))
    rollout = Rollout(group="g", expert=expert, pushed=True, stage="done", detail="test", started=0)
    registry.record_result(None, ExpertRow(rollout=rollout, is_curated=True, has_user_labels=True))
    worker = InlineWorker()
    labeling = LabelingService(settings, pool, registry, object_store, worker)
    labeling.pretrained_classes = {"g": ()}
    retraining = RetrainingService(settings, pool, registry, object_store, worker, worker)
    fitting_service = TeacherFittingService(settings, pool, registry, object_store, labeling, retraining, worker)

    def upload_frames(seeds, held_out=False):
        examples = [TrainingExample(jpeg=jpeg, annotation=labels) for jpeg, labels in map(make_labeled_jpeg, seeds)]
        pool.add_upload(registry.groups["g"], "upload", UploadBatch(examples=examples, held_out=held_out))
        pool.update_frames([row.id for row in pool.list_frames(FrameRow.domain.is_(None))], domain=DAY)

    def send_batch(seeds, domain):
        images = [pool.validate_image(registry.groups["g"], make_labeled_jpeg(seed)[0]) for seed in seeds]
        pool.add_batch(FrameBatch(f"batch{seeds[0]}", "g", "cam", dict(enumerate(images))), domain, domain, "labeler")

    def fit_teacher():
        fitting_service.update_plans()
        while fitting_service.advance_next_fit():
            labeling.load_teachers()
        return registry.groups["g"].teacher

    return SimpleNamespace(**locals())


def test_teacher_is_fitted_labels_frames_and_is_refitted_from_cached_features(hub, monkeypatch):
    hub.upload_frames(range(16))
    hub.upload_frames(range(16, 28), held_out=True)
    hub.send_batch([100, 101], NIGHT)
    assert hub.fitting_service.list_waiting_groups() == ["g"]
    teacher = hub.fit_teacher()
    assert (teacher.version, teacher.frames, teacher.known_classes) == (1, 16, ("car",))
    assert (teacher.validation.source, teacher.validation.frames) == ("user", 12) and teacher.classes["car"].score > 0.9
    assert "    person: not on the held-out frames, not labeled" in format_teacher(teacher)
    with hub.session_factory() as session:
        assert (CHECKPOINTS, teacher.checkpoint) in list_referenced_objects(session)

    assert not hub.fitting_service.list_waiting_groups()
    (device, labels), *_ = hub.labeling.label_next_frames(())
    assert (device, labels.annotation.source) == ("cam", "fitted teacher 1")
    assert labels.annotation.output.boxes[0] == pytest.approx(make_box_image(100)[1], abs=8)
    assert hub.fit_teacher() == teacher and not hub.labeling.relabel_next_frames()

    view_counts = []
    extract_features = Backbone.extract_features
    monkeypatch.setattr(
        Backbone,
        "extract_features",
        lambda self, images: view_counts.append(len(images)) or extract_features(self, images),
    )
    hub.upload_frames([28])
    assert (hub.fit_teacher().version, sum(view_counts)) == (2, 3)
    assert hub.labeling.relabel_next_frames()
    assert hub.pool.count_frames(FrameRow.source == "fitted teacher 2") == 1

    hub.settings.teacher.detect = "configured.onnx"
    assert not hub.fitting_service.list_groups() and not hub.labeling.find_fitted_teacher("g")


def test_frame_that_cannot_be_relabeled_keeps_its_labels_and_does_not_block_others(hub, monkeypatch):
    hub.send_batch(range(100, 103), NIGHT)
    for row in hub.pool.list_frames(FrameRow.group == "g"):
        hub.pool.set_annotation(row, make_annotation().model_copy(update={"source": "old teacher"}))

    def run_teacher(_, jpegs, *__):
        if make_labeled_jpeg(100)[0] in jpegs:
            raise AcclimateError("the worker died")
        return [make_annotation().model_copy(update={"source": "new teacher"})] * len(jpegs)

    monkeypatch.setattr(hub.labeling, "find_fitted_teacher", lambda _: SimpleNamespace(name="new teacher"))
    monkeypatch.setattr(hub.labeling, "run_teacher", run_teacher)
    for _ in range(MAX_LABEL_ATTEMPTS):
        with pytest.raises(AcclimateError, match="the worker died"):
            hub.labeling.relabel_next_frames()
    while hub.labeling.relabel_next_frames():
        pass
    sources = [row.source for row in hub.pool.list_frames(FrameRow.group == "g")]
    assert sources == ["old teacher", "new teacher", "new teacher"]


def test_failed_fit_is_reported_and_leaves_labeling_to_pretrained_teacher(hub, tmp_path):
    hub.settings.teacher.backbone = str(tmp_path)
    hub.upload_frames(range(12))
    assert hub.fit_teacher() is None
    assert "cannot load the teacher backbone" in hub.fitting_service.get_progress("g").error
    hub.fitting_service.update_plans()
    assert not hub.fitting_service.list_waiting_groups() and not hub.fitting_service.advance_next_fit()


def test_teacher_of_pushed_model_imitates_it_on_first_domain_and_is_used_only_if_more_robust(hub):
    hub.send_batch(range(8), DAY)
    hub.send_batch(range(100, 120), NIGHT)
    assert hub.fit_teacher() is None and hub.fitting_service.list_protected_domains() == {("g", DAY)}
    hub.send_batch(range(8, 20), DAY)
    teacher = hub.fit_teacher()
    assert (teacher.domain, teacher.validation.source) == (DAY, "the expert")
    is_more_robust = teacher.validation.score > teacher.expert_validation.score
    assert bool(hub.labeling.find_fitted_teacher("g")) == is_more_robust
    assert hub.fit_teacher() == teacher and not hub.fitting_service.list_protected_domains()
    assert [(attempt.domain, attempt.outcome) for attempt in hub.registry.list_attempts("g")] == [
        (DAY, "kept")
    ] * is_more_robust
