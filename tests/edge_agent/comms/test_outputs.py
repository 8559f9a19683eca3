"""Tests of the device's outgoing data: the result spool, the traffic quota and the frame sampler."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from acclimate.tasks import detect
from edge_agent.comms import result_spool
from edge_agent.comms.result_spool import ResultSpool
from edge_agent.comms.traffic_quota import MONTH_S, TrafficQuota
from edge_agent.pipeline.frame_sampler import FrameSampler, Prediction
from edge_agent.settings import ResultSettings
from schemas.messages import FrameLabels, FrameRequest, InferenceResult
from tests.harness.support import make_annotation, make_detections


def make_result(sequence):
    metadata = {"camera": "main", "boot": "b", "width": 1, "height": 1, "domain": (), "expert": "0" * 64}
    return InferenceResult(sequence=sequence, captured=0, clock_trusted=False, output=make_detections(), **metadata)


def drain_spool(spool):
    sent_payloads = []
    assert not spool.send_pending(lambda: True, lambda payload: not sent_payloads.append(payload))
    return list(map(InferenceResult.model_validate_json, sent_payloads))


def test_full_spool_drops_oldest_results_and_reports_missed_count():
    spool = ResultSpool(ResultSettings(spool_mb=0.002))
    for sequence in range(100):
        spool.add_result(make_result(sequence), sequence)
    assert spool.send_pending(lambda: False, pytest.fail)
    first_result, *later_results = drain_spool(spool)
    assert first_result.missed == first_result.sequence == spool.dropped_count > 80
    assert [(result.sequence, result.missed) for result in later_results] == [
        (sequence, 0) for sequence in range(first_result.sequence + 1, 100)
    ]


@given(st.lists(st.sampled_from(["front", "rear", "oversized", "send"]), max_size=60))
@example(["front", "oversized", "front"])
def test_missed_counts_results_of_same_camera_dropped_immediately_before(events):
    spool = ResultSpool(ResultSettings(spool_mb=0.002))
    oversized_output = make_detections(*[("car", (0, 0, 1, 1))] * 50)
    added_results = {"front": [], "rear": []}
    sent_results = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(result_spool, "MAX_RESULT_BYTES", 1000)
        for event in [*events, "send", "front", "rear", "send"]:
            if event == "send":
                sent_results += drain_spool(spool)
                continue
            fields = {"camera": "front", "output": oversized_output} if event == "oversized" else {"camera": event}
            camera_results = added_results[fields["camera"]]
            camera_results.append(make_result(len(camera_results)).model_copy(update=fields))
            spool.add_result(camera_results[-1], 0)
    next_sequences = {"front": 0, "rear": 0}
    for result in sent_results:
        expected_missed = result.sequence - next_sequences[result.camera]
        assert result == added_results[result.camera][result.sequence].model_copy(update={"missed": expected_missed})
        next_sequences[result.camera] = result.sequence + 1
    assert sum(result.missed for result in sent_results) == spool.dropped_count


def test_spool_enforces_max_rate():
    spool = ResultSpool(ResultSettings(max_rate=10))
    for sequence in range(250):
        spool.add_result(make_result(sequence), sequence / 25)
    assert len(drain_spool(spool)) == 100


def test_result_file_rotates_at_size_limit(tmp_path):
    spool = ResultSpool(ResultSettings(publish=False, file=tmp_path / "r.jsonl", file_mb=0.002))
    for sequence in range(100):
        spool.add_result(make_result(sequence), 0)
    spool.close()
    lines = [line for name in ("r.jsonl.1", "r.jsonl") for line in (tmp_path / name).read_text().splitlines()]
    assert [json.loads(line)["sequence"] for line in lines] == list(range(100 - len(lines), 100))
    assert len(lines) < 20 and not drain_spool(spool)


def test_result_file_retains_every_line_if_rotation_fails(tmp_path, caplog):
    (tmp_path / "r.jsonl.1").mkdir()
    spool = ResultSpool(ResultSettings(publish=False, file=tmp_path / "r.jsonl", file_mb=0.002))
    for sequence in range(50):
        spool.add_result(make_result(sequence), 0)
    spool.close()
    assert [json.loads(line)["sequence"] for line in (tmp_path / "r.jsonl").read_text().splitlines()] == list(range(50))
    assert len(caplog.messages) == 1 and "r.jsonl.1" in caplog.text


def test_result_file_and_broker_receive_same_message(tmp_path):
    spool = ResultSpool(ResultSettings(file=tmp_path / "r.jsonl"))
    result = make_result(0).model_copy(update={"output": make_detections(('%s "missed":0} \u8f66', (0, 0, 1, 1)))})
    spool.add_result(result, 0)
    assert drain_spool(spool) == [InferenceResult.model_validate_json((tmp_path / "r.jsonl").read_bytes())] == [result]
    spool.close()


def test_full_disk_is_logged_once_per_outage_and_does_not_stop_publishing(tmp_path, caplog, capsys):
    spool = ResultSpool(ResultSettings(file=tmp_path / "r.jsonl"))
    result_descriptor = spool._file.stream.fileno()
    with Path("/dev/full").open("wb") as full_file, (tmp_path / "r.jsonl").open("ab") as writable_file:
        for file in full_file, writable_file, full_file:
            os.dup2(file.fileno(), result_descriptor)
            for sequence in range(50):
                spool.add_result(make_result(sequence), 0)
    spool.close()
    assert ["No space left" in message for message in caplog.messages] == [True, True] and not capsys.readouterr().err
    assert len(drain_spool(spool)) == 150
    assert json.loads((tmp_path / "r.jsonl").read_text().splitlines()[-1])["sequence"] == 49


def test_named_pipe_is_not_rotated(tmp_path):
    os.mkfifo(pipe_path := tmp_path / "pipe")
    with os.fdopen(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        spool = ResultSpool(ResultSettings(file=pipe_path, file_mb=0.001))
        for sequence in range(20):
            spool.add_result(make_result(sequence), 0)
        spool.close()
        assert len(pipe.readlines()) == 20 and list(tmp_path.iterdir()) == [pipe_path]


def test_quota_usage_persists_across_restart_and_resets_after_one_month():
    quota = TrafficQuota(1, None)
    assert quota.update_usage(1_200_000, 5)
    restarted_quota = TrafficQuota(1, quota.usage)
    restarted_quota.update_usage(0, 0)
    assert not restarted_quota.can_transfer()
    restarted_quota.update_usage(0, MONTH_S)
    assert restarted_quota.can_transfer(900_000) and not restarted_quota.can_transfer(1_100_000)


def feed_frame(sampler, timestamp_s, domain="day", is_stable=True):
    """Add a frame whose pixel value is `timestamp_s`."""
    prediction = Prediction(detect, make_detections(("car", (0, 0, 960, 540))), ((domain,), "e"))
    sampler.add_frame(np.full((1080, 1920, 3), timestamp_s, np.uint8), prediction, timestamp_s, is_stable)


def test_alarm_request_returns_only_frames_that_raised_alarm():
    sampler = FrameSampler()
    for timestamp_s in range(10):
        feed_frame(sampler, timestamp_s)
    sampler.retain_alarm_frames("a", 9)
    feed_frame(sampler, 10)
    assert not sampler.pop_ready_frames()
    sampler.handle_frame_request(FrameRequest(id="r", camera="main", count=4, alarm="a"))
    assert {image[0, 0, 0] for *_, image in sampler.pop_ready_frames()} == {7, 8, 9}


def test_slow_camera_completes_batch_across_requests():
    sampler = FrameSampler()
    for timestamp_s in 0, 100, 200:
        sampler.handle_frame_request(FrameRequest(id=f"r{timestamp_s}", camera="main", count=3))
        feed_frame(sampler, timestamp_s)
    assert [(request.id, image[0, 0, 0]) for request, *_, image in sampler.pop_ready_frames()] == [
        ("r200", 0),
        ("r200", 100),
        ("r200", 200),
    ]


def test_batch_contains_one_domain_and_its_labels_determine_accuracy():
    sampler = FrameSampler()
    sampler.handle_frame_request(FrameRequest(id="r", camera="main", count=2, spacing_s=2))
    for timestamp_s, scene in enumerate([("day", True), ("day", True), ("day", False), *[("night", True)] * 4]):
        feed_frame(sampler, timestamp_s, *scene)
    frames = [(image[0, 0, 0], image.shape) for *_, image in sampler.pop_ready_frames()]
    assert frames == [(3, (540, 960, 3)), (5, (540, 960, 3))]
    for _ in range(2):
        labels = FrameLabels(request="r", index=0, annotation=make_annotation(("car", (0, 0, 480, 270))))
        sampler.handle_labels(labels, now_s=100)
    accuracy, age_s = sampler.measure_accuracy((("night",), "e"), now_s=130)
    assert (accuracy.score, accuracy.frames, age_s) == (1, 1, 30)
    assert sampler.measure_accuracy((("night",), "other"), now_s=130) == (None, None)
