"""The `acclimate` entry point. Commands import their dependencies when they run, so that `--help` starts quickly."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from acclimate.errors import AcclimateError
from acclimate.version import VERSION
from deploy.commands.agent import run_agent
from deploy.commands.audit import show_audit_log
from deploy.commands.backup import create_backup
from deploy.commands.dashboard import print_dashboard_url
from deploy.commands.demo import run_demo
from deploy.commands.doctor import run_diagnostics
from deploy.commands.erase import erase_device_frames
from deploy.commands.federate import run_federated_job
from deploy.commands.hub import run_hub
from deploy.commands.install import install_components
from deploy.commands.mode import set_group_mode
from deploy.commands.monitor import monitor_traffic
from deploy.commands.observer import create_observer
from deploy.commands.pin import pin_model
from deploy.commands.pool import pool_app
from deploy.commands.provision import provision_devices
from deploy.commands.pull import pull_model
from deploy.commands.push import push_model
from deploy.commands.restore import restore_backup
from deploy.commands.revoke import revoke_access
from deploy.commands.rollback import roll_back_model
from deploy.commands.rollout import manage_rollout
from deploy.commands.rotate import rotate_keys
from deploy.commands.set import configure_devices
from deploy.commands.status import show_status
from deploy.commands.train import train_experts
from deploy.commands.up import run_stack

# `--help` lists the commands in this order.
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo,
    "up": run_stack,
    "hub": run_hub,
    "train": train_experts,
    "agent": run_agent,
    "install": install_components,
    "provision": provision_devices,
    "revoke": revoke_access,
    "set": configure_devices,
    "observer": create_observer,
    "push": push_model,
    "pull": pull_model,
    "rollout": manage_rollout,
    "rollback": roll_back_model,
    "pin": pin_model,
    "mode": set_group_mode,
    "federate": run_federated_job,
    "erase": erase_device_frames,
    "backup": create_backup,
    "restore": restore_backup,
    "rotate": rotate_keys,
    "status": show_status,
    "monitor": monitor_traffic,
    "doctor": run_diagnostics,
    "audit": show_audit_log,
    "dashboard": print_dashboard_url,
}
EXTRA_BY_MODULE = {"cv2": "device", "onnxruntime": "device", "matplotlib": "demo", "ray": "ray"}
PROJECT_PACKAGES = ("acclimate", "edge_agent", "cloud_hub", "deploy")

app = typer.Typer(
    help="Keep a fleet's vision models accurate when the scene changes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_name, command_function in COMMANDS.items():
    app.command(command_name)(command_function)
app.add_typer(pool_app, name="pool")


def print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"acclimate {VERSION}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # httpx imports its own command-line interface if it can, which takes 0.1 s.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in PROJECT_PACKAGES:
        logging.getLogger(package).setLevel(logging.DEBUG if os.environ.get("ACCLIMATE_DEBUG") else logging.INFO)
    for signal_number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # An ignored signal stays ignored, as nohup requires.
            signal.signal(signal_number, signal.default_int_handler)
    try:
        app()
    except AcclimateError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except ModuleNotFoundError as error:
        extra = EXTRA_BY_MODULE.get(error.name or "", "hub")
        sys.exit(
            f"error: {error.name} is not installed; this command needs Acclimate's '{extra}' extra: "
            f"run `acclimate install {extra}`"
        )
