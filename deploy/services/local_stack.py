"""Run the broker, the object store and the hub on one machine, in one state directory."""

import logging
import os
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import SecretStr

from acclimate.errors import AcclimateError
from acclimate.utils import filesystem
from cloud_hub import server
from cloud_hub.hub import Hub
from cloud_hub.security.certificate_authority import CertificateAuthority, load_or_create_secret
from cloud_hub.settings import LOOPBACK, HubSettings
from deploy.services.processes import Process, run_broker, run_object_store

log = logging.getLogger(__name__)
SERVER_RUNNERS = {"broker": run_broker, "store": run_object_store}
MAX_EXIT_COUNT = 10
EXIT_WINDOW_S = 60
MAX_LOG_BYTES = 16 * 2**20


@dataclass
class ServerSupervisor:
    """Starts, restarts and stops the server processes. `name` is a key of SERVER_RUNNERS."""

    hub_directory: Path
    settings: HubSettings
    authority: CertificateAuthority
    processes: dict[str, Process] = field(default_factory=dict)
    _exit_stacks: dict[str, ExitStack] = field(default_factory=dict)
    _exit_timestamps_s: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_EXIT_COUNT))

    def start(self, name: str) -> None:
        exit_stack = self._exit_stacks.setdefault(name, ExitStack())
        exit_stack.close()
        runner = SERVER_RUNNERS[name]
        self.processes[name] = exit_stack.enter_context(runner(self.hub_directory, self.settings, self.authority))

    def stop(self) -> None:
        for exit_stack in reversed(self._exit_stacks.values()):
            exit_stack.close()

    def restart_exited_servers(self) -> None:
        """Restart servers that have exited, and truncate logs above MAX_LOG_BYTES.

        Raise AcclimateError after MAX_EXIT_COUNT exits within EXIT_WINDOW_S.
        """
        for name, process in self.processes.items():
            if (log_path := self.hub_directory / name / "log").stat().st_size > MAX_LOG_BYTES:
                os.truncate(log_path, 0)
            if process.poll() is not None:
                self._exit_timestamps_s.append(now_s := time.monotonic())
                reason = f"the {name} stopped with exit code {process.returncode}"
                if (
                    len(self._exit_timestamps_s) == MAX_EXIT_COUNT
                    and now_s - self._exit_timestamps_s[0] < EXIT_WINDOW_S
                ):
                    raise AcclimateError(f"{reason} ({MAX_EXIT_COUNT} exits within {EXIT_WINDOW_S} s); see {log_path}")
                log.warning("%s; restarting it", reason)
                self.start(name)


def get_hub_directory(state_directory: Path) -> Path:
    return state_directory.resolve() / "hub"


@contextmanager
def run_local_servers(state_directory: Path, settings: HubSettings) -> Iterator[ServerSupervisor]:
    """Run Mosquitto and MinIO, without the hub."""
    hub_directory = get_hub_directory(state_directory)
    if settings.broker.host or settings.store.host:
        raise AcclimateError("hub.broker.host or hub.store.host names an external server; run `acclimate hub` instead")
    with ExitStack() as exit_stack:
        ports = {
            "hub.port": settings.port,
            "hub.broker.port": settings.broker.port,
            "hub.store.port": settings.store.port,
        }
        with ExitStack() as listeners:  # Bind each port once, so that a conflict is reported with its setting's name.
            for setting_name, port in ports.items():
                listeners.enter_context(server.open_listener(settings.bind_address, port, setting_name))
        settings = configure_managed_servers(hub_directory, settings)
        supervisor = ServerSupervisor(hub_directory, settings, server.prepare_security_files(hub_directory, settings))
        exit_stack.callback(supervisor.stop)
        for name in SERVER_RUNNERS:
            supervisor.start(name)
        yield supervisor


def configure_managed_servers(hub_directory: Path, settings: HubSettings) -> HubSettings:
    """Return a copy of `settings` for the Mosquitto and MinIO processes that Acclimate starts."""
    settings = settings.model_copy(deep=True)
    settings.broker.kind = "mosquitto"
    settings.broker.pid_file = hub_directory / "broker/pid"
    settings.store.access_key = settings.store.access_key or "acclimate"
    settings.store.secret_key = settings.store.secret_key or SecretStr(
        load_or_create_secret(hub_directory / "keys/store.key").decode()
    )
    return settings


@contextmanager
def run_local_stack(state_directory: Path, settings: HubSettings) -> Iterator[tuple[ServerSupervisor, Hub]]:
    """Lock the hub directory, and run Mosquitto, MinIO and the hub."""
    with (
        filesystem.lock_directory(get_hub_directory(state_directory), "hub"),
        run_local_servers(state_directory, settings) as supervisor,
        server.serve_hub(supervisor.hub_directory, supervisor.settings, supervisor.authority) as hub,
    ):
        yield supervisor, hub


def assign_free_ports(settings: HubSettings) -> HubSettings:
    """Return a copy of `settings` that uses free loopback ports, so that several stacks can run on one machine."""
    settings = settings.model_copy(update={"host": LOOPBACK, "listen": None}, deep=True)
    with ExitStack() as exit_stack:
        listeners = [exit_stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(4)]
        ports = (listener.getsockname()[1] for listener in listeners)
        settings.port, settings.dashboard_port, settings.broker.port, settings.store.port = ports
    return settings
