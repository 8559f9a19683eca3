"""The `hub` command."""

import threading
from contextlib import suppress
from typing import Annotated

import typer

from deploy.commands import HostOption, StateDirectoryOption


def run_hub(
    state_directory: StateDirectoryOption = None,
    host: HostOption = None,
    ray_address: Annotated[
        str | None, typer.Option("--ray", metavar="ADDRESS", help="Run labeling and training on this Ray cluster.")
    ] = None,
    prepare_only: Annotated[
        bool, typer.Option("--prepare", help="Write the files that the broker and the object store need, then exit.")
    ] = False,
) -> None:
    """Run only the hub. It connects to an external MQTT broker and S3 object store."""
    from acclimate.utils import filesystem
    from cloud_hub.server import prepare_security_files, serve_hub
    from cloud_hub.settings import HubSettings
    from deploy.services.broker_config import write_external_config
    from deploy.services.local_stack import get_hub_directory

    state_directory = state_directory or filesystem.get_default_state_directory()
    settings = HubSettings.load_settings(state_directory, host=host, ray=ray_address)
    hub_directory = get_hub_directory(state_directory)
    with suppress(KeyboardInterrupt), filesystem.lock_directory(hub_directory, "hub"):
        authority = prepare_security_files(hub_directory, settings)
        if prepare_only:
            print(f"Add to the broker's configuration: {write_external_config(hub_directory, settings, authority)}")
            if not settings.store.ca:
                certificate_directory = authority.server_certificate_file.parent
                print(f"Configure the object store with the certificate and key in: {certificate_directory}")
            return
        with serve_hub(hub_directory, settings, authority):
            print(f"The hub is up on {settings.bind_address}:{settings.port}, in {state_directory}", flush=True)
            threading.Event().wait()
