"""An external broker and object store with certificates from another CA, and the deployment files in `deploy/`."""

import ssl
import subprocess
import time
from contextlib import nullcontext
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from acclimate import AcclimateError, Fleet
from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import create_tls_context
from cloud_hub.security import acl, certificate_authority
from cloud_hub.server import serve_hub
from deploy.services import binaries
from edge_agent import diagnostics
from edge_agent.credentials import DeviceIdentity
from tests.harness.external_servers import run_external_servers
from tests.harness.processes import ACCLIMATE_EXECUTABLE
from tests.harness.support import require_program, wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"


def test_hub_uses_external_servers_and_reports_manual_revocation_steps(state_directory, tmp_path):
    with (
        run_external_servers(state_directory) as servers,
        serve_hub(servers.hub_directory, servers.settings, servers.authority) as hub,
        Fleet(state_directory) as fleet,
    ):
        assert [check.name for check in fleet.check() if not check.ok] == []
        identity = DeviceIdentity(tmp_path / "device", fleet.provision("gate")["gate"])
        assert (identity.credentials.broker.host, identity.credentials.store.host) == ("localhost", "localhost")
        assert all(check.ok for check in diagnostics.check_network(identity))
        sha256 = hub.object_store.put_object("frames/site", b"image").sha256
        url = hub.object_store.presign_url(sha256, "frames/site")
        assert f"/acclimate/edge/acclimate/frames/site/{sha256}?" in url
        assert hub.object_store.list_hashes("frames/site") == [sha256]
        hub.object_store.delete_object("frames/site", sha256)
        assert hub.object_store.find_object("frames/site", sha256) is None

        with MqttClient("localhost", servers.settings.broker.port, identity.tls, ["any"]) as mqtt_client:
            assert mqtt_client.connected.wait(10)
        assert fleet.revoke_access("gate")[-1] == "Send Mosquitto SIGHUP."
        servers.processes["broker"].send_signal(1)
        wait_until(lambda: "REVOKED" in diagnostics.check_network(identity)[3].detail)
        with pytest.raises(AcclimateError, match="gate has been revoked"):
            identity.renew_credentials()


@pytest.mark.parametrize("is_clock_set", [True, False])
def test_certificate_validity_period_is_enforced_unless_clock_is_unset(tmp_path, monkeypatch, is_clock_set):
    """With a clock at 1970, no certificate is valid yet. OpenSSL reads the real clock, so VALID_FROM is postdated."""
    monkeypatch.setattr(certificate_authority, "VALID_FROM", datetime.now(timezone.utc) + timedelta(days=30))
    authority = certificate_authority.CertificateAuthority(tmp_path)
    authority.write_certificates(["127.0.0.1"])
    if not is_clock_set:
        monkeypatch.setattr(time, "time", lambda: 60.0)
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(authority.server_certificate_file, authority.server_key_file)
    to_server = ssl.MemoryBIO()
    to_client = ssl.MemoryBIO()
    client = create_tls_context(authority.ca_file).wrap_bio(to_client, to_server, server_hostname="127.0.0.1")
    for endpoint in client, server_context.wrap_bio(to_server, to_client, server_side=True):
        with pytest.raises(ssl.SSLWantReadError):
            endpoint.do_handshake()
    with pytest.raises(ssl.SSLError, match="not yet valid") if is_clock_set else nullcontext():
        client.do_handshake()


def test_emqx_acl_grants_same_permissions_as_mosquitto_acl():
    rules = acl.render_emqx_acl(acl.build_permissions({"gate": "site"}, [], ["stolen"])).splitlines()
    assert '{allow, {username, "gate"}, subscribe, ["acclimate/v1/down/gate/+", "acclimate/v1/fleet/site/+"]}.' in rules
    assert [rule for rule in rules if "stolen" in rule] == ['{deny, {username, "stolen"}, all, ["#", "$SYS/#"]}.']
    assert rules[-1] == '{deny, all, all, ["acclimate/v1/#"]}.'


def test_deployment_files_pass_validators(tmp_path):
    for unit_path in (DEPLOY_DIRECTORY / "systemd").iterdir():
        unit_text = unit_path.read_text().replace("/opt/acclimate/bin/acclimate", str(ACCLIMATE_EXECUTABLE))
        (tmp_path / unit_path.name).write_text(unit_text)
    command = [require_program("systemd-analyze"), "verify", *tmp_path.iterdir()]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    compose_path = DEPLOY_DIRECTORY / "containers/compose.yaml"
    subprocess.run([binaries.find_binary("docker-compose"), "-f", compose_path, "config", "-q"], check=True)
    alerts_path = DEPLOY_DIRECTORY / "prometheus/alerts.yml"
    subprocess.run([require_program("promtool"), "check", "rules", alerts_path], check=True)
