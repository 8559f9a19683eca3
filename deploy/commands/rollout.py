"""The `rollout` command, and the progress reporting that `push` shares with it."""

import sys
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from deploy.commands import JsonOption, StateDirectoryOption, print_result

if TYPE_CHECKING:
    from acclimate import Fleet
    from schemas.rollouts import Rollout

EXIT_REVERTED = 3
EXIT_UNFINISHED = 4
WAIT_HELP = (
    f"Wait for the rollout. Exits with 0 if it completes, {EXIT_REVERTED} if it is rolled back or replaced, "
    f"and {EXIT_UNFINISHED} if it needs an operator or the timeout expires."
)
WaitOption = Annotated[bool, typer.Option("--wait", help=WAIT_HELP)]
TimeoutOption = Annotated[
    float | None, typer.Option("--timeout", metavar="SECONDS", help="The maximum time to wait. Implies --wait.")
]
Action = Enum("Action", {name: name for name in ("pause", "resume", "approve", "rollback")})  # type: ignore[misc]


def manage_rollout(
    rollout_id: Annotated[
        int, typer.Argument(metavar="number", help="The rollout number that `push` and `status` print.")
    ],
    action: Annotated[Action | None, typer.Argument(metavar="step", help="The action to apply.")] = None,
    wait: WaitOption = False,
    timeout_s: TimeoutOption = None,
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show, follow, pause, resume or approve a rollout."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        rollout = fleet.apply_action(rollout_id, action.value) if action else fleet.get_rollout(rollout_id)
        report_rollout(fleet, rollout, wait, timeout_s, as_json)


def report_rollout(fleet: "Fleet", rollout: "Rollout", wait: bool, timeout_s: float | None, as_json: bool) -> None:
    """Print `rollout`. With `wait` or `timeout_s`, wait for it first, and exit with an error unless it completes."""
    from deploy.output.formatting import format_rollout

    printed_lines: list[str] = []

    def print_progress(current_rollout: "Rollout") -> None:
        if [line := format_rollout(current_rollout)] != printed_lines[-1:] and current_rollout.is_active:
            printed_lines.append(line)
            print(line, file=sys.stderr, flush=True)

    if wait := wait or timeout_s is not None:
        rollout = fleet.wait(rollout, timeout_s, print_progress)
    print_result(as_json, rollout, [format_rollout(rollout)])
    if wait and rollout.stage != "done":
        raise typer.Exit(EXIT_UNFINISHED if rollout.is_active else EXIT_REVERTED)
