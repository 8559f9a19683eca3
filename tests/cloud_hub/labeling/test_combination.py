"""Fusion of a fitted teacher's components, and their selection for each class."""

import pytest

from acclimate.tasks import detect
from cloud_hub.labeling.fitted.combination import (
    EvaluatedView,
    build_annotation,
    combine_predictions,
    select_components,
)
from schemas.teachers import TeacherClass
from tests.harness.support import make_annotation, make_detections

CAR = "car", (0, 0, 10, 10)
PERSON = "person", (20, 0, 30, 10)
SIGN = "sign", (40, 0, 50, 10)
CLASSES = "car", "person", "sign"


def test_overlapping_boxes_are_merged_only_for_classes_that_use_both_components():
    predictions = {
        "head": make_detections((*CAR, 0.6), (*PERSON, 0.5)),
        "pretrained": make_detections(("car", (2, 0, 12, 10), 1), ("car", (60, 0, 70, 10), 1), (*PERSON, 1)),
    }
    output = combine_predictions(predictions, {"car": ("head", "pretrained"), "person": ("head",)})
    assert output == make_detections(("car", (1, 0, 11, 10), 0.84), ("car", (60, 0, 70, 10), 0.6), (*PERSON, 0.5))


@pytest.mark.parametrize("pretrained_finds_person", [False, True])
def test_pretrained_model_is_used_only_for_classes_where_it_measures_better(pretrained_finds_person):
    views = [
        EvaluatedView(
            make_annotation(CAR, PERSON, SIGN, known_classes=CLASSES),
            {
                "head": make_detections((*CAR, 0.5), *[(*PERSON, 0.5)] * (index < 5)),
                "pretrained": make_detections(("car", (60, 0, 70, 10)), *[PERSON] * pretrained_finds_person),
            },
            expert_output=make_detections(),
            is_degraded=False,
        )
        for index in range(12)
    ]
    options = select_components(views, CLASSES, ("car", "person"))
    assert list(options) == ["car", "person"]  # No component finds the sign, so the teacher does not label it.
    assert options["car"][0] == ("head",) and ("pretrained" in options["person"][0]) == pretrained_finds_person


def test_uncertain_boxes_are_soft_labels_and_count_as_neither_right_nor_wrong():
    classes = {"car": TeacherClass(components=("head",), min_score=0.4, score=None, expert_score=None)}
    uncertain_car = "car", (20, 0, 30, 10)
    output = make_detections((*CAR, 0.5), (*uncertain_car, 0.2), ("car", (40, 0, 50, 10), 0.1))
    annotation = build_annotation(detect, output, classes, "teacher")
    assert (annotation.output.scores, annotation.soft_labels.scores) == ([0.5], [0.5, 0.2])
    scores = [
        detect.compute_score([detect.compute_frame_stats(make_detections(row, (*CAR, 0.5)), annotation)]).overall
        for row in (uncertain_car, ("car", (40, 0, 50, 10)))
    ]
    assert scores == [1, 0.5]
