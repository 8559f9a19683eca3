"""The `pool export` and `pool import` commands."""

from pathlib import Path
from typing import Annotated

import typer

from deploy.commands import GroupOption, JsonOption, StateDirectoryOption, print_result

pool_app = typer.Typer(help="Review the data pool in a labeling tool.", no_args_is_help=True)


@pool_app.command("export")
def export_pool(
    output_directory: Annotated[Path, typer.Argument(metavar="out", help="A new or empty output directory.")],
    format_name: Annotated[str, typer.Option("--format", help="The label format: coco or yolo.")] = "coco",
    domain: Annotated[str, typer.Option(help="Export only this domain and its descendants.")] = "",
    group: GroupOption = "default",
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export the frames with their labels and domains."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        frame_count = fleet.export_pool(output_directory, format_name.lower(), domain=domain, group=group)
    print_result(as_json, {"frames": frame_count}, [f"Wrote {frame_count:,} frames to {output_directory}."])


@pool_app.command("import")
def import_pool(
    path: Annotated[Path, typer.Argument(help="The export directory, its label file or its domains.csv.")],
    all_checked: Annotated[
        bool, typer.Option("--all-checked", help="Also mark unchanged labels as user labels.")
    ] = False,
    group: GroupOption = "default",
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Import corrected labels and domains."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        counts = fleet.import_pool(path, group=group, all_checked=all_checked)
    summary = "Imported the labels of {labels:,} frames and the domains of {domains:,} frames.".format(**counts)
    print_result(as_json, counts, [summary])
