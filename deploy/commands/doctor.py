"""The `doctor` command."""

from typing import Annotated

import typer

from acclimate.errors import AcclimateError
from deploy.commands import JsonOption, StateDirectoryOption, print_result
from deploy.commands.agent import parse_named_values


def run_diagnostics(
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run the checks on this remote device, through the hub.")
    ] = None,
    source_arguments: Annotated[
        list[str] | None, typer.Option("--source", help="A source to check, in the syntax of `agent --source`.")
    ] = None,
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Diagnose this machine's device or hub. Prints a remedy for each failed check, and exits with 1 if any fails."""
    from acclimate import Fleet
    from acclimate.utils.checks import run_check
    from acclimate.utils.filesystem import get_default_state_directory
    from deploy.output.formatting import format_diagnosis
    from schemas.messages import CheckResult, Diagnosis

    state_directory = state_directory or get_default_state_directory()
    checks: list[CheckResult] = []

    def run_hub_checks() -> str:
        with Fleet(state_directory) as fleet:
            checks.extend(fleet.check())
        return "the API responds"

    if device:
        with Fleet(state_directory) as fleet:
            diagnosis = fleet.diagnose(device)
    else:
        if (state_directory / "hub").exists():
            checks.insert(0, run_check("hub", run_hub_checks, "Start the hub with `acclimate up` or `acclimate hub`."))
        if (state_directory / "device").exists():
            from edge_agent.diagnostics import check_stopped_agent

            checks += check_stopped_agent(state_directory, parse_named_values(source_arguments))
        if not checks:
            raise AcclimateError(
                f"{state_directory} contains neither a hub nor a joined device; pass the state directory as --dir"
            )
        diagnosis = Diagnosis(id="local", checks=tuple(checks))
    print_result(as_json, diagnosis, format_diagnosis(diagnosis))
    if any(check.ok is False for check in diagnosis.checks):
        raise typer.Exit(1)
