"""The `monitor` command."""

import os
import sys
from contextlib import suppress
from itertools import islice
from typing import Annotated

import typer

from deploy.commands import StateDirectoryOption

FILTER_HELP = "MQTT topic filters such as up/gate-1/#, or final topic levels such as alarm. [default: all topics]"
RATE_TEMPLATE = "{topic:28}{per_s:9.1f}/s {bytes_per_s:12,.0f} B/s {mean_bytes:10,.0f} B/message"


def monitor_traffic(
    filters: Annotated[list[str] | None, typer.Argument(metavar="[FILTER]...", help=FILTER_HELP)] = None,
    show_rates: Annotated[
        bool, typer.Option("--rates", help="Show message rates and sizes per topic instead of messages.")
    ] = False,
    max_line_count: Annotated[int | None, typer.Option("--count", min=1, help="Exit after this many lines.")] = None,
    state_directory: StateDirectoryOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines instead of text.")] = False,
) -> None:
    """Show decoded MQTT messages as they arrive. The connection uses a read-only identity."""
    from pydantic_core import to_json

    from acclimate import Fleet
    from deploy.output.traffic import compute_rates, format_message

    with (
        suppress(KeyboardInterrupt),
        Fleet(state_directory) as fleet,
        fleet.monitor(*filters or (), idle_s=0.2) as messages,
    ):
        if show_rates:
            rows = compute_rates(messages)
            lines = (to_json(row).decode() if as_json else RATE_TEMPLATE.format(**row) for row in rows)
        else:
            lines = (
                to_json(message).decode() if as_json else format_message(message) for message in messages if message
            )
        try:
            for line in islice(lines, max_line_count):
                print(line, flush=True)
        except BrokenPipeError:  # The reader has exited, as `head` does. Prevent a second error at the final flush.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
