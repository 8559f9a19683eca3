"""The `demo` command."""

import json
import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from acclimate.errors import AcclimateError
from deploy.commands import JsonOption

FOOTAGE_HELP = "A video, a directory of images or a labeled dataset. [default: pedestrians, with a simulated night]"


def run_demo(
    footage: Annotated[Path | None, typer.Argument(help=FOOTAGE_HELP)] = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory for the plot and the sample frames.")
    ] = Path("acclimate-demo"),
    state_directory: Annotated[
        Path | None, typer.Option("--dir", help="The state directory. [default: a temporary directory]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run the day-to-night demo. It runs a hub and two simulated devices on this machine."""
    from deploy.demo.event_log import EventLog
    from deploy.demo.report import write_report
    from deploy.demo.scenario import run_scenario
    from deploy.demo.scenario_data import load_scenario_data

    if state_directory and (state_directory / "hub").exists():
        raise AcclimateError(f"{state_directory} already contains a hub; the demo needs a new state directory")
    for package in "edge_agent", "cloud_hub":
        logging.getLogger(package).setLevel(logging.WARNING)
    logging.getLogger("cloud_hub.retraining.planner").setLevel(logging.ERROR)  # The demo causes the drift on purpose.
    event_log = EventLog(to_stderr=as_json)
    scenario_data = load_scenario_data(footage)
    output_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as exit_stack:
        state_directory = state_directory or Path(
            exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="acclimate-"))
        )
        result = run_scenario(scenario_data, state_directory, event_log)
    report = write_report(scenario_data, result, event_log, output_directory)
    rows = {
        "day": ("by day", report.scores[result.day_expert.hash, "day"]),
        "night_before": ("at night, before", report.scores[result.day_expert.hash, "night"]),
        "night_after": ("at night, after", report.scores[result.night_expert.hash, "night"]),
    }
    if as_json:
        class_scores = {key: score.class_scores for key, (_, score) in rows.items()}
        experts = {"day_expert": result.day_expert.model_dump(), "night_expert": result.night_expert.model_dump()}
        print(json.dumps(class_scores | experts | {"simulated": scenario_data.is_night_simulated}))
        return
    night_description = "simulated night" if scenario_data.is_night_simulated else "real night"
    frame_count = len(scenario_data.held_out_items["night"])
    event_log.print_heading(f"\n{report.metric}, on {frame_count} held-out frames ({night_description}):")
    for label, score in rows.values():
        class_scores_text = ", ".join(f"{name} {100 * value:.1f}" for name, value in score.class_scores.items())
        print(f"  {label:18}{100 * score.overall:5.1f}   ({class_scores_text})")
    print("Wrote", " and ".join(map(str, report.output_paths)))
