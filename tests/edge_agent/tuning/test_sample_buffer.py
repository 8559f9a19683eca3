"""Tests of when tuning is triggered and how its samples are split."""

from hypothesis import given
from hypothesis import strategies as st

from acclimate.inference import model_comparison
from edge_agent.tuning.sample_buffer import LabeledSample, SampleBuffer, is_accuracy_low
from schemas.manifest import Accuracy
from tests.harness.support import make_annotation, make_expert

NIGHT = ("night",)


def make_accuracy(score, frame_count=20):
    return Accuracy(metric="mAP50", score=score, frames=frame_count, source="teacher")


def add_batch(sample_buffer, batch_number, sample_count, domain=NIGHT):
    for _ in range(sample_count):
        sample_buffer.add_sample(LabeledSample(str(batch_number), domain, b"", make_annotation()))


def test_is_accuracy_low_requires_low_score_on_enough_frames():
    day_expert = make_expert("day").model_copy(update={"validation": make_accuracy(0.5)})
    accuracies = None, make_accuracy(0.1, frame_count=4), make_accuracy(0.45), make_accuracy(0.3)
    assert [is_accuracy_low(day_expert, accuracy, 0.8) for accuracy in accuracies] == [False, False, False, True]


def test_tuning_is_planned_each_time_sample_count_doubles():
    sample_buffer = SampleBuffer()
    planned_batch_numbers = []
    for batch_number in range(1, 17):
        add_batch(sample_buffer, batch_number, 12)
        planned_batch_numbers += [batch_number] * bool(sample_buffer.plan_tuning(make_expert("day"), NIGHT))
    assert planned_batch_numbers == [3, 6, 12]


@given(st.lists(st.tuples(st.integers(1, 20), st.sampled_from([NIGHT, ("night", "rainy"), ("day",)])), max_size=12))
def test_plan_splits_by_batch_and_excludes_unrelated_domains(batches):
    sample_buffer = SampleBuffer()
    for batch_number, (sample_count, domain) in enumerate(batches):
        add_batch(sample_buffer, batch_number, sample_count, domain)
        if plan := sample_buffer.plan_tuning(make_expert("day"), NIGHT):
            training_batch_ids = {sample.batch_id for sample in plan.training_samples}
            assert not training_batch_ids & {sample.batch_id for sample in plan.held_out_samples}
            assert len(plan.held_out_samples) >= model_comparison.MIN_TEACHER_FRAMES and plan.domain[:1] == NIGHT
            assert all(sample.domain[:1] == NIGHT for sample in plan.training_samples + plan.held_out_samples)
