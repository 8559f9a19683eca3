"""Refinement and completion of a teacher's labels with an expert's predictions."""

import pytest

from acclimate.inference.label_completion import complete_labels, refine_labels
from acclimate.media.images import encode_jpeg
from schemas.outputs import Annotation, Classification
from tests.harness.support import SPEC, make_annotation, make_box_image, make_detections

JPEG = encode_jpeg(make_box_image(0)[0])
BOX = (0, 0, 9, 9)


def predict_both_classes(_):
    return make_detections(("car", BOX, 0.9), ("person", BOX, 0.6), ("person", BOX, 0.2), ("person", BOX, 0.05))


def test_expert_confirms_and_moves_soft_labels_but_adds_none():
    soft_labels = make_detections(("car", (1, 1, 9, 9), 0.54), ("car", (50, 50, 60, 60), 0.3))
    teacher_labels = make_annotation(source="teacher").model_copy(update={"soft_labels": soft_labels})
    user_labels = make_annotation(("car", (1, 1, 9, 9)))
    (_, refined), (_, unchanged) = refine_labels([(JPEG, teacher_labels), (JPEG, user_labels)], predict_both_classes)
    assert unchanged == user_labels
    assert refined.soft_labels == make_detections(("car", (0.5, 0.5, 9, 9), 0.788), ("car", (50, 50, 60, 60), 0.3))


def test_expert_decides_between_teachers_likely_classes_but_adds_none():
    soft_labels = Classification(names=["sign", "light"], scores=[0.6, 0.3])
    labels = Annotation(output=Classification(), known=("sign", "light"), source="teacher", soft_labels=soft_labels)
    ((_, refined),) = refine_labels(
        [(JPEG, labels)], lambda _: Classification(names=["light", "car"], scores=[0.9, 0.1])
    )
    assert (refined.soft_labels.names, refined.soft_labels.scores) == (["light", "sign"], pytest.approx([0.5, 0.4]))


def test_only_classes_that_teacher_lacks_are_added():
    teacher_labels = make_annotation(("car", (5, 5, 20, 20), 0.4), known_classes=("car",), source="teacher")
    user_labels = make_annotation(known_classes=("car",))
    frames = [(JPEG, teacher_labels), (JPEG, user_labels)]
    (_, completed), (_, unchanged) = complete_labels(frames, predict_both_classes, SPEC.classes)
    assert unchanged == user_labels
    assert (completed.known, completed.output.names) == (SPEC.classes, ["car", "person"])
    assert completed.soft_labels.scores == [1, 0.6, 0.2]
