"""Real street images, each with a white box that a tiny detector can learn in seconds."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from acclimate.datasets import read_dataset
from acclimate.datasets.dataset import BoxLabels, Dataset, DatasetItem
from acclimate.media.images import Image, encode_jpeg, resize_image
from benchmarks.data import filter_by_time

FRAMES_PER_DOMAIN = 120
FRAME_WIDTH = 320
FRAME_HEIGHT = 180


def draw_box(background: Image, seed: int) -> tuple[Image, tuple[int, ...]]:
    image = np.minimum(resize_image(background, FRAME_WIDTH, FRAME_HEIGHT), 220)
    left, top = np.random.default_rng(seed).integers(10, [220, 110])
    image[top : top + 56, left : left + 70] = 255
    return image, (left, top, left + 70, top + 56)


def write_frames(data_directory: Path, work_directory: Path) -> Dataset:
    """Save the devices' input frames in `work_directory`, and return the day frames as a labeled dataset."""
    dataset = read_dataset(data_directory / "bdd/train.json")
    day_frames, night_frames = (
        [
            draw_box(dataset.load_item(item)[0], seed)
            for seed, item in enumerate(filter_by_time(dataset, time_of_day).items[:FRAMES_PER_DOMAIN])
        ]
        for time_of_day in ("daytime", "night")
    )
    np.save(work_directory / "frames.npy", [image for image, _ in day_frames + night_frames])
    return Dataset([DatasetItem(encode_jpeg(image), BoxLabels([("box", box)])) for image, box in day_frames], ("box",))


@cache
def load_frames(work_directory: Path) -> np.ndarray:
    """Return the day frames followed by the night frames."""
    return np.load(work_directory / "frames.npy")


def build_model_variant(graph: bytes, variant_number: int) -> bytes:
    """Return an equally accurate copy of `graph` whose scores differ from those of adjacent variant numbers."""
    model = onnx.load_from_string(graph)
    bias = next(initializer for initializer in model.graph.initializer if initializer.name == "scores.bias")
    bias.raw_data = (numpy_helper.to_array(bias) + 0.2 * (variant_number % 5)).astype("f4").tobytes()
    model.doc_string = str(variant_number)
    return model.SerializeToString()
