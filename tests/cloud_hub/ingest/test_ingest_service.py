"""Tests for IngestService, on real SQLite and MinIO, with a stub labeler and a virtual clock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from sqlalchemy.orm import sessionmaker

from acclimate.errors import AcclimateError, StoreUnavailableError
from cloud_hub.ingest import service
from cloud_hub.ingest.alarm_queue import MAX_LABELER_BACKLOG
from cloud_hub.ingest.assignment_store import AssignmentStore
from cloud_hub.ingest.frame_requests import MAX_ATTEMPTS, MAX_OUTAGE_S, MAX_RETRY_DELAY_S
from cloud_hub.labeling.service import LabelingService
from cloud_hub.settings import HubSettings
from cloud_hub.storage.database import open_engine
from cloud_hub.storage.frame_pool import FramePool
from cloud_hub.storage.model_registry import ModelRegistry
from cloud_hub.storage.object_store import MODELS
from cloud_hub.storage.tables import ExpertRow, FrameRow, GroupRow
from schemas.domain import ROOT
from schemas.messages import MAX_CAMERAS, Alarm, CameraReport, DomainAssignment, Frame, FrameRequest
from schemas.rollouts import Rollout
from tests.harness import tiny_models
from tests.harness.support import make_expert, wait_until
from tests.harness.tcp_relay import RelayControl, run_relay
from tests.harness.tiny_models import NIGHT

FRAME_COUNT = 2
seeds = count()


def make_alarm(alarm_id="a", camera="main"):
    return Alarm(
        id=alarm_id, camera=camera, reason="novel", domain=(), signature=(0,), probe="0" * 64, frames=FRAME_COUNT
    )


class IngestHarness:
    """Runs the steps of the hub's threads on the caller's thread."""

    def __init__(self, session_factory, object_store, relay):
        settings = HubSettings()
        self.now_s = 0
        self._relay = relay
        self._object_store = object_store
        self.replies = {}  # The last one, by device.
        self.pool = FramePool(settings.pool, session_factory, object_store)
        registry = ModelRegistry(session_factory, object_store)
        embedding_model = object_store.put_object(MODELS, tiny_models.build_embedding_model())
        registry.save_group(GroupRow(name="g", dimensions=("time",), embedding_model=embedding_model))
        rollout = Rollout(group="g", expert=make_expert(), stage="done", detail="deployed", started=0)
        registry.record_result(None, ExpertRow(rollout=rollout, is_curated=True, has_user_labels=True))
        self.labeling = LabelingService(settings, self.pool, registry, None, SimpleNamespace(run=lambda *_: NIGHT))
        self.ingest = service.IngestService(
            settings.pool, session_factory, self.pool, registry, self.labeling, self.replies.__setitem__
        )

    def raise_alarm(self, device):
        """Return the reply to the alarm, if there is one."""
        self.replies.pop(device, None)
        self.ingest.handle_alarm(device, "g", make_alarm())
        self.ingest.answer_alarms()
        return self.replies.get(device)

    def upload_batch(self, device):
        self.upload_frames(device, self.raise_alarm(device))

    def upload_frames(self, device, request):
        for index in range(request.count):
            jpeg = tiny_models.make_jpeg(NIGHT, next(seeds))
            self.ingest.handle_frame(device, Frame(request=request.id, index=index, jpeg=jpeg))

    def decode_frames(self):
        while self.ingest.decode_next_frame():
            pass

    def run_until_idle(self):
        self.decode_frames()
        while self.ingest.store_next_batch():
            pass

    @contextmanager
    def interrupt_store(self):
        self._relay.is_disconnected = True
        wait_until(lambda: not self._is_store_reachable())  # An open connection can forward one more request.
        yield
        self._relay.is_disconnected = False

    def _is_store_reachable(self):
        try:
            self._object_store.ensure_bucket()
        except StoreUnavailableError:
            return False
        return True

    def count_frames(self, device):
        return self.pool.count_frames(FrameRow.device == device)


@pytest.fixture
def session_factory(tmp_path):
    engine = open_engine(tmp_path / "records")
    yield sessionmaker(engine, expire_on_commit=False)
    engine.dispose()


@pytest.fixture
def harness(session_factory, object_store, monkeypatch):
    with run_relay(int(object_store.endpoint.rpartition(":")[2]), RelayControl()) as relay:
        harness = IngestHarness(session_factory, replace(object_store, endpoint=f"127.0.0.1:{relay.port}"), relay)
        monkeypatch.setattr(service, "time", SimpleNamespace(monotonic=lambda: harness.now_s))
        yield harness


def test_repeated_alarm_never_requests_frames_twice(harness):
    harness.upload_batch("cam")
    assert harness.raise_alarm("cam") is None
    harness.run_until_idle()
    assignment = harness.replies["cam"]
    assert assignment.domain == NIGHT and harness.raise_alarm("cam") == assignment
    assert harness.count_frames("cam") == FRAME_COUNT and not harness.ingest.is_busy


def test_frames_are_pooled_under_reported_domain_if_labeler_abstains(harness, monkeypatch):
    harness.upload_batch("first")
    harness.run_until_idle()
    monkeypatch.setattr(harness.labeling, "classify_domain", lambda *_: ROOT)
    frame_requests = harness.ingest.frame_requests
    frame_requests.handle_priority("cam", "g", CameraReport(camera="main", domain=NIGHT), 0)
    demand = SimpleNamespace(get_target_domain=lambda domain: domain, count_required_frames=lambda _: 1)
    ((_, request),) = frame_requests.generate_requests({"g": demand}, 0, 0)
    harness.upload_frames("cam", request)
    harness.run_until_idle()
    assert {(row.domain, row.assigned_domain) for row in harness.pool.list_frames(FrameRow.device == "cam")} == {
        (NIGHT, ROOT)
    }


def test_only_expected_frames_are_queued(harness):
    request = harness.raise_alarm("cam")
    for device in "cam", "other":
        for request_id in request.id, "unknown":
            for index in [0, FRAME_COUNT] * 10:
                harness.ingest.handle_frame(device, Frame(request=request_id, index=index, jpeg=b"invalid"))
    assert harness.ingest.decode_next_frame() and not harness.ingest.decode_next_frame()


def test_invalid_frame_is_dropped_and_can_be_resent(harness, caplog):
    request = harness.raise_alarm("cam")
    harness.ingest.handle_frame("cam", Frame(request=request.id, index=0, jpeg=b"invalid"))
    harness.run_until_idle()
    assert "dropped a frame from cam: invalid frame" in caplog.text
    harness.upload_batch("cam")
    harness.run_until_idle()
    assert harness.count_frames("cam") == FRAME_COUNT


def test_undecoded_batch_survives_disconnection_and_upload_deadline(harness):
    harness.upload_batch("cam")
    harness.ingest.remove_device("cam")
    harness.ingest.frame_requests.generate_requests({}, 0, 3600)
    harness.run_until_idle()
    assert harness.count_frames("cam") == FRAME_COUNT


@pytest.mark.parametrize("stage", ["received", "decoding", "decoded"])
def test_erasure_discards_only_that_devices_pending_frames(harness, monkeypatch, stage):
    validate_image = harness.pool.validate_image

    def erase_frames():
        with harness.ingest.begin_erasure(["private"]):
            pass

    for device in "private", "neighbor":
        harness.upload_batch(device)
    if stage == "decoding":
        monkeypatch.setattr(harness.pool, "validate_image", lambda *args: erase_frames() or validate_image(*args))
    else:
        if stage == "decoded":
            harness.decode_frames()
        erase_frames()
    harness.run_until_idle()
    assert (harness.count_frames("private"), harness.count_frames("neighbor")) == (0, FRAME_COUNT)


def test_erasure_waits_for_batch_that_is_being_stored(harness):
    labeler_started = threading.Event()
    erasure_started = threading.Event()

    def classify_domain(*_):
        labeler_started.set()
        erasure_started.wait(0.3)  # This times out unless the erasure fails to wait.
        return NIGHT

    harness.labeling.classify_domain = classify_domain
    harness.upload_batch("private")
    with ThreadPoolExecutor() as executor:
        future = executor.submit(harness.run_until_idle)
        assert labeler_started.wait(30)
        with harness.ingest.begin_erasure(["private"]):
            visible_frame_count = harness.count_frames("private")
            erasure_started.set()
        future.result()
    assert visible_frame_count == FRAME_COUNT


def test_assignments_survive_restart_and_are_bounded_per_device(session_factory):
    store = AssignmentStore(session_factory)
    alarms = [make_alarm(camera=f"c{index}") for index in range(MAX_CAMERAS + 3)]
    for alarm in alarms:
        store.save_assignment("cam", DomainAssignment(alarm=alarm.id, camera=alarm.camera, domain=NIGHT))
    for current_store in store, AssignmentStore(session_factory):
        assert [alarm for alarm in alarms if current_store.find_assignment("cam", alarm)] == alarms[-2:]
        assert current_store.find_assignment("cam", alarms[-1]).domain == NIGHT
        assert not current_store.find_assignment("cam", make_alarm("newer", alarms[-1].camera))


@pytest.mark.parametrize("is_decoded", [True, False], ids=["storing frames", "loading the embedding model"])
def test_batch_is_retried_until_store_outage_ends(harness, is_decoded):
    harness.upload_batch("cam")
    if is_decoded:
        harness.decode_frames()
    with harness.interrupt_store():
        for _ in range(MAX_ATTEMPTS + 1):
            harness.run_until_idle()
            harness.now_s += MAX_RETRY_DELAY_S
    assert harness.raise_alarm("cam") is None
    harness.run_until_idle()
    assert harness.replies["cam"].domain == NIGHT
    assert harness.count_frames("cam") == FRAME_COUNT and not harness.ingest.is_busy


@pytest.mark.parametrize(
    ("error", "retry_duration_s"),
    [(ValueError("bad batch"), 0), (StoreUnavailableError("rejected"), MAX_OUTAGE_S)],
    ids=["labeler error", "store error"],
)
def test_batches_that_always_fail_do_not_block_others_and_are_dropped(harness, error, retry_duration_s):
    assign_domain = harness.labeling.assign_domain

    def assign_domain_or_fail(batch, is_congested):
        if batch.device != "healthy":
            raise error
        return assign_domain(batch, is_congested)

    harness.labeling.assign_domain = assign_domain_or_fail
    for device in [*(f"failing{index}" for index in range(MAX_LABELER_BACKLOG)), "healthy"]:
        harness.upload_batch(device)
        harness.run_until_idle()
    assert harness.count_frames("healthy") == FRAME_COUNT and harness.ingest.is_busy
    harness.now_s += retry_duration_s
    for _ in range(MAX_ATTEMPTS - 1):
        harness.now_s += MAX_RETRY_DELAY_S
        harness.run_until_idle()
    assert isinstance(harness.raise_alarm("failing0"), FrameRequest)


def test_erasure_discards_batch_that_awaits_retry(harness):
    harness.upload_batch("private")
    harness.decode_frames()
    with harness.interrupt_store():
        harness.run_until_idle()
    with harness.ingest.begin_erasure(["private"]):
        harness.now_s += MAX_RETRY_DELAY_S
    harness.run_until_idle()
    assert not harness.count_frames("private") and not harness.ingest.is_busy


def test_revocation_discards_batch_that_awaits_retry(harness):
    harness.upload_batch("stolen")
    harness.decode_frames()
    with harness.interrupt_store():
        harness.run_until_idle()
    harness.ingest.remove_device("stolen", with_frames=True)
    harness.now_s += MAX_RETRY_DELAY_S
    harness.run_until_idle()
    assert not harness.count_frames("stolen") and not harness.ingest.is_busy


def test_batch_is_classified_once_across_store_outage(harness):
    harness.labeling.classify_domain = Mock(return_value=NIGHT)
    harness.upload_batch("cam")
    harness.decode_frames()
    with harness.interrupt_store():
        for _ in range(2):
            harness.run_until_idle()
            harness.now_s += MAX_RETRY_DELAY_S
    harness.run_until_idle()
    assert harness.replies["cam"].domain == NIGHT and harness.labeling.classify_domain.call_count == 1


def test_labeler_outage_throttles_frame_collection_until_it_ends(harness):
    frame_requests = harness.ingest.frame_requests
    demand = SimpleNamespace(get_target_domain=lambda domain: domain, count_required_frames=lambda _: 1000)

    def count_uploaded_batches(duration_s):
        batch_count = 0
        for _ in range(duration_s):
            harness.now_s += 1
            frame_requests.handle_priority("cam", "g", CameraReport(camera="main", domain=NIGHT), harness.now_s)
            for _, request in frame_requests.generate_requests({"g": demand}, 0, harness.now_s):
                harness.upload_frames("cam", request)
                batch_count += 1
            harness.run_until_idle()
        return batch_count

    harness.labeling.classify_domain = Mock(side_effect=AcclimateError("the labeler returned HTTP 503"))
    assert count_uploaded_batches(400) == 4  # The pauses last 30, 60, 120 and 240 s.
    harness.labeling.classify_domain = Mock(return_value=NIGHT)
    while not count_uploaded_batches(1):
        assert harness.now_s < 500
    harness.labeling.classify_domain = Mock(side_effect=AcclimateError("the labeler returned HTTP 503"))
    assert count_uploaded_batches(40) == 2  # The stored batch has reset the pause to 30 s.
