"""Run Mosquitto and MinIO as child processes that terminate with their parent."""

import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from acclimate.errors import AcclimateError
from acclimate.utils import filesystem
from cloud_hub.security.certificate_authority import CertificateAuthority
from cloud_hub.settings import HubSettings
from cloud_hub.storage.object_store import create_object_store
from deploy.services import binaries, broker_config

START_TIMEOUT_S = 60
STOP_TIMEOUT_S = 10
PR_SET_PDEATHSIG = 1
Process = subprocess.Popen[bytes]


@contextmanager
def run_broker(hub_directory: Path, settings: HubSettings, authority: CertificateAuthority) -> Iterator[Process]:
    config_path = broker_config.write_managed_config(hub_directory, settings, authority)
    log_path = config_path.with_name("log")
    address = settings.local_address, settings.broker.port
    command = [binaries.find_binary("mosquitto"), "-c", config_path]
    with run_server(command, log_path, lambda: socket.create_connection(address, 1).close()) as process:
        if settings.broker.pid_file:
            filesystem.write_atomically(settings.broker.pid_file, str(process.pid))
        yield process


def run_object_store(
    hub_directory: Path, settings: HubSettings, authority: CertificateAuthority
) -> AbstractContextManager[Process]:
    object_store = create_object_store(settings, authority)
    environment = {
        "MINIO_ROOT_USER": object_store.access_key,
        "MINIO_ROOT_PASSWORD": object_store.secret_key,
        **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"),
    }
    (hub_directory / "store").mkdir(exist_ok=True)
    command = [
        binaries.find_binary("minio"),
        "server",
        hub_directory / "store/data",
        "--address",
        f"{settings.bind_address}:{settings.store.port}",
        "--certs-dir",
        authority.server_certificate_file.parent,
        "--quiet",
    ]
    return run_server(command, hub_directory / "store/log", object_store.ensure_bucket, environment)


def raise_open_file_limit() -> None:
    """Raise the soft RLIMIT_NOFILE, usually 1,024, to the hard limit. Each connected device uses a file descriptor."""
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextmanager
def run_server(
    command: Sequence[object],
    log_path: Path,
    check_ready: Callable[[], None],
    environment: Mapping[str, str] | None = None,
) -> Iterator[Process]:
    """Start `command`, wait until `check_ready` stops raising, and terminate the process when the context exits."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    raise_open_file_limit()
    with log_path.open("ab") as log_file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env={name: value for name, value in os.environ.items() if not name.startswith("MINIO_")}
            | dict(environment or {}),
            start_new_session=True,  # Ctrl-C signals only the parent, which stops the servers last.
            preexec_fn=prctl and (lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM)),
        )
    try:
        _wait_until_ready(process, Path(str(command[0])).name, log_path, check_ready)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _wait_until_ready(process: Process, name: str, log_path: Path, check_ready: Callable[[], None]) -> None:
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline_s:
        try:
            return check_ready()
        except (OSError, AcclimateError):
            time.sleep(0.05)
    log_tail = log_path.read_text(errors="replace").strip().splitlines()[-1:] or ["its log is empty"]
    raise AcclimateError(f"{name} did not start: {log_tail[0]} (see {log_path})")
