"""Statistical tests on the scores of a candidate model and a baseline model on the same labeled frames."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from acclimate.tasks import Task
from acclimate.tasks.score import Score
from schemas.api import RetrainingOutcome

MIN_FRAMES = 8
MIN_TEACHER_FRAMES = 24
MIN_PUSH_TEACHER_FRAMES = 48
MIN_CLASS_FRAMES = 8
TEACHER_BLOCK_SIZE = 4  # A device's frames are a second apart, so this many in a row count as one sample.
RESAMPLE_COUNT = 200
CONFIDENCE = 0.9
HIGH_CONFIDENCE = 0.95
VERY_HIGH_CONFIDENCE = 0.99
# A tolerated loss of score is the smaller of an absolute limit and a fraction of the baseline's score.
MAX_LOSS = 0.025
MAX_LOSS_FRACTION = 0.2
MAX_VARIANT_LOSS = 0.01
MAX_VARIANT_LOSS_FRACTION = 0.05
MAX_CLASS_LOSS = 0.03
MAX_RARE_CLASS_LOSS = 0.15


@dataclass(frozen=True)
class ComparisonResult:
    """`approval_reason` is set if the candidate passed, but changes a class in a way that nothing can measure."""

    outcome: RetrainingOutcome
    detail: str
    approval_reason: str | None = None


@dataclass(frozen=True)
class PairedScores:
    """Two models' statistics on the same frames.

    An overall score excludes the classes on fewer than MIN_CLASS_FRAMES frames, unless all classes are. In a mean over
    classes, a single bus would otherwise weigh as much as all the cars. Each class is still checked for a regression.
    """

    task: Task
    baseline_stats: Sequence[Any]
    candidate_stats: Sequence[Any]
    is_user_labeled: bool

    @property
    def frame_count(self) -> int:
        return len(self.candidate_stats)

    @cached_property
    def baseline(self) -> Score:
        return self.task.compute_score(self.baseline_stats)

    @cached_property
    def candidate(self) -> Score:
        return self.task.compute_score(self.candidate_stats)

    @cached_property
    def common_classes(self) -> set[str]:
        class_names = (name for stats in self.baseline_stats for name in self.task.compute_score([stats]).class_scores)
        return {name for name, count in Counter(class_names).items() if count >= MIN_CLASS_FRAMES}

    @property
    def gain(self) -> float:
        return self._get_overall(self.candidate) - self._get_overall(self.baseline)

    @property
    def has_enough_frames(self) -> bool:
        return self.frame_count >= self._min_frame_count and bool(self.candidate.class_scores)

    def check_gain(self) -> ComparisonResult:
        """Publish only a gain that holds in CONFIDENCE of the resamples. Too few frames leave it undecided."""
        detail = self._describe_scores()
        if not self.has_enough_frames:
            return ComparisonResult("undecided", detail)
        if regressed_classes := self.list_regressed_classes():
            return ComparisonResult("rejected", f"{detail}, but worse on {', '.join(regressed_classes)}")
        if self.gain <= 0:
            return ComparisonResult("rejected", detail)
        if np.mean(self._resampled_gains > 0) < CONFIDENCE:
            return ComparisonResult("undecided", f"{detail}, which is not a significant gain")
        return ComparisonResult("published", detail)

    def check_non_inferiority(self) -> ComparisonResult:
        """The candidate need not be better, but a loss beyond the margin must be unlikely."""
        detail = self._describe_scores()
        if not self.has_enough_frames:
            return ComparisonResult("undecided", detail)
        margin = min(MAX_LOSS, MAX_LOSS_FRACTION * self._get_overall(self.baseline))
        # Teacher-labeled frames are tested repeatedly as they arrive, and each repetition risks a false pass.
        confidence = HIGH_CONFIDENCE if self.is_user_labeled else VERY_HIGH_CONFIDENCE
        lower_bound, upper_bound = np.quantile(self._resampled_gains, [1 - confidence, VERY_HIGH_CONFIDENCE])
        if upper_bound < 0 and self.gain < -margin:
            return ComparisonResult("rejected", detail)
        if regressed_classes := self.list_regressed_classes():
            outcome: RetrainingOutcome = "rejected" if self.is_user_labeled else "undecided"
            return ComparisonResult(outcome, f"{detail}, but worse on {', '.join(regressed_classes)}")
        is_too_early = not self.is_user_labeled and self.frame_count < MIN_PUSH_TEACHER_FRAMES
        # Two models that both score 0 give no evidence about each other.
        if lower_bound < -margin or is_too_early or not self._get_overall(self.candidate):
            return ComparisonResult("undecided", f"{detail}, which does not rule out a loss")
        return ComparisonResult("published", detail)

    def check_variant_accuracy(self) -> ComparisonResult:
        """Test a quantized variant against its base model. They differ too little for sampling error to matter."""
        baseline_score = self._get_overall(self.baseline)
        if self.frame_count < MIN_FRAMES or not baseline_score:
            return ComparisonResult("undecided", self._describe_scores())
        max_loss = min(MAX_VARIANT_LOSS, MAX_VARIANT_LOSS_FRACTION * baseline_score)
        if self.gain < -max_loss:
            return ComparisonResult("rejected", self._describe_scores())
        if regressed_classes := self.list_regressed_classes():
            return ComparisonResult(
                "rejected", f"{self._describe_scores()}, but worse on {', '.join(regressed_classes)}"
            )
        return ComparisonResult("published", self._describe_scores())

    def list_regressed_classes(self, max_loss: float = MAX_CLASS_LOSS) -> list[str]:
        """Return the classes that lost more than `max_loss`, or for a rare class also MAX_RARE_CLASS_LOSS.

        The score of a class with few objects varies by more than that, so the loss must also be significant.
        """

        def has_regressed(name: str) -> bool:
            limit = max_loss if name in self.common_classes else max(max_loss, MAX_RARE_CLASS_LOSS)
            if self.candidate.class_scores.get(name, 0) >= self.baseline.class_scores[name] - limit:
                return False
            is_worse = [new.class_scores.get(name, 0) < old.class_scores.get(name, 0) for old, new in self._resamples]
            return bool(np.mean(is_worse) >= HIGH_CONFIDENCE)

        return list(filter(has_regressed, self.baseline.class_scores))

    @property
    def _min_frame_count(self) -> int:
        return MIN_FRAMES if self.is_user_labeled else MIN_TEACHER_FRAMES

    @cached_property
    def _rare_classes(self) -> set[str]:
        return self.baseline.class_scores.keys() - self.common_classes if self.common_classes else set()

    def _get_overall(self, score: Score) -> float:
        return score.exclude_classes(self._rare_classes).overall

    @cached_property
    def _resamples(self) -> list[tuple[Score, Score]]:
        """The (baseline, candidate) scores on each of RESAMPLE_COUNT paired bootstrap resamples of the frames."""
        block_size = 1 if self.is_user_labeled else TEACHER_BLOCK_SIZE
        blocks = np.array_split(np.arange(self.frame_count), max(1, self.frame_count // block_size))
        block_indices = np.random.default_rng(0).integers(len(blocks), size=(RESAMPLE_COUNT, len(blocks)))
        resampled_indices = (np.concatenate([blocks[index] for index in row]).tolist() for row in block_indices)
        return [
            (
                self.task.compute_score([self.baseline_stats[index] for index in indices]),
                self.task.compute_score([self.candidate_stats[index] for index in indices]),
            )
            for indices in resampled_indices
        ]

    @property
    def _resampled_gains(self) -> np.ndarray:
        return np.array([self._get_overall(new) - self._get_overall(old) for old, new in self._resamples])

    def _describe_scores(self) -> str:
        if self.frame_count < MIN_FRAMES:
            return f"only {self.frame_count} held-out frames, and {self._min_frame_count} are required"
        if not self.candidate.class_scores:
            return f"no labels on the {self.frame_count} held-out frames"
        old_score, new_score = (100 * self._get_overall(score) for score in (self.baseline, self.candidate))
        detail = f"{old_score:.1f} to {new_score:.1f} on {self.frame_count} held-out frames"
        detail += f" of the {self._min_frame_count} required" * (self.frame_count < self._min_frame_count)
        return detail + ", excluding rare classes" * (bool(self._rare_classes) and self.candidate.is_mean)
