"""Start-up of the hub and of its HTTP servers."""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from acclimate.errors import AcclimateError
from acclimate.utils.filesystem import write_atomically
from cloud_hub.api import create_app
from cloud_hub.hub import Hub
from cloud_hub.security.broker_admin import BrokerAdmin
from cloud_hub.security.certificate_authority import CertificateAuthority
from cloud_hub.settings import LOOPBACK, HubSettings


def open_listener(address: str, port: int, setting_name: str) -> socket.socket:
    """Return a listening socket. If `port` is in use, the error names `setting_name` as the setting to change."""
    try:
        return socket.create_server((address, port), backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise AcclimateError(f"port {port} is in use; free it, or change {setting_name}") from None
        raise AcclimateError(f"cannot listen on {address}:{port}: {error.strerror}") from None


def prepare_security_files(hub_directory: Path, settings: HubSettings) -> CertificateAuthority:
    """Write the keys, certificates, ACL and CRL that the hub, the broker and the object store need to start."""
    authority = CertificateAuthority(hub_directory)
    endpoints = (
        get_endpoint(server)
        for get_endpoint in (settings.get_internal_endpoint, settings.get_public_endpoint)
        for server in (settings.broker, settings.store)
    )
    authority.write_certificates([settings.host, settings.local_address, *(endpoint.host for endpoint in endpoints)])
    BrokerAdmin(hub_directory, settings, authority).write_initial_files()
    return authority


@contextmanager
def serve_hub(hub_directory: Path, settings: HubSettings, authority: CertificateAuthority) -> Iterator[Hub]:
    with ExitStack() as exit_stack:
        https_listener = exit_stack.enter_context(open_listener(settings.bind_address, settings.port, "hub.port"))
        http_listener = exit_stack.enter_context(open_listener(LOOPBACK, settings.dashboard_port, "hub.dashboard_port"))
        if settings.ray:
            from cloud_hub.workers import ray_worker

            exit_stack.enter_context(ray_worker.connect_to_cluster(settings.ray))
        hub = exit_stack.enter_context(Hub(hub_directory, settings, authority))
        app = create_app(hub)
        exit_stack.enter_context(
            _run_http_server(
                app,
                https_listener,
                ssl_certfile=authority.server_certificate_file,
                ssl_keyfile=authority.server_key_file,
            )
        )
        # Browsers do not trust the hub's CA, so the dashboard is also served over plain HTTP, on loopback only.
        exit_stack.enter_context(_run_http_server(app, http_listener))
        write_atomically(hub_directory / "access/url", f"https://{settings.local_address}:{settings.port}")
        yield hub


@contextmanager
def _run_http_server(app: FastAPI, listener: socket.socket, **tls_options: Any) -> Iterator[None]:
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app, log_config=None, log_level="error", lifespan="off", timeout_graceful_shutdown=1, **tls_options
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = server.force_exit = True  # Without `force_exit`, an idle connection delays shutdown.
        thread.join()
