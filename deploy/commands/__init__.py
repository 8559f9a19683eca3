"""One module for each command, and the options that the commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

StateDirectoryOption = Annotated[
    Path | None,
    typer.Option("--dir", help="The state directory. [default: $ACCLIMATE_DIR, or ~/.local/state/acclimate]"),
]
GroupOption = Annotated[str, typer.Option(help="The group: a set of devices that share a task and classes.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
HostOption = Annotated[
    str | None, typer.Option(help="The host name or IP address that devices connect to. [default: loopback only]")
]
DevicesOption = Annotated[
    list[str] | None, typer.Option("--device", metavar="NAME", help="Select this device. Can be repeated.")
]
TagsOption = Annotated[
    list[str] | None, typer.Option("--tag", metavar="TAG", help="Select the devices with this tag. Can be repeated.")
]


def print_result(as_json: bool, result: object, lines: Iterable[str]) -> None:
    """Print `result` as JSON if `as_json` is set, and `lines` otherwise."""
    from pydantic_core import to_json

    print(to_json(result).decode() if as_json else "\n".join(lines))
