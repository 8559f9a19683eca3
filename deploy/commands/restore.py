"""The `restore` command."""

from pathlib import Path
from typing import Annotated

import typer

from deploy.commands import StateDirectoryOption

REVOKED_HELP = "A device that was revoked after the backup was written. Can be repeated."


def restore_backup(
    file: Annotated[Path, typer.Argument(help="An archive written by `backup`.")],
    revoked_names: Annotated[list[str] | None, typer.Option("--revoked", metavar="NAME", help=REVOKED_HELP)] = None,
    none_revoked: Annotated[
        bool, typer.Option("--none-revoked", help="Confirm that no device was revoked after the backup was written.")
    ] = False,
    state_directory: StateDirectoryOption = None,
) -> None:
    """Restore the hub from a backup. Revocations and used join tokens are not reverted. Stop the hub first."""
    from acclimate.utils import filesystem
    from cloud_hub.maintenance import backup
    from deploy.services.local_stack import get_hub_directory

    hub_directory = get_hub_directory(state_directory or filesystem.get_default_state_directory())
    with filesystem.lock_directory(hub_directory, "hub", "stop it first"):
        backup.restore_backup(hub_directory, file, revoked_names or (() if none_revoked else None))
    print("Restored. Start the hub. If the broker is external, restart it once the hub is running.")
