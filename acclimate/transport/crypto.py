"""The key, join token and signed manifest formats that the hub and devices share."""

import base64
from collections.abc import Iterable
from contextlib import suppress

import httpx
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from pydantic import ValidationError

from acclimate.errors import AcclimateError
from schemas.base import format_validation_error
from schemas.manifest import Manifest, SignedManifest
from schemas.provisioning import JoinToken

TOKEN_PREFIX = "acj1."
MAX_TOKEN_LENGTH = 4096


def generate_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def serialize_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def serialize_pem(document: x509.Certificate | x509.CertificateSigningRequest) -> bytes:
    return document.public_bytes(serialization.Encoding.PEM)


def create_csr(key: ec.EllipticCurvePrivateKey) -> str:
    """Return a PEM certificate signing request for `key`. Its subject is empty, because the hub assigns the name."""
    return serialize_pem(x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())).decode()


def compute_fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def encode_token(token: JoinToken) -> str:
    return TOKEN_PREFIX + base64.urlsafe_b64encode(token.model_dump_json().encode()).decode().rstrip("=")


def decode_token(text: str) -> JoinToken:
    with suppress(ValueError, httpx.InvalidURL):
        base64_text = text.strip().removeprefix(TOKEN_PREFIX)[:MAX_TOKEN_LENGTH]
        token = JoinToken.model_validate_json(base64.urlsafe_b64decode(base64_text + "=="))
        if httpx.URL(token.url).host:
            return token
    raise AcclimateError("invalid or incomplete join token; copy it again from `acclimate provision`")


def sign_manifest(manifest: Manifest, key: ed25519.Ed25519PrivateKey) -> SignedManifest:
    json_text = manifest.model_dump_json()
    return SignedManifest(manifest=json_text, signature=key.sign(json_text.encode()))


def verify_manifest(
    signed_manifest: SignedManifest, public_keys: Iterable[bytes], device: str, current_manifest: Manifest | None = None
) -> Manifest:
    """Return the manifest if one of `public_keys` signed it for `device` and it is no older than `current_manifest`."""
    for key_bytes in public_keys:
        with suppress(InvalidSignature, ValueError):
            public_key = ed25519.Ed25519PublicKey.from_public_bytes(key_bytes)
            public_key.verify(signed_manifest.signature, signed_manifest.manifest.encode())
            break
    else:
        raise AcclimateError("refused a manifest that the hub did not sign: its signature matches no trusted key")
    try:
        manifest = Manifest.model_validate_json(signed_manifest.manifest)
    except ValidationError as error:
        raise AcclimateError(f"refused a manifest that is invalid: {format_validation_error(error)}") from None
    if manifest.device != device:
        raise AcclimateError(f"refused a manifest that was meant for {manifest.device}: this device is {device}")
    if current_manifest and manifest.serial < current_manifest.serial:
        raise AcclimateError(
            f"refused manifest {manifest.serial}: it is older than {current_manifest.serial}, the current serial number"
        )
    return manifest
