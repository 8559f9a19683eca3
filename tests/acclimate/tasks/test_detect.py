"""Detection scoring, decoding and training targets."""

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from hypothesis import given
from hypothesis import strategies as st

from acclimate.tasks import detect
from acclimate.training.detect import make_example
from tests.harness.support import SPEC, make_annotation, make_detections


def to_coco_annotations(outputs):
    rows = [
        (image_id, *detection)
        for image_id, output in enumerate(outputs)
        for detection in zip(output.names, output.boxes, output.scores, strict=True)
    ]
    return [
        {
            "id": annotation_id,
            "image_id": image_id,
            "category_id": SPEC.classes.index(name),
            "score": score,
            "area": 1,
            "iscrowd": 0,
            "bbox": [left, top, right - left, bottom - top],
        }
        for annotation_id, (image_id, name, (left, top, right, bottom), score) in enumerate(rows, 1)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_matches_coco_evaluator(seed):
    rng = np.random.default_rng(seed)
    annotations = []
    predictions = []
    for _ in range(25):
        corners = rng.uniform(0, 60, (rng.integers(8), 2))
        objects = [(rng.choice(SPEC.classes), (*corner, *(corner + rng.uniform(10, 40, 2)))) for corner in corners]
        annotations.append(make_annotation(*objects))
        noisy_objects = ((name, box + rng.uniform(-5, 5, 4), rng.random()) for name, box in objects + objects[:2])
        predictions.append(make_detections(*noisy_objects))

    coco_header = {"images": [{"id": index} for index in range(25)], "categories": [{"id": 0}, {"id": 1}]}
    coco_annotations = to_coco_annotations([annotation.output for annotation in annotations])
    ground_truth = COCO(coco_header | {"annotations": coco_annotations})
    evaluator = COCOeval_faster(ground_truth, ground_truth.loadRes(to_coco_annotations(predictions)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    expected_scores = evaluator.eval["precision"][0, :, :, 0, -1].mean(0)
    frame_stats = [detect.compute_frame_stats(*pair) for pair in zip(predictions, annotations, strict=True)]
    assert list(detect.compute_score(frame_stats).class_scores.values()) == pytest.approx(expected_scores, abs=1e-6)


def test_class_outside_known_is_not_scored():
    box = (0, 0, 9, 9)
    car_only_stats = detect.compute_frame_stats(
        make_detections(("person", box, 0.9)), make_annotation(("car", box), known_classes=("car",))
    )
    all_class_stats = detect.compute_frame_stats(
        make_detections(("person", box, 0.5)), make_annotation(("person", box))
    )
    assert detect.compute_score([car_only_stats, all_class_stats]).class_scores == {"car": 0, "person": 1}


@given(st.integers(0, 10_000))
def test_training_targets_decode_to_object_box_in_crop(seed):
    image = np.zeros((192, 256, 3), np.uint8)
    image[70:130, 100:160] = 255
    rng = np.random.default_rng(seed)
    ground_truth = make_annotation(("person", (100, 70, 160, 130)))
    crop, heatmap, edge_distances, *_ = make_example(image, ground_truth, SPEC, (192, 128), rng)
    detections = detect.decode_output([(heatmap * (heatmap == 1))[None], edge_distances[None]], SPEC, crop.shape)
    rows, columns = np.nonzero(crop[..., 0] > 200)
    assert detections.names == ["person"]
    assert detections.boxes[0] == pytest.approx((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), abs=1.1)


@pytest.mark.parametrize(("shape", "scale"), [((960, 1280, 3), 10), ((192, 64, 3), 2), ((33, 257, 3), 257 / 128)])
def test_decoded_boxes_are_in_source_image_coordinates(shape, scale):
    assert detect.prepare_image(np.zeros(shape, np.uint8), SPEC).shape == (96, 128, 3)
    heatmap = np.zeros((1, 2, 12, 16), np.float32)
    heatmap[0, 0, 1, 1] = 0.9
    detections = detect.decode_output([heatmap, np.full((1, 4, 12, 16), 0.5, np.float32)], SPEC, shape)
    assert detections.boxes[0] == pytest.approx(np.array([8, 8, 16, 16]) * scale, abs=0.1)
