"""TLS client contexts that trust only the specified CA certificates."""

import ssl
import time
from pathlib import Path
from typing import Any

# A system time before 2026 means that the clock is unset. Certificates from external CAs would appear not yet valid.
MIN_VALID_TIMESTAMP_S = 1_767_225_600
NO_CHECK_TIME_FLAG = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME.


def create_tls_context(ca_certificates: Path | str, identity_file: Path | None = None) -> ssl.SSLContext:
    """Trust `ca_certificates`, a PEM file or PEM text. `identity_file` is a PEM file with a certificate and its key."""
    context = ssl.create_default_context(
        cadata=ca_certificates if isinstance(ca_certificates, str) else ca_certificates.read_text()
    )
    if identity_file:
        context.load_cert_chain(identity_file)
    _configure_time_check(context)
    return context


class RenewableTlsContext(ssl.SSLContext):
    """Delegates each connection to the replaceable `current_context`, because an SSLContext cannot remove a CA."""

    current_context: ssl.SSLContext

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        context = self.current_context
        _configure_time_check(context)
        return context.wrap_socket(*arguments, **options)


def _configure_time_check(context: ssl.SSLContext) -> None:
    """Verify the validity period of certificates, unless the system clock is unset."""
    flags = int(context.verify_flags) & ~NO_CHECK_TIME_FLAG
    context.verify_flags = ssl.VerifyFlags(flags | (NO_CHECK_TIME_FLAG if time.time() < MIN_VALID_TIMESTAMP_S else 0))
