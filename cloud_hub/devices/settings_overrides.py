"""Device settings that operators override from the hub. The precedence is device, then tag, then group."""

import threading
from collections.abc import Mapping
from typing import Literal

from pydantic import JsonValue
from sqlalchemy import select
from sqlalchemy.orm import Session

from acclimate.config.remote_settings import validate_changes
from cloud_hub.storage.database import SessionFactory
from cloud_hub.storage.tables import DeviceRow, SettingsRow
from schemas.provisioning import ConfigureRequest

Scope = Literal["group", "tag", "device"]
SettingValues = dict[str, JsonValue]


class SettingsOverrides:
    def __init__(self, session_factory: SessionFactory) -> None:
        self.revision = 0
        self._session_factory = session_factory
        self._lock = threading.Lock()
        self.reload_overrides()

    def resolve_settings(self, device: DeviceRow) -> SettingValues:
        """Merge the overrides that apply to `device`. Among tags, the one that sorts last takes precedence."""
        layers = ("group", device.group), *(("tag", tag) for tag in device.tags), ("device", device.name)
        return {key: value for layer in layers for key, value in self._overrides.get(layer, {}).items()}

    def apply_request(self, request: ConfigureRequest) -> None:
        targets = request.targets
        with self._lock:
            with self._session_factory.begin() as session:
                self.stage_overrides("device", dict.fromkeys(targets.devices, request.settings), session)
                self.stage_overrides("tag", dict.fromkeys(targets.tags, request.settings), session)
                group_settings = {} if targets.is_restricted else {request.group: request.settings}
                self.stage_overrides("group", group_settings, session)
            self.reload_overrides()

    def stage_overrides(
        self, scope: Scope, settings_by_name: Mapping[str, SettingValues], session: Session
    ) -> list[str]:
        """Write overrides in `session` and return the names that changed. Call `reload_overrides` after the commit."""
        rows = {row.name: row for row in session.scalars(select(SettingsRow).where(SettingsRow.scope == scope))}
        changed_names = []
        for name, settings in settings_by_name.items():
            row = rows.get(name) or SettingsRow(scope=scope, name=name, settings={})
            merged_settings: SettingValues = {
                key: value for key, value in (row.settings | validate_changes(settings)).items() if value is not None
            }
            if merged_settings != row.settings:
                row.settings = merged_settings
                session.add(row)
                changed_names.append(name)
        return changed_names

    def reload_overrides(self) -> None:
        with self._session_factory() as session:
            self._overrides = {(row.scope, row.name): row.settings for row in session.scalars(select(SettingsRow))}
        self.revision += 1
