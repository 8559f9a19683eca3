"""Tests of the hub client's periodic tasks on a virtual clock, with a real engine and a recording MQTT client."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from edge_agent.comms.connection import HubConnection
from edge_agent.comms.hub_client import HubClient
from edge_agent.comms.status_reporter import StatusReporter
from edge_agent.comms.traffic_quota import MONTH_S
from schemas.messages import CameraReport, Presence, StateReport, Telemetry
from tests.edge_agent.offline_device import OfflineDevice


class RecordingMqttClient:
    def __init__(self):
        self.traffic_bytes = 0
        self.connected = threading.Event()
        self.start = self.connected.set
        self.close = self.connected.clear
        self.messages = []

    def publish_message(self, _, message):
        self.messages.append(message)
        return True


@pytest.fixture
def device(tmp_path):
    """A device whose `run_tasks(elapsed_s)` returns the messages that its periodic tasks send."""
    device = OfflineDevice(tmp_path, window_s=10)
    device.set_manifest(device.make_expert())
    device.load_models()
    device.mqtt_client = mqtt_client = RecordingMqttClient()
    connection = HubConnection(mqtt_client, "cam", "boot", 1, device.blob_cache, device.state_store)
    downloader = Mock(downloading_hash=None, last_error=None)
    tuning_service = Mock(status=None)
    spool = SimpleNamespace(dropped_count=0)
    device.reporter = StatusReporter(
        connection, "boot", device.settings, device.engine, downloader, tuning_service, spool
    )
    hub_client = HubClient(connection, Mock(), device.reporter, Mock(), Mock(), tuning_service)

    def run_tasks(elapsed_s):
        mqtt_client.messages = []
        hub_client._run_periodic_tasks(device.reporter._start_s + elapsed_s)
        return mqtt_client.messages

    device.run_tasks = run_tasks
    return device


def test_reports_are_sent_on_change_and_at_end_of_window(device):
    expert_hash = device.process_frame().serving_key[1]
    presence, state, camera_report = device.run_tasks(0)
    assert (presence.status, camera_report.camera) == ("online", "main")
    assert (state.held, state.cameras["main"].expert, state.runtime) == ((expert_hash,), expert_hash, "onnxruntime-cpu")
    assert not device.run_tasks(1)
    device.reporter.resend_camera_reports()
    assert device.run_tasks(2) == [camera_report]
    first_window_messages = device.run_tasks(20)
    assert list(map(type, first_window_messages)) == [CameraReport, Telemetry]
    assert (first_window_messages[1].fps, first_window_messages[1].frames) == (0.05, 1)
    idle_telemetry = device.run_tasks(40)[-1]
    assert (idle_telemetry.fps, idle_telemetry.latency_ms, idle_telemetry.frames) == (0, None, 1)


def test_exhausted_quota_disconnects_until_next_month(device):
    device.run_tasks(0)
    device.mqtt_client.traffic_bytes = 2_000_000
    state, presence = device.run_tasks(1)
    assert "traffic quota is exhausted" in state.problem and presence.status == "stopped"
    assert not device.run_tasks(2) and not device.mqtt_client.connected.is_set()
    messages = device.run_tasks(MONTH_S + 1)
    assert list(map(type, messages)) == [Presence, StateReport, Telemetry]
    assert (messages[0].status, messages[1].problem) == ("online", None) and device.mqtt_client.connected.is_set()
