"""The frame pool, the model registry and the retraining services that use them, on real SQLite and MinIO."""

import time
from collections import Counter
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from minio.versioningconfig import VersioningConfig
from sqlalchemy.orm import sessionmaker

from acclimate import AcclimateError
from acclimate.inference.embeddings import EMBEDDING_SIZE
from acclimate.media.images import encode_jpeg
from cloud_hub.retraining.evaluation import ExpertEvaluator
from cloud_hub.retraining.jobs import InitialModel
from cloud_hub.retraining.planner import RetrainingPlanner
from cloud_hub.retraining.pool_stats import compute_domain_stats
from cloud_hub.retraining.sampling import (
    DEVICE_CAP_THRESHOLD,
    build_strata,
    select_balanced_frames,
    select_gate_frames,
)
from cloud_hub.retraining.scheduler import select_next_job
from cloud_hub.retraining.service import RetrainingService
from cloud_hub.settings import HubSettings, PoolSettings, TrainingSettings
from cloud_hub.storage.database import open_engine
from cloud_hub.storage.frame_pool import FrameBatch, FramePool, build_subtree_filter
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import MODELS, get_frames_directory
from cloud_hub.storage.tables import AttemptRow, ExpertRow, FrameRow, GroupRow
from cloud_hub.storage.taxonomy import fit_taxonomy
from schemas.api import TrainingExample, UploadBatch
from schemas.manifest import Expert, ModelBundle
from schemas.model_options import TrainingConfig
from schemas.rollouts import Rollout
from tests.harness.inline_worker import InlineWorker
from tests.harness.support import SPEC, make_annotation

DAY = ("day",)
NIGHT = ("night",)
MIN_FRAMES = 8
BOX = (40, 30, 90, 70)
UNTRAINED_MODEL = InitialModel(TrainingConfig(), SPEC)
seeds = count()


def make_jpeg():
    """Return a JPEG of random noise, with a white rectangle at BOX that represents a car."""
    image = np.random.default_rng(next(seeds)).integers(0, 90, (96, 128, 3), np.uint8)
    image[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    return encode_jpeg(image)


@pytest.fixture
def hub(object_store, embedding_model_graph, tmp_path):
    session_factory = sessionmaker(open_engine(tmp_path / "records"), expire_on_commit=False)
    pool = FramePool(PoolSettings(max_frames=40), session_factory, object_store)
    registry = ModelRegistry(session_factory, object_store)
    embedding_model = object_store.put_object(MODELS, embedding_model_graph)
    registry.save_group(GroupRow(name="g", dimensions=("time",), embedding_model=embedding_model))
    inline_worker = InlineWorker()
    settings = HubSettings(training=TrainingSettings(min_frames=MIN_FRAMES))
    retraining = RetrainingService(settings, pool, registry, object_store, inline_worker, inline_worker)

    def send_batch(domain, frame_count=8, jpegs=None, device="cam"):
        jpegs = jpegs or [make_jpeg() for _ in range(frame_count)]
        images = dict(enumerate(pool.validate_image(registry.groups["g"], jpeg) for jpeg in jpegs))
        pool.add_batch(FrameBatch(f"batch{next(seeds)}", "g", device, images), domain, domain, "labeler")
        for row in pool.list_frames(FrameRow.source.is_(None)):
            pool.set_annotation(row, make_annotation(("car", BOX), known_classes=("car",), source="teacher"))

    def upload_frames(domain, frame_count, held_out):
        examples = [
            TrainingExample(jpeg=make_jpeg(), annotation=make_annotation(("car", BOX))) for _ in range(frame_count)
        ]
        pool.add_upload(registry.groups["g"], "upload", UploadBatch(examples=examples, held_out=held_out))
        frame_ids = [row.id for row in pool.list_frames(FrameRow.domain.is_(None))]
        pool.update_frames(frame_ids, domain=domain, assigned_domain=domain)

    return SimpleNamespace(
        pool=pool,
        registry=registry,
        retraining=retraining,
        evaluator=ExpertEvaluator(pool, registry, object_store, inline_worker),
        compute_domain_stats=lambda group: compute_domain_stats(pool, registry, group, MIN_FRAMES),
        send_batch=send_batch,
        upload_frames=upload_frames,
    )


def test_full_domain_evicts_oldest_device_frames_and_retains_uploads(hub, object_store):
    hub.upload_frames(NIGHT, 8, False)
    hub.send_batch(DAY)
    hub.send_batch(NIGHT)
    oldest_device_frame = hub.pool.list_frames(build_subtree_filter("g", NIGHT))[8]
    for _ in range(5):
        hub.send_batch(NIGHT)
    assert hub.pool.count_frames_by_domain("g") == {DAY: (8, 8), NIGHT: (48, 48)}
    assert object_store.find_object(get_frames_directory("g"), oldest_device_frame.sha256) is None

    night_frame_ids = [row.id for row in hub.pool.list_frames(build_subtree_filter("g", NIGHT))]
    hub.pool.update_frames(night_frame_ids, received_timestamp_s=time.time() - 31 * 86_400)
    hub.pool.remove_expired_frames()
    assert hub.pool.count_frames_by_domain("g") == {DAY: (8, 8), NIGHT: (8, 8)}


def test_pool_holds_out_entire_batches_and_deduplicates_images(hub):
    duplicate_jpeg = make_jpeg()
    hub.send_batch(NIGHT, jpegs=[duplicate_jpeg, duplicate_jpeg, make_jpeg()])
    for _ in range(9):
        hub.send_batch(NIGHT, jpegs=[duplicate_jpeg, *(make_jpeg() for _ in range(4))])
    rows = hub.pool.list_frames(build_subtree_filter("g", NIGHT))
    assert len(rows) == 38 and len({(row.batch_id, row.held_out) for row in rows}) == 10
    assert sum(row.held_out for row in rows) == 20


def test_flooding_device_evicts_only_its_own_frames_and_gets_equal_weight(hub, monkeypatch):
    monkeypatch.setattr("cloud_hub.storage.frame_pool.MAX_EMBEDDINGS_PER_DEVICE", 8)
    for device in "a", "b", *["flooder"] * 6:
        hub.send_batch(NIGHT, device=device)
    rows = hub.pool.list_frames(build_subtree_filter("g", NIGHT))
    assert Counter(row.device for row in rows) == {"a": 8, "b": 8, "flooder": 24}
    strata = build_strata(hub.pool, "g", NIGHT, SPEC, rows, MIN_FRAMES)
    assert [(stratum.weight, len(stratum.frames)) for stratum in strata] == [
        (pytest.approx(8 / 3), frame_count) for frame_count in (8, 8, 24)
    ]
    assert hub.pool.count_frames_by_assigned_domain("g") == {NIGHT: 24}
    assert len(hub.pool.load_embeddings("g")[NIGHT]) == 24

    hub.pool._settings = PoolSettings(max_gb=(sum(row.size_bytes for row in rows[:16] + rows[-8:]) + 1) / 1e9)
    hub.pool.remove_expired_frames()
    assert hub.pool.list_frames()[0].id == rows[0].id
    assert Counter(row.device for row in hub.pool.list_frames()) == {"a": 8, "b": 8, "flooder": 8}


def test_held_out_set_includes_every_device_regardless_of_batch_timing(hub, monkeypatch):
    monkeypatch.setattr("cloud_hub.storage.frame_pool.MIN_LEAF_FRAMES", 4)
    for _ in range(3):
        hub.send_batch(NIGHT, 2, device="honest")
        hub.send_batch(NIGHT, 8, device="adversarial")
    assert {row.device for row in hub.pool.list_frames(FrameRow.held_out)} == {"honest", "adversarial"}


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(1, 1000))
def test_balanced_selection_caps_flooding_device_at_half_once_others_reach_threshold(honest_counts, flood_count):
    devices = [f"d{index}" for index, frame_count in enumerate(honest_counts) for _ in range(frame_count)]
    devices += ["flooder"] * flood_count
    rows = [SimpleNamespace(domain=NIGHT, device=device) for device in np.random.default_rng(0).permutation(devices)]
    selected_counts = Counter(row.device for row in select_balanced_frames(NIGHT, rows, 300))
    if sum(honest_counts) >= DEVICE_CAP_THRESHOLD:
        assert DEVICE_CAP_THRESHOLD <= selected_counts.total() >= 2 * selected_counts["flooder"]
    else:
        assert selected_counts["flooder"] == min(flood_count, 300 - sum(honest_counts))


def test_taxonomy_retains_node_when_last_frames_of_other_domains_are_erased():
    embeddings_by_domain = {
        domain: np.full((8, EMBEDDING_SIZE), value, "f4") for value, domain in enumerate([DAY, NIGHT], 1)
    }
    old_taxonomy = fit_taxonomy(None, embeddings_by_domain, 1, ("time",), "0" * 64)
    pruned_taxonomy = old_taxonomy.model_copy(update={"nodes": old_taxonomy.nodes[:1]})
    new_taxonomy = fit_taxonomy(pruned_taxonomy, {}, 2, ("time",), "0" * 64)
    assert (new_taxonomy.version, new_taxonomy.nodes) == (2, old_taxonomy.nodes[:1])


def test_delete_object_removes_all_versions_from_versioned_bucket(object_store):
    versioned_store = replace(object_store, bucket="versioned")
    versioned_store.ensure_bucket()
    with versioned_store._open_client() as client:
        client.set_bucket_versioning(bucket_name=versioned_store.bucket, config=VersioningConfig("Enabled"))
        erased_blob, _, retained_blob = (
            versioned_store.put_object(get_frames_directory("g"), data) for data in (b"erased", b"erased", b"kept")
        )
        versioned_store.delete_object(get_frames_directory("g"), erased_blob.sha256)
        versions = client.list_objects(bucket_name=versioned_store.bucket, recursive=True, include_version=True)
        assert [version.object_name for version in versions] == [f"frames/g/{retained_blob.sha256}"]


def test_subtree_filter_excludes_sibling_with_same_name_prefix(hub):
    for domain in ("night", "rainy"), ("nightfall",), NIGHT:
        hub.send_batch(domain, 2)
    assert hub.pool.count_frames(build_subtree_filter("g", NIGHT)) == 4
    assert hub.pool.count_frames(build_subtree_filter("g", ())) == 6


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (b"GIF89a", "not a JPEG"),
        (b"\xff\xd8 cut", "not a readable"),
        (encode_jpeg(np.zeros((999, 999, 3), "u1")), "over the limit"),
    ],
    ids=["gif", "truncated", "oversized"],
)
def test_pool_rejects_invalid_frame(hub, data, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        hub.send_batch(NIGHT, jpegs=[data])


def test_strata_weight_child_domains_equally(hub):
    hub.send_batch(DAY, 36)
    hub.send_batch(NIGHT, 9)
    strata = build_strata(hub.pool, "g", (), SPEC, hub.pool.list_frames(build_subtree_filter("g", ())), MIN_FRAMES)
    assert [(stratum.weight, len(stratum.frames)) for stratum in strata] == [(8, 36), (8, 9)]


def test_teacher_labels_alone_cannot_replace_expert_trained_on_user_labels(hub):
    hub.upload_frames(DAY, 8, False)
    assert hub.retraining.train_expert("g", DAY, SPEC, 1, UNTRAINED_MODEL, is_curated=True).outcome == "published"
    for frame_count in 10, 24:
        hub.send_batch(DAY, frame_count)
    assert hub.retraining.train_expert("g", DAY, SPEC, 40).outcome == "published"
    curated_row, retrained_row = hub.registry.get_history("g")
    assert retrained_row.rollout.stage == "waiting"
    assert hub.registry.select_serving_expert("g", DAY).id == curated_row.id
    hub.upload_frames(DAY, 8, True)
    frames = select_gate_frames(hub.pool, "g", DAY, SPEC)
    assert frames.is_user_labeled and {ground_truth.source for _, ground_truth in frames.user} == {"user"}


def test_registry_selects_expert_that_scores_better_than_nearest(hub):
    dusk = ("dusk",)
    for domain in DAY, NIGHT, dusk:
        for frame_count in 10, 24:
            hub.send_batch(domain, frame_count)
    outcomes = [
        hub.retraining.train_expert("g", domain, SPEC, step_count, UNTRAINED_MODEL).outcome
        for domain, step_count in ((DAY, 1), (NIGHT, 40))
    ]
    assert outcomes == ["published"] * 2
    assert hub.registry.select_serving_expert("g", dusk).expert.domain == DAY
    assert sum(hub.evaluator.evaluate_next_domain("g", hub.compute_domain_stats("g")) for _ in range(9)) == 4
    assert hub.registry.select_serving_expert("g", dusk).expert.domain == NIGHT


def test_observe_mode_schedules_no_job_and_approve_mode_waits_for_approval(hub):
    planner = RetrainingPlanner(
        HubSettings(training={"min_frames": 8}), hub.pool, hub.registry, hub.retraining, hub.evaluator
    )
    hub.send_batch(NIGHT)
    job_by_mode = {}
    for mode in "observe", "approve":
        hub.registry.set_mode("g", mode)
        planner.update_schedulers(["g"], [], 0)
        job_by_mode[mode] = select_next_job(planner.schedulers, ())
    assert job_by_mode["observe"] is None and job_by_mode["approve"][1].domain == NIGHT
    assert not select_next_job(planner.schedulers, {("g", NIGHT)})
    hub.retraining.train_expert("g", NIGHT, SPEC, 1, UNTRAINED_MODEL)
    assert [row.rollout.stage for row in hub.registry.get_history("g")] == ["waiting"]
    assert not hub.registry.get_current_experts("g")


def test_retire_old_experts_retains_pinned_expert_and_rolled_back_rows(hub, object_store):
    def add_expert(stage, index):
        graph = object_store.put_object(MODELS, f"{stage}{index}".encode())
        expert = Expert(domain=DAY, bundle=ModelBundle(graph=graph, spec=SPEC))
        rollout = Rollout(group="g", expert=expert, stage=stage, detail="test", started=0)
        hub.registry.record_result(None, ExpertRow(rollout=rollout, is_curated=True, has_user_labels=True))
        return expert.hash

    deployed_hashes, banned_hashes = (
        [add_expert(stage, index) for index in range(5)] for stage in ("done", "rolled-back")
    )
    hub.registry.retire_old_experts({deployed_hashes[0]})
    stored_flags = [bool(object_store.find_object(MODELS, sha256)) for sha256 in deployed_hashes + banned_hashes]
    assert stored_flags == [1, 0, 1, 1, 1, 0, 0, 1, 1, 1]
    remaining_hashes = [row.expert.hash for row in hub.registry.get_history("g")]
    assert remaining_hashes == [deployed_hashes[0], *deployed_hashes[2:], *banned_hashes]


def test_repeatedly_failing_job_is_suspended_until_new_frames_arrive(hub):
    def raise_out_of_memory(*_):
        raise AcclimateError("out of memory")

    hub.send_batch(NIGHT)
    hub.retraining._worker.run_cancelable = raise_out_of_memory
    new_frame_counts = [
        hub.retraining.train_expert("g", NIGHT, SPEC, 1, UNTRAINED_MODEL)
        and hub.compute_domain_stats("g")[NIGHT].new_count
        for _ in range(3)
    ]
    assert new_frame_counts == [8, 8, 0]


def test_cooldown_starts_at_one_minute_and_grows_with_each_unsuccessful_attempt(hub):
    def is_in_cooldown_after_attempt(age_s):
        fields = {"frame_count": 8, "branch_count": 0, "newest_frame_id": 8, "outcome": "rejected", "detail": "worse"}
        hub.registry.record_result(AttemptRow(group="g", domain=DAY, end_timestamp_s=time.time() - age_s, **fields))
        return hub.compute_domain_stats("g")[DAY].is_in_cooldown

    hub.send_batch(DAY)
    assert [is_in_cooldown_after_attempt(age_s) for age_s in (70, 70, 1000, 1000)] == [False, True, False, True]


def test_new_domain_replays_and_is_checked_on_user_frames_restyled_to_it(hub):
    hub.upload_frames(DAY, 10, False)
    hub.upload_frames(DAY, 7, True)
    hub.send_batch(NIGHT, 4)
    assert not hub.compute_domain_stats("g")[NIGHT].is_untried  # The gate could not decide on 7 frames.
    hub.upload_frames(DAY, 1, True)
    assert hub.compute_domain_stats("g")[NIGHT].is_untried
    night_hashes = [row.sha256 for row in hub.pool.list_frames(build_subtree_filter("g", NIGHT))]
    strata = build_strata(hub.pool, "g", NIGHT, SPEC, [], MIN_FRAMES)
    assert [(len(stratum.frames), list(stratum.style_hashes)) for stratum in strata] == [(10, []), (10, night_hashes)]
    frames = select_gate_frames(hub.pool, "g", NIGHT, SPEC, since_s=0)
    assert (len(frames.user), len(frames.teacher), len(frames.restyled)) == (0, 4, 8)
    assert dict(frames.restyled).keys().isdisjoint(dict(strata[0].frames))
