"""The device's settings: the `[agent]` table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field, JsonValue, model_validator

from acclimate.config.loader import SettingsSection, SettingsTable
from acclimate.config.remote_settings import (
    REMOTE_SETTING_KEYS,
    RemoteSettings,
    ResultFilterSettings,
    resolve_key,
    validate_changes,
)
from acclimate.errors import AcclimateError
from acclimate.runtimes.selection import BackendPreference
from schemas.base import Name, UnitInterval


class ResultSettings(ResultFilterSettings):
    file: Path | None = Field(None, description="A file to which results are also appended, as JSON lines.")
    file_mb: float = Field(
        100, gt=0, description="The size in MB at which the file is rotated to `FILE.1`, replacing the previous one."
    )
    spool_mb: float = Field(
        16, gt=0, description="The memory limit in MB for unsent results. Above it, the oldest are dropped."
    )


class PrivacySettings(SettingsSection):
    never_upload: bool = Field(False, description="Upload no frames. The device still recognizes known domains.")
    federate: bool = Field(True, description="Participate in federated jobs.")
    masks: dict[Name, list[tuple[UnitInterval, UnitInterval, UnitInterval, UnitInterval]]] = Field(
        {},
        description="For each camera, boxes (left, top, right, bottom, from 0 to 1) that are set to black before "
        "inference and upload.",
    )
    monthly_mb: float | None = Field(
        None, gt=0, description="The quota in MB for all network traffic in 30 days of uptime."
    )

    @model_validator(mode="after")
    def _validate_masks(self) -> "PrivacySettings":
        for camera, boxes in self.masks.items():
            if any(left >= right or top >= bottom for left, top, right, bottom in boxes):
                raise ValueError(
                    f"a mask of camera {camera} has no area: expected (left, top, right, bottom) "
                    "with left < right and top < bottom"
                )
        return self

    def validate_camera(self, camera: str) -> None:
        """Reject a `camera` that `masks` does not list, so that a misspelled name cannot leave it unmasked."""
        if self.masks and camera not in self.masks:
            raise AcclimateError(f"privacy.masks has no entry for camera {camera!r}; add its masks or an empty list")


class AgentSettings(SettingsTable, RemoteSettings):
    table_name = "agent"

    sources: dict[Name, str] = Field({}, description="The source of each camera, used if `--source` is not passed.")
    tables: dict[Name, Path] = Field({}, description="The CSV files that federated jobs may train on, by table name.")
    folder_fps: float = Field(5, gt=0, description="The frame rate at which a directory of images is played.")
    threads: Annotated[int, Field(ge=0)] = Field(
        0, description="The number of inference threads for an expert. 0 means one for each core."
    )
    runtime: BackendPreference = Field(
        "auto",
        description="The inference backend: `cpu`, `cuda`, `tensorrt` or `rknn`. `auto` selects the fastest available.",
    )
    results: ResultSettings = ResultSettings()
    privacy: PrivacySettings = PrivacySettings()

    def apply_remote_settings(self, local_settings: "AgentSettings", overrides: Mapping[str, JsonValue]) -> None:
        """Set each remote setting from `overrides`, or else from `local_settings`. A local False is not overridden."""
        valid_overrides = validate_changes(
            {key: value for key, value in overrides.items() if key in REMOTE_SETTING_KEYS}
        )
        for key in REMOTE_SETTING_KEYS:
            local_value = getattr(*resolve_key(local_settings, key))
            remote_value = valid_overrides.get(key)
            value = local_value if remote_value is None or local_value is False else remote_value
            setattr(*resolve_key(self, key), tuple(value) if isinstance(value, list) else value)
