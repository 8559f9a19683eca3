"""Run the `acclimate` executable in subprocesses."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from acclimate import AcclimateError, Fleet
from cloud_hub.settings import HubSettings
from deploy.services.local_stack import assign_free_ports

ACCLIMATE_EXECUTABLE = Path(sys.executable).with_name("acclimate")
OFFLINE_BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
ValueT = TypeVar("ValueT")


def poll_until(condition: Callable[[], ValueT], timeout_s: float = 120, interval_s: float = 0.1) -> ValueT:
    """Return the first truthy result of `condition`. Retry after an AcclimateError, such as an unreachable hub."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        with suppress(AcclimateError):
            if value := condition():
                return value
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"the condition was not true within {timeout_s} s")
        time.sleep(interval_s)


def run_checked_command(state_directory: Path, *arguments: object) -> None:
    command = [ACCLIMATE_EXECUTABLE, *map(str, arguments), "--dir", state_directory]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def write_settings(state_directory: Path, extra_settings: str = "") -> HubSettings:
    """Write an `acclimate.toml` that uses free ports, and load it. `extra_settings` is appended to the [hub] table."""
    free_ports = assign_free_ports(HubSettings())
    state_directory.mkdir(parents=True, exist_ok=True)
    (state_directory / "acclimate.toml").write_text(
        f"[hub]\nport = {free_ports.port}\ndashboard_port = {free_ports.dashboard_port}\n"
        f"broker.port = {free_ports.broker.port}\nstore.port = {free_ports.store.port}\n{extra_settings}"
    )
    return HubSettings.load_settings(state_directory)


@contextmanager
def run_stack_process(state_directory: Path) -> Iterator[tuple[subprocess.Popen, Fleet]]:
    """Run `acclimate up`, and yield the process and a client when the stack is ready."""
    log_path = state_directory / "log"
    command: list[Path | str] = [ACCLIMATE_EXECUTABLE, "up", "--dir", state_directory]
    with log_path.open("w") as log_file, subprocess.Popen(command, stdout=log_file, stderr=log_file) as process:
        try:
            poll_until(lambda: "Acclimate is up" in log_path.read_text())
            with Fleet(state_directory) as fleet:
                yield process, fleet
        finally:
            process.terminate()
