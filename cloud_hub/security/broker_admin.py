"""Administration of the broker: its ACL, its certificate revocation list (CRL) and connections under other names."""

import logging
import os
import signal
import ssl
import tempfile
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from pathlib import Path

from acclimate.errors import AcclimateError
from acclimate.transport import crypto
from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import create_tls_context
from acclimate.utils.filesystem import write_atomically
from cloud_hub.security import acl
from cloud_hub.security.certificate_authority import CertificateAuthority
from cloud_hub.settings import HubSettings

log = logging.getLogger(__name__)
CONNECT_TIMEOUT_S = 5
TEMPORARY_CERTIFICATE_TTL = timedelta(minutes=10)


class BrokerAdmin:
    def __init__(self, hub_directory: Path, settings: HubSettings, authority: CertificateAuthority) -> None:
        self.acl_file = hub_directory / "broker/acl"
        self.crl_file = hub_directory / "broker/crl.pem"
        self.trusted_cas = authority.pem + settings.read_server_cas()
        self.endpoint = settings.get_internal_endpoint(settings.broker)
        self._settings = settings.broker
        self._authority = authority

    def write_initial_files(self) -> None:
        """Write an ACL and a CRL that admit no device, unless current ones exist. The broker needs both to start."""
        has_files = self.acl_file.exists() and self.crl_file.exists()
        if not has_files or not self._authority.is_current_crl(self.crl_file.read_bytes()):
            self._write_files(acl.build_permissions({}, (), ()), ())

    def update_access(self, permissions: Mapping[str, acl.Permissions], revoked_serials: Collection[int]) -> bool:
        """Write the ACL and the CRL, and return whether the broker was signaled to reload them."""
        self._write_files(permissions, revoked_serials)
        if not (pid_file := self._settings.pid_file):
            return False
        try:
            os.kill(int(pid_file.read_text()), signal.SIGHUP)
        except (OSError, ValueError) as error:
            log.warning("cannot signal the broker to reload %s: %s", self.acl_file, error)
            return False
        return True

    def list_manual_steps(self, revoked_names: Sequence[str]) -> list[str]:
        """Return the steps that an operator must take after a revocation if the hub cannot reload the broker."""
        if self._settings.kind == "emqx":
            return [
                f"Load {self.acl_file} into EMQX as its first file authorizer.",
                *(f"Run `emqx ctl clients kick {name}`." for name in revoked_names),
                "EMQX does not read the CRL: only the ACL blocks a revoked device, so do not reuse its name.",
            ]
        return [f"Copy {self.acl_file} and {self.crl_file} to the broker.", "Send Mosquitto SIGHUP."]

    def create_client(self, name: str, subscriptions: Sequence[str]) -> MqttClient:
        """Return a client that authenticates as `name` with a temporary certificate."""
        return MqttClient(self.endpoint.host, self.endpoint.port, self._create_tls_context(name), subscriptions)

    def disconnect_client(self, name: str) -> None:
        """Connect as `name`, which makes the broker close that client's connection. A CRL blocks only new ones."""
        with self.create_client(name, ["acclimate"]) as mqtt_client:
            if not mqtt_client.connected.wait(CONNECT_TIMEOUT_S):
                raise AcclimateError(f"cannot connect to the broker at {self.endpoint} to disconnect {name}")

    def _create_tls_context(self, name: str) -> ssl.SSLContext:
        key = crypto.generate_key()
        certificate = self._authority.issue_certificate(name, key.public_key(), TEMPORARY_CERTIFICATE_TTL)
        with tempfile.NamedTemporaryFile() as identity_file:
            identity_file.write(crypto.serialize_pem(certificate) + crypto.serialize_key(key))
            identity_file.flush()
            return create_tls_context(self.trusted_cas, Path(identity_file.name))

    def _write_files(self, permissions: Mapping[str, acl.Permissions], revoked_serials: Collection[int]) -> None:
        write_atomically(self.acl_file, acl.RENDERERS[self._settings.kind](permissions))
        previous_crl_pem = self.crl_file.read_bytes() if self.crl_file.exists() else None
        write_atomically(self.crl_file, self._authority.build_crl(revoked_serials, previous_crl_pem))
