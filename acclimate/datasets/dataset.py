"""The in-memory representation of a labeled or unlabeled dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Protocol

import numpy as np
from pydantic import BeforeValidator, TypeAdapter, ValidationError

from acclimate.errors import AcclimateError
from acclimate.media.images import JPEG_MAGIC, Image, decode_image, encode_jpeg, shrink_to_frame_size
from acclimate.media.video import read_image_file
from acclimate.tasks import get_task
from acclimate.utils.file_readers import normalize_whitespace
from schemas.api import TrainingExample
from schemas.base import MAX_CLASSES, Text
from schemas.outputs import Annotation, Detections, Output

MAX_FRAMES = 50_000
MAX_RAW_NAME_LENGTH = 1000
_TEXT_ADAPTER: TypeAdapter[str] = TypeAdapter(Text)
Box = tuple[float, float, float, float]

ClassName = Annotated[
    Text,
    BeforeValidator(
        lambda name: normalize_whitespace(name) if isinstance(name, str) and len(name) <= MAX_RAW_NAME_LENGTH else name
    ),
]


def check_frame_count(frame_count: int) -> None:
    if frame_count > MAX_FRAMES:
        raise AcclimateError(f"a dataset of {frame_count:,} frames is over the limit of {MAX_FRAMES:,}")


class Labels(Protocol):
    def to_output(self, size: tuple[int, int], classes: Sequence[str]) -> Output:
        """Return the labels that belong to `classes`, for an image whose (width, height) is `size`."""


def check_aspect_ratio(image_size: tuple[int, int], label_size: tuple[float, float]) -> None:
    if abs(label_size[0] / label_size[1] * image_size[1] / image_size[0] - 1) > 0.05:
        message = "aspect ratio mismatch: the image is {}x{} when upright, but its labels are for {:g}x{:g}"
        raise AcclimateError(message.format(*image_size, *label_size))


@dataclass(frozen=True)
class BoxLabels:
    """(class name, box) pairs in the coordinates of an image of `reference_size`.

    A `reference_size` of None means the image's own size, and (1, 1) means normalized coordinates.
    """

    boxes: Sequence[tuple[str, Box]]
    reference_size: tuple[float, float] | None = None

    def to_output(self, size: tuple[int, int], classes: Sequence[str]) -> Detections:
        if self.reference_size and self.reference_size != (1, 1):
            check_aspect_ratio(size, self.reference_size)
        selected_boxes = [(name, box) for name, box in self.boxes if name in classes]
        scale = np.tile(np.divide(size, self.reference_size or size), 2)
        coordinates = np.array([box for _, box in selected_boxes]).reshape(-1, 4) * scale
        return Detections(
            boxes=coordinates.clip(0, size * 2).tolist(),
            scores=[1] * len(selected_boxes),
            names=[name for name, _ in selected_boxes],
        )


@dataclass(frozen=True)
class DatasetItem:
    """One image. `source` is the path of an image file, or JPEG bytes."""

    source: Path | bytes
    labels: Labels | None = None
    attributes: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Dataset:
    items: Sequence[DatasetItem]
    classes: tuple[str, ...] = ()
    task: str = "detect"

    def __post_init__(self) -> None:
        check_frame_count(len(self.items))
        for name in self.classes:
            try:
                _TEXT_ADAPTER.validate_python(name)
            except ValidationError:
                raise AcclimateError(
                    f"invalid class name {name[:60]!r}: expected 1 to 200 printable characters"
                ) from None

    def select_classes(self, classes: Sequence[str]) -> "Dataset":
        """Return the same items with their labels restricted to `classes`. An empty `classes` selects all."""
        if self.classes and (missing_classes := [name for name in classes if name not in self.classes]):
            raise AcclimateError(
                f"the labels have no class {missing_classes[0]!r}: expected one of {', '.join(self.classes)}"
            )
        if len(selected_classes := tuple(dict.fromkeys(classes)) or self.classes) > MAX_CLASSES:
            raise AcclimateError(
                f"{len(selected_classes):,} classes is over the limit of {MAX_CLASSES:,}; select fewer with --classes"
            )
        return replace(self, classes=selected_classes)

    def load_item(self, item: DatasetItem) -> tuple[Image, TrainingExample]:
        """Return the image, downscaled to the hub's frame size, and an example with its JPEG and its labels."""
        source = item.source
        original_image, data = read_image_file(source) if isinstance(source, Path) else (decode_image(source), source)
        image, scale = shrink_to_frame_size(original_image)
        jpeg = data if scale == 1 and data.startswith(JPEG_MAGIC) else encode_jpeg(image, 92)
        if item.labels is None:
            return image, TrainingExample(jpeg=jpeg)
        try:
            output = item.labels.to_output((original_image.shape[1], original_image.shape[0]), self.classes)
        except AcclimateError as error:
            raise AcclimateError(f"{source!s}: {error}") from None
        annotation = Annotation(output=get_task(self.task).rescale_output(output, scale), known=self.classes)
        return image, TrainingExample(jpeg=jpeg, annotation=annotation)

    def iter_examples(self) -> Iterator[TrainingExample]:
        return (self.load_item(item)[1] for item in self.items)
