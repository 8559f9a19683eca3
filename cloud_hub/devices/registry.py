"""The registry of devices and observers: provisioning, joining, certificate renewal and revocation."""

import hashlib
import hmac
import logging
import secrets
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import cycle, islice

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from acclimate.errors import AcclimateError
from acclimate.transport import crypto
from acclimate.transport.tls import MIN_VALID_TIMESTAMP_S
from cloud_hub.devices.settings_overrides import SettingsOverrides
from cloud_hub.security import acl
from cloud_hub.security.broker_admin import BrokerAdmin
from cloud_hub.security.certificate_authority import LEAF_TTL, CertificateAuthority
from cloud_hub.settings import HubSettings
from cloud_hub.storage.database import SessionFactory
from cloud_hub.storage.tables import CertificateRow, DeviceRow
from schemas.manifest import Expert
from schemas.provisioning import (
    DEFAULT_GROUP,
    Credentials,
    DeviceConfig,
    DeviceSelector,
    JoinRequest,
    JoinToken,
    ObserverCredentials,
    ObserverRequest,
    ProvisionRequest,
    ProvisionResponse,
)

log = logging.getLogger(__name__)
TOKEN_TTL_S = 30 * 86_400
MUTE_DURATION_S = 300
MONITOR_CERTIFICATE_TTL = timedelta(days=7)


class DeviceRegistry:
    """`rows` contains every device and observer, and `joined_devices` the devices that are now in the fleet.

    A change replaces both dictionaries instead of mutating them.
    """

    def __init__(
        self,
        settings: HubSettings,
        session_factory: SessionFactory,
        authority: CertificateAuthority,
        broker_admin: BrokerAdmin,
    ) -> None:
        self.revision = 0
        self.settings_overrides = SettingsOverrides(session_factory)
        self.muted_until_s: dict[str, float] = {}
        self._settings = settings
        self._session_factory = session_factory
        self._authority = authority
        self._broker_admin = broker_admin
        self._lock = threading.RLock()
        self._monitor_names = islice(cycle(acl.MONITOR_NAMES), secrets.randbelow(len(acl.MONITOR_NAMES)), None)
        self._shared_credentials = {
            "broker": settings.get_public_endpoint(settings.broker),
            "store": settings.get_public_endpoint(settings.store),
            "authorities": authority.pem,
            "server_authorities": settings.read_server_cas(),
            "signing_keys": (authority.signing_key.public_key().public_bytes_raw(),),
        }
        self._shared_credentials_hash = hashlib.sha256(repr(self._shared_credentials).encode()).hexdigest()
        self.rows: dict[str, DeviceRow] = {}
        with session_factory() as session:
            self._cache_rows(session.scalars(select(DeviceRow)).all())
        self._update_broker_access()

    def select_devices(self, targets: DeviceSelector, group: str | None) -> list[DeviceRow]:
        """Return the joined and invited devices that match `targets`. Raise if a name or a tag matches no device."""
        rows = [
            row for row in self.rows.values() if not (row.revoked or row.is_observer) and group in (None, row.group)
        ]
        names = {row.name for row in rows}
        tags = {tag for row in rows for tag in row.tags}
        unmatched_criteria = [f"is named {name}" for name in targets.devices if name not in names]
        unmatched_criteria += [f"has the tag {tag}" for tag in targets.tags if tag not in tags]
        if unmatched_criteria:
            raise AcclimateError(f"no device {f'in the group {group} ' if group else ''}{unmatched_criteria[0]}")
        return [row for row in rows if targets.matches_device(row.name, row.tags)]

    def provision_devices(self, request: ProvisionRequest) -> tuple[ProvisionResponse, list[str]]:
        """Apply `request` atomically. Return the response and the names of the devices that changed."""
        if time.time() < MIN_VALID_TIMESTAMP_S:
            raise AcclimateError("cannot issue join tokens while the hub's clock is not set: they would expire early")
        with self._lock:
            previous_rows = self.rows
            changed_names = []
            with self._begin_transaction() as (session, updated_rows):
                rows = {row.name: row for row in session.scalars(select(DeviceRow))}
                for config in request.devices:
                    if config.name not in rows:
                        rows[config.name] = DeviceRow(name=config.name, group=config.group or DEFAULT_GROUP, expiry_s=0)
                        session.add(rows[config.name])
                    if _apply_config(rows[config.name], config, request.reinstate):
                        changed_names.append(config.name)
                    updated_rows.append(rows[config.name])
                settings_by_name = {config.name: config.settings for config in request.devices}
                changed_names += self.settings_overrides.stage_overrides("device", settings_by_name, session)
            self.settings_overrides.reload_overrides()
            for name in changed_names:
                if name in previous_rows and previous_rows[name].revoked and not self.rows[name].revoked:
                    # The revoked client must be disconnected before its name regains its permissions.
                    self._broker_admin.disconnect_client(name)
            self._update_broker_access()
        hub_url = f"https://{self._settings.host}:{self._settings.port}"
        tokens = {}
        skip_reasons = {}
        for row in updated_rows:
            if row.revoked or row.certificate:
                skip_reasons[row.name] = (
                    "is revoked; give --reinstate to invite it again" if row.revoked else "has joined"
                )
            else:
                token = JoinToken(url=hub_url, ca=self._authority.fingerprint, name=row.name, secret=row.secret)
                tokens[row.name] = crypto.encode_token(token)
        return ProvisionResponse(tokens=tokens, skipped=skip_reasons), list(dict.fromkeys(changed_names))

    def join_device(self, request: JoinRequest) -> Credentials:
        """Bind a join token to the first key that uses it. That key repeats the request to renew its certificate."""
        public_key = _read_csr_key(request.csr)
        with self._begin_transaction() as (session, updated_rows):
            row = session.get(DeviceRow, request.name)
            if not row or row.is_observer or not hmac.compare_digest(row.secret, request.secret):
                raise AcclimateError("invalid join token: the hub does not know its name and secret")
            if row.revoked:
                raise AcclimateError(f"{row.name} has been revoked")
            if not row.certificate:
                is_expired = row.expiry_s < time.time()
                if is_expired and not self._authority.has_issued(request.certificate, row.name, public_key):
                    raise AcclimateError(f"this join token has expired; run `acclimate provision {row.name}` again")
                log.info("%s joined", row.name)
            elif _read_certificate_key(row) != public_key:
                raise AcclimateError(f"this join token has already been used: another device joined as {row.name}")
            if not row.certificate or self._needs_renewal(row):
                self._issue_certificate(session, row, public_key)
                updated_rows.append(row)
        device_credentials = {
            "name": row.name,
            "group": row.group,
            "certificate": row.certificate,
            "sources": row.sources,
            "revision": self.compute_credentials_revision(row),
        }
        return Credentials.model_validate(self._shared_credentials | device_credentials)

    def compute_credentials_revision(self, row: DeviceRow) -> str:
        """Return an HMAC, because the revision is published and a plain hash would allow guessing camera passwords."""
        credentials = repr((self._shared_credentials_hash, row.certificate, row.sources))
        return hmac.new(row.secret.encode(), credentials.encode(), "sha256").hexdigest()

    def renew_certificates(self) -> None:
        """Reissue certificates past half their validity. Devices fetch them when their manifest shows the change."""
        with self._lock:
            with self._begin_transaction() as (session, updated_rows):
                for name in [name for name, row in self.joined_devices.items() if self._needs_renewal(row)]:
                    row = session.get_one(DeviceRow, name)
                    updated_rows.append(row)
                    self._issue_certificate(session, row, _read_certificate_key(row))
                session.execute(delete(CertificateRow).where(CertificateRow.expiry_s < time.time() - TOKEN_TTL_S))
            self._update_broker_access()

    def revoke_devices(self, names: Sequence[str]) -> list[str]:
        """Revoke the devices or observers in `names`, and return the manual steps that remain on the broker."""
        with self._lock:
            with self._begin_transaction() as (session, updated_rows):
                updated_rows += self._load_rows(session, names)
                mark_revoked(session, updated_rows)
            return [] if self._update_broker_access() else self._broker_admin.list_manual_steps(names)

    def update_muted_devices(self, names: Collection[str], now_s: float) -> None:
        """Deny publishing to `names` for MUTE_DURATION_S, and allow it again for devices whose mute has expired."""
        with self._lock:
            previous_mutes = self.muted_until_s
            unexpired_mutes = {name: expiry_s for name, expiry_s in previous_mutes.items() if expiry_s > now_s}
            self.muted_until_s = dict.fromkeys(names, now_s + MUTE_DURATION_S) | unexpired_mutes
            if self.muted_until_s.keys() != previous_mutes.keys():
                self._update_broker_access()

    def record_erasure(self, names: Sequence[str]) -> None:
        with self._begin_transaction() as (session, updated_rows):
            for row in self._load_rows(session, names):
                row.erasure_count += 1
                updated_rows.append(row)

    def _load_rows(self, session: Session, names: Sequence[str]) -> Sequence[DeviceRow]:
        if unknown_names := [name for name in names if name not in self.rows]:
            raise AcclimateError(f"no device or observer is named {unknown_names[0]}")
        return session.scalars(select(DeviceRow).where(DeviceRow.name.in_(names))).all()

    def create_observer(self, request: ObserverRequest) -> ObserverCredentials:
        """Issue a read-only certificate. A name can be reused only by an observer that a key rotation invalidated."""
        public_key = _read_csr_key(request.csr)
        endpoint = self._settings.get_public_endpoint(self._settings.broker)
        with self._lock:
            if not request.name:
                name = next(self._monitor_names)
                certificate = self._authority.issue_certificate(name, public_key, MONITOR_CERTIFICATE_TTL)
                certificate_pem = crypto.serialize_pem(certificate).decode()
            elif (existing_row := self.rows.get(request.name)) and not (
                existing_row.is_observer
                and not existing_row.revoked
                and not self._authority.is_current_certificate(existing_row.certificate or "")
            ):
                raise AcclimateError(f"the name {request.name} is already in use by a device or an observer")
            else:
                with self._begin_transaction() as (session, updated_rows):
                    row = session.merge(DeviceRow(name=request.name, group="", secret="", expiry_s=0, is_observer=True))
                    certificate_pem = self._issue_certificate(session, row, public_key)
                    updated_rows.append(row)
                self._update_broker_access()
        return ObserverCredentials(
            broker=endpoint, certificate=certificate_pem, authorities=self._broker_admin.trusted_cas
        )

    def set_pins(self, pins_by_device: Mapping[str, Mapping[str, Expert]]) -> None:
        """Replace the pins of each device in `pins_by_device`. Pins map a camera name to an expert."""
        with self._begin_transaction() as (session, updated_rows):
            updated_rows += session.scalars(select(DeviceRow).where(DeviceRow.name.in_(pins_by_device)))
            for row in updated_rows:
                row.pins = dict(pins_by_device[row.name])

    def _needs_renewal(self, row: DeviceRow) -> bool:
        is_past_half_validity = row.expiry_s - time.time() < self._settings.certificate_days * 86_400 / 2
        return is_past_half_validity or not self._authority.is_current_certificate(row.certificate or "")

    def _issue_certificate(self, session: Session, row: DeviceRow, public_key: ec.EllipticCurvePublicKey) -> str:
        ttl = LEAF_TTL if row.is_observer else timedelta(days=self._settings.certificate_days)
        certificate = self._authority.issue_certificate(row.name, public_key, ttl)
        row.certificate = crypto.serialize_pem(certificate).decode()
        row.expiry_s = certificate.not_valid_after_utc.timestamp()
        serial = str(certificate.serial_number)
        session.add(CertificateRow(serial=serial, name=row.name, expiry_s=row.expiry_s, revoked=False))
        return row.certificate

    @contextmanager
    def _begin_transaction(self) -> Iterator[tuple[Session, list[DeviceRow]]]:
        """Yield a session and a list. After the commit, the rows added to the list replace the cached ones."""
        with self._lock:
            updated_rows: list[DeviceRow] = []
            with self._session_factory.begin() as session:
                yield session, updated_rows
            if updated_rows:
                self._cache_rows(updated_rows)

    def _cache_rows(self, rows: Sequence[DeviceRow]) -> None:
        self.rows = dict(sorted((self.rows | {row.name: row for row in rows}).items()))
        self.joined_devices = {
            name: row for name, row in self.rows.items() if row.certificate and not (row.revoked or row.is_observer)
        }
        self.revision += 1

    def _update_broker_access(self) -> bool:
        """Write the ACL and the CRL, and return whether the broker was signaled to reload them.

        The ACL includes invited devices, so that the broker has loaded it by the time that they connect.
        """
        active_rows = [row for row in self.rows.values() if not row.revoked]
        permissions = acl.build_permissions(
            {row.name: row.group for row in active_rows if not row.is_observer},
            [row.name for row in active_rows if row.is_observer],
            [name for name, row in self.rows.items() if row.revoked],
            self.muted_until_s,
        )
        with self._session_factory() as session:
            revoked_serials = session.scalars(select(CertificateRow.serial).where(CertificateRow.revoked)).all()
        return self._broker_admin.update_access(permissions, list(map(int, revoked_serials)))


def mark_revoked(session: Session, rows: Sequence[DeviceRow]) -> None:
    """Mark `rows` and all certificates issued to their names as revoked."""
    for row in rows:
        row.revoked = True
    session.execute(
        update(CertificateRow).where(CertificateRow.name.in_([row.name for row in rows])).values(revoked=True)
    )


def _apply_config(row: DeviceRow, config: DeviceConfig, reinstate: bool) -> bool:
    """Apply `config` to `row`. Return whether anything changed, apart from the expiry of a valid token."""
    if row.is_observer:
        raise AcclimateError(f"cannot provision {row.name}: it is an observer")
    if row.revoked and not reinstate:
        return False
    if config.group not in (None, row.group) and not row.revoked:
        raise AcclimateError(f"{row.name} is in the group {row.group}; to move it, revoke and reinstate it")
    requested_values = {
        "tags": config.tags and tuple(sorted({*config.tags})),
        "hardware": config.hardware,
        "sources": config.sources,
    }
    changes: dict[str, object] = {
        name: value for name, value in requested_values.items() if value is not None and value != getattr(row, name)
    }
    if row.revoked:
        changes |= {"revoked": False, "certificate": None, "pins": {}, "group": config.group or row.group}
    if row.revoked or (not row.certificate and row.expiry_s < time.time()):
        changes["secret"] = secrets.token_hex(16)
    for name, value in changes.items():
        setattr(row, name, value)
    if not row.certificate:
        row.expiry_s = time.time() + TOKEN_TTL_S
    return bool(changes)


def _read_certificate_key(row: DeviceRow) -> ec.EllipticCurvePublicKey:
    public_key = x509.load_pem_x509_certificate((row.certificate or "").encode()).public_key()
    assert isinstance(public_key, ec.EllipticCurvePublicKey)
    return public_key


def _read_csr_key(csr_pem: str) -> ec.EllipticCurvePublicKey:
    with suppress(ValueError):
        csr = x509.load_pem_x509_csr(csr_pem.encode())
        public_key = csr.public_key()
        if csr.is_signature_valid and isinstance(public_key, ec.EllipticCurvePublicKey) and public_key.key_size >= 256:
            return public_key
    raise AcclimateError(
        "invalid certificate request: expected PEM, self-signed with an elliptic-curve key of at least 256 bits"
    )
