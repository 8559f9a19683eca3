"""The statistical tests that decide whether a model is published."""

import pytest

from acclimate.inference.model_comparison import PairedScores
from acclimate.tasks import detect
from tests.harness.support import make_annotation, make_detections

CAR = "car", (0, 0, 9, 9)
PERSON = "person", (20, 0, 29, 9)


def make_frame_stats(frame_count, car_count, person_count):
    """Simulate an expert that detects the car on the first `car_count` frames and the person on `person_count`."""
    detected_objects = ([CAR] * (index < car_count) + [PERSON] * (index < person_count) for index in range(frame_count))
    return [
        detect.compute_frame_stats(make_detections(*objects), make_annotation(CAR, PERSON))
        for objects in detected_objects
    ]


@pytest.mark.parametrize(
    ("frame_count", "baseline_counts", "candidate_counts", "is_user_labeled", "expected_outcome"),
    [
        (20, (5, 5), (15, 15), True, "published"),
        (20, (15, 15), (15, 15), True, "rejected"),
        (20, (15, 15), (5, 5), True, "rejected"),
        (7, (0, 0), (7, 7), True, "undecided"),
        (20, (10, 10), (11, 10), True, "undecided"),
        (20, (2, 10), (20, 7), True, "rejected"),
        (20, (5, 5), (15, 15), False, "undecided"),
        (24, (5, 5), (20, 20), False, "published"),
        (40, (2, 30), (40, 14), False, "rejected"),
        # Four consecutive frames are one sample of a device's stream, but four samples of the user's data set.
        (40, (20, 20), (24, 20), True, "published"),
        (40, (20, 20), (24, 20), False, "undecided"),
    ],
)
def test_check_gain_publishes_only_significant_gain(
    frame_count, baseline_counts, candidate_counts, is_user_labeled, expected_outcome
):
    baseline_stats = make_frame_stats(frame_count, *baseline_counts)
    candidate_stats = make_frame_stats(frame_count, *candidate_counts)
    scores = PairedScores(detect, baseline_stats, candidate_stats, is_user_labeled)
    assert scores.check_gain().outcome == expected_outcome


def test_check_gain_is_undecided_on_frames_without_objects():
    empty_stats = [detect.compute_frame_stats(make_detections(), make_annotation())] * 30
    assert PairedScores(detect, empty_stats, empty_stats, False).check_gain().outcome == "undecided"


@pytest.mark.parametrize(
    ("frame_count", "baseline_counts", "candidate_counts", "expected_outcome"),
    [
        (20, (15, 15), (15, 15), "published"),
        (100, (80, 80), (70, 70), "rejected"),
        (20, (15, 15), (14, 14), "undecided"),
        (4, (1, 1), (4, 4), "undecided"),
        (20, (0, 0), (0, 0), "undecided"),
        (100, (50, 90), (100, 70), "rejected"),
    ],
)
def test_non_inferiority_publishes_only_when_loss_is_ruled_out(
    frame_count, baseline_counts, candidate_counts, expected_outcome
):
    baseline_stats = make_frame_stats(frame_count, *baseline_counts)
    candidate_stats = make_frame_stats(frame_count, *candidate_counts)
    assert (
        PairedScores(detect, baseline_stats, candidate_stats, True).check_non_inferiority().outcome == expected_outcome
    )


@pytest.mark.parametrize(("person_count", "expected_outcome"), [(1, "published"), (5, "rejected")])
def test_rare_class_is_excluded_from_mean_but_must_not_regress(person_count, expected_outcome):
    annotations = [make_annotation(CAR, *[PERSON] * (index < person_count)) for index in range(20)]
    baseline_stats = [
        detect.compute_frame_stats(make_detections(*[CAR, PERSON] * (index < 8)), ground_truth)
        for index, ground_truth in enumerate(annotations)
    ]
    candidate_stats = [detect.compute_frame_stats(make_detections(CAR), ground_truth) for ground_truth in annotations]
    assert detect.compute_score(candidate_stats).overall < detect.compute_score(baseline_stats).overall
    assert PairedScores(detect, baseline_stats, candidate_stats, True).check_gain().outcome == expected_outcome


def test_non_inferiority_requires_minimum_teacher_frame_count():
    samples = (make_frame_stats(frame_count, 15, 15) for frame_count in (20, 60))
    outcomes = [PairedScores(detect, stats, stats, False).check_non_inferiority().outcome for stats in samples]
    assert outcomes == ["undecided", "published"]
