"""Options for importing a user's model and for retraining it."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from schemas.base import ClassNames, Model, Name, Text
from schemas.manifest import SideLength

BackboneName = Annotated[str, Field(pattern=r"^[\w.-]{1,200}$")]
OutputLayout = Literal["yolov5", "yolov8", "nms"]


class ModelOptions(Model):
    """Properties that an ONNX file may not specify. Each field corresponds to the command-line flag of that name."""

    model_config = ConfigDict(extra="forbid")

    task: Name | None = None
    classes: ClassNames = ()
    layout: OutputLayout | None = None
    normalise: Text | None = None
    bgr: bool = False
    crop: bool = False
    size: tuple[SideLength, SideLength] | None = None


class TrainingConfig(Model):
    """How to train from an expert's checkpoint: as the built-in network on `backbone`, or with the plug-in `trainer`.

    `reading` has the options for importing the ONNX file.
    """

    backbone: BackboneName | None = None
    trainer: Name | None = None
    reading: ModelOptions = ModelOptions()
