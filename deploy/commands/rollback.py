"""The `rollback` command."""

from typing import Annotated

import typer

from deploy.commands import GroupOption, JsonOption, StateDirectoryOption, print_result

MODEL_HELP = "A domain, which selects its newest expert, or a hash prefix. [default: the group's newest expert]"


def roll_back_model(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    group: GroupOption = "default",
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Roll back a model on all devices. Its adapters are removed too, and the model is banned from later rollouts."""
    from acclimate import Fleet
    from deploy.output.formatting import format_rollout

    with Fleet(state_directory) as fleet:
        rollout = fleet.roll_back_model(model, group=group)
    print_result(as_json, rollout, [format_rollout(rollout)])
