"""Automatic jobs in a domain that the user trained, on real SQLite and MinIO, with a stub for the trainer.

Every frame has the class "light". The user's frames are blue, and each expert is right on only one color.
"""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from sqlalchemy.orm import sessionmaker

from acclimate import AcclimateError
from acclimate.graphs.importer import embed_spec
from acclimate.inference.embeddings import EmbeddingModel, refine_domain
from acclimate.media.images import encode_jpeg
from cloud_hub.ingest.frame_requests import TrackedCamera
from cloud_hub.labeling.corrections import validate_domain
from cloud_hub.retraining import jobs
from cloud_hub.retraining.planner import RetrainingPlanner
from cloud_hub.retraining.pool_stats import compute_domain_stats
from cloud_hub.retraining.service import RetrainingService
from cloud_hub.settings import HubSettings
from cloud_hub.storage.database import open_engine
from cloud_hub.storage.frame_pool import FrameBatch, FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import MODELS
from cloud_hub.storage.tables import AttemptRow, FrameRow, GroupRow
from edge_agent.shift.detector import ReferenceEmbedding, ShiftDetector
from schemas.api import TrainingExample, UploadBatch
from schemas.manifest import Accuracy
from schemas.messages import CameraReport, RetrainingQueues
from schemas.model_options import TrainingConfig
from tests.harness.inline_worker import InlineWorker
from tests.harness.tiny_models import ANNOTATION, DAY, NIGHT, SPEC, build_embedding_model, build_graph

BLUE = 200, 100, 60
BRIGHT_BLUE = 215, 200, 150
RED = 60, 100, 200
DRY_DAY = "day", "dry"
UNNAMED_DAY = "day", "unnamed"
SETTINGS = HubSettings()


def make_image(color, seed):
    return (color + np.random.default_rng(seed).integers(-40, 40, (32, 32, 3))).astype(np.uint8)


def build_expert(color):
    light_weights = (np.array(color[::-1]) - np.mean([BLUE, RED], 0)) / 10
    return embed_spec(build_graph(np.column_stack([np.zeros(3), light_weights]), 32, 32, "Softmax"), SPEC)


@pytest.fixture
def hub(object_store, tmp_path, monkeypatch):
    """A group whose day expert came from the user's blue frames. Retraining produces the expert for red ones."""
    session_factory = sessionmaker(open_engine(tmp_path / "records"), expire_on_commit=False)
    pool = FramePool(SETTINGS.pool, session_factory, object_store)
    registry = ModelRegistry(session_factory, object_store)
    embedding_model = object_store.put_object(MODELS, build_embedding_model())
    registry.save_group(GroupRow(name="g", dimensions=("time",), embedding_model=embedding_model))
    for held_out, seeds in (False, range(24)), (True, range(24, 48)):
        examples = [TrainingExample(jpeg=encode_jpeg(make_image(BLUE, seed)), annotation=ANNOTATION) for seed in seeds]
        pool.add_upload(registry.groups["g"], "upload", UploadBatch(examples=examples, held_out=held_out))
    pool.update_frames((row.id for row in pool.list_frames()), domain=DAY, assigned_domain=DAY)
    worker = InlineWorker()
    service = RetrainingService(SETTINGS, pool, registry, object_store, worker, worker)
    graph_hash = object_store.put_object(MODELS, build_expert(BLUE)).sha256
    service.train_expert("g", DAY, SPEC, 0, jobs.InitialModel(TrainingConfig(), SPEC, None, graph_hash), True)
    monkeypatch.setattr(jobs, "_tune_graph", lambda *_: build_expert(RED))
    planner = RetrainingPlanner(SETTINGS, pool, registry, service, None)
    return SimpleNamespace(pool=pool, registry=registry, service=service, planner=planner)


def report_camera(hub, domain, score, now_s):
    accuracy = Accuracy(metric="accuracy", score=score, frames=24, source="teacher")
    camera = TrackedCamera("cam", "g", CameraReport(camera="main", domain=domain, accuracy=accuracy), now_s, math.inf)
    hub.planner.update_schedulers(["g"], [camera], now_s)


def add_device_batches(hub, color, seeds, domain=DAY):
    for seed in seeds:
        jpegs = (encode_jpeg(make_image(color, [seed, index])) for index in range(12))
        images = dict(enumerate(hub.pool.validate_image(hub.registry.groups["g"], jpeg) for jpeg in jpegs))
        hub.pool.add_batch(FrameBatch(f"batch{seed}", "g", "cam", images), domain, domain, "labeler")
    for row in hub.pool.list_frames(FrameRow.source.is_(None)):
        hub.pool.set_annotation(row, ANNOTATION.model_copy(update={"source": "teacher"}))


@pytest.mark.parametrize("score", [0, 1], ids=["drift", "no drift"])
def test_frames_unlike_the_users_get_domain_and_expert_of_their_own(hub, score):
    user_expert = hub.registry.get_current_experts("g")[DAY].expert
    add_device_batches(hub, RED, range(100, 103))
    add_device_batches(hub, RED, range(103, 108), DRY_DAY)
    add_device_batches(hub, BLUE, [108])
    add_device_batches(hub, BRIGHT_BLUE, [109])
    report_camera(hub, DAY, score, 0)
    assert hub.planner.run_next_job(())

    experts = hub.registry.get_current_experts("g")
    assert experts[DAY].expert == user_expert and experts[UNNAMED_DAY].expert.validation.score == 1
    assert hub.pool.count_frames_by_domain("g") == {DAY: (72, 72), UNNAMED_DAY: (96, 96)}
    assert validate_domain(SETTINGS.dimensions, ("Day", "Unnamed")) == UNNAMED_DAY
    with pytest.raises(AcclimateError, match="invalid time 'unnamed'"):
        validate_domain(SETTINGS.dimensions, ("unnamed", "unnamed"))

    taxonomy = hub.registry.groups["g"].taxonomy
    red, blue = (EmbeddingModel(build_embedding_model())(make_image(color, 0)) for color in (RED, BLUE))
    assignments = [refine_domain(taxonomy, *entry) for entry in ((red, DRY_DAY), (red, ()), (red, NIGHT), (blue, DAY))]
    assert assignments == [UNNAMED_DAY, UNNAMED_DAY, NIGHT, DAY]

    detector = ShiftDetector(taxonomy, [ReferenceEmbedding(domain=DAY, embedding=red.tolist(), ttl_s=900)])
    detector.process_embedding(red, 0)
    assert detector.domain == UNNAMED_DAY
    for frame_index in range(1, 6):
        detector.process_embedding(blue, frame_index / 10)
    assert detector.domain == DAY

    report_camera(hub, UNNAMED_DAY, 1, 200)
    assert hub.planner.schedulers["g"].count_required_frames(UNNAMED_DAY) == SETTINGS.training.target_frames - 96
    assert hub.planner.get_queues("g") == RetrainingQueues()


def test_domain_is_not_split_for_drift_on_frames_like_the_users(hub):
    add_device_batches(hub, BLUE, range(100, 108))
    report_camera(hub, DAY, 0, 0)
    assert hub.planner.run_next_job(())
    assert [(attempt.domain, attempt.outcome) for attempt in hub.registry.list_attempts("g")][1:] == [(DAY, "rejected")]
    assert set(hub.pool.count_frames_by_domain("g")) == {DAY}


@pytest.mark.parametrize(("color", "is_curated", "expected"), [(BLUE, False, 0.5), (RED, False, 1), (BLUE, True, 1)])
def test_automatic_job_has_half_strength_unless_classifier_is_mostly_wrong(
    hub, monkeypatch, color, is_curated, expected
):
    strengths = []
    monkeypatch.setattr(jobs, "_tune_graph", lambda graph, _, strength: strengths.append(strength) or graph)
    add_device_batches(hub, color, range(100, 104))
    hub.service.train_expert("g", DAY, SPEC, 1, is_curated=is_curated)
    assert strengths == [expected]


def test_job_without_frames_in_another_branch_does_not_make_user_frames_new_to_root(hub):
    counts = {"frame_count": 0, "branch_count": 0, "newest_frame_id": 0}
    attempt = AttemptRow(group="g", domain=NIGHT, outcome="undecided", detail="", end_timestamp_s=0, **counts)
    hub.registry.record_result(attempt)
    add_device_batches(hub, RED, [100])
    assert compute_domain_stats(hub.pool, hub.registry, "g", 48)[()].new_count == 12
