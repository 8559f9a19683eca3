"""The result type that every task's metric returns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    """Scores from 0 to 1. `class_scores` has only the classes that occur in the ground truth."""

    overall: float
    class_scores: Mapping[str, float]
    is_mean: bool = False  # Whether `overall` is the mean of `class_scores`.

    @classmethod
    def from_class_scores(cls, class_scores: Mapping[str, float]) -> "Score":
        return cls(sum(class_scores.values()) / len(class_scores) if class_scores else 0.0, class_scores, is_mean=True)

    def exclude_classes(self, class_names: Collection[str]) -> "Score":
        """Return the mean without `class_names`, or this score unchanged if it is not a mean over classes."""
        remaining_scores = {name: score for name, score in self.class_scores.items() if name not in class_names}
        return Score.from_class_scores(remaining_scores) if self.is_mean else self
