"""The `audit` command."""

import time
from typing import Annotated

import typer

from deploy.commands import JsonOption, StateDirectoryOption, print_result


def show_audit_log(
    entry_count: Annotated[int, typer.Option("--last", help="The number of most recent entries to show.")] = 100,
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the audit log. Each entry has the time, the user and the change."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        entries = fleet.list_audit_entries(entry_count)
    lines = (
        f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(entry.at))}  {entry.actor}: {entry.text}"
        for entry in entries
    )
    print_result(as_json, entries, lines)
