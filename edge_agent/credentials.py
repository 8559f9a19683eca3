"""Joins a hub and renews the credentials. The private key is generated on the device and is never transmitted."""

import logging
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
from cryptography import x509

from acclimate.errors import AcclimateError
from acclimate.transport import crypto
from acclimate.transport.http_client import send_request
from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import RenewableTlsContext, create_tls_context
from acclimate.utils.backoff import Backoff
from acclimate.utils.filesystem import write_atomically
from schemas.base import Model
from schemas.manifest import Manifest
from schemas.provisioning import Credentials, JoinRequest, JoinToken

log = logging.getLogger(__name__)
CREDENTIALS_FILE = "credentials.json"
POLL_INTERVAL_S = 1.0
DISCONNECTED_TIMEOUT_S = 5.0
MAX_RETRY_INTERVAL_S = 600.0


class _StoredCredentials(Model):
    token: JoinToken
    credentials: Credentials


def has_joined(state_directory: Path) -> bool:
    return (state_directory / "device" / CREDENTIALS_FILE).exists()


class DeviceIdentity:
    """Loads the stored credentials, or joins the hub if there are none. Passing the same `token` again is a no-op."""

    def __init__(self, device_directory: Path, token: str | None = None) -> None:
        self._device_directory = device_directory
        self._credentials_file = device_directory / CREDENTIALS_FILE
        key_file = device_directory / "key.pem"
        new_token = crypto.decode_token(token) if token else None
        stored = (
            _StoredCredentials.model_validate_json(self._credentials_file.read_bytes())
            if self._credentials_file.exists()
            else None
        )
        if not (join_token := new_token or (stored and stored.token)):
            raise AcclimateError(
                f"no device credentials in {device_directory.parent}: pass --join TOKEN on the first run"
            )
        if stored and (join_token.name, join_token.url) != (stored.token.name, stored.token.url):
            raise AcclimateError(
                f"{device_directory.parent} has already joined as {stored.token.name} with a different token; "
                "use another --dir"
            )
        if not key_file.exists():  # Write the key first, so that an interrupted join is retried with the same key.
            write_atomically(key_file, crypto.serialize_key(crypto.generate_key()))
        self.token = join_token
        self._key_pem = key_file.read_bytes()
        if stored and join_token.secret == stored.token.secret:
            self.credentials = stored.credentials
        else:
            self.credentials = self._request_credentials(_fetch_pinned_ca(join_token))
        self.tls = RenewableTlsContext(ssl.PROTOCOL_TLS_CLIENT)
        self._install_certificate()

    def renew_credentials(self) -> None:
        """Request current credentials. The private key authenticates the request, so the certificate may be expired."""
        self.credentials = self._request_credentials(self.credentials.authorities, self.credentials.certificate)
        self._install_certificate()

    def _request_credentials(self, ca_certificates: str, certificate: str | None = None) -> Credentials:
        request = JoinRequest(
            name=self.token.name,
            secret=self.token.secret,
            csr=crypto.create_csr(crypto.load_key(self._key_pem)),
            certificate=certificate,
        )
        tls_context = create_tls_context(ca_certificates)
        with httpx.Client(base_url=self.token.url, verify=tls_context, trust_env=False, timeout=30) as client:
            credentials = Credentials.model_validate_json(send_request(client, "POST", "/v1/join", request).content)
        stored = _StoredCredentials(token=self.token, credentials=credentials)
        write_atomically(self._credentials_file, stored.model_dump_json())
        return credentials

    def _install_certificate(self) -> None:
        identity_file = self._device_directory / "identity.pem"
        write_atomically(identity_file, self.credentials.certificate.encode() + self._key_pem)
        ca_certificates = self.credentials.authorities + self.credentials.server_authorities
        self.tls.current_context = create_tls_context(ca_certificates, identity_file)


def _fetch_pinned_ca(token: JoinToken) -> str:
    """Return the CA certificate that `token` pins. No secret is sent until the server is verified against it."""
    with httpx.Client(base_url=token.url, verify=False, trust_env=False) as client:
        ca_bundle = send_request(client, "GET", "/v1/ca").content
    with suppress(ValueError):
        for ca_certificate in x509.load_pem_x509_certificates(ca_bundle):
            if crypto.compute_fingerprint(ca_certificate) == token.ca:
                return crypto.serialize_pem(ca_certificate).decode()
    raise AcclimateError(f"the server at {token.url} is not the hub that made this token: CA fingerprint mismatch")


class CredentialRenewer:
    """Renews outdated credentials on a background thread, with exponential backoff.

    They are also renewed after DISCONNECTED_TIMEOUT_S without a broker connection, because an expired certificate may
    be the cause, unless `can_transfer` returns False because the traffic quota is exhausted.
    """

    def __init__(
        self,
        identity: DeviceIdentity,
        mqtt_client: MqttClient,
        get_manifest: Callable[[], Manifest | None],
        can_transfer: Callable[[], bool],
    ) -> None:
        self.is_unknown_to_hub = False
        self._identity = identity
        self._mqtt_client = mqtt_client
        self._get_manifest = get_manifest
        self._can_transfer = can_transfer
        self._stop_event = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run_renewal_loop, name="identity", daemon=True).start()

    def stop(self) -> None:
        self._stop_event.set()

    def _is_outdated(self) -> bool:
        manifest = self._get_manifest() if self._mqtt_client.connected.is_set() else None
        return self.is_unknown_to_hub or bool(
            manifest and manifest.credentials not in (None, self._identity.credentials.revision)
        )

    def _run_renewal_loop(self) -> None:
        last_connected_s = time.monotonic()
        backoff = Backoff(DISCONNECTED_TIMEOUT_S, MAX_RETRY_INTERVAL_S)
        last_error_text = None
        while not self._stop_event.wait(POLL_INTERVAL_S):
            now_s = time.monotonic()
            if self._mqtt_client.connected.is_set() or not self._can_transfer():
                last_connected_s = now_s
            if not self._is_outdated() and now_s - last_connected_s < DISCONNECTED_TIMEOUT_S:
                backoff.reset_delay()
            elif backoff.is_due(now_s):
                backoff.schedule_retry(now_s)
                try:
                    self._renew_credentials()
                except (AcclimateError, OSError, ValueError) as error:
                    if str(error) != last_error_text:
                        log.warning("cannot renew the certificate: %s", error)
                    last_error_text = str(error)

    def _renew_credentials(self) -> None:
        self._identity.renew_credentials()
        if self.is_unknown_to_hub:
            self.is_unknown_to_hub = False
            self._mqtt_client.resend_retained()
