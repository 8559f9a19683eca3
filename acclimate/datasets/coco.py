"""Reader for COCO JSON label files."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from acclimate.datasets.dataset import Box, BoxLabels, ClassName, Dataset, DatasetItem, check_frame_count
from acclimate.errors import AcclimateError
from acclimate.media.video import build_natural_sort_key
from acclimate.utils.file_readers import read_text
from schemas.base import format_validation_error
from schemas.outputs import MAX_BOXES

MAX_BYTES = 2**29
Coordinate = Annotated[float, Field(gt=-1e9, lt=1e9)]
SideLength = Annotated[float, Field(ge=0, lt=1e9)]


class _CocoModel(BaseModel):
    # Exporters write IDs as numbers or as strings, sometimes both in one file.
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, str_strip_whitespace=True)


class _CocoImage(_CocoModel):
    id: str
    file_name: str
    width: SideLength | None = None
    height: SideLength | None = None
    attributes: Any = None

    @property
    def size(self) -> tuple[float, float] | None:
        """The (width, height), or None if unknown. Some exporters write 0 for an unknown size."""
        width = self.width or 0
        height = self.height or 0
        return (width, height) if min(width, height) >= 1 else None


class _CocoAnnotation(_CocoModel):
    image_id: str
    category_id: str
    bbox: tuple[Coordinate, Coordinate, Coordinate, Coordinate]
    iscrowd: bool | None = False


class _CocoCategory(_CocoModel):
    id: str
    name: ClassName


class _CocoFile(_CocoModel):
    # Stop at the first invalid entry: a validation error uses about 1,000 times the memory of its entry.
    images: list[_CocoImage] = Field(fail_fast=True)
    annotations: list[_CocoAnnotation] = Field(fail_fast=True)
    categories: list[_CocoCategory] = Field(fail_fast=True)


def read_coco(path: Path) -> Dataset:
    try:
        coco = _CocoFile.model_validate_json(read_text(path, MAX_BYTES))
    except ValidationError as error:
        raise AcclimateError(f"{path} is not a COCO label file: {format_validation_error(error)}") from None
    check_frame_count(len(coco.images))
    class_names = {category.id: category.name for category in coco.categories}
    image_ids = {image.id for image in coco.images}
    if len(class_names) < len(coco.categories) or len(image_ids) < len(coco.images):
        section = "categories" if len(class_names) < len(coco.categories) else "images"
        raise AcclimateError(f"{path}: duplicate id in {section}")
    if not coco.annotations:
        raise AcclimateError(f"{path} has no annotations; to label the images with the teacher, pass their directory")
    boxes: dict[str, list[tuple[str, Box]]] = defaultdict(list)
    for index, entry in enumerate(coco.annotations):
        left, top, width, height = entry.bbox
        checks = {
            f"names image {entry.image_id!r}, which is not in images": entry.image_id not in image_ids,
            f"names category {entry.category_id!r}, which is not in categories": entry.category_id not in class_names,
            "has a negative width or height": width < 0 or height < 0,
            f"is over the limit of {MAX_BOXES} boxes per image": len(boxes[entry.image_id]) >= MAX_BOXES,
        }
        if reason := next((message for message, has_failed in checks.items() if has_failed), None):
            raise AcclimateError(f"{path}: annotations.{index} {reason}")
        if width and height and not entry.iscrowd:
            boxes[entry.image_id].append((class_names[entry.category_id], (left, top, left + width, top + height)))
    items = [
        DatasetItem(
            _find_image_file(path, image.file_name),
            BoxLabels(boxes[image.id], image.size),
            image.attributes if isinstance(image.attributes, dict) else {},
        )
        for image in sorted(coco.images, key=lambda image: build_natural_sort_key(Path(image.file_name)))
    ]
    return Dataset(items, tuple(dict.fromkeys(class_names.values())))


def _find_image_file(label_path: Path, file_name: str) -> Path:
    """Search for `file_name` in the directory layouts of COCO, CVAT, Roboflow and FiftyOne."""
    label_directory = label_path.resolve().parent
    split = label_path.stem.rpartition("_")[2]
    for root in label_directory, label_directory.parent:
        for subdirectory in "", "images", split, f"images/{split}", "data":
            if (image_path := root / subdirectory / file_name.replace("\\", "/")).is_file():
                return image_path
    raise AcclimateError(
        f"{label_path} lists the image {file_name!r}, which is not in the same directory or in an images directory"
    )
