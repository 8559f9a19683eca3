"""Metrics, training examples and data set formats for classification and segmentation."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from acclimate import AcclimateError
from acclimate.datasets import read_dataset
from acclimate.tasks import classify, segment
from acclimate.training.layers import build_feature_pyramid
from acclimate.training.segment import make_example
from acclimate.training.task_registry import TASK_MODULES
from schemas.manifest import ModelSpec
from schemas.outputs import Annotation, Classification

CLASSES = ("sky", "road", "car")
MASK_INDICES = np.array([[0, 0, 1, 255], [2, 2, 1, 3]], np.uint8)
EXPECTED_INDICES = [[0, 0, 1, -1], [2, 2, 1, -1]]


def make_classification(*names):
    return Classification(names=list(names), scores=[0.3] * len(names))


def test_accuracy_counts_labeled_frames_and_only_known_classes():
    cases = [(["sky"], "sky"), (["sky"], "sky"), (["car", "sky"], "sky"), (["sky"], "road")]
    frame_stats = [
        classify.compute_frame_stats(
            make_classification(*predicted_classes),
            Annotation(output=make_classification(true_class), known=("sky", "road")),
        )
        for predicted_classes, true_class in cases
    ]
    empty_annotation = Annotation(output=make_classification(), known=CLASSES)
    unlabeled_stats = classify.compute_frame_stats(make_classification("sky"), empty_annotation)
    score = classify.compute_score([*frame_stats, unlabeled_stats])
    assert (score.overall, score.class_scores) == (0.75, {"sky": pytest.approx(6 / 7), "road": 0})


@given(st.integers(0, 10_000))
def test_miou_matches_direct_pixel_count(seed):
    rng = np.random.default_rng(seed)
    predicted_masks = rng.integers(3, size=(3, 4, 4))
    true_masks = rng.integers(4, size=(3, 8, 8))
    frame_stats = [
        segment.compute_frame_stats(
            segment.encode_mask(predicted_mask, CLASSES),
            Annotation(output=segment.encode_mask(true_mask, CLASSES), known=CLASSES),
        )
        for predicted_mask, true_mask in zip(predicted_masks, true_masks, strict=True)
    ]
    predicted_pixels = predicted_masks.repeat(2, 1).repeat(2, 2)[true_masks < 3]
    true_pixels = true_masks[true_masks < 3]
    expected_ious = [
        ((predicted_pixels == class_index) & (true_pixels == class_index)).sum()
        / ((predicted_pixels == class_index) | (true_pixels == class_index)).sum()
        for class_index in range(3)
    ]
    assert segment.compute_score(frame_stats).overall == pytest.approx(np.mean(expected_ious))


def test_filter_output_marks_other_mask_classes_unlabeled():
    mask = segment.filter_output(segment.encode_mask(MASK_INDICES, CLASSES), 0.3, ["car"])
    assert (mask.names, segment.decode_mask(mask, CLASSES).tolist()) == (["car"], [[-1] * 4, [2, 2, -1, -1]])


@given(st.integers(0, 10_000))
def test_make_example_keeps_crop_and_mask_aligned(seed):
    indices = np.random.default_rng(0).integers(3, size=(3, 4)).repeat(60, 0).repeat(60, 1)
    ground_truth = Annotation(output=segment.encode_mask(indices, CLASSES), known=CLASSES)
    spec = ModelSpec(task="segment", classes=CLASSES, width=320, height=224)
    image = np.dstack([indices * 100] * 3).astype(np.uint8)
    crop, class_indices, _ = make_example(image, ground_truth, spec, (256, 192), np.random.default_rng(seed))
    assert ((crop[::2, ::2, 0] / 100).round() == class_indices)[class_indices >= 0].mean() > 0.95


@pytest.mark.parametrize(
    ("task", "shape", "target", "gradient"),
    # The cross-entropy contributes 0.5, and the Dice loss of a segmenter 0.16.
    [("classify", (1, 3), [[1.0, 0, 0]], 0.5), ("segment", (1, 3, 1, 1), [[[0]]], 0.66)],
)
def test_loss_has_no_gradient_for_class_outside_known(task, shape, target, gradient):
    logits = torch.zeros(shape, requires_grad=True)
    TASK_MODULES[task].compute_loss([logits], torch.tensor(target), torch.tensor([[True, True, False]])).backward()
    assert logits.grad.flatten().tolist() == [pytest.approx(-gradient), pytest.approx(gradient), 0]


def test_feature_pyramid_rejects_backbone_without_required_strides():
    with pytest.raises(AcclimateError, match="has features at strides"):
        build_feature_pyramid("resnet18", False, (8, 64))


def write_mask_dataset(directory, mask, class_list="sky\nroad\ncar\n"):
    for name in "images", "masks":
        (directory / name).mkdir()
    cv2.imwrite(str(directory / "images/a.jpg"), np.zeros((20, 40, 3), np.uint8))
    mask.save(directory / "masks/a.png")
    (directory / "classes.txt").write_text(class_list)
    return directory


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "LA", "I;16"])
def test_mask_file_has_same_indices_in_every_png_mode(tmp_path, mode):
    mask = (
        Image.fromarray(MASK_INDICES.astype(np.uint16))
        if mode == "I;16"
        else Image.fromarray(MASK_INDICES).convert(mode)
    )
    (example,) = read_dataset(write_mask_dataset(tmp_path, mask), "segment").iter_examples()
    assert segment.decode_mask(example.annotation.output, CLASSES).tolist() == EXPECTED_INDICES


@pytest.mark.parametrize(
    ("mask", "expected_error"),
    [
        (Image.new("L", (4, 2), 9), "holds 9"),
        (Image.new("RGB", (4, 2), "red"), "is a color image"),
        (Image.new("L", (2, 4)), "are for 2x4"),
    ],
)
def test_invalid_mask_error_names_file_and_cause(tmp_path, mask, expected_error):
    with pytest.raises(AcclimateError, match=f"a.jpg: .*{expected_error}"):
        list(read_dataset(write_mask_dataset(tmp_path, mask), "segment").iter_examples())


def test_mask_directory_requires_segment_task(tmp_path):
    with pytest.raises(AcclimateError, match="--task segment"):
        read_dataset(write_mask_dataset(tmp_path, Image.fromarray(MASK_INDICES)))


def test_class_directories_are_interleaved(tmp_path):
    for name in "train/cat/1", "train/cat/2", "train/dog/1", "train/dog/2", "val/cat/1":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / f"{name}.png"), np.zeros((8, 8, 3), np.uint8))
    examples = read_dataset(tmp_path, "classify").iter_examples()
    assert [example.annotation.output.names[0] for example in examples] == ["cat", "dog", "cat", "cat", "dog"]
