"""Importing and training real Ultralytics models."""

import numpy as np
import pytest
import torch

from acclimate import AcclimateError
from acclimate.graphs.importer import import_model
from acclimate.inference.predictor import Predictor
from acclimate.runtimes import OnnxRuntime, conformance
from acclimate.training import model_files, ultralytics_trainer
from acclimate.training.onnx_tail import GraphTail
from acclimate.training.plugin_api import TrainingJob
from schemas.manifest import ModelSpec
from schemas.model_options import ModelOptions
from tests.harness.stacks import make_box_dataset, run_empty_stack
from tests.harness.support import make_box_image, wait_until

INPUT_SIZE = 128


@pytest.fixture(autouse=True)
def restored_thread_count():
    """Ultralytics' export gives torch every core, which makes later training very slow beside other test workers."""
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def write_checkpoint(path, architecture):
    """Save a random model with calibrated batch norm statistics, so that its outputs depend on the input."""
    torch.manual_seed(0)
    model = ultralytics_trainer.import_ultralytics().DetectionModel(architecture, nc=2, verbose=False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            layer.reset_running_stats()
            torch.nn.init.normal_(layer.bias, std=0.1)
    with torch.no_grad():
        model.train()(torch.rand(4, 3, INPUT_SIZE, INPUT_SIZE))
    model.names = {0: "dog", 1: "Car"}
    torch.save({"model": model.half(), "train_args": {"imgsz": INPUT_SIZE, "task": "detect"}}, path)
    return path


@pytest.mark.parametrize(
    ("architecture", "export_options"),
    [
        ("yolov5n.yaml", {}),
        ("yolov8n.yaml", {"nms": True}),
        ("yolo11n.yaml", {"dynamic": True}),
        ("yolo11n.yaml", {"nms": True}),
    ],
)
def test_imported_export_matches_torch_network_on_non_square_image(architecture, export_options, tmp_path):
    checkpoint_path = write_checkpoint(tmp_path / "best.pt", architecture)
    from ultralytics import YOLO

    onnx_path = YOLO(checkpoint_path).export(format="onnx", imgsz=INPUT_SIZE, simplify=False, **export_options)
    imported_model = import_model(model_files.read_onnx(tmp_path / onnx_path), ModelOptions())
    image = conformance.make_test_image(INPUT_SIZE, 96)
    with torch.no_grad():
        network = ultralytics_trainer.Network(ultralytics_trainer.convert_checkpoint(checkpoint_path)).eval()
        batch = torch.from_numpy(image[None, ..., ::-1] / 255).float().permute(0, 3, 1, 2)
        expected_scores, expected_boxes = network.forward_raw(batch)
    outputs = OnnxRuntime(imported_model.graph)(image)
    np.testing.assert_allclose(outputs[0], expected_scores, rtol=0.05, atol=1e-4)
    np.testing.assert_allclose(outputs[1], expected_boxes, atol=1)
    assert imported_model.spec.classes == ("dog", "Car")
    assert len(GraphTail(imported_model.graph, imported_model.spec).layers) == 18


def test_trainer_continues_from_user_weights(tmp_path):
    weights = ultralytics_trainer.convert_checkpoint(write_checkpoint(tmp_path / "best.pt", "yolov8n.yaml"))
    frames = [(example.jpeg, example.annotation) for example in make_box_dataset(40).iter_examples()]
    spec = ModelSpec(task="detect", classes=("dog", "car"), width=INPUT_SIZE, height=INPUT_SIZE, listed=True)
    trained_weights = ultralytics_trainer.train(weights, TrainingJob(spec, [(1, frames)], 150))
    imported_model = import_model(ultralytics_trainer.export(trained_weights), ModelOptions())
    image, box = make_box_image(77)
    detections = Predictor(imported_model.graph, imported_model.spec)(image)
    assert detections.names[0] == "Car" and detections.boxes[0] == pytest.approx(box, abs=12)


def test_convert_checkpoint_rejects_pickle_that_runs_code(tmp_path):
    marker_path = tmp_path / "executed"

    class UnsafeObject:
        def __reduce__(self):
            return marker_path.touch, ()

    torch.save({"model": UnsafeObject()}, tmp_path / "best.pt")
    with pytest.raises(AcclimateError, match="Ultralytics cannot load"):
        ultralytics_trainer.convert_checkpoint(tmp_path / "best.pt")
    assert not marker_path.exists()


def test_train_from_checkpoint_publishes_user_model_as_root_expert(state_directory):
    with run_empty_stack(state_directory, training={"min_steps": 2, "steps_per_frame": 0.01}) as stack:
        checkpoint_path = write_checkpoint(state_directory / "best.pt", "yolov8n.yaml")
        (root_expert,) = stack.fleet.train(make_box_dataset(60), start=checkpoint_path)
        spec = root_expert.bundle.spec
        assert (root_expert.domain, spec.classes, spec.listed) == ((), ("dog", "car"), True)
        with stack.run_agent("cam") as agent:
            wait_until(lambda: agent.latest_result.expert == root_expert.hash)
