"""The `pin` command."""

from typing import Annotated

import typer

from deploy.commands import DevicesOption, GroupOption, JsonOption, StateDirectoryOption, TagsOption, print_result

MODEL_HELP = "A domain, which selects its expert, or a hash prefix. [default: each camera's current expert]"


def pin_model(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    devices: DevicesOption = None,
    tags: TagsOption = None,
    group: GroupOption = "default",
    unpin: Annotated[bool, typer.Option("--off", help="Remove the pin.")] = False,
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Pin devices to one model.

    Pinned devices do not switch experts, tune or take part in rollouts. Without --device or --tag, the pin applies to
    the entire group.
    """
    from acclimate import Fleet
    from deploy.output.formatting import format_device_list

    with Fleet(state_directory) as fleet:
        names = fleet.pin_model(model, devices=devices or (), tags=tags or (), group=group, off=unpin)
    print_result(as_json, names, [f"{'Unpinned' if unpin else 'Pinned'} {format_device_list(names)}."])
