"""Options of `push` and `train` that describe what a model file does not specify."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from acclimate.errors import AcclimateError

NORMALIZATION_HELP = "The input normalization: none (0 to 1), imagenet, signed (-1 to 1), bytes (0 to 255) or MEAN/STD."
LayoutOption = Annotated[
    str | None, typer.Option(help="A detector's output layout: yolov5, yolov8 (also for YOLO11) or nms.")
]
NormalizationOption = Annotated[str | None, typer.Option("--normalise", help=NORMALIZATION_HELP)]
BgrOption = Annotated[bool, typer.Option("--bgr", help="The model expects BGR channel order instead of RGB.")]
CropOption = Annotated[
    bool, typer.Option("--crop", help="The classifier expects a center crop instead of the resized full image.")
]


def parse_class_names(text: str) -> list[str]:
    """Parse `text` as comma-separated names, or as the path of a .txt or .names file with one name per line."""
    if text.lower().endswith((".txt", ".names")):
        from acclimate.utils.file_readers import read_class_list

        return read_class_list(Path(text))
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_size(text: str | None) -> tuple[int, int] | None:
    """Parse "640" or "640x480" as (width, height)."""
    if not text:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:[x,](\d+))?", text.strip().lower())):
        raise AcclimateError(f"invalid --size {text!r}: expected a side length such as 640, or WIDTHxHEIGHT")
    return int(match[1]), int(match[2] or match[1])


def build_model_options(classes: str, size: str | None, layout: str | None, **other_options: Any) -> dict[str, Any]:
    """Return the `reading` argument of `Fleet.push` and `Fleet.train`."""
    layout = layout and re.sub("^yolov?11$", "yolov8", layout.lower())
    return {"classes": parse_class_names(classes), "size": parse_size(size), "layout": layout, **other_options}
