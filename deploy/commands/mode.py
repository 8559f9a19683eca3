"""The `mode` command."""

from enum import Enum
from typing import Annotated

import typer

from deploy.commands import GroupOption, StateDirectoryOption

Mode = Enum("Mode", {name: name for name in ("observe", "approve", "automatic")})  # type: ignore[misc]


def set_group_mode(
    choice: Annotated[Mode, typer.Argument()],
    group: GroupOption = "default",
    state_directory: StateDirectoryOption = None,
) -> None:
    """Set a group's adaptation mode.

    `observe` only reports, `approve` requires approval for each new expert, and `automatic` adapts without approval.
    """
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        fleet.set_mode(choice.value, group=group)
