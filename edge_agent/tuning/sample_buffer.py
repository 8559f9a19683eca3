"""Buffers labeled frames in memory, and decides when there are enough of them for tuning. It does no I/O."""

from collections import deque
from dataclasses import dataclass

from acclimate.inference import model_comparison
from schemas.domain import Domain, find_common_ancestor, is_ancestor
from schemas.manifest import Accuracy, Expert
from schemas.outputs import Annotation

MAX_SAMPLES = 96
MIN_TRAINING_SAMPLES = 8
HELD_OUT_FRACTION = 0.25


@dataclass(frozen=True)
class LabeledSample:
    batch_id: str
    domain: Domain
    jpeg: bytes
    ground_truth: Annotation


@dataclass(frozen=True)
class TuningPlan:
    expert: Expert
    domain: Domain
    training_samples: list[LabeledSample]
    held_out_samples: list[LabeledSample]


def is_accuracy_low(expert: Expert, accuracy: Accuracy | None, min_fraction: float) -> bool:
    """Return whether `accuracy` covers enough frames and is below `min_fraction` of the expert's validation score.

    Any score counts as low for an expert that was pushed without validation data.
    """
    if not accuracy or accuracy.frames < model_comparison.MIN_FRAMES:
        return False
    return not expert.validation or accuracy.score < min_fraction * expert.validation.score


class SampleBuffer:
    def __init__(self) -> None:
        self._entries: deque[tuple[int, LabeledSample]] = deque(maxlen=MAX_SAMPLES)  # (sequence number, sample)
        self._last_sequence = 0
        # (expert hash, branch) -> (last sequence number, sample count) at the most recent tuning attempt.
        self._attempts: dict[tuple[str, Domain], tuple[int, int]] = {}

    def add_sample(self, sample: LabeledSample) -> None:
        self._last_sequence += 1
        self._entries.append((self._last_sequence, sample))

    def clear_samples(self) -> None:
        self._entries.clear()

    def list_samples(self, domain: Domain) -> list[LabeledSample]:
        """Return the samples of `domain` and its descendants. This is safe to call from any thread."""
        return [sample for _, sample in self._entries.copy() if is_ancestor(domain, sample.domain)]

    def plan_tuning(self, expert: Expert, domain: Domain) -> TuningPlan | None:
        """Return a plan that holds out the newest batches, or None if there are too few samples.

        Another attempt requires at least as many new samples as the previous attempt used.
        """
        related_entries = [
            (sequence, sample)
            for sequence, sample in self._entries
            if is_ancestor(sample.domain, domain) or is_ancestor(domain, sample.domain)
        ]
        attempt_key = expert.hash, domain[:1]
        previous_sequence, previous_sample_count = self._attempts.get(attempt_key, (0, 0))
        if sum(sequence > previous_sequence for sequence, _ in related_entries) < previous_sample_count:
            return None
        training_samples = [sample for _, sample in related_entries]
        held_out_samples = list[LabeledSample]()
        min_held_out_count = max(model_comparison.MIN_TEACHER_FRAMES, HELD_OUT_FRACTION * len(related_entries))
        while training_samples and len(held_out_samples) < min_held_out_count:
            batch_id = training_samples[-1].batch_id
            held_out_samples += [sample for sample in training_samples if sample.batch_id == batch_id]
            training_samples = [sample for sample in training_samples if sample.batch_id != batch_id]
        if len(training_samples) < MIN_TRAINING_SAMPLES:
            return None
        oldest_sequence = self._entries[0][0]
        self._attempts = {key: attempt for key, attempt in self._attempts.items() if attempt[0] >= oldest_sequence}
        self._attempts[attempt_key] = self._last_sequence, len(related_entries)
        common_domain = find_common_ancestor(*(sample.domain for _, sample in related_entries))
        return TuningPlan(expert, common_domain, training_samples, held_out_samples)
