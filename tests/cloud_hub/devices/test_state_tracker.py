"""Tests for DeviceStateTracker."""

import pytest

from cloud_hub.devices.state_tracker import DeviceStateTracker
from schemas.manifest import Accuracy
from schemas.messages import MAX_CAMERAS, Alarm, CameraReport, CameraState, Presence, StateReport

FIRST_HASH = "1" * 64
SECOND_HASH = "2" * 64


@pytest.fixture
def events():
    return []


@pytest.fixture
def tracker(events):
    return DeviceStateTracker(lambda _, event: events.append(event))


def make_report(camera, score):
    accuracy = Accuracy(metric="mAP50", score=score, frames=8, source="teacher")
    return CameraReport(camera=camera, domain=("day",), accuracy=accuracy)


def make_alarm(camera, alarm_id):
    return Alarm(id=alarm_id, camera=camera, reason="novel", domain=(), signature=(0,), probe="0" * 64, frames=4)


def make_state(domain, expert, fault=None, **fields):
    cameras = {"main": CameraState(domain=domain, expert=expert, fault=fault)}
    return StateReport(boot="b", runtime=None, serial=1, cameras=cameras, held=(), **fields)


def send_presences(tracker, *status_and_boot_ids):
    for status, boot_id in status_and_boot_ids:
        tracker.handle_message("cam", Presence(status=status, boot=boot_id))


@pytest.mark.parametrize(("make_message", "values"), [(make_report, (0.1, 0.2, 0.3)), (make_alarm, ("a", "b", "c"))])
def test_repeated_messages_of_two_cameras_emit_one_event_per_change(tracker, events, make_message, values):
    for _ in range(3):
        tracker.handle_message("cam", make_message("front", values[0]))
        tracker.handle_message("cam", make_message("rear", values[1]))
    tracker.handle_message("cam", make_message("front", values[2]))
    assert [event.camera for event in events] == ["front", "rear", "front"]


def test_equal_accuracies_of_two_cameras_both_emit_event(tracker, events):
    for camera in "front", "rear":
        tracker.handle_message("cam", make_report(camera, 0.5))
    assert [(event.camera, event.accuracy.score) for event in events] == [("front", 0.5), ("rear", 0.5)]


def test_only_latest_max_cameras_are_tracked(tracker, events):
    for index in [*range(MAX_CAMERAS + 1), *range(MAX_CAMERAS, -1, -1)]:
        tracker.handle_message("cam", make_alarm(f"c{index}", f"a{index}"))
    assert [event.camera for event in events[MAX_CAMERAS + 1 :]] == ["c0"]


@pytest.mark.parametrize(("last_status", "crash_count"), [("stopped", 0), ("lost", 1), ("online", 1)])
def test_new_boot_counts_as_crash_unless_agent_stopped(tracker, last_status, crash_count):
    send_presences(tracker, ("online", "a"), (last_status, "a"), ("online", "b"))
    assert len(tracker.get_state("cam").crash_timestamps_s) == crash_count


def test_reconnection_is_neither_crash_nor_clone(tracker, events):
    send_presences(tracker, ("online", "a"), ("online", "a"), ("lost", "a"), ("online", "a"))
    state = tracker.get_state("cam")
    assert state.is_online and not state.crash_timestamps_s and not state.is_cloned
    assert [event.text for event in events] == ["lost", "online"]


def test_alternating_boot_ids_flag_clone_once_and_clear_crashes(tracker, events):
    send_presences(tracker, *[("online", "a"), ("online", "b")] * 3)
    state = tracker.get_state("cam")
    assert state.is_cloned and not state.crash_timestamps_s
    assert [event.text for event in events] == ["online", "online", "two agents are using this identity"]


def test_state_reports_emit_events_only_for_changes(tracker, events):
    tracker.handle_message("cam", make_state(("day",), FIRST_HASH))
    assert not events
    new_state = make_state(("night",), SECOND_HASH, "black", refused={FIRST_HASH: "too slow"}, problem="disk full")
    for _ in range(2):
        tracker.handle_message("cam", new_state)
    assert [(event.kind, event.text) for event in events] == [
        ("domain", "night"),
        ("model", "serves 22222222"),
        ("problem", "the image is black"),
        ("problem", "rejected model 11111111: too slow"),
        ("problem", "disk full"),
    ]
    assert tracker.get_state("cam").state == new_state and not tracker.get_state("other").state


def test_snapshot_is_unaffected_by_later_messages_and_removal(tracker):
    send_presences(tracker, ("online", "a"))
    snapshot = tracker.get_state("cam")
    send_presences(tracker, ("lost", "a"))
    tracker.remove_device("cam")
    assert snapshot.is_online and tracker.get_state("cam").presence is None
