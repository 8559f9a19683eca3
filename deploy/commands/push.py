"""The `push` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from deploy.commands import DevicesOption, GroupOption, JsonOption, StateDirectoryOption, TagsOption
from deploy.commands.model_options import BgrOption, CropOption, LayoutOption, NormalizationOption, build_model_options
from deploy.commands.rollout import TimeoutOption, WaitOption, report_rollout

MODEL_HELP = "An ONNX file: a YOLO detector, a classifier, a segmenter or an expert saved by `pull`."


def push_model(
    model: Annotated[Path, typer.Argument(help=MODEL_HELP)],
    domain: Annotated[
        str, typer.Option(help="The domain that the model serves, such as night/rainy. [default: the root domain]")
    ] = "",
    devices: DevicesOption = None,
    tags: TagsOption = None,
    group: GroupOption = "default",
    wait: WaitOption = False,
    timeout_s: TimeoutOption = None,
    skip_checks: Annotated[
        bool, typer.Option("--now", help="Skip the accuracy check, the canary and the waves.")
    ] = False,
    approve: Annotated[
        bool, typer.Option("--approve", help="Approve in advance if only teacher labels can score the model.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Allow a model that was rolled back.")] = False,
    task: Annotated[str | None, typer.Option(help="The task: detect, classify or segment.")] = None,
    classes: Annotated[
        str, typer.Option(help="The model's classes in output order: comma-separated names, or a .txt file.")
    ] = "",
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="The input size, for a model with a dynamic input shape.")
    ] = None,
    layout: LayoutOption = None,
    normalization: NormalizationOption = None,
    bgr: BgrOption = False,
    crop: CropOption = False,
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Roll out a model in waves. It is rolled back automatically if it is less accurate, is slower or crashes."""
    from acclimate import Fleet

    with Fleet(state_directory) as fleet:
        model_options = build_model_options(
            classes, size, layout, task=task, normalise=normalization, bgr=bgr, crop=crop
        )
        options: dict[str, Any] = {"now": skip_checks, "approve": approve, "force": force, "reading": model_options}
        rollout = fleet.push(model, domain=domain, devices=devices or (), tags=tags or (), group=group, **options)
        report_rollout(fleet, rollout, wait, timeout_s, as_json)
