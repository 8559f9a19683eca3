"""Preprocessing, decoding and scoring for each task, in numpy. The torch code is in `acclimate.training`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.media.images import Image
from acclimate.tasks import classify, detect, segment
from acclimate.tasks.score import Score
from schemas.manifest import Accuracy, ModelSpec
from schemas.outputs import Annotation, Output


class Task(Protocol):
    """The interface of a task module. Its functions receive only the task's own output type."""

    METRIC: str
    DEFAULT_SIZE: int  # The longer side of an expert's input, in pixels.
    DEFAULT_BACKBONE: str  # A timm model name.
    MIN_CLASSES: int

    def prepare_image(self, image: Image, spec: ModelSpec) -> Image:
        """Resize `image` to the graph's input size."""

    def decode_output(
        self, tensors: Sequence[np.ndarray], spec: ModelSpec, image_shape: tuple[int, ...], min_score: float = 0
    ) -> Output:
        """Convert the graph's outputs to a prediction for an image of `image_shape`.

        The result includes the low-confidence entries that scoring needs. Those under `min_score` may be omitted.
        """

    def filter_output(self, output: Any, min_score: float, classes: Collection[str]) -> Output:
        """Return the entries of `output` that reach `min_score` and, unless `classes` is empty, are in `classes`."""

    def select_confident(self, output: Any) -> Output:
        """Return the part of a prediction that an application would act on, in the form of a label."""

    def count_objects(self, output: Any) -> Mapping[str, float]:
        """Return how much of each class the label `output` contains. One unit is comparable to one object."""

    def rescale_output(self, output: Any, scale: float) -> Output:
        """Return `output` for the same image resized by `scale`."""

    def compute_frame_stats(self, output: Any, ground_truth: Annotation) -> Any:
        """Return one frame's statistics, in a representation that `compute_score` can aggregate cheaply many times."""

    def compute_score(self, frame_stats: Sequence[Any]) -> Score:
        """Compute METRIC over `frame_stats`."""


TASKS: dict[str, Task] = {"detect": detect, "classify": classify, "segment": segment}


def get_task(name: str) -> Task:
    if name not in TASKS:
        raise AcclimateError(f"unknown task {name!r}: this version supports {', '.join(TASKS)}")
    return TASKS[name]


def measure_accuracy(
    task: Task, frame_stats: Sequence[Any], source: str, timestamp_s: float | None = None
) -> Accuracy | None:
    """Return the accuracy over `frame_stats`, or None if the frames have no labels."""
    score = task.compute_score(frame_stats)
    if not score.class_scores:
        return None
    return Accuracy(
        metric=task.METRIC, score=round(score.overall, 4), frames=len(frame_stats), source=source, measured=timestamp_s
    )
