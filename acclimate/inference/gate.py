"""The gate: decides from all available evidence whether a candidate model may replace the incumbent."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from acclimate.inference import model_comparison
from acclimate.inference.model_comparison import ComparisonResult, PairedScores
from acclimate.media.images import Image, decode_image
from acclimate.tasks import Task, get_task
from schemas.manifest import ModelSpec
from schemas.outputs import USER_SOURCE, Annotation, Output, get_label_source

LabeledJpegs = Sequence[tuple[bytes, Annotation]]
Model = Callable[[Image], Output]

# Where the user's labels show no gain, the teacher's must show this much, and the user's may show at most this loss.
MIN_TEACHER_GAIN = 0.03
MAX_USER_LOSS = 0.02
# Restyled frames only approximate a domain, so they overrule the teacher's labels of a class only by this much.
MAX_RESTYLED_CLASS_LOSS = 0.12
MAX_RATE_RATIO = 2.0
# A count may also differ by this many objects, or by this many for each frame if that is more.
RATE_TOLERANCE_OBJECTS = 5
RATE_TOLERANCE_PER_FRAME = 0.1


def has_enough_user_labels(user_frames: Sized) -> bool:
    """Return whether `user_frames` suffice for the user's labels to decide, instead of a teacher's."""
    return len(user_frames) >= model_comparison.MIN_FRAMES


@dataclass(frozen=True)
class GateFrames:
    """Frames that neither model was trained on, in the order of capture.

    Attributes:
        user: Frames of the domain with the user's labels.
        teacher: Frames of the domain with a teacher's labels. A frame that is not labeled yet has no `known` class.
        restyled: The user's labeled frames of other domains, with the lighting of this domain.
    """

    user: LabeledJpegs = ()
    teacher: LabeledJpegs = ()
    restyled: LabeledJpegs = ()

    def predict_outputs(self, model: Model) -> list[list[Output]]:
        """Return the predictions of `model` on the three sets of frames."""
        frame_sets = self.user, self.teacher, self.restyled
        return [[model(decode_image(jpeg)) for jpeg, _ in labeled_jpegs] for labeled_jpegs in frame_sets]


@dataclass(frozen=True)
class Evidence:
    """The labels of some frames, and the incumbent's and the candidate's prediction on each."""

    task: Task
    labels: Sequence[Annotation]
    baseline_outputs: Sequence[Output]
    candidate_outputs: Sequence[Output]

    @cached_property
    def source(self) -> str:
        return get_label_source(label for label in self.labels if label.known)

    @cached_property
    def scores(self) -> PairedScores:
        baseline_stats, candidate_stats = map(self._compute_stats, (self.baseline_outputs, self.candidate_outputs))
        return PairedScores(self.task, baseline_stats, candidate_stats, is_user_labeled=self.source == USER_SOURCE)

    @cached_property
    def known_classes(self) -> set[str]:
        """The classes that are labeled on enough of the frames to compare the models."""
        frame_counts = Counter(name for label in self.labels for name in label.known)
        return {name for name, count in frame_counts.items() if count >= model_comparison.MIN_FRAMES}

    def list_label_rates(self, name: str) -> list[float]:
        """Return the mean number of objects of a known class in a frame, by the labels and by the soft labels.

        In a new domain a teacher is less confident, so its confident labels alone understate the number.
        """
        frame_count = sum(name in label.known for label in self.labels)
        return [counts[name] / frame_count for counts in self._label_counts] if name in self.known_classes else []

    @cached_property
    def _label_counts(self) -> tuple[Counter[str], Counter[str]]:
        known_labels = [label for label in self.labels if label.known]
        soft_counts = self.count_predictions(label.soft_labels or label.output for label in known_labels)
        return self._sum_objects(label.output for label in known_labels), soft_counts

    def count_predictions(self, outputs: Iterable[Output]) -> Counter[str]:
        return self._sum_objects(map(self.task.select_confident, outputs))

    def _sum_objects(self, outputs: Iterable[Output]) -> Counter[str]:
        counts = Counter[str]()
        for output in outputs:
            counts.update(self.task.count_objects(output))
        return counts

    def _compute_stats(self, outputs: Sequence[Output]) -> list[Any]:
        pairs = zip(outputs, self.labels, strict=True)
        return [self.task.compute_frame_stats(output, label) for output, label in pairs if label.known]


@dataclass(frozen=True)
class Gate:
    """The evidence on the three sets of GateFrames, and the decisions that follow from it."""

    classes: Sequence[str]
    user: Evidence
    teacher: Evidence
    restyled: Evidence

    @classmethod
    def from_outputs(
        cls,
        spec: ModelSpec,
        frames: GateFrames,
        baseline_outputs: Sequence[Sequence[Output]],
        candidate_outputs: Sequence[Sequence[Output]],
    ) -> "Gate":
        """Build the gate from each model's result of `frames.predict_outputs`."""
        label_sets = ([label for _, label in pairs] for pairs in (frames.user, frames.teacher, frames.restyled))
        columns = zip(label_sets, baseline_outputs, candidate_outputs, strict=True)
        return cls(spec.classes, *(Evidence(get_task(spec.task), *column) for column in columns))

    @property
    def is_user_labeled(self) -> bool:
        return has_enough_user_labels(self.user.labels)

    @property
    def primary(self) -> Evidence:
        """The evidence on real frames of the domain that has the best labels."""
        return self.user if self.is_user_labeled or (self.user.labels and not self.teacher.labels) else self.teacher

    def check_improvement(self, accepts_restyled_gain: bool = False) -> ComparisonResult:
        """Test a model that the platform trained. It must be better overall, and worse on no class.

        With `accepts_restyled_gain`, the restyled frames decide while the domain has too few labeled frames.
        """
        evidence = self.primary
        result = _describe_labels(evidence.scores.check_gain(), evidence)
        if self.is_user_labeled and result.outcome != "published" and self.teacher.scores.has_enough_frames:
            evidence, result = self.teacher, self._check_gain_beyond_user_labels(result)
        elif accepts_restyled_gain and self._needs_restyled_evidence():
            restyled_result = self.restyled.scores.check_gain()
            result = replace(restyled_result, detail=f"{restyled_result.detail}, restyled to this domain's lighting")
        if result.outcome != "published":
            return result
        large_regressions = self.restyled.scores.list_regressed_classes(MAX_RESTYLED_CLASS_LOSS)
        if regressed_classes := sorted({*self._list_unlabeled_regressions(evidence), *large_regressions}):
            return _build_rejection(result, f"worse on {', '.join(regressed_classes)} on your restyled frames")
        measured_outliers, unmeasured_outliers = self._list_rate_outliers(evidence)
        if measured_outliers:
            return _build_rejection(result, f"it predicts {', '.join(measured_outliers)}")
        reason = f"no labels can confirm that it predicts {', '.join(unmeasured_outliers)}"
        return replace(result, approval_reason=reason) if unmeasured_outliers else result

    def check_non_inferiority(self) -> ComparisonResult:
        """Test a model that an operator pushed. Indirect evidence against it leaves the decision to the operator."""
        evidence = self.primary
        result = _describe_labels(evidence.scores.check_non_inferiority(), evidence)
        if result.outcome != "published":
            return result
        if regressed_classes := self._list_unlabeled_regressions(evidence):
            doubt = f"worse on {', '.join(regressed_classes)} on your restyled frames"
        elif outliers := [outlier for outliers in self._list_rate_outliers(evidence) for outlier in outliers]:
            doubt = f"it predicts {', '.join(outliers)}"
        else:
            return result
        return ComparisonResult("undecided", f"{result.detail}, but {doubt}")

    def _check_gain_beyond_user_labels(self, user_result: ComparisonResult) -> ComparisonResult:
        """Publish a candidate that gains in conditions that the user's labels do not cover, at no cost on those."""
        teacher_result = _describe_labels(self.teacher.scores.check_gain(), self.teacher)
        has_gain = teacher_result.outcome == "published" and self.teacher.scores.gain >= MIN_TEACHER_GAIN
        if has_gain and self.user.scores.gain >= -MAX_USER_LOSS and not self.user.scores.list_regressed_classes():
            return ComparisonResult("published", f"{teacher_result.detail}; {user_result.detail}")
        return replace(user_result, detail=f"{user_result.detail}; {teacher_result.detail}")

    def _needs_restyled_evidence(self) -> bool:
        scores = self.primary.scores
        has_loss = scores.gain < 0 or scores.list_regressed_classes()
        return bool(self.restyled.labels) and not scores.has_enough_frames and not has_loss

    def _list_unlabeled_regressions(self, evidence: Evidence) -> list[str]:
        """List the classes that `evidence` does not label, and that lose on the restyled frames."""
        return [name for name in self.restyled.scores.list_regressed_classes() if name not in evidence.known_classes]

    def _list_rate_outliers(self, evidence: Evidence) -> tuple[list[str], list[str]]:
        """Describe the classes that the candidate predicts far more or less often than the incumbent and the labels.

        Return the classes that some labels measure, and then the others. Only the incumbent bounds the rate of those.
        """
        frame_count = len(evidence.labels)
        tolerance = max(RATE_TOLERANCE_OBJECTS, RATE_TOLERANCE_PER_FRAME * frame_count)
        baseline_counts = evidence.count_predictions(evidence.baseline_outputs)
        candidate_counts = evidence.count_predictions(evidence.candidate_outputs)
        outliers: tuple[list[str], list[str]] = [], []
        for name in self.classes:
            label_rates = evidence.list_label_rates(name)
            if name in self.restyled.scores.common_classes:
                label_rates += self.restyled.list_label_rates(name)
            expected_counts = [baseline_counts[name], *(rate * frame_count for rate in label_rates)]
            lower_bound = min(expected_counts) / MAX_RATE_RATIO - tolerance
            upper_bound = max(expected_counts) * MAX_RATE_RATIO + tolerance
            if not lower_bound <= candidate_counts[name] <= upper_bound:
                description = f"{candidate_counts[name]:.0f} {name} instead of {baseline_counts[name]:.0f}"
                outliers[not label_rates].append(description)
        return outliers


def _describe_labels(result: ComparisonResult, evidence: Evidence) -> ComparisonResult:
    description = "your labels" if evidence.source == USER_SOURCE else f"the labels of {evidence.source}"
    return replace(result, detail=f"{result.detail}, by {description}") if evidence.scores.frame_count else result


def _build_rejection(result: ComparisonResult, reason: str) -> ComparisonResult:
    return ComparisonResult("rejected", f"{result.detail}, but {reason}")
