"""Loads the teachers that need no fitting, once in each worker process."""

from functools import cache
from pathlib import Path

from acclimate.errors import AcclimateError
from cloud_hub.labeling.teacher import CUSTOM_MODEL_SUFFIXES, CustomTeacher, Teacher
from cloud_hub.settings import TeacherSettings


def load_pretrained_teacher(task: str, settings: TeacherSettings) -> Teacher:
    return _load_cached_teacher(task, settings.model_dump_json())


@cache
def _load_cached_teacher(task: str, settings_json: str) -> Teacher:
    settings = TeacherSettings.model_validate_json(settings_json)
    if not (model_name := settings.get_pretrained_model(task)):
        raise AcclimateError(f"no teacher can label frames for the task {task}; add labels, or set hub.teacher.{task}")
    if model_name.lower().endswith(CUSTOM_MODEL_SUFFIXES):
        return CustomTeacher(task, Path(model_name), settings)
    from cloud_hub.labeling.hf_teachers import TEACHERS

    return TEACHERS[task](model_name, settings)
