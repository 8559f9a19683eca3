"""Reader for YOLO labels: one text file per image, with the class names in a YAML file or `classes.txt`."""

import math
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from acclimate.datasets.dataset import Box, BoxLabels, ClassName, Dataset, DatasetItem, check_frame_count
from acclimate.errors import AcclimateError
from acclimate.media.images import IMAGE_SUFFIXES
from acclimate.media.video import find_files
from acclimate.utils.file_readers import MAX_CLASS_LIST_BYTES, read_class_list, read_text
from schemas.base import format_validation_error
from schemas.outputs import MAX_BOXES

MAX_TEXT_BYTES = 2**24
MAX_SPLITS = 100
Split = str | Annotated[list[str], Field(max_length=MAX_SPLITS)]


class _YoloConfig(BaseModel):
    names: Annotated[
        dict[int, ClassName],
        BeforeValidator(lambda names: dict(enumerate(names)) if isinstance(names, list) else names),
    ]
    path: str = ""
    train: Split = "."
    val: Split = []


def read_yolo_yaml(path: Path) -> Dataset:
    """Read the train and val splits. The test split is left for the user's own evaluation."""
    try:
        # BaseLoader parses every scalar as a string, which preserves class names such as "no" and "1".
        document: Any = yaml.load(read_text(path, MAX_CLASS_LIST_BYTES), yaml.BaseLoader)
        config = _YoloConfig.model_validate(document)
    except ValidationError as error:
        raise AcclimateError(f"{path} does not describe a YOLO data set: {format_validation_error(error)}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # An invalid Unicode escape raises the last two.
        raise AcclimateError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    except RecursionError:
        raise AcclimateError(f"{path} is nested too deeply") from None
    splits = [entry for split in (config.train, config.val) for entry in _convert_to_list(split) if entry]
    image_paths = [
        image_path for split in dict.fromkeys(splits) for image_path in _find_split_images(path, config.path, split)
    ]
    return _build_dataset(path, image_paths, config.names)


def read_yolo_directory(class_list_path: Path, directory: Path) -> Dataset:
    image_paths = find_files(directory, IMAGE_SUFFIXES)
    return _build_dataset(class_list_path, image_paths, dict(enumerate(read_class_list(class_list_path))))


def _convert_to_list(split: str | list[str]) -> list[str]:
    return [split] if isinstance(split, str) else split


def _find_split_images(config_path: Path, root: str, split: str) -> list[Path]:
    # `root` is often a directory on another machine, and Roboflow writes "../train" for "train".
    directory = config_path.parent
    split = split.replace("\\", "/")
    for candidate_path in directory / root / split, directory / split, directory / split.removeprefix("../"):
        if candidate_path.is_dir():
            return find_files(candidate_path.absolute(), IMAGE_SUFFIXES)
        if candidate_path.is_file():
            return _read_image_list(candidate_path)
    raise AcclimateError(f"{config_path} lists the split {split!r}, which does not exist")


def _read_image_list(path: Path) -> list[Path]:
    file_names = dict.fromkeys(filter(None, map(str.strip, read_text(path, MAX_TEXT_BYTES).splitlines())))
    check_frame_count(len(file_names))
    if missing_name := next((name for name in file_names if not (path.parent / name).is_file()), None):
        raise AcclimateError(f"{path} lists the image {missing_name[:200]!r}, which does not exist")
    return [path.parent / name for name in file_names]


def _find_label_file(image_path: Path) -> Path | None:
    """Search with the last `images` path component replaced by `labels`, then in the image's directory."""
    parts = image_path.with_suffix("").parts
    stems = [
        Path(*parts[:index], "labels", *parts[index + 1 :])
        for index in reversed(range(len(parts)))
        if parts[index] == "images"
    ]
    candidates = (Path(f"{stem}{suffix}") for stem in [*stems[:1], Path(*parts)] for suffix in (".txt", ".TXT"))
    return next((path for path in candidates if path.is_file()), None)


def _build_dataset(source_path: Path, image_paths: list[Path], class_names: dict[int, str]) -> Dataset:
    check_frame_count(len(set(image_paths)))
    label_paths = {image_path: _find_label_file(image_path) for image_path in image_paths}
    if not any(label_paths.values()):
        raise AcclimateError(
            f"{source_path}: found {len(label_paths)} images, but no label file in their directories or under labels/"
        )
    # By YOLO's convention, an image without a label file contains no objects.
    items = [
        DatasetItem(image_path, BoxLabels(_read_boxes(label_path, class_names) if label_path else [], (1, 1)))
        for image_path, label_path in label_paths.items()
    ]
    return Dataset(items, tuple(dict.fromkeys(class_names.values())))


def _read_boxes(path: Path, class_names: dict[int, str]) -> list[tuple[str, Box]]:
    boxes = []
    for line_number, line in enumerate(read_text(path, MAX_TEXT_BYTES).splitlines(), 1):
        try:
            if tokens := line.partition("#")[0].split():
                boxes.append(_parse_box(tokens, class_names))
        except ValueError as error:
            raise AcclimateError(f"{path}, line {line_number}: {error}") from None
        if len(boxes) > MAX_BOXES:
            raise AcclimateError(f"{path} is over the limit of {MAX_BOXES} boxes per image")
    return list(dict.fromkeys(boxes))


def _parse_box(tokens: list[str], class_names: dict[int, str]) -> tuple[str, Box]:
    try:
        # Whitespace separates the tokens, so a comma inside a token is a decimal separator.
        class_index, *values = (float(token.rstrip(",").replace(",", ".")) for token in tokens)
    except ValueError:
        raise ValueError(f"expected numbers separated by spaces, found {' '.join(tokens)[:60]!r}") from None
    is_polygon = len(values) >= 6 and len(values) % 2 == 0
    if len(values) not in (4, 5) and not is_polygon:  # A fifth value is a model's confidence.
        raise ValueError(f"expected a class index, x, y, width and height, found {len(tokens)} numbers")
    if not math.isfinite(class_index) or class_index not in class_names:
        raise ValueError(
            f"class {tokens[0][:20]} is not among the {len(class_names)} classes, whose indices start at 0"
        )
    if not all(-0.1 <= value <= 1.1 for value in values):
        raise ValueError("coordinates must be fractions of the image size, from 0 to 1")
    if is_polygon:
        x_values = values[::2]
        y_values = values[1::2]
        return class_names[int(class_index)], (min(x_values), min(y_values), max(x_values), max(y_values))
    x, y, width, height = values[:4]
    if width < 0 or height < 0:
        raise ValueError(f"the box has a negative width or height: {width:g}x{height:g}")
    return class_names[int(class_index)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
