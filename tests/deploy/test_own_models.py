"""End-to-end tests of user-supplied models, teachers and trainer plug-ins on a real hub."""

import json
from dataclasses import replace
from itertools import cycle

import cv2
import numpy as np
import onnx
import pytest

from acclimate import AcclimateError
from acclimate.datasets import read_dataset
from acclimate.datasets.dataset import BoxLabels
from edge_agent import Agent
from edge_agent.settings import AgentSettings
from tests.harness.sample_models import SampleYolo, export_onnx
from tests.harness.stacks import make_box_dataset, run_empty_stack
from tests.harness.support import run_command, run_failing_command, wait_until
from tests.harness.trainer_plugin import serialize_network

TIME_DIMENSION = {
    "name": "time",
    "values": {"day": "a street in the daytime", "night": "a street at night"},
    "margin": 0.5,
}


@pytest.fixture(scope="module")
def stack(state_directory):
    onnx.save(export_onnx(SampleYolo(), metadata={}), state_directory / "teacher.onnx")
    teacher_settings = {
        "detect": str(state_directory / "teacher.onnx"),
        "reading": {"classes": ["x", "hound", "y"]},
        "classes": {"hound": "dog"},
    }
    settings = {
        "dimensions": [TIME_DIMENSION],
        "teacher": teacher_settings,
        "trainers": {"custom": "tests.harness.trainer_plugin"},
        "training": {"min_frames": 36, "target_frames": 36, "min_steps": 1, "steps_per_frame": 0.01},
        "pool": {"audit_frames": 0, "spacing_s": 0},
    }
    with run_empty_stack(state_directory, **settings) as stack:
        yield stack


def list_attempts(stack, group_name):
    return next(group for group in stack.fleet.status().groups if group.name == group_name).attempts


def test_pushed_yolo_initializes_fleet_and_handles_night_infrared_and_black_frames(stack, data_directory):
    state_directory = stack.state_directory
    onnx.save(export_onnx(SampleYolo(), metadata={}), model_path := state_directory / "yolo.onnx")
    assert "--classes" in run_failing_command("push", model_path, "--dir", state_directory)
    (classes_path := state_directory / "names.txt").write_text("dog\r\ncar\r\nperson\r\n")
    push_result = run_command("push", model_path, "--classes", classes_path, "--json", "--dir", state_directory)
    rollout = json.loads(push_result.stdout)
    assert (rollout["stage"], rollout["expert"]["domain"]) == ("done", [])

    dataset = read_dataset(data_directory / "bdd/train.json")
    ticks = iter(range(10**6))

    def load_images(time_of_day):
        items = [item for item in dataset.items if item.attributes["time"] == time_of_day]
        return [dataset.load_item(item)[0] for item in items[:60]]

    day_images = load_images("daytime")
    night_images = load_images("night")
    for image in *day_images, *night_images:
        image[100:300, 200:450] = 255
    settings = AgentSettings(threads=1, tuning={"enabled": False})
    with Agent(state_directory / "cam", stack.fleet.provision("cam")["cam"], settings) as agent:
        agent.wait_until_ready(30)

        def process_until(images, predicate):
            """Process `images` cyclically, and return the first result that satisfies `predicate`."""
            frames = cycle(images)
            return wait_until(
                lambda: predicate(result := agent.process(next(frames), at=next(ticks) / 5)) and result, 120
            )

        assert process_until(day_images, lambda result: result.domain == ("day",)).output.names[0] == "car"
        process_until(night_images, lambda result: result.domain == ("night",))
        process_until(
            night_images, lambda _: any(attempt.domain == ("night",) for attempt in list_attempts(stack, "default"))
        )
        outcomes = {attempt.outcome for attempt in list_attempts(stack, "default")}
        assert outcomes <= {"rejected", "undecided", "published"}
        annotations = [frame.annotation for frame in stack.fleet.list_frames("night")]
        assert {(annotation.source, annotation.known) for annotation in annotations} == {("teacher.onnx", ("dog",))}
        status_output = run_command("status", "--dir", state_directory).stdout
        assert "unmeasured, as the teacher does not know them: car, person" in status_output

        black_images = [np.zeros((360, 640), np.uint8)]
        end_tick = next(ticks) + 300
        assert process_until(black_images, lambda _: next(ticks) > end_tick).fault == "black"
        camera_state = wait_until(
            lambda: (camera := stack.get_device_status("cam").state.cameras["main"]).fault and camera
        )
        assert camera_state.domain == ("night",)
        infrared_images = [cv2.equalizeHist(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)) for image in night_images]
        assert process_until(infrared_images, lambda result: result.domain == ("infrared",)).fault is None

    # Every pooled frame contains the white box, so no black frame was added to the pool.
    pool = stack.hub.frame_pool
    pooled_images = (cv2.imdecode(np.frombuffer(pool.load_jpeg(frame), np.uint8), 0) for frame in pool.list_frames())
    assert min(image.max() for image in pooled_images) > 200


def test_trainer_plugin_trains_custom_architecture(stack, tmp_path):
    (weights_path := tmp_path / "custom.weights").write_bytes(serialize_network(SampleYolo()))
    car_dataset = make_box_dataset(60)
    with pytest.raises(AcclimateError, match="name its --trainer"):
        stack.fleet.train(car_dataset, group="own", start=weights_path)
    with pytest.raises(AcclimateError, match="the model has no class bus"):
        stack.fleet.train(
            replace(car_dataset, classes=("car", "bus")), group="own", start=weights_path, trainer="custom"
        )
    (root_expert,) = stack.fleet.train(car_dataset, group="own", start=weights_path, trainer="custom")
    assert (root_expert.domain, root_expert.bundle.spec.classes) == ((), ("dog", "car", "pedestrian"))
    assert root_expert.validation.score > 0.9

    stack.fleet.set_mode("observe", group="own")
    pedestrian_items = [
        replace(item, labels=BoxLabels([("pedestrian", item.labels.boxes[0][1])])) for item in car_dataset.items
    ]
    pedestrian_dataset = replace(car_dataset, items=pedestrian_items, classes=("pedestrian",))
    (*_, new_expert) = stack.fleet.train(pedestrian_dataset, group="own")
    assert new_expert.hash != root_expert.hash and new_expert.validation.score > 0.9 and new_expert.bundle.deltas
