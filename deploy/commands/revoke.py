"""The `revoke` command."""

from typing import Annotated

import typer

from deploy.commands import JsonOption, StateDirectoryOption, print_result


def revoke_access(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Names of devices or observers.")],
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Revoke access immediately and permanently."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        manual_steps = fleet.revoke_access(*names)
    suffix = " on the hub. The broker still accepts them until you complete these steps:" if manual_steps else "."
    lines = [f"Revoked {', '.join(names)}{suffix}", *manual_steps]
    print_result(as_json, {"revoked": names, "left_to_do": manual_steps}, lines)
