"""The teacher that the hub fits to a group's labels."""

from collections.abc import Mapping
from typing import Literal

from schemas.base import Count, Model, Sha256, Text, UnitInterval
from schemas.domain import Domain
from schemas.manifest import Accuracy, ModelSpec

FITTED_SOURCE_PREFIX = "fitted teacher "
TeacherComponent = Literal["head", "pretrained"]


class TeacherClass(Model):
    """How a fitted teacher labels one class.

    `components` are the models whose predictions are combined. If it is empty, the teacher does not label the class. A
    prediction becomes a label at `min_score`. `score` and `expert_score` are the teacher's and the expert's scores on
    the held-out frames, and are null if those frames do not contain the class.
    """

    components: tuple[TeacherComponent, ...]
    min_score: UnitInterval
    score: UnitInterval | None
    expert_score: UnitInterval | None


def list_known_classes(classes: Mapping[str, TeacherClass]) -> tuple[str, ...]:
    return tuple(name for name, entry in classes.items() if entry.components)


class FittedTeacher(Model):
    """A head on the frozen model `backbone`, trained on `frames` frames whose labels have the hash `label_digest`.

    `spec` has the head's input size, and `checkpoint` is the hash of its weights. `domain` is the most common
    domain of those frames, and `created` is the Unix time of the fit. `expert_validation` is the score of the expert
    that then served `domain`.

    `validation` and `expert_validation` are measured on the same held-out frames.
    """

    version: Count
    created: float
    domain: Domain
    backbone: str
    spec: ModelSpec
    checkpoint: Sha256
    classes: dict[Text, TeacherClass]
    validation: Accuracy | None
    expert_validation: Accuracy | None
    frames: Count
    label_digest: Sha256

    @property
    def name(self) -> str:
        """The `source` of this teacher's annotations."""
        return f"{FITTED_SOURCE_PREFIX}{self.version}"

    @property
    def known_classes(self) -> tuple[str, ...]:
        return list_known_classes(self.classes)
