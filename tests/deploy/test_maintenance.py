"""Erasure, muting, backup, restore and key rotation, on one hub with real Mosquitto and MinIO."""

import secrets
import shutil
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

import pytest

from acclimate import AcclimateError
from acclimate.transport import crypto, fair_queue
from acclimate.utils.filesystem import describe_blob
from cloud_hub.devices import registry
from cloud_hub.storage.object_store import get_frames_directory
from cloud_hub.storage.tables import FrameRow
from edge_agent import Agent, credentials
from edge_agent.settings import AgentSettings
from edge_agent.tuning.sample_buffer import LabeledSample
from schemas.messages import BlobUrlRequest, ClockSync, DesiredState, Presence
from tests.harness import tiny_models
from tests.harness.deployment import GROUP, Deployment
from tests.harness.support import run_failing_command, wait_for_message, wait_until
from tests.harness.tiny_models import DAY, NIGHT

NO_UPLOAD_SETTINGS = {"privacy": {"never_upload": True}}


@pytest.fixture(scope="module")
def deployment(state_directory):
    deployment = Deployment(state_directory)
    with tiny_models.use_tiny_models(), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(credentials, "POLL_INTERVAL_S", 0.1)
        monkeypatch.setattr(credentials, "DISCONNECTED_TIMEOUT_S", 0.3)
        monkeypatch.setattr(credentials, "MAX_RETRY_INTERVAL_S", 0.3)
        deployment.start()
        try:
            deployment.push_expert(0)
            deployment.upload_frames(DAY, range(2))
            yield deployment
        finally:
            deployment.stop()


def test_erase_deletes_all_copies_of_only_that_devices_frames(deployment):
    hub = deployment.hub
    retained_jpegs = deployment.send_alarm_frames("neighbor", DAY, range(10, 14))
    erased_jpegs = deployment.send_alarm_frames("private", NIGHT, range(20, 24))
    erased_jpegs += deployment.send_alarm_frames("private", NIGHT, range(24, 28))
    rows = hub.frame_pool.list_frames(FrameRow.device == "private")
    assert {row.held_out for row in rows} == {False, True}
    # A restore can leave objects that have no database row.
    orphaned_blob = hub.object_store.put_object(get_frames_directory("unrecorded"), tiny_models.make_jpeg(NIGHT, 30))
    deployment.fleet.provision("elsewhere", group="unrecorded")
    private_byte_strings = [*(jpeg[-200:] for jpeg in erased_jpegs), *(row.embedding for row in rows)]
    assert all(map(deployment.has_stored_bytes, private_byte_strings))

    with deployment.stack.run_agent("private", **NO_UPLOAD_SETTINGS) as agent:
        sample_buffer = agent._hub_client._tuning_service.sample_buffer
        sample_buffer.add_sample(LabeledSample("batch", NIGHT, erased_jpegs[0], tiny_models.ANNOTATION))
        assert deployment.run_command("erase", "private") == "Erased 8 frames.\n"
        wait_until(lambda: not sample_buffer.list_samples(()))
        wait_until(lambda: [node.domain for node in agent._engine.policy.taxonomy.nodes] == [DAY])

    assert [row.device for row in hub.frame_pool.list_frames()] == [None] * 2 + ["neighbor"] * 4
    frames_directory = get_frames_directory(GROUP)
    assert all(hub.object_store.find_object(frames_directory, describe_blob(jpeg).sha256) for jpeg in retained_jpegs)
    assert not hub.object_store.find_object(get_frames_directory("unrecorded"), orphaned_blob.sha256)
    assert not any(map(deployment.has_stored_bytes, private_byte_strings))
    assert deployment.fleet.erase("private") == 0
    with pytest.raises(AcclimateError, match="no device or observer is named nobody"):
        deployment.fleet.erase("neighbor", "nobody")


def wait_for_round_trip(mqtt_client, name):
    mqtt_client.publish_message(name, Presence(status="online", boot=secrets.token_hex(4)))
    wait_for_message(mqtt_client, ClockSync)


def test_flooding_device_is_muted_temporarily_without_affecting_others(deployment, monkeypatch):
    monkeypatch.setattr(fair_queue, "FLOOD_MESSAGE_COUNT", 200)
    monkeypatch.setattr(fair_queue, "FLOOD_WINDOW_S", 600)
    get_device_status = deployment.stack.get_device_status
    with deployment.connect_device("loud") as flooding_client, deployment.connect_device("quiet") as normal_client:
        for _ in range(201):
            flooding_client.publish_message("loud", BlobUrlRequest(sha256="0" * 64))
        wait_until(lambda: get_device_status("loud").muted and not flooding_client.unacknowledged_count)
        wait_until(lambda: "muted loud for flooding" in [entry.text for entry in deployment.fleet.list_audit_entries()])
        monkeypatch.undo()
        wait_for_round_trip(normal_client, "quiet")  # After this round trip, the broker has reloaded its ACL.
        flooding_client.publish_message("loud", Presence(status="online", boot="b"))
        wait_until(lambda: not flooding_client.unacknowledged_count)
        wait_for_round_trip(normal_client, "quiet")
        assert (deployment.get_presence("loud"), get_device_status("quiet").muted) == ("unheard", False)

        deployment.hub.device_registry.muted_until_s["loud"] -= registry.MUTE_DURATION_S
        wait_for_message(flooding_client, ClockSync, lambda clock_sync: clock_sync.repeat)
        wait_for_round_trip(flooding_client, "loud")


def get_broker_rejection_reason(identity):
    """Connect to the broker as `identity`, and return the reason of the expected TLS error."""
    address = "127.0.0.1", identity.credentials.broker.port
    connection = identity.tls.wrap_socket(socket.create_connection(address, 30), server_hostname=address[0])
    with connection, pytest.raises(ssl.SSLError) as error_info:
        connection.recv(1)
    return error_info.value.reason


def test_restore_reverts_experts_but_not_revocations_or_used_tokens(deployment, tmp_path):
    first_hash = deployment.push_expert(1)
    token = deployment.fleet.provision("late")["late"]
    revoked_identity = deployment.join_device("stolen")
    with deployment.stack.run_agent("steady", **NO_UPLOAD_SETTINGS) as agent:
        rollout_service = deployment.hub.rollout_service
        wait_until(lambda: agent.latest_result.expert == first_hash and not rollout_service.list_active_rollouts())
        deployment.run_command("backup", archive_path := tmp_path / "hub.tar")
        assert archive_path.stat().st_mode & 0o077 == 0
        deployment.fleet.revoke_access("stolen")
        deployment.join_device("late")
        # Simulate a serial issued by a hub whose clock was ahead.
        deployment.hub.manifest_issuer.handle_serial("steady", 2**50)
        second_hash = deployment.push_expert(2)
        wait_until(lambda: agent.latest_result.expert == second_hash and agent._engine.policy.manifest.serial > 2**50)

    assert "stop it first" in run_failing_command("restore", archive_path, "--dir", deployment.state_directory)
    deployment.stop()
    deployment.run_command("restore", archive_path)
    deployment.start()

    assert deployment.fleet.pull_model("root") == tiny_models.build_expert_graph(1)
    assert (deployment.get_presence("stolen"), deployment.get_presence("late")) == ("revoked", "unheard")
    assert "REVOKED" in get_broker_rejection_reason(revoked_identity)
    with pytest.raises(AcclimateError, match="has been revoked"):
        revoked_identity.renew_credentials()
    with pytest.raises(AcclimateError, match="already been used"):
        deployment.join_device("copier", token)
    stack = deployment.stack
    with stack.run_agent("steady", **NO_UPLOAD_SETTINGS) as agent:
        wait_until(lambda: agent.latest_result.expert == first_hash and stack.get_device_status("steady").in_step)


def test_restore_recovers_deleted_hub_from_backup_alone(deployment, tmp_path):
    expert_hash = deployment.push_expert(3)
    token = deployment.fleet.provision("newer")["newer"]
    revoked_identity = deployment.join_device("retired")
    deployment.send_alarm_frames("sender", NIGHT, range(40, 44))
    embedding = deployment.hub.frame_pool.list_frames(FrameRow.device == "sender")[0].embedding
    deployment.run_command("backup", archive_path := tmp_path / "hub.tar")
    assert embedding not in archive_path.read_bytes()
    deployment.fleet.revoke_access("retired")
    with deployment.stack.run_agent("newer", **NO_UPLOAD_SETTINGS):
        deployment.stop()
    shutil.rmtree(deployment.state_directory / "hub")
    (deployment.state_directory / "acclimate.toml").unlink()

    deployment.run_command("restore", archive_path, "--revoked", "retired")
    deployment.start()

    assert describe_blob(deployment.fleet.pull_model("root")).sha256 == expert_hash
    frame_pool = deployment.hub.frame_pool
    expected_jpegs = [tiny_models.make_jpeg(DAY, seed) for seed in range(2)]
    assert [frame_pool.load_jpeg(row) for row in frame_pool.list_frames()] == expected_jpegs
    assert "REVOKED" in get_broker_rejection_reason(revoked_identity)
    with pytest.raises(AcclimateError, match="expired"):
        deployment.join_device("second-copier", token)
    with Agent(deployment.state_directory / "newer", settings=AgentSettings(threads=1, **NO_UPLOAD_SETTINGS)):
        wait_until(lambda: deployment.stack.get_device_status("newer").in_step)


@contextmanager
def run_tls_server(certificate_file, key_file):
    """Yield the port of a loopback server that performs one TLS handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_file, key_file)

    def accept_connection():
        with suppress(OSError):
            context.wrap_socket(listener.accept()[0], server_side=True).close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connection, daemon=True).start()
        yield listener.getsockname()[1]


def test_device_adopts_rotated_keys_and_rejects_old_keys(deployment, tmp_path):
    old_authority = deployment.hub.authority
    token = deployment.fleet.provision("unjoined")["unjoined"]
    revoked_identity = deployment.join_device("compromised")
    old_tls_directory = shutil.copytree(deployment.state_directory / "hub/tls", tmp_path / "tls")
    deployment.fleet.revoke_access("compromised")
    deployment.fleet.create_observer(tmp_path, "billing")
    with deployment.stack.run_agent("camera", **NO_UPLOAD_SETTINGS) as agent:
        deployment.stop()
        assert "The keys are new" in deployment.run_command("rotate")
        deployment.start()
        assert deployment.hub.authority.fingerprint != old_authority.fingerprint
        expert_hash = deployment.push_expert(4)
        wait_until(lambda: agent.latest_result.expert == expert_hash, 60)

        manifest = agent._engine.policy.manifest
        newer_manifest = manifest.model_copy(update={"serial": manifest.serial + 10**9})
        forged_manifest = crypto.sign_manifest(newer_manifest, old_authority.signing_key)
        with pytest.raises(AcclimateError, match="the hub did not sign"):
            agent._engine.apply_desired_state(DesiredState(manifest=forged_manifest))
        with (
            run_tls_server(old_tls_directory / "public.crt", old_tls_directory / "private.key") as port,
            socket.create_connection(("127.0.0.1", port), 30) as tcp_socket,
            pytest.raises(ssl.SSLCertVerificationError),
        ):
            agent._engine._identity.tls.wrap_socket(tcp_socket, server_hostname="127.0.0.1")

    assert "UNKNOWN_CA" in get_broker_rejection_reason(revoked_identity)
    with pytest.raises(AcclimateError, match="has been revoked"):
        revoked_identity.renew_credentials()
    assert deployment.join_device("unjoined", token).credentials.authorities == deployment.hub.authority.pem
    deployment.fleet.create_observer(tmp_path, "billing")
    assert deployment.hub.authority.is_current_certificate((tmp_path / "observer.pem").read_text())
