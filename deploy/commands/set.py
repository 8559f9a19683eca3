"""The `set` command."""

from typing import Annotated

import typer

from acclimate.errors import AcclimateError
from deploy.commands import DevicesOption, GroupOption, JsonOption, StateDirectoryOption, TagsOption, print_result


def configure_devices(
    assignments: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="The settings to change. KEY= removes a setting.")
    ],
    devices: DevicesOption = None,
    tags: TagsOption = None,
    group: GroupOption = "default",
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change device settings. Without --device or --tag, the change applies to the entire group."""
    from acclimate import Fleet
    from deploy.output.formatting import format_device_list

    if invalid_assignment := next((assignment for assignment in assignments if "=" not in assignment), None):
        raise AcclimateError(f"invalid setting {invalid_assignment!r}: expected KEY=VALUE, or KEY= to remove the key")
    with Fleet(state_directory) as fleet:
        settings = dict(assignment.split("=", 1) for assignment in assignments)
        names = fleet.configure(settings, devices=devices or (), tags=tags or (), group=group)
    print_result(as_json, names, [f"Set for {format_device_list(names)}."])
