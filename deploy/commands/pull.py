"""The `pull` command."""

from pathlib import Path
from typing import Annotated

import typer

from deploy.commands import GroupOption, StateDirectoryOption


def pull_model(
    model: Annotated[str, typer.Argument(help="A domain, which selects its expert, or a hash prefix.")],
    file: Annotated[Path, typer.Argument(help="The ONNX file to write.")],
    group: GroupOption = "default",
    state_directory: StateDirectoryOption = None,
) -> None:
    """Save an expert as an ONNX file."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        file.write_bytes(fleet.pull_model(model, group=group))
