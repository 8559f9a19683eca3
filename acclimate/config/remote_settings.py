"""The device settings that the hub may change remotely."""

import difflib
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import Field, JsonValue, ValidationError

from acclimate.config.loader import SettingsSection
from acclimate.errors import AcclimateError
from schemas.base import ClassNames, UnitInterval
from schemas.outputs import CONFIDENT_SCORE


class ResultFilterSettings(SettingsSection):
    publish: bool = Field(True, description="Publish results over MQTT.")
    min_score: UnitInterval = Field(CONFIDENT_SCORE, description="Omit predictions with a lower score.")
    classes: ClassNames = Field((), description="Report only these classes. An empty list reports all classes.")
    max_rate: float | None = Field(None, gt=0, description="The maximum number of results per second for each camera.")


class TuningSettings(SettingsSection):
    enabled: bool = Field(True, description="Train adapters on the device, if the `tune` extra is installed.")
    below: UnitInterval = Field(
        0.8, description="Tune an expert whose accuracy is below this fraction of its validation score."
    )
    memory_mb: float = Field(1500, ge=0, description="Skip tuning unless this many megabytes of memory are available.")


class RemoteSettings(SettingsSection):
    cache_slots: int = Field(3, ge=1, le=16, description="The number of experts that stay loaded.")
    window_s: float = Field(30, gt=0, le=300, description="The seconds between telemetry and accuracy reports.")
    results: ResultFilterSettings = ResultFilterSettings()
    tuning: TuningSettings = TuningSettings()


REMOTE_SETTING_KEYS = tuple(
    f"{field_name}.{nested_name}" if nested_name else field_name
    for field_name, default in RemoteSettings()
    for nested_name in (type(default).model_fields if isinstance(default, SettingsSection) else [""])
)


def resolve_key(settings: RemoteSettings, key: str) -> tuple[SettingsSection, str]:
    """Return the section of `settings` that contains the dotted `key`, and the field name in that section."""
    section_name, _, field_name = key.rpartition(".")
    return getattr(settings, section_name) if section_name else settings, field_name


def validate_changes(changes: Mapping[str, Any]) -> dict[str, JsonValue]:
    """Validate `changes`, whose values are JSON or user-typed text, and return JSON values. Map None and "" to None."""
    validated_changes: dict[str, JsonValue] = {}
    for key, value in changes.items():
        if key not in REMOTE_SETTING_KEYS:
            similar_keys = difflib.get_close_matches(key, REMOTE_SETTING_KEYS, 1, 0.75)
            hint = (
                f"did you mean {similar_keys[0]}?"
                if similar_keys
                else f"expected one of {', '.join(REMOTE_SETTING_KEYS)}"
            )
            raise AcclimateError(f"the hub cannot change the setting {key!r}; {hint}")
        section, field_name = resolve_key(RemoteSettings(), key)
        if value in (None, ""):
            validated_changes[key] = None
            continue
        try:
            parsed_value = _parse_text(value, getattr(section, field_name)) if isinstance(value, str) else value
            validated_section = section.model_validate({field_name: parsed_value})
            validated_changes[key] = validated_section.model_dump(mode="json")[field_name]
        except ValidationError as error:
            raise AcclimateError(f"{key} cannot be {reprlib.repr(value)}: {error.errors()[0]['msg']}") from None
    return validated_changes


def _parse_text(text: str, default: object) -> object:
    """Split `text` into a list if the setting's `default` is a tuple. Otherwise normalize its decimal mark."""
    if isinstance(default, tuple):
        return [name.strip() for name in re.split("[,;]", text) if name.strip()]
    # Replace a decimal comma with a point, unless the comma could be a thousands separator.
    return re.sub(r"^(0|\d+(?!,\d{3}$)),(\d+)$", r"\1.\2", text.strip())
