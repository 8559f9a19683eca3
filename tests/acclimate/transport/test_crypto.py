"""Tests of manifest signatures and join tokens."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from acclimate import AcclimateError
from acclimate.transport.crypto import decode_token, encode_token, sign_manifest, verify_manifest
from schemas.provisioning import JoinToken
from tests.harness.support import make_expert, make_manifest

SIGNING_KEY = Ed25519PrivateKey.generate()
UNTRUSTED_KEY = Ed25519PrivateKey.generate()
TRUSTED_PUBLIC_KEYS = [
    Ed25519PrivateKey.generate().public_key().public_bytes_raw(),
    SIGNING_KEY.public_key().public_bytes_raw(),
]
MANIFEST = make_manifest(make_expert("day"), serial=5)
TAMPERED_MANIFEST_JSON = make_manifest(make_expert("x"), serial=5).model_dump_json()


def test_verification_accepts_any_trusted_key():
    signed_manifest = sign_manifest(MANIFEST, SIGNING_KEY)
    assert verify_manifest(signed_manifest, TRUSTED_PUBLIC_KEYS, "cam", current_manifest=MANIFEST) == MANIFEST


@pytest.mark.parametrize(
    ("signed_manifest", "expected_error"),
    [
        (sign_manifest(MANIFEST, UNTRUSTED_KEY), "did not sign"),
        (sign_manifest(MANIFEST, SIGNING_KEY).model_copy(update={"manifest": TAMPERED_MANIFEST_JSON}), "did not sign"),
        (sign_manifest(make_manifest(device="other", serial=9), SIGNING_KEY), "meant for other"),
        (sign_manifest(make_manifest(serial=4), SIGNING_KEY), "older than 5"),
    ],
)
def test_verification_rejects_forged_tampered_misaddressed_or_replayed_manifest(signed_manifest, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        verify_manifest(signed_manifest, TRUSTED_PUBLIC_KEYS, "cam", current_manifest=MANIFEST)


def test_token_decoder_strips_whitespace_and_rejects_truncation():
    token = JoinToken(url="https://hub:1", ca="0" * 64, name="cam", secret="s")
    assert decode_token(f" {encode_token(token)}\r\n") == token
    with pytest.raises(AcclimateError, match="invalid or incomplete join token"):
        decode_token(encode_token(token)[:-9])
