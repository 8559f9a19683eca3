"""The `observer` command."""

from pathlib import Path
from typing import Annotated

import typer

from deploy.commands import StateDirectoryOption


def create_observer(
    name: Annotated[str, typer.Argument(help="The application's name, which `revoke` accepts.")],
    output_directory: Annotated[
        Path, typer.Argument(metavar="out", help="The output directory for ca.pem and observer.pem.")
    ],
    state_directory: StateDirectoryOption = None,
) -> None:
    """Create a read-only MQTT identity for an application."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        broker = fleet.create_observer(output_directory, name)
    print(
        f"Connect to {broker} with {output_directory / 'ca.pem'} as the CA, "
        f"and {output_directory / 'observer.pem'} as both certificate and key."
    )
