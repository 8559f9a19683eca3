"""The `train` command."""

from pathlib import Path
from typing import Annotated

import typer

from deploy.commands import GroupOption, JsonOption, StateDirectoryOption, print_result
from deploy.commands.model_options import (
    BgrOption,
    CropOption,
    LayoutOption,
    NormalizationOption,
    build_model_options,
    parse_class_names,
)


def train_experts(
    data: Annotated[Path, typer.Argument(help="A COCO .json file, a YOLO .yaml file, a video or a directory.")],
    task: Annotated[str, typer.Option(help="The task: detect, classify or segment.")] = "detect",
    classes: Annotated[
        str, typer.Option(help="Train only on these comma-separated classes. [default: all classes in the data]")
    ] = "",
    backbone: Annotated[str | None, typer.Option(help="The name of a timm model. [default: a MobileNetV3]")] = None,
    size: Annotated[
        str | None, typer.Option(help="The longer side of the experts' input in pixels, or WxH with --from.")
    ] = None,
    step_count: Annotated[
        int | None, typer.Option("--steps", help="The number of training steps. [default: 4 per frame, 1 to classify]")
    ] = None,
    initial_model: Annotated[
        Path | None, typer.Option("--from", help="Start from this model: an Ultralytics .pt file or an ONNX file.")
    ] = None,
    trainer: Annotated[
        str | None, typer.Option(help="For other --from formats: the name of a trainer plug-in in hub.trainers.")
    ] = None,
    model_classes: Annotated[
        str, typer.Option(help="The classes of the --from model in output order, if its file does not list them.")
    ] = "",
    layout: LayoutOption = None,
    normalization: NormalizationOption = None,
    bgr: BgrOption = False,
    crop: CropOption = False,
    group: GroupOption = "default",
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a group's initial experts. The data can be a labeled dataset or unlabeled footage."""
    from acclimate import Fleet
    from deploy.output.formatting import format_expert, show_progress_bars

    model_options = build_model_options(model_classes, size, layout, normalise=normalization, bgr=bgr, crop=crop)
    longer_side = max(model_options["size"]) if size else None
    with Fleet(state_directory) as fleet, show_progress_bars() as update_progress:
        experts = fleet.train(
            data,
            group=group,
            task=task,
            classes=parse_class_names(classes),
            backbone=backbone,
            size=longer_side,
            steps=step_count,
            start=initial_model,
            trainer=trainer,
            reading=model_options,
            progress=update_progress,
        )
    print_result(as_json, experts, map(format_expert, experts))
