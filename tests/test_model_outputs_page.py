"""The example in docs/model-outputs.md, which decodes the default detector without Acclimate."""

import re
import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from acclimate.config.remote_settings import ResultFilterSettings
from acclimate.graphs.importer import embed_spec
from acclimate.inference.predictor import Predictor
from acclimate.tasks.detect import DEFAULT_BACKBONE, filter_output
from acclimate.training.detect import OUTPUT_NAMES, Network
from acclimate.training.export import export_onnx
from schemas.manifest import ModelSpec

PAGE_PATH = Path(__file__).parents[1] / "docs/model-outputs.md"
SPEC = ModelSpec(task="detect", classes=("car", "person"), width=160, height=96)


def read_code_block(language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", PAGE_PATH.read_text(), re.DOTALL)
    return code


@pytest.fixture(scope="module")
def detector_graph():
    """An untrained default detector whose scores vary around the threshold and whose boxes overlap."""
    torch.manual_seed(0)
    network = Network(SPEC, DEFAULT_BACKBONE, pretrained=False)
    with torch.no_grad():
        network.scores.weight *= 2
        network.scores.bias.fill_(-2)
        network.edges.bias.fill_(1)
        # With the initial batch normalization statistics, the outputs would be almost constant.
        torch.optim.swa_utils.update_bn([torch.rand(2, 3, SPEC.height, SPEC.width)], network)
    return embed_spec(export_onnx(network, SPEC.width, SPEC.height, OUTPUT_NAMES), SPEC)


@pytest.mark.parametrize(("width", "height"), [(240, 121), (101, 75), (640, 360)])
def test_example_matches_predictor(detector_graph, width, height, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("night.onnx").write_bytes(detector_graph)
    Path("example.py").write_text(read_code_block("python"))
    noise = np.random.default_rng(0).integers(0, 256, (SPEC.height, SPEC.width, 3), np.uint8)
    cv2.imwrite("frame.jpg", cv2.resize(noise, (width, height), interpolation=cv2.INTER_NEAREST))

    detections = runpy.run_path("example.py")["detections"]

    prediction = Predictor(detector_graph, SPEC)(cv2.imread("frame.jpg"))
    expected = filter_output(prediction, ResultFilterSettings().min_score, ())
    assert set(expected.names) == set(SPEC.classes)
    assert detections == list(zip(expected.names, expected.scores, map(list, expected.boxes), strict=True))


def test_metadata_example_has_every_spec_field():
    metadata = read_code_block("json").strip()
    assert ModelSpec.model_validate_json(metadata).model_dump_json() == metadata
