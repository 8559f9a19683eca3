"""The last messages from each device, and the crashes, cloned identities and timeline events derived from them."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from schemas.api import TimelineEvent
from schemas.base import Model, to_single_line
from schemas.domain import format_domain
from schemas.messages import MAX_CAMERAS, Alarm, CameraReport, Diagnosis, Presence, StateReport, Telemetry

CLONE_FLAG_TTL_S = 3600
HISTORY_LENGTH = 8  # The number of crashes and boot IDs that are retained for each device.


@dataclass(frozen=True)
class DeviceState:
    presence: Presence | None = None
    state: StateReport | None = None
    telemetry: Telemetry | None = None
    diagnosis: Diagnosis | None = None
    crash_timestamps_s: tuple[float, ...] = ()
    clone_timestamp_s: float = 0.0

    @property
    def is_online(self) -> bool:
        return bool(self.presence and self.presence.status == "online")

    @property
    def is_cloned(self) -> bool:
        return time.time() - self.clone_timestamp_s < CLONE_FLAG_TTL_S


@dataclass
class _DeviceRecord:
    """A device's current state, and the history that its next messages are compared with."""

    state: DeviceState = field(default_factory=DeviceState)
    boot_ids: deque[str] = field(default_factory=lambda: deque(maxlen=HISTORY_LENGTH))
    alarm_ids: dict[str, object] = field(default_factory=dict)  # By camera.
    accuracies: dict[str, object] = field(default_factory=dict)  # By camera.


class DeviceStateTracker:
    """Any thread may call the methods. `record_event` runs under the tracker's lock, so it must not block."""

    def __init__(self, record_event: Callable[[str, TimelineEvent], None]) -> None:
        self._records: dict[str, _DeviceRecord] = defaultdict(_DeviceRecord)
        self._record_event = record_event
        self._lock = threading.Lock()

    def get_state(self, device: str) -> DeviceState:
        """Return an immutable snapshot, which is empty if `device` has sent no message."""
        return record.state if (record := self._records.get(device)) else DeviceState()

    def remove_device(self, device: str) -> None:
        with self._lock:
            self._records.pop(device, None)

    def handle_message(self, device: str, message: Model) -> None:
        with self._lock:
            record = self._records[device]
            state = record.state
            match message:
                case Presence() if message != state.presence:
                    record.state = self._apply_presence(device, record, message)
                case StateReport():
                    if state.state:  # The first report is the broker's retained copy, which is not a change.
                        self._emit_state_changes(device, state.state, message)
                    record.state = replace(state, state=message)
                case Telemetry():
                    record.state = replace(state, telemetry=message)
                case Diagnosis():
                    record.state = replace(state, diagnosis=message)
                case Alarm(camera=camera) if _record_change(record.alarm_ids, camera, message.id):
                    self._emit_event(device, "alarm", f"raised an alarm (reason: {message.reason})", camera=camera)
                case CameraReport(camera=camera, accuracy=accuracy):
                    if accuracy and _record_change(record.accuracies, camera, accuracy):
                        domain_name = format_domain(message.domain)
                        self._emit_event(device, "accuracy", domain_name, camera=camera, accuracy=accuracy)

    def _apply_presence(self, device: str, record: _DeviceRecord, presence: Presence) -> DeviceState:
        """Return the device's state after `presence`."""
        previous_presence = record.state.presence
        state = replace(record.state, presence=presence)
        if previous_presence and not state.is_cloned:
            self._emit_event(device, "presence", presence.status)
        if presence.status != "online" or (record.boot_ids and presence.boot == record.boot_ids[-1]):
            return state
        # Two agents with one key disconnect each other in turn. A single agent never reuses an earlier boot ID.
        if presence.boot in record.boot_ids:
            if not state.is_cloned:
                self._emit_event(device, "problem", "two agents are using this identity")
            state = replace(state, clone_timestamp_s=time.time(), crash_timestamps_s=())
        elif previous_presence and previous_presence.status != "stopped":
            state = replace(state, crash_timestamps_s=(*state.crash_timestamps_s, time.time())[-HISTORY_LENGTH:])
        record.boot_ids.append(presence.boot)
        return state

    def _emit_state_changes(self, device: str, old_state: StateReport, new_state: StateReport) -> None:
        for camera_name, camera in new_state.cameras.items():
            old_camera = old_state.cameras.get(camera_name)
            if camera.expert and (not old_camera or old_camera.domain != camera.domain):
                self._emit_event(device, "domain", format_domain(camera.domain), camera=camera_name)
            if camera.expert and (
                not old_camera or (old_camera.expert, old_camera.adapter) != (camera.expert, camera.adapter)
            ):
                adapter_suffix = f" with adapter {camera.adapter[:8]}" if camera.adapter else ""
                self._emit_event(device, "model", f"serves {camera.expert[:8]}{adapter_suffix}", camera=camera_name)
            if camera.fault and (not old_camera or old_camera.fault != camera.fault):
                self._emit_event(device, "problem", f"the image is {camera.fault}", camera=camera_name)
        if new_state.fallback and new_state.fallback != old_state.fallback:
            self._emit_event(device, "problem", new_state.fallback)
        for model_hash in list(new_state.refused.keys() - old_state.refused.keys())[:4]:
            self._emit_event(device, "problem", f"rejected model {model_hash[:8]}: {new_state.refused[model_hash]}")
        if new_state.problem and new_state.problem != old_state.problem:
            self._emit_event(device, "problem", new_state.problem)

    def _emit_event(self, device: str, event_type: Any, text: str, **fields: Any) -> None:
        self._record_event(device, TimelineEvent(at=time.time(), kind=event_type, text=to_single_line(text), **fields))


def _record_change(values_by_camera: dict[str, object], camera: str, value: object) -> bool:
    """Store `value`, and return whether it changed. Only the MAX_CAMERAS most recently updated cameras are retained."""
    has_changed = values_by_camera.pop(camera, None) != value
    values_by_camera[camera] = value
    if len(values_by_camera) > MAX_CAMERAS:
        del values_by_camera[next(iter(values_by_camera))]
    return has_changed
