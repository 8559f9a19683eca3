"""The hub's certificate authority (CA), its server certificates, and the key that signs manifests."""

import ipaddress
import secrets
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Annotated

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from pydantic import ConfigDict, Field

from acclimate.transport import crypto
from acclimate.transport.tls import MIN_VALID_TIMESTAMP_S
from acclimate.utils.filesystem import write_atomically
from schemas.base import Model

# These names cannot collide with a device name, which may not contain a colon.
HUB_NAME = "acclimate:hub"
OBSERVER_NAME = "acclimate:observer"
# A device without a battery-backed clock boots in 1970, and must still accept the hub's certificates.
VALID_FROM = datetime(1970, 1, 1, tzinfo=timezone.utc)
CA_TTL = timedelta(days=25 * 365)
LEAF_TTL = timedelta(days=5 * 365)
KEYS_FILE = "keys/authority.json"
ENABLED_CA_KEY_USAGES = "digital_signature", "key_cert_sign", "crl_sign"
DISABLED_CA_KEY_USAGES = (
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "encipher_only",
    "decipher_only",
)


class KeysFile(Model):
    """The keys are in one file so that a rotation is atomic. The last of `certificates` is the current CA certificate.

    Each of `cross_certificates` is a CA certificate signed by the previous CA, for devices that trust only an older CA.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    ca_key: Annotated[str, Field(alias="ca")]
    signing_key: Annotated[bytes, Field(alias="signing")]
    certificates: tuple[str, ...]
    cross_certificates: Annotated[tuple[str, ...], Field(alias="bridges")] = ()


def load_or_create_secret(
    path: Path, generate_secret: Callable[[], bytes] = lambda: secrets.token_hex(24).encode()
) -> bytes:
    if not path.exists():
        write_atomically(path, generate_secret())
    return path.read_bytes()


class CertificateAuthority:
    """In `hub_directory`, `keys/` is private to the hub, `tls/` is for the servers, and `access/` is for operators."""

    def __init__(self, hub_directory: Path) -> None:
        self.ca_file = hub_directory / "access/ca.pem"
        self.hub_file = hub_directory / "keys/hub.pem"
        self.observer_file = hub_directory / "access/observer.pem"
        self.server_certificate_file = hub_directory / "tls/public.crt"
        self.server_key_file = hub_directory / "tls/private.key"
        keys_json = load_or_create_secret(hub_directory / KEYS_FILE, lambda: _generate_keys(None))
        self._keys = KeysFile.model_validate_json(keys_json)
        self.pem = self._keys.certificates[-1]
        self.history_pem = "".join(self._keys.certificates)
        self._ca_certificate = x509.load_pem_x509_certificate(self.pem.encode())
        self._ca_key = crypto.load_key(self._keys.ca_key.encode())
        self._ca_name = self._ca_certificate.subject
        self.fingerprint = crypto.compute_fingerprint(self._ca_certificate)
        self.signing_key = ed25519.Ed25519PrivateKey.from_private_bytes(self._keys.signing_key)
        self.api_token = load_or_create_secret(hub_directory / "access/token").decode().strip()
        write_atomically(self.ca_file, self.pem)

    def write_certificates(self, hosts: Iterable[str]) -> None:
        """Write a new server certificate for `hosts`, and new client certificates for the hub and the observer."""
        server_key = crypto.load_key(
            load_or_create_secret(self.server_key_file, lambda: crypto.serialize_key(crypto.generate_key()))
        )
        builder = _create_builder(self._ca_key, _build_subject("acclimate:servers"), server_key.public_key(), LEAF_TTL)
        alternative_names = x509.SubjectAlternativeName(map(_build_alternative_name, sorted({*hosts})))
        builder = builder.add_extension(alternative_names, False)
        server_certificate = self._sign_certificate(builder, ExtendedKeyUsageOID.SERVER_AUTH)
        chain = crypto.serialize_pem(server_certificate).decode(), *reversed(self._keys.cross_certificates)
        write_atomically(self.server_certificate_file, "".join(chain))
        for name, path in (HUB_NAME, self.hub_file), (OBSERVER_NAME, self.observer_file):
            client_key = crypto.generate_key()
            client_certificate = self.issue_certificate(name, client_key.public_key(), LEAF_TTL)
            write_atomically(path, crypto.serialize_pem(client_certificate) + crypto.serialize_key(client_key))

    def issue_certificate(self, name: str, public_key: ec.EllipticCurvePublicKey, ttl: timedelta) -> x509.Certificate:
        """Return a client certificate with the common name `name`."""
        builder = _create_builder(self._ca_key, _build_subject(name), public_key, ttl)
        return self._sign_certificate(builder, ExtendedKeyUsageOID.CLIENT_AUTH)

    def is_current_certificate(self, certificate_pem: str) -> bool:
        return x509.load_pem_x509_certificate(certificate_pem.encode()).issuer == self._ca_name

    def is_current_crl(self, crl_pem: bytes) -> bool:
        return x509.load_pem_x509_crl(crl_pem).issuer == self._ca_name

    def has_issued(self, certificate_pem: str | None, name: str, public_key: ec.EllipticCurvePublicKey) -> bool:
        """Return whether the current CA signed `certificate_pem` for `name` and `public_key`."""
        with suppress(ValueError, TypeError, InvalidSignature):
            certificate = x509.load_pem_x509_certificate((certificate_pem or "").encode())
            certificate.verify_directly_issued_by(self._ca_certificate)
            return certificate.subject == _build_subject(name) and certificate.public_key() == public_key
        return False

    def build_crl(self, revoked_serials: Collection[int], previous_crl_pem: bytes | None) -> bytes:
        """Return a CRL of `revoked_serials`, or `previous_crl_pem` if it lists exactly those.

        A CRL that is expired or not yet valid makes the broker reject every client. The CRL therefore expires with the
        CA, and its issue time is a counter of seconds from 1970 that does not depend on any clock.
        """
        issue_time = VALID_FROM
        if previous_crl_pem and self.is_current_crl(previous_crl_pem):
            previous_crl = x509.load_pem_x509_crl(previous_crl_pem)
            if {entry.serial_number for entry in previous_crl} == set(revoked_serials):
                return previous_crl_pem
            # After a reload the broker retains the old CRLs too, and uses the one with the latest issue time.
            issue_time = previous_crl.last_update_utc + timedelta(seconds=1)
        entries = [x509.RevokedCertificateBuilder(serial, issue_time).build() for serial in revoked_serials]
        crl = (
            x509.CertificateRevocationListBuilder(self._ca_name, revoked_certificates=entries)
            .last_update(issue_time)
            .next_update(self._ca_certificate.not_valid_after_utc)
            .sign(self._ca_key, hashes.SHA256())
        )
        return crl.public_bytes(serialization.Encoding.PEM)

    def _sign_certificate(self, builder: x509.CertificateBuilder, key_usage: x509.ObjectIdentifier) -> x509.Certificate:
        return builder.add_extension(x509.ExtendedKeyUsage([key_usage]), False).sign(self._ca_key, hashes.SHA256())


def rotate_keys(hub_directory: Path) -> None:
    """Replace the CA key, the manifest signing key and the server key. The previous keys are permanently deleted."""
    previous_keys = KeysFile.model_validate_json((hub_directory / KEYS_FILE).read_bytes())
    (hub_directory / "tls/private.key").unlink(missing_ok=True)
    write_atomically(hub_directory / KEYS_FILE, _generate_keys(previous_keys))


def _generate_keys(previous_keys: KeysFile | None) -> bytes:
    """Return the JSON of a new keys file that extends the certificate history of `previous_keys`."""
    ca_key = crypto.generate_key()
    key_usage = x509.KeyUsage(
        **dict.fromkeys(ENABLED_CA_KEY_USAGES, True), **dict.fromkeys(DISABLED_CA_KEY_USAGES, False)
    )

    def sign_ca_certificate(issuer_key: ec.EllipticCurvePrivateKey) -> str:
        builder = _create_builder(issuer_key, _build_ca_name(ca_key), ca_key.public_key(), CA_TTL, is_ca=True)
        return crypto.serialize_pem(builder.add_extension(key_usage, True).sign(issuer_key, hashes.SHA256())).decode()

    keys = KeysFile(
        ca_key=crypto.serialize_key(ca_key).decode(),
        signing_key=secrets.token_bytes(32),
        certificates=(*(previous_keys.certificates if previous_keys else ()), sign_ca_certificate(ca_key)),
        cross_certificates=(
            (*previous_keys.cross_certificates, sign_ca_certificate(crypto.load_key(previous_keys.ca_key.encode())))
            if previous_keys
            else ()
        ),
    )
    return keys.model_dump_json().encode()


def _create_builder(
    issuer_key: ec.EllipticCurvePrivateKey,
    subject: x509.Name,
    public_key: ec.EllipticCurvePublicKey,
    ttl: timedelta,
    is_ca: bool = False,
) -> x509.CertificateBuilder:
    now = datetime.fromtimestamp(max(time.time(), MIN_VALID_TIMESTAMP_S), timezone.utc)
    return (
        x509.CertificateBuilder(_build_ca_name(issuer_key), subject, public_key, x509.random_serial_number())
        .not_valid_before(VALID_FROM)
        .not_valid_after(now + ttl)
        .add_extension(x509.BasicConstraints(is_ca, None), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False)
    )


def _build_ca_name(ca_key: ec.EllipticCurvePrivateKey) -> x509.Name:
    key_id = x509.SubjectKeyIdentifier.from_public_key(ca_key.public_key()).digest[:4].hex()
    return _build_subject(f"Acclimate CA {key_id}")


def _build_subject(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _build_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
