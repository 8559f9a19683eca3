"""Tests for the dataset readers."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from acclimate import AcclimateError
from acclimate.datasets import read_dataset

EXPECTED_BOXES = [(20, 10, 60, 50)]
COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100}],
    "annotations": [{"image_id": 1, "category_id": 7, "bbox": [20, 10, 40, 40]}],
    "categories": [{"id": 7, "name": "car"}, {"id": 9, "name": "no"}],
}


def write_files(directory, files):
    """Write each value of `files`: a (height, width) tuple as a black image, a string as text, the rest as JSON."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            cv2.imwrite(str(directory / name), np.zeros((*content, 3), np.uint8))
        else:
            (directory / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return directory


def make_yolo_files(label_text):
    return {"data.yaml": "train: images\nnames: [car, no]", "images/a.png": (100, 200), "labels/a.txt": label_text}


def make_coco_files(**overrides):
    return {"a.png": (100, 200), "c.json": COCO | {"annotations": [COCO["annotations"][0] | overrides]}}


@pytest.mark.parametrize(
    "files",
    [
        make_coco_files(),
        make_coco_files(image_id="1", category_id="7"),
        {"annotations/instances_train.json": "\ufeff" + json.dumps(COCO), "train/a.png": (100, 200)},
        make_yolo_files("0 0.2 0.3 0.2 0.4"),
        make_yolo_files("\ufeff\r\n0\t0,2\t0,3\t0,2\t0,4\r\n\r\n"),
        make_yolo_files("0.0 0.2 0.3 0.2 0.4 0.93"),
        make_yolo_files("0 0.1 0.1 0.3 0.1 0.3 0.5 0.1 0.5"),
        {"classes.txt": "car\xa0\r\nno\n", "a.PNG": (100, 200), "a.txt": "0 0.2 0.3 0.2 0.4", "._a.png": "junk"},
        {
            "data.yaml": "path: /elsewhere\ntrain: ../train/images\nnames:\n  0: car\n  1: no",
            "train/images/a.v1.jpg": (100, 200),
            "train/labels/a.v1.txt": "0 0.2 0.3 0.2 0.4",
        },
    ],
)
def test_label_format_variants_produce_identical_annotations(tmp_path, files):
    dataset = read_dataset(write_files(tmp_path, files))
    (example,) = dataset.iter_examples()
    output = example.annotation.output
    assert (dataset.classes, output.names, output.boxes) == (("car", "no"), ["car"], EXPECTED_BOXES)


@pytest.mark.parametrize(
    ("files", "expected_error"),
    [
        ({"c.json": "{"}, "c.json is not a COCO label file: Invalid JSON"),
        ({"c.json": COCO}, "lists the image 'a.png'"),
        (make_coco_files(category_id=1), "annotations.0 names category '1'"),
        (make_coco_files(bbox=[1, 2, 3]), "annotations.0.bbox"),
        (make_coco_files(bbox=[1, 2, -3, 4]), "negative"),
        (make_coco_files() | {"a.png": "text"}, "a.png: not a readable image"),
        (make_coco_files() | {"a.png": (200, 100)}, "100x200 when upright, but its labels are for 200x100"),
        (make_yolo_files("0 .2 .3 .2 .4\n2 .2 .3 .2 .4"), "a.txt, line 2: class 2 is not among"),
        (make_yolo_files("0 40 30 40 40"), "from 0 to 1"),
        (make_yolo_files("0 nan .3 .2 .4"), "from 0 to 1"),
        (make_yolo_files("car .2 .3 .2 .4"), "expected numbers"),
        ({"a.png": (9, 9), "a.txt": "0 .2 .3 .2 .4"}, "looks like labels"),
        ({"a.json": COCO, "b.json": COCO}, "several label files"),
        ({"a.mp4": "text"}, "not a readable video"),
        ({}, "no images or videos"),
    ],
)
def test_invalid_dataset_error_reports_location_and_cause(tmp_path, files, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        list(read_dataset(write_files(tmp_path, files)).iter_examples())


def test_load_item_downscales_large_image_and_boxes(tmp_path):
    dataset = read_dataset(write_files(tmp_path, make_yolo_files("0 0.2 0.3 0.2 0.4") | {"images/a.png": (960, 1920)}))
    image, example = dataset.load_item(dataset.items[0])
    assert (image.shape, example.annotation.output.boxes) == ((480, 960, 3), [(96, 48, 288, 240)])


def test_boxes_use_exif_oriented_image_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The orientation tag: rotate 90 degrees clockwise.
    Image.new("RGB", (100, 200)).save(tmp_path / "a.jpg", exif=exif)
    dataset = read_dataset(write_files(tmp_path, {"classes.txt": "car", "a.txt": "0 0.2 0.3 0.2 0.4"}))
    assert next(dataset.iter_examples()).annotation.output.boxes == EXPECTED_BOXES


def test_read_dataset_loads_real_labels_and_video(data_directory):
    assert len(read_dataset(data_directory / "bdd/test.json").select_classes(["car"]).items) == 1297
    assert 30 < len(read_dataset(data_directory / "video/solidWhiteRight.mp4").items) < 45
