"""The `backup` command."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from acclimate.errors import AcclimateError
from deploy.commands import StateDirectoryOption


def create_backup(
    file: Annotated[Path, typer.Argument(help="The archive to write.")], state_directory: StateDirectoryOption = None
) -> None:
    """Write a backup of the hub.

    It contains the database, the keys, the experts and the data uploaded by `train`, but no frames from devices. Run
    this command on the hub's machine.
    """
    from acclimate.utils import filesystem
    from cloud_hub.maintenance.backup import upload_restored_objects, write_backup
    from cloud_hub.security.certificate_authority import CertificateAuthority
    from cloud_hub.settings import HubSettings
    from cloud_hub.storage.database import DATABASE_FILE
    from cloud_hub.storage.object_store import create_object_store
    from deploy.services.local_stack import configure_managed_servers, get_hub_directory, run_local_servers

    state_directory = state_directory or filesystem.get_default_state_directory()
    hub_directory = get_hub_directory(state_directory)
    settings = HubSettings.load_settings(state_directory)
    if not (hub_directory / DATABASE_FILE).exists():
        raise AcclimateError(f"no hub has run in {state_directory}; pass the hub's state directory as --dir")
    with ExitStack() as exit_stack:
        if (hub_directory / "store/data").exists() and not settings.store.host:
            settings = configure_managed_servers(hub_directory, settings)
            is_hub_stopped = False
            with suppress(AcclimateError):  # A running hub holds the lock, and its servers are running too.
                exit_stack.enter_context(filesystem.lock_directory(hub_directory, "hub"))
                is_hub_stopped = True
            if is_hub_stopped:
                exit_stack.enter_context(run_local_servers(state_directory, settings))
        object_store = create_object_store(settings, CertificateAuthority(hub_directory))
        upload_restored_objects(hub_directory, object_store)
        write_backup(hub_directory, object_store, file)
    print(f"Wrote {file}. It contains the hub's private keys, so store it securely.")
