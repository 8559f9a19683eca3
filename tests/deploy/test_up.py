"""`acclimate up` with real Mosquitto and MinIO: access control, input validation and shutdown."""

import socket
import ssl
import threading

import cv2
import httpx
import numpy as np
import paho.mqtt.client as mqtt
import psutil
import pytest

from acclimate import AcclimateError, Fleet
from acclimate.transport import crypto
from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import create_tls_context
from cloud_hub.settings import HubSettings
from edge_agent import Agent
from edge_agent.credentials import DeviceIdentity
from edge_agent.settings import AgentSettings
from schemas.messages import ClockSync, Presence, RetrainingQueues
from schemas.topics import PREFIX
from tests.harness.support import run_command, run_failing_command, run_in_background, wait_for_message, wait_until


@pytest.fixture(scope="module")
def stack_process(state_directory):
    log_path = state_directory / "log"
    with run_in_background("up", "--dir", state_directory, log_path=log_path) as process:
        wait_until(lambda: "Acclimate is up" in log_path.read_text() or process.poll() is not None, 180)
        assert process.poll() is None, log_path.read_text()
        yield process


@pytest.fixture
def fleet(state_directory, stack_process):
    with Fleet(state_directory) as fleet:
        yield fleet


@pytest.fixture
def client_factory(state_directory, fleet, tmp_path):
    def create_device_client(name, *subscriptions, group="default"):
        identity = DeviceIdentity(tmp_path / name, fleet.provision(name, group=group)[name])
        port = identity.credentials.broker.port
        return MqttClient("127.0.0.1", port, identity.tls, subscriptions or [f"{PREFIX}/down/{name}/+"])

    return create_device_client


def wait_for_round_trip(mqtt_client, name):
    """Publish a presence message and wait for the hub's reply, which proves that earlier messages were processed."""
    assert mqtt_client.connected.wait(10)
    mqtt_client.publish_message(name, Presence(status="online", boot=str(id(mqtt_client))))
    return wait_for_message(mqtt_client, ClockSync)


def test_stack_listens_on_loopback_only(stack_process):
    processes = [psutil.Process(stack_process.pid), *psutil.Process(stack_process.pid).children(recursive=True)]
    listen_addresses = [
        connection.laddr
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert len({port for _, port in listen_addresses}) == 4
    assert {address for address, _ in listen_addresses} <= {"127.0.0.1", "::1"}


def test_secret_files_have_owner_only_permissions(state_directory, stack_process):
    secret_paths = [
        *(state_directory / "hub/keys").iterdir(),
        state_directory / "hub/access/token",
        state_directory / "hub",
    ]
    assert {path.stat().st_mode & 0o077 for path in secret_paths} == {0}


def test_up_reports_locked_directory_and_port_conflict(state_directory, stack_process, tmp_path):
    assert "another hub is running" in run_failing_command("up", "--dir", state_directory)
    (tmp_path / "acclimate.toml").write_text((state_directory / "acclimate.toml").read_text())
    port = HubSettings.load_settings(state_directory).port
    assert f"port {port} is in use" in run_failing_command("up", "--dir", tmp_path)


def test_join_token_is_single_use_but_retryable_with_same_key(state_directory, fleet, tmp_path):
    token = run_command("provision", "once", "--dir", state_directory).stdout.strip()
    assert fleet.provision("once") == {"once": token}
    first_credentials = DeviceIdentity(tmp_path / "a", token).credentials
    (tmp_path / "a/credentials.json").unlink()
    assert DeviceIdentity(tmp_path / "a", token).credentials == first_credentials

    cv2.imwrite(str(tmp_path / "frame.png"), np.zeros((9, 9, 3), np.uint8))
    error_line = run_failing_command("agent", "--join", token, "--source", tmp_path, "--dir", tmp_path / "b")
    assert "already been used" in error_line
    process = run_command("provision", "new", "once", "--dir", state_directory)
    expected_stdout = f"name,token\nnew,{fleet.provision('new')['new']}\n"
    assert (process.stdout, process.stderr) == (expected_stdout, "once has joined\n")


@pytest.mark.parametrize(
    ("changed_fields", "expected_error"),
    [({"ca": "0" * 64}, "not the hub that made"), ({"secret": "guess"}, "does not know")],
)
def test_altered_join_token_is_rejected(fleet, tmp_path, changed_fields, expected_error):
    token = crypto.decode_token(fleet.provision("altered")["altered"]).model_copy(update=changed_fields)
    with pytest.raises(AcclimateError, match=expected_error):
        DeviceIdentity(tmp_path, crypto.encode_token(token))


def test_invalid_arguments_produce_single_line_errors(state_directory, stack_process, tmp_path):
    (tmp_path / "labels.json").write_text('{"images": 3}')
    assert "nowhere.mp4 does not exist" in run_failing_command("agent", "--source", "nowhere.mp4", "--dir", tmp_path)
    error_line = run_failing_command("train", tmp_path / "labels.json", "--dir", state_directory)
    assert "labels.json is not a COCO label file: images" in error_line
    assert "'a/#' cannot be a name" in run_failing_command("provision", "a/#", "--dir", state_directory)
    assert "no hub has run" in run_failing_command("status", "--dir", tmp_path)


def test_api_and_object_store_require_authentication(state_directory, stack_process):
    settings = HubSettings.load_settings(state_directory)
    with httpx.Client(verify=create_tls_context(state_directory / "hub/access/ca.pem"), trust_env=False) as client:
        assert client.get(f"https://127.0.0.1:{settings.port}/v1/status").status_code == 401
        assert client.post(f"https://127.0.0.1:{settings.port}/v1/join", content=b"x" * 20_000).status_code == 413
        assert client.get(f"https://127.0.0.1:{settings.store.port}/acclimate").status_code == 403


def test_broker_requires_client_certificate(state_directory, stack_process):
    tcp_socket = socket.create_connection(("127.0.0.1", HubSettings.load_settings(state_directory).broker.port), 10)
    tls_context = create_tls_context(state_directory / "hub/access/ca.pem")
    with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        tls_context.wrap_socket(tcp_socket, server_hostname="127.0.0.1").recv(1)


def test_device_cannot_read_or_forge_messages_of_other_device(fleet, client_factory):
    with client_factory("victim") as victim, client_factory("attacker", "#", group="other") as attacker:
        assert attacker.connected.wait(10)
        attacker.publish_message("victim", Presence(status="lost", boot="forged"))
        attacker.publish_message("other", RetrainingQueues())
        wait_until(lambda: not attacker.unacknowledged_count)
        wait_for_round_trip(attacker, "attacker")
        assert {device.name: device.presence for device in fleet.status().devices}["victim"] == "unheard"

        wait_for_round_trip(victim, "victim")
        attacker.publish_message("attacker", Presence(status="online", boot="again"))
        first_received = wait_until(lambda: attacker.receive_message(0.05))
        assert (first_received.owner, type(first_received.message)) == ("attacker", ClockSync)


def test_hub_logs_and_drops_malformed_messages(state_directory, fleet, tmp_path):
    identity = DeviceIdentity(tmp_path, fleet.provision("noisy")["noisy"])
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
    reply_event = threading.Event()
    client.tls_set_context(identity.tls)
    client.on_message = lambda *_: reply_event.set()
    client.connect("127.0.0.1", identity.credentials.broker.port)
    client.loop_start()
    client.subscribe(f"{PREFIX}/down/noisy/clock")
    for leaf, payload in (
        ("alarm", b"{"),
        ("state", b"x" * 100_000),
        ("frames", b"\xff\xd8"),
        ("fetch", b'{"sha256": "../x"}'),
    ):
        client.publish(f"{PREFIX}/up/noisy/{leaf}", payload, 1)
    client.publish(f"{PREFIX}/up/noisy/presence", Presence(status="online", boot="b").model_dump_json(), 1)
    assert reply_event.wait(30)
    client.disconnect()
    client.loop_stop()
    log_lines = [line for line in (state_directory / "log").read_text().splitlines() if "up/noisy" in line]
    assert len(log_lines) == 4 and "100,000 bytes is over the state limit" in log_lines[1]


def test_device_reports_exhausted_quota_and_disconnects(fleet, tmp_path):
    def get_device_status():
        return next(device for device in fleet.status().devices if device.name == "metered")

    settings = AgentSettings(window_s=0.1, privacy={"monthly_mb": 0.005})
    with Agent(tmp_path, fleet.provision("metered")["metered"], settings) as agent:
        wait_until(lambda: get_device_status().presence == "stopped")
        assert "traffic quota is exhausted" in get_device_status().state.problem
        assert agent.process(np.zeros((9, 9, 3), np.uint8)) is None


def test_camera_missing_from_privacy_masks_is_rejected(fleet, tmp_path):
    settings = AgentSettings(privacy={"masks": {"mian": [(0, 0, 1, 1)]}})
    with (
        Agent(tmp_path, fleet.provision("masked")["masked"], settings) as agent,
        pytest.raises(AcclimateError, match="'main'"),
    ):
        agent.process(np.zeros((9, 9, 3), np.uint8))


@pytest.mark.parametrize("stop_method", ["terminate", "kill"])
def test_child_processes_exit_with_parent(state_directory, stack_process, stop_method):
    stack_process.terminate()
    stack_process.wait(30)
    with run_in_background("up", "--dir", state_directory, log_path=state_directory / "log") as process:
        wait_until(lambda: "Acclimate is up" in (state_directory / "log").read_text(), 60)
        children = wait_until(
            lambda: len(descendants := psutil.Process(process.pid).children(recursive=True)) >= 5 and descendants
        )
        getattr(process, stop_method)()
        wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
        assert process.wait() == (0 if stop_method == "terminate" else -9)
