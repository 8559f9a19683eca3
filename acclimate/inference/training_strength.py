"""Decides what fraction of its weight change a model keeps after training on a few teacher-labeled frames."""

from dataclasses import dataclass

from acclimate.inference.gate import LabeledJpegs
from acclimate.inference.label_completion import JpegModel
from acclimate.tasks import get_task


@dataclass(frozen=True)
class StrengthRule:
    """A model that scores below `min_score` has more to gain than to forget, so it keeps its whole weight change."""

    strength: float
    min_score: float

    def select_strength(self, model: JpegModel, task_name: str, labeled_jpegs: LabeledJpegs) -> float:
        task = get_task(task_name)
        frame_stats = [task.compute_frame_stats(model(jpeg), labels) for jpeg, labels in labeled_jpegs]
        return self.strength if task.compute_score(frame_stats).overall >= self.min_score else 1
