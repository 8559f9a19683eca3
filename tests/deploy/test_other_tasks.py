"""The full adaptation loop for classification and segmentation, as two groups on one hub. The night is simulated.

No teacher is configured, so the hub fits one to each group's labels.
"""

import time
from itertools import count, islice

import cv2
import numpy as np

from acclimate import Fleet
from acclimate.datasets import read_dataset
from acclimate.media.images import resize_image
from cloud_hub.settings import HubSettings
from deploy.demo.night_filter import simulate_night
from deploy.services.local_stack import assign_free_ports, run_local_stack
from edge_agent import Agent
from edge_agent.settings import AgentSettings
from tests.harness.support import wait_until

CAMVID_CLASSES = [
    "sky",
    "building",
    "pole",
    "road",
    "pavement",
    "tree",
    "sign",
    "fence",
    "car",
    "pedestrian",
    "bicyclist",
]
CROP_CLASSES = "car", "person", "traffic sign"
IMAGE_SIZE = 64
TARGET_FRAMES = 72


def write_classification_dataset(data_directory, output_directory):
    """Write one directory per class with crops of large daytime objects, each 1.4 times the size of its box."""
    dataset = read_dataset(data_directory / "bdd/train.json")
    for class_name in CROP_CLASSES:
        (output_directory / class_name).mkdir(parents=True)
        matching_objects = (
            (item.source, np.reshape(box, (2, 2)))
            for item in dataset.items
            for label, box in item.labels.boxes
            if label == class_name
            and item.attributes["time"] == "daytime"
            and min(box[2] - box[0], box[3] - box[1]) > 24
        )
        for index, (image_path, box) in enumerate(islice(matching_objects, 29)):
            (left, top), (right, bottom) = (box.mean(0) + 1.4 * (box - box.mean(0))).clip(0).astype(int)
            crop = cv2.imread(str(image_path))[top:bottom, left:right]
            cv2.imwrite(str(output_directory / class_name / f"{index}.jpg"), resize_image(crop, IMAGE_SIZE, IMAGE_SIZE))
    return output_directory


def write_segmentation_dataset(data_directory, output_directory):
    for image_path in sorted((data_directory / "camvid/images").glob("0016E5*"))[:150:3]:
        mask_path = data_directory / f"camvid/masks/{image_path.stem}.png"
        for subdirectory, source_path in ("images", image_path), ("masks", mask_path):
            (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
            (output_directory / subdirectory / source_path.name).symlink_to(source_path)
    (output_directory / "classes.txt").write_text("\n".join(CAMVID_CLASSES))
    return output_directory


def get_group(fleet, name):
    return next(group for group in fleet.status().groups if group.name == name)


def has_gain_by_teacher_labels(attempt):
    if attempt.frames < TARGET_FRAMES or "by the labels of fitted teacher 1" not in attempt.detail:
        return False
    old_score, new_score = (float(word) for word in attempt.detail.split()[:3:2])
    return new_score > old_score


def wait_for_adaptation(agent, fleet, dataset, day_expert):
    """Process simulated night frames until a new expert serves and a full job has gained. Return the last result.

    The new expert may be from the first job, because the gate can reject the full job for the loss of one class.
    """
    frame_indices = count()

    def process_night_frame():
        frame_index = next(frame_indices)
        time.sleep(0.05)  # This simulates the camera's frame interval.
        image = dataset.load_item(dataset.items[frame_index % len(dataset.items)])[0]
        result = agent.process(simulate_night(image, seed=frame_index), at=frame_index / 2)
        should_check = result and result.expert != day_expert.hash and frame_index % 10 == 0
        return should_check and any(map(has_gain_by_teacher_labels, get_group(fleet, dataset.task).attempts)) and result

    return wait_until(process_night_frame, 300)


def test_classifier_and_segmenter_adapt_to_night(data_directory, tmp_path):
    dataset_directories = {
        "classify": write_classification_dataset(data_directory, tmp_path / "crops"),
        "segment": write_segmentation_dataset(data_directory, tmp_path / "camvid"),
    }
    datasets = {task: read_dataset(directory, task) for task, directory in dataset_directories.items()}
    settings = HubSettings(
        teacher={"side": 112},
        training={"min_frames": TARGET_FRAMES, "target_frames": TARGET_FRAMES, "min_steps": 40, "steps_per_frame": 0.1},
        pool={"spacing_s": 0, "batch_frames": 36},
        rollout={"soak_s": 0, "max_slowdown": 20},
    )
    options = {"classify": {"backbone": "resnet18.a1_in1k", "size": IMAGE_SIZE}, "segment": {"size": 128}}

    with run_local_stack(tmp_path, assign_free_ports(settings)), Fleet(tmp_path) as fleet:
        for task, output_type, metric in ("classify", "classes", "accuracy"), ("segment", "mask", "mIoU"):
            (day_expert,) = fleet.train(dataset_directories[task], task=task, group=task, steps=40, **options[task])
            assert (day_expert.validation.metric, day_expert.validation.source) == (metric, "user")
            assert day_expert.validation.score > {"classify": 0.5, "segment": 0.2}[task]
            teacher = wait_until(lambda task=task: time.sleep(0.5) or get_group(fleet, task).teacher, 180)
            assert teacher.validation.source == "user" and teacher.validation.score > day_expert.validation.score

            with Agent(
                tmp_path / task,
                fleet.provision(task, group=task)[task],
                AgentSettings(threads=1, tuning={"enabled": False}),
            ) as agent:
                night_result = wait_for_adaptation(agent, fleet, datasets[task], day_expert)
            group = get_group(fleet, task)
            experts = (rollout.expert for rollout in group.rollouts)
            assert next(expert for expert in experts if expert.hash == night_result.expert).domain == ("night",)
            assert night_result.output.kind == output_type
            assert set(group.untaught) == {name for name, entry in teacher.classes.items() if not entry.components}
