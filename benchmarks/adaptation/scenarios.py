"""The data of each adaptation scenario, and a writer for the data set formats that `acclimate train` reads."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from acclimate.datasets import read_dataset
from acclimate.datasets.dataset import Dataset
from acclimate.tasks.segment import decode_mask
from benchmarks.data import BDD_FREQUENT_CLASSES, BenchmarkData
from benchmarks.simulation import scenes
from benchmarks.simulation.scenes import DAY, NIGHT, TWILIGHT, SceneImage, SceneSplits
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation

Frames = Sequence[tuple[bytes, Annotation]]
TOLL_CLASS_RENAMES = {"truck": "hgv-5-axle"}  # No pretrained teacher has a class of this name.
TOLL_DAY_CLIPS = "noon", "morning"
BDD_DAY_STREAM_FRAMES = 60


@dataclass(frozen=True)
class Scenario:
    """The product gets the labels of `training` only. The camera shows `day_stream`, and then `night_stream`.

    `images_per_s` is the rate at which the camera moves through a stream. The score is the mean over `scored_classes`,
    or the task's own metric if that is empty. `user_model` is a file for `train --from`.
    """

    name: str
    task: str
    classes: tuple[str, ...]
    training: Frames
    day_stream: Frames
    night_stream: Frames
    tests: Mapping[str, Frames]  # For "day" and "night".
    images_per_s: float = 1
    scored_classes: tuple[str, ...] = ()
    user_model: bytes | None = None


def load_toll_scenario(data: BenchmarkData, shifted_clip: str = "night") -> Scenario:
    training_set, test_set = (read_dataset(data.directory / f"toll/{split}.json") for split in ("train", "test"))
    classes = tuple(TOLL_CLASS_RENAMES.get(name, name) for name in training_set.classes)

    def load_clips(dataset: Dataset, *clips: str) -> Frames:
        examples = (dataset.load_item(item)[1] for item in dataset.items if item.attributes["clip"] in clips)
        return [(example.jpeg, rename_classes(example.annotation)) for example in examples]

    def rename_classes(annotation: Annotation) -> Annotation:
        names = [TOLL_CLASS_RENAMES.get(name, name) for name in annotation.output.names]
        return Annotation(output=annotation.output.model_copy(update={"names": names}), known=classes)

    return Scenario(
        name="toll",
        task="detect",
        classes=classes,
        training=load_clips(training_set, *TOLL_DAY_CLIPS),
        day_stream=load_clips(training_set, TOLL_DAY_CLIPS[0]),
        night_stream=load_clips(training_set, shifted_clip),
        tests={"day": load_clips(test_set, *TOLL_DAY_CLIPS), "night": load_clips(test_set, shifted_clip)},
        images_per_s=5,
        scored_classes=("car", *TOLL_CLASS_RENAMES.values()),
    )


def load_bdd_scenario(data: BenchmarkData) -> Scenario:
    training, tests = (
        {scene: _to_frames(scenes.flatten_rides(rides)) for scene, rides in scenes.group_rides_by_time(split).items()}
        for split in (data.train, data.test)
    )
    return Scenario(
        name="bdd",
        task="detect",
        classes=data.train.classes,
        training=training[DAY],
        day_stream=training[DAY][:BDD_DAY_STREAM_FRAMES],
        night_stream=training[NIGHT],
        tests={"day": tests[DAY], "night": tests[NIGHT]},
        scored_classes=BDD_FREQUENT_CLASSES,
    )


def load_yolo_scenario(data: BenchmarkData) -> Scenario:
    from benchmarks.user_yolo import load_or_train_checkpoint

    return replace(load_bdd_scenario(data), name="yolo", scored_classes=(), user_model=load_or_train_checkpoint(data))


def load_rain_scenario(data: BenchmarkData) -> Scenario:
    return replace(load_toll_scenario(data, "rain"), name="rain")


def load_classification_scenario(data: BenchmarkData) -> Scenario:
    spec, splits = scenes.load_classification_scenes(data)
    return _build_scenario(spec, splits[DAY], splits[NIGHT])


def load_segmentation_scenario(data: BenchmarkData) -> Scenario:
    spec, splits = scenes.load_segmentation_scenes(data)
    return _build_scenario(spec, splits[DAY], splits[TWILIGHT])


def _build_scenario(spec: ModelSpec, day_splits: SceneSplits, night_splits: SceneSplits) -> Scenario:
    return Scenario(
        name=spec.task,
        task=spec.task,
        classes=spec.classes,
        training=_to_frames(day_splits.pretraining),
        day_stream=_to_frames(day_splits.stream),
        night_stream=_to_frames([*night_splits.pool, *night_splits.stream]),
        tests={"day": _to_frames(day_splits.test), "night": _to_frames(night_splits.test)},
    )


SCENARIO_LOADERS: dict[str, Callable[[BenchmarkData], Scenario]] = {
    "toll": load_toll_scenario,
    "rain": load_rain_scenario,
    "bdd": load_bdd_scenario,
    "yolo": load_yolo_scenario,
    "classify": load_classification_scenario,
    "segment": load_segmentation_scenario,
}


def _to_frames(images: Sequence[SceneImage]) -> Frames:
    return [(image.jpeg, image.ground_truth) for image in images]


def write_images(frames: Frames, directory: Path) -> list[Path]:
    directory.mkdir(parents=True)
    paths = [directory / f"{index:05}.jpg" for index in range(len(frames))]
    for path, (jpeg, _) in zip(paths, frames, strict=True):
        path.write_bytes(jpeg)
    return paths


def write_dataset(scenario: Scenario, frames: Frames, directory: Path) -> Path:
    """Write `frames` in the usual format of the scenario's task, and return the path to pass to `train`."""
    if scenario.task == "classify":
        for name in scenario.classes:
            write_images([frame for frame in frames if frame[1].output.names == [name]], directory / name)
        return directory
    paths = write_images(frames, directory / "images")
    if scenario.task == "segment":
        (directory / "masks").mkdir()
        (directory / "classes.txt").write_text("\n".join(scenario.classes))
        for path, (_, annotation) in zip(paths, frames, strict=True):
            mask = decode_mask(annotation.output, scenario.classes).astype(np.uint8)  # -1 becomes 255, unlabeled.
            cv2.imwrite(str(directory / f"masks/{path.stem}.png"), mask)
        return directory
    annotations = [
        {"image_id": index, "category_id": scenario.classes.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for index, (_, annotation) in enumerate(frames)
        for name, (x1, y1, x2, y2) in zip(annotation.output.names, annotation.output.boxes, strict=True)
    ]
    coco = {
        "images": [{"id": index, "file_name": path.name} for index, path in enumerate(paths)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(scenario.classes)],
        "annotations": annotations,
    }
    (coco_path := directory / "labels.json").write_text(json.dumps(coco))
    return coco_path
