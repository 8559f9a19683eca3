"""Dataset readers for COCO, YOLO, class directories, masks, and unlabeled images and videos."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from acclimate.datasets.coco import read_coco
from acclimate.datasets.dataset import BoxLabels, Dataset, DatasetItem
from acclimate.datasets.directory_formats import read_class_directories, read_mask_directory
from acclimate.datasets.yolo import read_yolo_directory, read_yolo_yaml
from acclimate.errors import AcclimateError
from acclimate.media.images import IMAGE_SUFFIXES, encode_jpeg, shrink_to_frame_size
from acclimate.media.video import VIDEO_SUFFIXES, VideoReader, find_files
from acclimate.tasks import get_task

MAX_VIDEO_FRAMES = 600
DEFAULT_VIDEO_FPS = 4
YAML_SUFFIXES = frozenset({".yaml", ".yml"})
DIRECTORY_READERS = {"classify": read_class_directories, "segment": read_mask_directory}
CLASS_LIST_FILES = ("classes.txt", "obj.names", "labels/classes.txt")


def read_dataset(
    path: Path, task: str = "detect", classes: Sequence[str] = (), max_fps: float = DEFAULT_VIDEO_FPS
) -> Dataset:
    """Read the dataset at `path`, restricted to `classes` if that is not empty. Videos are sampled at `max_fps`."""
    get_task(task)  # Raises if the task is unknown.
    try:
        read_directory = DIRECTORY_READERS.get(task) if path.is_dir() else None
        dataset = (read_directory(path, classes) if read_directory else None) or _read_boxes_or_media(path, max_fps)
    except OSError as error:
        raise AcclimateError(f"cannot read {path}: {error.strerror}: {str(error.filename)[-200:]!r}") from None
    if not dataset.items:
        raise AcclimateError(f"{path} contains no images or videos")
    if task != "detect" and isinstance(dataset.items[0].labels, BoxLabels):
        raise AcclimateError(f"{path} contains box labels, which require the task detect, not {task}")
    return replace(dataset, task=task).select_classes(classes)


def _read_boxes_or_media(path: Path, max_fps: float) -> Dataset:
    if not path.exists():
        raise AcclimateError(f"{path} does not exist")
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_directory(path, max_fps)
    if suffix == ".json":
        return read_coco(path)
    if suffix in YAML_SUFFIXES:
        return read_yolo_yaml(path)
    if suffix in VIDEO_SUFFIXES:
        return _read_videos([path], max_fps)
    raise AcclimateError(f"unsupported dataset {path}: expected a COCO .json, a YOLO .yaml, a video or a directory")


def _read_directory(directory: Path, max_fps: float) -> Dataset:
    """Read `directory` without ignoring labels: it counts as unlabeled only if no file in it can be a label file."""
    if (directory / "masks").is_dir():
        raise AcclimateError(f"{directory} contains masks; pass --task segment, or the path of its label file")
    label_files = find_files(directory, YAML_SUFFIXES) or find_files(directory, frozenset({".json"}))
    if len(label_files) > 1:
        raise AcclimateError(f"{directory} contains several label files; pass one of them, such as {label_files[0]}")
    if label_files and label_files[0].suffix.lower() in YAML_SUFFIXES:
        return _read_boxes_or_media(label_files[0], max_fps)
    for file_name in CLASS_LIST_FILES:
        if (directory / file_name).is_file():
            return read_yolo_directory(directory / file_name, directory)
    if label_files:
        return _read_boxes_or_media(label_files[0], max_fps)
    image_paths = find_files(directory, IMAGE_SUFFIXES)
    image_stems = {image_path.stem for image_path in image_paths}
    for path in find_files(directory, frozenset({".txt", ".xml"})):
        if path.stem in image_stems:
            raise AcclimateError(f"{path} looks like labels, but there is no data.yaml, classes.txt or COCO file")
    video_dataset = _read_videos(find_files(directory, VIDEO_SUFFIXES), max_fps)
    return Dataset([*map(DatasetItem, image_paths), *video_dataset.items])


def _read_videos(paths: list[Path], max_fps: float) -> Dataset:
    """Sample about MAX_VIDEO_FRAMES frames or fewer, evenly spaced, so that the teacher can label all of them."""
    readers = [VideoReader(path) for path in paths]
    min_stride = math.ceil(sum(reader.frame_count for reader in readers) / MAX_VIDEO_FRAMES)
    intervals_s = (max(min_stride, round(reader.fps / max_fps)) / reader.fps for reader in readers)
    frames = (
        frame
        for reader, interval_s in zip(readers, intervals_s, strict=True)
        for _, frame in reader.iter_frames(interval_s)
    )
    items = list[DatasetItem]()
    stride = 1
    for index, frame in enumerate(frames):
        if index % stride == 0:
            items.append(DatasetItem(encode_jpeg(shrink_to_frame_size(frame)[0], 92)))
        if len(items) > 2 * MAX_VIDEO_FRAMES:  # A video's header can omit or understate its frame count.
            items = items[::2]
            stride = 2 * stride
    return Dataset(items)
