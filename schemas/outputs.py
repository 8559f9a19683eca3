"""Model predictions, and the annotations that a teacher or a user provides as ground truth."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, model_validator

from schemas.base import MAX_CLASSES, ClassNames, Model, Text, UnitInterval

MAX_BOXES = 2000
UNLABELED_INDEX = 255
USER_SOURCE = "user"
CONFIDENT_SCORE = 0.3  # The default minimum score of an agent's results.

# Without fail_fast, one validation error per list item would take about 1,000 times the memory of the message.
Scores = Annotated[list[UnitInterval], Field(fail_fast=True)]


class Detections(Model):
    """Detected objects as parallel lists. Each box is (left, top, right, bottom) in the frame's pixel coordinates."""

    kind: Literal["detections"] = "detections"
    boxes: Annotated[list[tuple[float, float, float, float]], Field(max_length=MAX_BOXES, fail_fast=True)] = []
    scores: Scores = []
    names: Annotated[list[Text], Field(fail_fast=True)] = []

    @model_validator(mode="after")
    def _validate_lengths(self) -> "Detections":
        if not len(self.boxes) == len(self.scores) == len(self.names):
            raise ValueError(
                f"boxes, scores and names differ in length: {len(self.boxes)}, {len(self.scores)} and {len(self.names)}"
            )
        return self


class Classification(Model):
    """The most probable classes, by descending score. An annotation has one class, or none if the teacher abstained."""

    kind: Literal["classes"] = "classes"
    names: Annotated[list[Text], Field(max_length=MAX_CLASSES)] = []
    scores: Scores = []

    @model_validator(mode="after")
    def _validate_lengths(self) -> "Classification":
        if len(self.scores) != len(self.names):
            raise ValueError(f"scores and names differ in length: {len(self.scores)} and {len(self.names)}")
        return self


class Mask(Model):
    """An 8-bit grayscale PNG that is scaled to the frame. Each pixel is an index into `names`, or 255 for no class."""

    kind: Literal["mask"] = "mask"
    names: Annotated[list[Text], Field(max_length=UNLABELED_INDEX)]
    png: bytes = Field(repr=False)


Output = Annotated[Detections | Classification | Mask, Field(discriminator="kind")]


class Annotation(Model):
    """The labels of one frame. `source` is "user" or the teacher's name.

    `known` lists the annotated classes. Other classes are excluded from training and scoring on this frame.

    A fitted teacher also sets `soft_labels`, its prediction including the uncertain entries that `output` omits.
    Training weights each entry by its score. Scoring counts an uncertain box as neither right nor wrong.
    """

    output: Output
    known: ClassNames
    source: Text = USER_SOURCE
    soft_labels: Output | None = None


def get_label_source(annotations: Iterable[Annotation]) -> str:
    """Return the name of the first teacher among the sources of `annotations`, or USER_SOURCE if there is none."""
    return next((annotation.source for annotation in annotations if annotation.source != USER_SOURCE), USER_SOURCE)
