"""The `provision` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from acclimate.errors import AcclimateError
from deploy.commands import JsonOption, StateDirectoryOption, print_result

MAX_SKIPPED_LINES = 10


def provision_devices(
    names: Annotated[list[str], typer.Argument(metavar="NAME... | FILE.csv", help="Device names, or one CSV file.")],
    tags: Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Add this tag to the devices.")] = None,
    group: Annotated[str | None, typer.Option(help="The group that the devices join. [default: default]")] = None,
    reinstate: Annotated[bool, typer.Option("--reinstate", help="Issue tokens for revoked names too.")] = False,
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create one-time join tokens. Prints the token for one device, or a CSV table of names and tokens for several."""
    from acclimate import Fleet

    csv_paths = [Path(name) for name in names if Path(name).suffix.lower() in (".csv", ".tsv", ".txt")]
    if csv_paths and len(names) > 1:
        raise AcclimateError(f"cannot combine {csv_paths[0]} with other arguments: pass device names or one CSV file")
    with Fleet(state_directory) as fleet:
        devices = csv_paths[0] if csv_paths else names
        response = fleet.enrol(devices, group=group, tags=tags or None, reinstate=reinstate)
    if len(names) == 1 and not csv_paths:
        lines = list(response.tokens.values())
    else:
        lines = ["name,token", *map(",".join, response.tokens.items())]
    skipped_devices = sorted(response.skipped.items(), key=lambda item: item[1], reverse=True)
    for name, reason in skipped_devices[:MAX_SKIPPED_LINES]:
        print(f"{name} {reason}", file=sys.stderr)
    if len(skipped_devices) > MAX_SKIPPED_LINES:
        print(f"and {len(skipped_devices) - MAX_SKIPPED_LINES} more devices were skipped", file=sys.stderr)
    print_result(as_json, response.tokens, lines)
