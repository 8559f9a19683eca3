"""The `erase` command."""

from typing import Annotated

import typer

from deploy.commands import JsonOption, StateDirectoryOption, print_result


def erase_device_frames(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Device names. Revoked devices are accepted.")],
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete all frames uploaded by these devices. Their labels are deleted too; experts trained on them are not."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        frame_count = fleet.erase(*names)
    print_result(as_json, {"frames": frame_count}, [f"Erased {frame_count:,} frames."])
