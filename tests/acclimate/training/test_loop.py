"""The training loop: stored checkpoints, the time limit, weight interpolation, and the segmentation loss."""

from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from acclimate.inference.predictor import Predictor
from acclimate.media.images import encode_jpeg
from acclimate.tasks import detect
from acclimate.training import loop, segment
from acclimate.training.detect import STRIDE, Network
from acclimate.training.loop import serialize_weights, train_expert
from tests.harness.support import SPEC, make_annotation, make_box_image


def test_detector_checkpoint_without_edge_offset_keeps_its_box_sizes():
    network = Network(SPEC, detect.DEFAULT_BACKBONE, pretrained=False)
    network.edges.weight.data.zero_()
    network.edges.bias.data.zero_()  # Each edge is then one cell from the center, in the format without an offset.
    network.scores.bias.data.zero_()
    weights = safetensors.torch.load(serialize_weights(network))
    del weights["edge_offset"]
    model = train_expert(SPEC, detect.DEFAULT_BACKBONE, [], 0, safetensors.torch.save(weights))
    boxes = detect.get_box_array(Predictor(model.graph, SPEC)(make_box_image(0)[0]))
    assert (boxes[:, 2:] - boxes[:, :2]).max() == pytest.approx(2 * STRIDE)


@pytest.mark.parametrize(("step_duration_s", "expected_step_count"), [(0.5, 40), (4, 10)])
def test_slow_job_completes_its_schedule_within_time_limit(monkeypatch, step_duration_s, expected_step_count):
    network = torch.nn.Linear(1, 1, bias=False)
    network.forward_raw = network.forward
    weights = [network.weight.item()]
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: (len(weights) - 1) * step_duration_s))
    examples = [(np.ones(1, np.float32),)]
    loop.optimize_network(
        network, lambda _: examples, torch.sum, 40, 0.1, lambda _: weights.append(network.weight.item()), 1, 40
    )
    updates = -np.diff(weights)  # The gradient is constant, so Adam's update equals the learning rate.
    assert len(updates) == expected_step_count
    assert updates.max() == pytest.approx(0.1, abs=1e-4) and updates[-1] < 0.02


def test_segmentation_loss_weighs_small_class_more_and_ignores_unlabeled_pixels():
    labels = torch.zeros(1, 10, 10, dtype=torch.long)
    labels[0, 0, :4] = 1

    def compute_loss(wrong_row, class_indices=labels):
        predictions = labels.clone()
        predictions[0, wrong_row, :4] ^= 1
        logits = 5 * torch.nn.functional.one_hot(predictions).permute(0, 3, 1, 2).float()
        return segment.compute_loss([logits], class_indices, torch.ones(1, 2, dtype=torch.bool)).item()

    assert compute_loss(wrong_row=0) > compute_loss(wrong_row=1) + 0.1
    assert compute_loss(0, torch.full_like(labels, -1)) == 0


def test_half_strength_is_midpoint_of_initial_and_trained_weights():
    checkpoint = serialize_weights(Network(SPEC, detect.DEFAULT_BACKBONE, pretrained=False))
    image, box = make_box_image(0)
    strata = [(1, [(encode_jpeg(image), make_annotation(("car", box)))])]
    half, full = (
        safetensors.torch.load(
            train_expert(SPEC, detect.DEFAULT_BACKBONE, strata, 2, checkpoint, strength=strength).checkpoint
        )
        for strength in (0.5, 1)
    )
    initial = safetensors.torch.load(checkpoint)
    for name in "scores.bias", "blend.1.running_mean":
        assert not torch.allclose(full[name], initial[name])
        assert torch.allclose(half[name], (initial[name] + full[name]) / 2, atol=1e-5)
