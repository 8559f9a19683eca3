"""Export the frame pool for labeling tools, and read corrections from the edited files."""

import csv
import json
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import yaml

from acclimate.datasets import read_dataset
from acclimate.errors import AcclimateError
from acclimate.tasks.detect import get_box_array
from acclimate.utils.csv_reader import normalize_column_name, read_csv
from acclimate.utils.validation import validate_fields
from schemas.api import Correction, PooledFrame
from schemas.domain import format_domain, parse_domain
from schemas.manifest import ModelSpec
from schemas.outputs import USER_SOURCE, Annotation, Detections, Output

DOMAINS_FILE = "domains.csv"
DOWNLOAD_THREAD_COUNT = 6
BOX_TOLERANCE_PIXELS = 1.01  # Labeling tools round coordinates to integers.


def _list_boxes(frame: PooledFrame, classes: Sequence[str]) -> list[tuple[int, np.ndarray]]:
    """Return the class index and the (left, top, width, height) of each box whose class is in `classes`."""
    output = frame.annotation.output if frame.annotation else Detections()
    named_boxes = zip(output.names, get_box_array(output), strict=True)
    return [(classes.index(name), np.r_[box[:2], box[2:] - box[:2]]) for name, box in named_boxes if name in classes]


def _write_coco(output_directory: Path, frames: Sequence[PooledFrame], classes: Sequence[str]) -> None:
    boxes = [(image_id, *box) for image_id, frame in enumerate(frames, 1) for box in _list_boxes(frame, classes)]
    coco = {
        "images": [
            {"id": image_id, "file_name": f"images/{frame.sha256}.jpg", "width": frame.width, "height": frame.height}
            for image_id, frame in enumerate(frames, 1)
        ],
        "annotations": [
            {"id": annotation_id, "image_id": image_id, "category_id": class_index + 1, "bbox": box.round(2).tolist()}
            | {"area": round(box[2] * box[3], 2), "iscrowd": 0}
            for annotation_id, (image_id, class_index, box) in enumerate(boxes, 1)
        ],
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(classes, 1)],
    }
    (output_directory / "labels.json").write_text(json.dumps(coco))


def _write_yolo(output_directory: Path, frames: Sequence[PooledFrame], classes: Sequence[str]) -> None:
    (output_directory / "labels").mkdir()
    for frame in frames:
        scale = [frame.width, frame.height] * 2
        rows = (
            (class_index, np.r_[box[:2] + box[2:] / 2, box[2:]] / scale)
            for class_index, box in _list_boxes(frame, classes)
        )
        lines = (
            f"{class_index} {' '.join(f'{coordinate:.6f}' for coordinate in normalized_box)}\n"
            for class_index, normalized_box in rows
        )
        (output_directory / f"labels/{frame.sha256}.txt").write_text("".join(lines))
    (output_directory / "data.yaml").write_text(
        yaml.safe_dump({"train": "images", "val": "images", "names": dict(enumerate(classes))})
    )


FORMAT_WRITERS = {"coco": _write_coco, "yolo": _write_yolo}


def _require_detection_task(spec: ModelSpec) -> None:
    if spec.task != "detect":
        raise AcclimateError(f"COCO and YOLO files require the task detect, but this group's task is {spec.task}")


def export_frames(
    output_directory: Path,
    format_name: str,
    spec: ModelSpec,
    frames: Sequence[PooledFrame],
    download_jpeg: Callable[[str], bytes],
) -> None:
    """Write the images, the labels and DOMAINS_FILE. `download_jpeg` takes a frame's hash."""
    if format_name not in FORMAT_WRITERS:
        raise AcclimateError(f"unknown format {format_name!r}: expected {' or '.join(FORMAT_WRITERS)}")
    _require_detection_task(spec)
    if output_directory.exists() and any(output_directory.iterdir()):
        raise AcclimateError(f"{output_directory} is not empty, and may contain corrections; export to a new directory")
    (output_directory / "images").mkdir(parents=True)

    def save_image(frame: PooledFrame) -> None:
        (output_directory / f"images/{frame.sha256}.jpg").write_bytes(download_jpeg(frame.sha256))

    with ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as executor:
        list(executor.map(save_image, frames))
    FORMAT_WRITERS[format_name](output_directory, frames, spec.classes)
    with (output_directory / DOMAINS_FILE).open("w", newline="", encoding="utf-8") as file:
        rows = ([f"{frame.sha256}.jpg", format_domain(frame.domain), frame.device or ""] for frame in frames)
        csv.writer(file).writerows([["file", "domain", "device"], *rows])


def read_corrections(
    path: Path, spec: ModelSpec, frames_by_hash: Mapping[str, PooledFrame], all_checked: bool
) -> list[Correction]:
    """Return the domains and labels at `path` that differ from `frames_by_hash`.

    Unchanged teacher labels are returned as user labels only if `all_checked` is true.
    """
    domains_path = path if path.suffix.lower() == ".csv" else (path if path.is_dir() else path.parent) / DOMAINS_FILE
    has_domains = domains_path == path or domains_path.exists()
    corrections = _read_domain_corrections(domains_path, frames_by_hash) if has_domains else []
    if domains_path == path:
        return corrections
    _require_detection_task(spec)
    dataset = read_dataset(path)
    if unknown_classes := [name for name in dataset.classes if name not in spec.classes]:
        raise AcclimateError(
            f"{path} has the unknown class {unknown_classes[0]!r}: expected one of {', '.join(spec.classes)}"
        )
    for item in dataset.items:
        if item.labels is None:
            raise AcclimateError(f"{path} contains no labels; specify the COCO .json or the YOLO .yaml file")
        if frame := frames_by_hash.get(_extract_frame_hash(str(item.source), str(path))):
            try:
                output = item.labels.to_output((frame.width, frame.height), dataset.classes)
            except AcclimateError as error:
                raise AcclimateError(f"{item.source!s}: {error}") from None
            edited_annotation = Annotation(output=output, known=dataset.classes)
            if (
                not frame.annotation
                or (all_checked and frame.annotation.source != USER_SOURCE)
                or _has_changed_boxes(frame.annotation.output, edited_annotation.output)
            ):
                corrections.append(Correction(sha256=frame.sha256, annotation=edited_annotation))
    return corrections


def _extract_frame_hash(file_name: str, location: str) -> str:
    if not (hashes := re.findall("[0-9a-f]{64}", file_name.lower())):
        raise AcclimateError(
            f"{location}: the file name {file_name[-200:]!r} contains no frame hash; restore its exported name"
        )
    return str(hashes[-1])


def _read_domain_corrections(path: Path, frames_by_hash: Mapping[str, PooledFrame]) -> list[Correction]:
    table = read_csv(path, lambda cells: {"file", "domain"} <= set(cells), "the columns file and domain")
    corrections = []
    for line_number, cells in table.rows:
        row = dict(zip(map(normalize_column_name, table.header), cells, strict=True))
        location = f"{path}, line {line_number}"
        frame = frames_by_hash.get(_extract_frame_hash(row["file"], location))
        domain = parse_domain(row["domain"])
        if frame and row["domain"] and format_domain(domain).casefold() != format_domain(frame.domain).casefold():
            try:
                corrections.append(validate_fields(Correction, sha256=frame.sha256, domain=domain))
            except AcclimateError:
                raise AcclimateError(
                    f"{location}: invalid domain {row['domain']!r}: expected a path such as night/rainy"
                ) from None
    return corrections


def _has_changed_boxes(stored_output: Output, edited_output: Output) -> bool:
    """Return whether either output has a box with no match of the same class within BOX_TOLERANCE_PIXELS."""
    stored_boxes = get_box_array(stored_output)
    edited_boxes = get_box_array(edited_output)
    is_match = np.abs(stored_boxes[:, None] - edited_boxes).max(2) <= BOX_TOLERANCE_PIXELS
    is_match &= np.array(stored_output.names, str)[:, None] == np.array(edited_output.names, str)
    has_area = (stored_boxes[:, 2:] > stored_boxes[:, :2]).all(1)  # The dataset readers drop boxes with zero area.
    return not (is_match[has_area].any(1).all() and is_match.any(0).all())
