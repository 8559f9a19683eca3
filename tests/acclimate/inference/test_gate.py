"""The gate's decisions on simulated detectors, whose true accuracy is known."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from acclimate.inference.gate import Gate, GateFrames
from tests.harness.support import SPEC, make_annotation, make_detections

OBJECTS = [
    (name, (40 * column, 40 * row, 40 * column + 30, 40 * row + 30))
    for row, name in enumerate(SPEC.classes)
    for column in range(3)
]


@dataclass(frozen=True)
class Detector:
    """Finds each object with its class's recall, and adds `false_person_count` confident false detections."""

    car_recall: float
    person_recall: float
    false_person_count: int = 0

    def predict_objects(self, difficulties):
        recalls = {"car": self.car_recall, "person": self.person_recall}
        found = [(*row, 0.9) for row, value in zip(OBJECTS, difficulties, strict=True) if value < recalls[row[0]]]
        false_boxes = ((40 * index, 200, 40 * index + 30, 230) for index in range(self.false_person_count))
        return found + [("person", box, 0.5) for box in false_boxes]


INCUMBENT = Detector(0.4, 0.5)
BETTER = Detector(0.8, 0.5)


def build_gate(candidate, user=0, teacher=48, restyled=0, known=SPEC.classes, seed=0, user_candidate=None):
    """Simulate the given numbers of frames. The teacher finds 90% of the objects of the classes in `known`."""
    rng = np.random.default_rng(seed)
    frame_sets, baseline_outputs, candidate_outputs = [], [], []
    for frame_count, source, model in (
        (user, "user", user_candidate),
        (teacher, "teacher", None),
        (restyled, "user", None),
    ):
        classes, recall = (SPEC.classes, 1) if source == "user" else (known, 0.9)
        object_lists = (
            [row for row in OBJECTS if row[0] in classes and rng.random() < recall] for _ in range(frame_count)
        )
        frame_sets.append(
            [(b"", make_annotation(*rows, known_classes=classes, source=source)) for rows in object_lists]
        )
        difficulties = rng.random((frame_count, len(OBJECTS)))
        for outputs, detector in (baseline_outputs, INCUMBENT), (candidate_outputs, model or candidate):
            outputs.append([make_detections(*detector.predict_objects(row)) for row in difficulties])
    return Gate.from_outputs(SPEC, GateFrames(*frame_sets), baseline_outputs, candidate_outputs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("known", [SPEC.classes, ("car",)], ids=["all classes", "no person"])
@pytest.mark.parametrize(
    ("candidate", "expected_outcome"),
    [
        (BETTER, "published"),
        (Detector(0.8, 0.9), "published"),
        (INCUMBENT, "rejected"),
        (Detector(0.2, 0.5), "rejected"),
        (Detector(0.9, 0.3), "rejected"),
        (Detector(0.9, 0.5, false_person_count=8), "rejected"),
    ],
)
def test_gain_on_one_class_does_not_hide_damage_to_another(candidate, expected_outcome, known, seed):
    result = build_gate(candidate, restyled=32, known=known, seed=seed).check_improvement()
    assert (result.outcome, result.approval_reason) == (expected_outcome, None)


def test_class_that_nothing_measures_must_keep_its_rate_or_needs_approval():
    unchanged, flooding, silent = (
        build_gate(candidate, known=("car",)).check_improvement()
        for candidate in (BETTER, replace(BETTER, false_person_count=4), replace(BETTER, person_recall=0))
    )
    assert {result.outcome for result in (unchanged, flooding, silent)} == {"published"}
    assert not unchanged.approval_reason and "person instead of" in flooding.approval_reason
    assert "predicts 0 person" in silent.approval_reason


def test_few_teacher_labeled_frames_do_not_publish():
    result = build_gate(BETTER, teacher=9, restyled=32).check_improvement()
    assert result.outcome == "undecided" and "9 held-out frames of the 24 required" in result.detail


@pytest.mark.parametrize(
    ("candidate", "expected_outcome"), [(BETTER, "published"), (replace(BETTER, false_person_count=8), "rejected")]
)
def test_restyled_frames_decide_first_job_before_any_label_exists(candidate, expected_outcome):
    gate = build_gate(candidate, teacher=4, restyled=32, known=())
    assert gate.check_improvement(accepts_restyled_gain=True).outcome == expected_outcome


@pytest.mark.parametrize(
    ("on_user_frames", "on_teacher_frames", "expected_outcome"),
    [
        (BETTER, Detector(0.1, 0.1), "published"),
        (INCUMBENT, BETTER, "published"),
        (Detector(0.3, 0.5), BETTER, "rejected"),
        (INCUMBENT, INCUMBENT, "rejected"),
    ],
)
def test_user_labels_decide_but_allow_gain_in_conditions_that_they_lack(
    on_user_frames, on_teacher_frames, expected_outcome
):
    gate = build_gate(on_teacher_frames, user=32, user_candidate=on_user_frames)
    assert gate.check_improvement().outcome == expected_outcome


def test_rejection_on_user_labels_names_regressed_class_and_both_scores():
    result = build_gate(BETTER, user=32, user_candidate=Detector(0.3, 0.5)).check_improvement()
    assert "worse on car, by your labels" in result.detail and "by the labels of" in result.detail


@pytest.mark.parametrize(
    ("candidate", "expected_outcome"),
    [
        (INCUMBENT, "published"),
        (Detector(0.2, 0.5), "rejected"),
        (Detector(0.4, 0.3), "undecided"),
        (Detector(0.4, 0.5, false_person_count=8), "undecided"),
    ],
)
def test_push_does_not_pass_if_it_damages_class_that_teacher_lacks(candidate, expected_outcome):
    assert build_gate(candidate, restyled=32, known=("car",)).check_non_inferiority().outcome == expected_outcome


def test_objects_that_teacher_is_unsure_of_count_toward_expected_rate():
    frames, incumbent_outputs = [], []
    for _ in range(48):
        labels = make_annotation(OBJECTS[0], source="teacher")
        frames.append((b"", labels.model_copy(update={"soft_labels": make_detections(*OBJECTS[:3])})))
        incumbent_outputs.append(make_detections())
    candidate_outputs = [make_detections(*OBJECTS[:3])] * 48
    gate = Gate.from_outputs(SPEC, GateFrames(teacher=frames), [[], incumbent_outputs, []], [[], candidate_outputs, []])
    assert gate.check_improvement().outcome == "published"
