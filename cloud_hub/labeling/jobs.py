"""Labeling jobs for a worker. torch is imported inside the functions, so that the hub process never loads it."""

from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Protocol

from acclimate.media.images import Image, decode_image
from cloud_hub.labeling.fitted.plan import FitPlan
from cloud_hub.settings import LabelerSettings, TeacherSettings
from cloud_hub.storage.object_store import ObjectStore
from schemas.domain import Dimension, Domain
from schemas.outputs import Annotation
from schemas.teachers import FittedTeacher

if TYPE_CHECKING:
    from cloud_hub.labeling.fitted.teacher import LoadedTeacher

MAX_LOADED_TEACHERS = 8


class Labeler(Protocol):
    def classify_domain(
        self, frames: Sequence[Image], dimensions: Sequence[Dimension], existing_domains: Collection[Domain]
    ) -> Domain:
        """Return the domain of `frames` up to the first uncertain dimension. `existing_domains` are the group's."""


@cache
def _get_labeler(settings: LabelerSettings) -> Labeler:
    if settings.kind == "vlm":
        from cloud_hub.labeling.vlm import VlmLabeler

        return VlmLabeler(settings)
    from cloud_hub.labeling.siglip import SiglipLabeler

    return SiglipLabeler(settings.model)


@lru_cache(maxsize=MAX_LOADED_TEACHERS)
def _get_fitted_teacher(record_json: str, settings_json: str, object_store: ObjectStore) -> "LoadedTeacher":
    from cloud_hub.labeling.fitted.teacher import LoadedTeacher

    record = FittedTeacher.model_validate_json(record_json)
    return LoadedTeacher(record, TeacherSettings.model_validate_json(settings_json), object_store)


def load_labeler(settings: LabelerSettings) -> None:
    _get_labeler(settings)


def classify_domain(
    settings: LabelerSettings,
    jpegs: Sequence[bytes],
    dimensions: Sequence[Dimension],
    existing_domains: Collection[Domain] = (),
) -> Domain:
    return _get_labeler(settings).classify_domain([decode_image(jpeg) for jpeg in jpegs], dimensions, existing_domains)


def list_pretrained_classes(settings: TeacherSettings, task: str, classes: Sequence[str]) -> tuple[str, ...]:
    """Return the subset of `classes` that the pretrained teacher for `task` can label."""
    from cloud_hub.labeling.pretrained_teachers import load_pretrained_teacher

    if not settings.get_pretrained_model(task):
        return ()
    return load_pretrained_teacher(task, settings).list_known_classes(classes)


def label_with_pretrained_teacher(
    settings: TeacherSettings, task: str, classes: Sequence[str], jpegs: Sequence[bytes]
) -> list[Annotation]:
    from cloud_hub.labeling.pretrained_teachers import load_pretrained_teacher

    teacher = load_pretrained_teacher(task, settings)
    return [teacher.label_image(decode_image(jpeg), classes) for jpeg in jpegs]


def load_fitted_teacher(settings: TeacherSettings, object_store: ObjectStore, record: FittedTeacher) -> None:
    _get_fitted_teacher(record.model_dump_json(), settings.model_dump_json(), object_store)


def label_with_fitted_teacher(
    settings: TeacherSettings, object_store: ObjectStore, record: FittedTeacher, jpegs: Sequence[bytes]
) -> list[Annotation]:
    teacher = _get_fitted_teacher(record.model_dump_json(), settings.model_dump_json(), object_store)
    return teacher.label_images([decode_image(jpeg) for jpeg in jpegs])


def advance_fit(plan: FitPlan, may_finish: bool) -> FittedTeacher | float:
    """Compute more features, and return the completed fraction. With `may_finish`, return the teacher if that is 1."""
    from cloud_hub.labeling.fitted.fitting import TeacherFit

    fit = TeacherFit(plan)
    fraction = fit.compute_missing_views()
    return fit.finish_fit() if may_finish and fraction == 1 else fraction


def build_embedding_model() -> bytes:
    from acclimate.training import embedding_model

    return embedding_model.build_embedding_model()
