"""Mosquitto and Garage as user-managed servers, with certificates from an external CA."""

import secrets
import socket
import ssl
import subprocess
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from unittest import mock

from cloud_hub.security import certificate_authority
from cloud_hub.server import prepare_security_files
from cloud_hub.settings import LOOPBACK, HubSettings
from deploy.services.binaries import find_binary
from deploy.services.local_stack import ServerSupervisor, assign_free_ports, get_hub_directory
from deploy.services.processes import run_server
from tests.harness.support import run_command
from tests.harness.tcp_relay import RelayControl, run_relay

GARAGE_CONFIG = """
metadata_dir = "{directory}/meta"
data_dir = "{directory}/data"
db_engine = "sqlite"
replication_factor = 1
rpc_bind_addr = "127.0.0.1:{free_ports.port}"
rpc_public_addr = "127.0.0.1:{free_ports.port}"
rpc_secret = "{secret}"
s3_api = {{ s3_region = "garage", api_bind_addr = "127.0.0.1:{free_ports.store.port}" }}
"""


def _make_port_check(port):
    return lambda: socket.create_connection((LOOPBACK, port)).close()


@contextmanager
def _run_garage(directory, store_settings, authority):
    """Run Garage behind a TLS relay, because Garage does not support TLS."""
    free_ports = assign_free_ports(HubSettings())
    config_path = directory / "garage.toml"
    config_path.write_text(
        GARAGE_CONFIG.format(directory=directory, free_ports=free_ports, secret=secrets.token_hex(32))
    )
    command = [find_binary("garage"), "-c", config_path]
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(authority.server_certificate_file, authority.server_key_file)

    def run_garage_cli(*arguments):
        return subprocess.run([*command, *arguments], check=True, capture_output=True, text=True).stdout

    with (
        run_server([*command, "server"], directory / "garage.log", _make_port_check(free_ports.store.port)),
        run_relay(free_ports.store.port, RelayControl(store_settings.port), tls_context),
    ):
        run_garage_cli("layout", "assign", "-z", "here", "-c", "1G", run_garage_cli("node", "id", "-q")[:16])
        run_garage_cli("layout", "apply", "--version", "1")
        run_garage_cli(
            "key", "import", "--yes", store_settings.access_key, store_settings.secret_key.get_secret_value()
        )
        run_garage_cli("key", "allow", "--create-bucket", store_settings.access_key)
        yield


@contextmanager
def run_external_servers(state_directory):
    """Configure the hub in `state_directory` for an external broker and object store, and run both."""
    servers_directory = state_directory / "external"
    servers_directory.mkdir()
    with mock.patch.object(certificate_authority, "VALID_FROM", datetime(2026, 6, 1, tzinfo=timezone.utc)):
        external_authority = certificate_authority.CertificateAuthority(servers_directory)
        external_authority.write_certificates([LOOPBACK, "localhost"])
    with (state_directory / "acclimate.toml").open("a") as file:
        for section in "broker", "store":
            file.write(f"{section}.ca = '{external_authority.ca_file}'\n{section}.public_host = 'localhost'\n")
        file.write("store.prefix = 'edge/acclimate'\nstore.region = 'garage'\n")
        file.write(f"store.access_key = 'GK{secrets.token_hex(12)}'\nstore.secret_key = '{secrets.token_hex(32)}'\n")
    prepare_output = run_command("hub", "--prepare", "--dir", state_directory).stdout
    broker_config = Path(prepare_output.strip().partition(": ")[2]).read_text()
    broker_config = broker_config.replace("/path/to/your/broker.crt", str(external_authority.server_certificate_file))
    broker_config = broker_config.replace("/path/to/your/broker.key", str(external_authority.server_key_file))
    config_path = servers_directory / "mosquitto.conf"
    config_path.write_text(f"user root\nper_listener_settings true\n{broker_config}")

    settings = HubSettings.load_settings(state_directory)
    command = [find_binary("mosquitto"), "-c", config_path]
    hub_authority = prepare_security_files(get_hub_directory(state_directory), settings)
    with (
        run_server(command, servers_directory / "mosquitto.log", _make_port_check(settings.broker.port)) as broker,
        _run_garage(servers_directory, settings.store, external_authority),
    ):
        yield ServerSupervisor(get_hub_directory(state_directory), settings, hub_authority, {"broker": broker})
