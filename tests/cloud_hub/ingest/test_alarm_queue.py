"""Tests for AlarmQueue and FrameRequestManager, with a fake labeler that classifies one batch correctly per tick."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cloud_hub.ingest.alarm_queue import (
    ALARM_TIMEOUT_S,
    CONGESTION_THRESHOLD,
    EMBEDDING_TTL_S,
    SHARED_LABELER,
    AlarmQueue,
)
from cloud_hub.ingest.frame_requests import MAX_ALARM_BATCHES, FrameRequestManager
from cloud_hub.settings import PoolSettings
from cloud_hub.storage.frame_pool import ValidatedImage
from schemas.domain import ROOT, is_ancestor
from schemas.messages import MAX_CAMERAS, Alarm, DomainAssignment, FrameRequest
from tests.harness.support import EMBEDDING_MODEL_BLOB, make_taxonomy

TICK_INTERVAL_S = 0.25
FAKE_LABELER = "fake"
DAY = ("day", "dry")
NIGHT = ("night", "dry")
RAINY_NIGHT = ("night", "rainy")
EMBEDDINGS = {DAY: (0, 0), NIGHT: (6, 0), RAINY_NIGHT: (6, 1.5)}


class AlarmSimulation:
    """Simulates the hub and its devices on a virtual clock. `unresponsive_devices` never send requested frames."""

    def __init__(self, unresponsive_devices=()):
        self.frame_requests = FrameRequestManager(PoolSettings())
        self.unresponsive_devices = unresponsive_devices
        self.alarm_queue = AlarmQueue(self.frame_requests, lambda _: make_taxonomy(EMBEDDINGS), lambda *_: None)
        self.now_s = 0
        self.labeler_call_count = 0
        self.scenes = {}  # The (domain, embedding) of each (device, camera).
        self.assignments = defaultdict(list)

    def raise_alarm(self, device, domain, embedding=None, camera="main", group="g", **overrides):
        embedding = tuple(EMBEDDINGS[domain] if embedding is None else embedding)
        self.scenes[device, camera] = domain, embedding
        fields = {
            "id": f"{camera}-{self.now_s}",
            "signature": embedding,
            "probe": EMBEDDING_MODEL_BLOB.sha256,
            "frames": 4,
        } | overrides
        alarm = Alarm(camera=camera, reason="novel", domain=ROOT, **fields)
        self.deliver_reply(device, self.alarm_queue.handle_alarm(device, group, alarm, self.now_s))
        return alarm

    def deliver_reply(self, device, reply):
        if isinstance(reply, DomainAssignment):
            self.assignments[device, reply.camera].append(reply)
        elif reply and device not in self.unresponsive_devices:
            image = ValidatedImage(b"", 1, 1, np.array(self.scenes[device, reply.camera][1]), False, False)
            for index in range(reply.count):
                self.frame_requests.add_frame(self.frame_requests.pending_batches[reply.id], index, image)

    def step(self, run_labeler=True):
        self.now_s += TICK_INTERVAL_S
        for device, reply in self.alarm_queue.generate_replies(self.now_s):
            self.deliver_reply(device, reply)
        assert len(self.frame_requests.pending_batches) <= MAX_ALARM_BATCHES
        self.frame_requests.generate_requests({}, 0, self.now_s)  # Removes expired batches.
        if run_labeler and (batch := self.frame_requests.get_next_complete_batch()):
            self.frame_requests.remove_batch(batch)
            request = batch.request
            domain = self.scenes[batch.device, request.camera][0]
            self.labeler_call_count += 1
            self.alarm_queue.record_assignment(batch, domain, self.now_s)
            reply = DomainAssignment(alarm=request.alarm, camera=request.camera, domain=domain, labeller=FAKE_LABELER)
            self.deliver_reply(batch.device, reply)

    def run_until_idle(self):
        while self.alarm_queue.pending_count or self.frame_requests.get_next_complete_batch():
            self.step()
            assert self.now_s < 3600

    def get_last_assignment(self, device):
        assignment = self.assignments[device, "main"][-1]
        return assignment.domain, assignment.labeller


@settings(max_examples=20)
@example(seed=66, device_count=20, noise_std=0)
@given(st.integers(0, 2**32), st.integers(1, 300), st.sampled_from([0, 0.1, 0.7]))
def test_alarm_burst_yields_one_assignment_per_alarm_in_correct_branch(seed, device_count, noise_std):
    simulation = AlarmSimulation()
    rng = np.random.default_rng(seed)
    domains = list(EMBEDDINGS)
    for index in range(device_count):
        domain = domains[rng.integers(len(domains))]
        simulation.raise_alarm(f"d{index}", domain, EMBEDDINGS[domain] + rng.normal(0, noise_std, 2))
        if rng.random() < 0.1:
            simulation.step()
    simulation.run_until_idle()
    for camera_key, (domain, _) in simulation.scenes.items():
        (assignment,) = simulation.assignments[camera_key]
        assert assignment.domain[0] == domain[0]
        assert noise_std > 0.1 or is_ancestor(assignment.domain, domain)
    assert simulation.labeler_call_count <= 60


@pytest.mark.parametrize(
    "difference",
    [
        {"group": "other"},
        {"probe": "0" * 64},
        {"signature": (0, 0, 0)},
        {"embedding": (1, 0)},
        {"embedding": (1e308, -1e308)},
    ],
    ids=["group", "embedding model", "embedding size", "embedding", "extreme embedding"],
)
def test_assignment_is_shared_only_for_identical_embedding_in_same_group(difference):
    simulation = AlarmSimulation()
    for device, overrides in {"first": {}, "identical": {}, "other": difference}.items():
        simulation.raise_alarm(device, DAY, **overrides)
        simulation.step(run_labeler=device == "first")
    assert simulation.get_last_assignment("identical") == (DAY, SHARED_LABELER)
    assert [batch.device for batch in simulation.frame_requests.pending_batches.values()] == ["other"]


@pytest.mark.parametrize("case", ["same_device", "expired", "erased"])
def test_assignment_is_not_shared_with_same_device_or_after_expiry_or_erasure(case):
    simulation = AlarmSimulation()
    simulation.raise_alarm("first", DAY)
    simulation.run_until_idle()
    simulation.now_s += EMBEDDING_TTL_S * (case == "expired")
    simulation.alarm_queue.remove_device("first", with_frames=case == "erased")
    simulation.raise_alarm(device := "first" if case == "same_device" else "second", DAY)
    simulation.run_until_idle()
    assert simulation.get_last_assignment(device) == (DAY, FAKE_LABELER)


def test_repeated_assignments_of_one_device_do_not_form_majority():
    simulation = AlarmSimulation()
    for index in range(10):
        simulation.raise_alarm("outlier", NIGHT, (0.5, index / 100))
        simulation.run_until_idle()
    for index in range(2 * CONGESTION_THRESHOLD):
        simulation.raise_alarm(f"d{index}", DAY)
    simulation.now_s += ALARM_TIMEOUT_S
    simulation.run_until_idle()
    assert {simulation.get_last_assignment(f"d{index}")[0] for index in range(2 * CONGESTION_THRESHOLD)} == {DAY}


def test_flooding_unresponsive_device_does_not_block_other_devices():
    simulation = AlarmSimulation(unresponsive_devices={"flooding"})
    for index in range(3 * MAX_CAMERAS):
        simulation.raise_alarm("flooding", DAY, camera=f"c{index}")
    assert simulation.alarm_queue.pending_count == MAX_CAMERAS
    assert Counter(assignment.domain for (assignment,) in simulation.assignments.values()) == {None: 2 * MAX_CAMERAS}
    simulation.raise_alarm("normal", NIGHT)
    for _ in range(2):
        simulation.step()
    assert simulation.get_last_assignment("normal") == (NIGHT, FAKE_LABELER)
    simulation.alarm_queue.remove_device("flooding")
    assert not simulation.alarm_queue.pending_count and not simulation.frame_requests.pending_batches


def test_repeated_alarm_reuses_request_and_frameless_alarm_creates_none():
    simulation = AlarmSimulation(unresponsive_devices={"slow"})
    alarm = simulation.raise_alarm("slow", DAY)
    simulation.raise_alarm("private", DAY, frames=0)
    assert simulation.alarm_queue.handle_alarm("slow", "g", alarm, simulation.now_s) is None
    simulation.step()
    (batch,) = simulation.frame_requests.pending_batches.values()
    repeated_reply = simulation.alarm_queue.handle_alarm("slow", "g", alarm, simulation.now_s)
    assert isinstance(repeated_reply, FrameRequest) and repeated_reply == batch.request
    assert simulation.get_last_assignment("private") == (ROOT, None) and not simulation.alarm_queue.pending_count
