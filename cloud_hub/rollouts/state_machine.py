"""Computes the next state of a rollout from device reports and the current time, without any I/O."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from acclimate.errors import AcclimateError
from acclimate.inference.model_comparison import ComparisonResult
from cloud_hub.retraining.approval import TEACHER_LABELS_REASON
from cloud_hub.retraining.sampling import MAX_HELD_OUT_FRAMES
from cloud_hub.settings import RolloutSettings
from schemas.base import to_single_line
from schemas.rollouts import IN_USE_STAGES, Rollout, RolloutAction

MIN_READY_FRACTION = 0.8  # A fraction of a wave. The remaining devices may have left network coverage.
MAX_FAILURE_FRACTION = 0.1
MAX_CRASHES = 2  # A single crash can be a power failure.
LATENCY_TOLERANCE_MS = 2.0
RESCORE_GROWTH_FACTOR = 1.25


@dataclass(frozen=True)
class TargetDevice:
    """The state of a device that a rollout targets. The latencies are its minimum with the new and the old model."""

    name: str
    is_online: bool = True
    is_stopped: bool = False  # The device was shut down deliberately.
    is_in_domain: bool = False
    new_latency_ms: float | None = None
    old_latency_ms: float | None = None
    rejection_reason: str | None = None
    crash_count: int = 0


def compute_wave_boundaries(fractions: Sequence[float], device_count: int) -> list[int]:
    """Return the cumulative number of devices after each wave."""
    return sorted({*(max(1, math.floor(fraction * device_count)) for fraction in fractions), device_count})


def _describe_failure(device: TargetDevice) -> str | None:
    if device.rejection_reason:
        return f"{device.name} refused it: {device.rejection_reason}"
    return f"{device.name} crashed {device.crash_count} times" if device.crash_count >= MAX_CRASHES else None


class RolloutStateMachine:
    def __init__(self, rollout: Rollout, settings: RolloutSettings, now_s: float) -> None:
        self.rollout = rollout
        self.old_latencies_ms: dict[str, float] = {}  # By device. The caller uses this cache to build TargetDevice.
        self._settings = settings
        self._last_progress_s = now_s
        self._soak_start_s = math.inf
        self._was_resumed = False
        self._scored_frame_count = -1  # The first comparison runs even without frames.

    @property
    def is_undecided(self) -> bool:
        return self.rollout.is_active and self.rollout.accuracy == "undecided"

    @property
    def needs_frames(self) -> bool:
        """Whether more labeled frames could decide the accuracy check that the next wave is waiting for."""
        return self.is_undecided and self.rollout.stage == "rolling" and self._scored_frame_count < MAX_HELD_OUT_FRAMES

    def should_score(self, frame_count: int, max_frame_count: int = MAX_HELD_OUT_FRAMES) -> bool:
        """Return whether to compare the models on `frame_count` held-out frames.

        An undecided rollout is scored again when the count has grown by RESCORE_GROWTH_FACTOR or to `max_frame_count`.
        """
        required_count = min(RESCORE_GROWTH_FACTOR * self._scored_frame_count, max_frame_count)
        return self.is_undecided and frame_count > self._scored_frame_count and frame_count >= required_count

    def handle_comparison(self, comparison: ComparisonResult, frame_count: int, now_s: float) -> None:
        """Apply the hub's accuracy comparison of the old and the new model on `frame_count` frames."""
        if not self.is_undecided:
            return
        self._scored_frame_count = frame_count
        accuracy = {"published": "passed", "rejected": "failed"}.get(comparison.outcome, "undecided")
        self._update_rollout(accuracy=accuracy, evidence=to_single_line(comparison.detail))
        if accuracy == "failed":
            self._update_rollout(stage="rolled-back", detail=f"less accurate: {comparison.detail}")
        elif self.rollout.stage == "checking" and self.rollout.needs_approval:
            self._update_rollout(stage="waiting", detail=f"needs approval: {TEACHER_LABELS_REASON}")
        elif self.rollout.stage == "checking" or (
            accuracy == "passed" and self.rollout.stage == "waiting" and not self.rollout.needs_approval
        ):
            self._start_rolling(now_s)

    def apply_action(self, action: RolloutAction, actor: str, now_s: float) -> None:
        rollout = self.rollout
        allowed_stages = {"pause": ["rolling"], "resume": ["paused"], "approve": ["waiting"]}.get(action)
        if rollout.stage not in (allowed_stages or IN_USE_STAGES):
            raise AcclimateError(f"cannot {action} rollout {rollout.id}: its stage is {rollout.stage}")
        if action == "rollback":
            self._update_rollout(stage="rolled-back", detail=f"by {actor}")
        elif action == "pause":
            self._update_rollout(stage="paused", detail=f"by {actor}")
        else:
            is_waived = action == "approve" and not rollout.needs_approval and rollout.accuracy == "undecided"
            self._update_rollout(needs_approval=False, accuracy="waived" if is_waived else rollout.accuracy)
            self._start_rolling(now_s)
            self._was_resumed = action == "resume"

    def step(self, devices: Sequence[TargetDevice], now_s: float) -> None:
        devices_by_name = {device.name: device for device in devices}
        deployed_devices = [
            devices_by_name[name] for wave in self.rollout.waves for name in wave if name in devices_by_name
        ]
        ready_count = sum(device.new_latency_ms is not None for device in deployed_devices)
        self._update_rollout(ready=ready_count, total=len(devices))
        if self._roll_back_if_failing(deployed_devices, _describe_failure) or self.rollout.stage != "rolling":
            return
        rollout = self.rollout
        wave = self._prune_last_wave(devices_by_name)
        pending_names = [device.name for device in wave if not device.is_online or device.new_latency_ms is None]
        if not wave:
            self._start_next_wave(devices, now_s)
        elif len(wave) - len(pending_names) < (1 if rollout.at_once else MIN_READY_FRACTION) * len(wave):
            self._soak_start_s = math.inf
            detail = f"waiting for {', '.join(pending_names[:3])} to load the model"
            self._wait_with_timeout(detail, "done" if rollout.at_once else "paused", now_s)
        elif rollout.at_once:
            self._start_next_wave(devices, now_s)
        else:
            self._soak_start_s = min(self._soak_start_s, now_s)
            if now_s - self._soak_start_s < self._settings.soak_s:
                wave_count = len(rollout.waves)
                self._update_rollout(detail="watching the canary" if wave_count == 1 else f"watching wave {wave_count}")
            # Latency is checked only after the soak, because a transient load can distort the first measurement.
            elif self._roll_back_if_failing(deployed_devices, self._describe_slowdown):
                return
            elif rollout.accuracy == "undecided":
                self._wait_with_timeout(f"accuracy is undecided: {rollout.evidence}", "waiting", now_s)
            else:
                self._start_next_wave(devices, now_s)

    def _roll_back_if_failing(
        self, devices: Sequence[TargetDevice], describe_failure: Callable[[TargetDevice], str | None]
    ) -> bool:
        """Roll back and return True if `describe_failure` reports at least MAX_FAILURE_FRACTION of `devices`."""
        failures = list(filter(None, map(describe_failure, devices)))
        if is_failing := bool(failures) and len(failures) >= MAX_FAILURE_FRACTION * len(devices):
            self._update_rollout(stage="rolled-back", detail=failures[0])
        return is_failing

    def _describe_slowdown(self, device: TargetDevice) -> str | None:
        new_ms = device.new_latency_ms
        old_ms = device.old_latency_ms
        if new_ms and old_ms and new_ms > self._settings.max_slowdown * old_ms + LATENCY_TOLERANCE_MS:
            return f"slower on {device.name}: {new_ms:.0f} ms, previously {old_ms:.0f} ms"
        return None

    def _prune_last_wave(self, devices_by_name: Mapping[str, TargetDevice]) -> list[TargetDevice]:
        """Remove stopped devices from the last wave, since they provide no evidence, and return the others.

        A device that went offline unexpectedly may have been crashed by the model, so it stays in the wave until an
        operator resumes the rollout.
        """
        *earlier_waves, last_wave = self.rollout.waves or [()]
        wave = [
            devices_by_name[name]
            for name in last_wave
            if name in devices_by_name and not devices_by_name[name].is_stopped
        ]
        if self._was_resumed:
            wave = [device for device in wave if device.is_online and device.new_latency_ms is not None]
            self._was_resumed = False
        wave_names = tuple(device.name for device in wave)
        self._update_rollout(waves=(*earlier_waves, wave_names) if wave else tuple(earlier_waves))
        return wave

    def _start_next_wave(self, devices: Sequence[TargetDevice], now_s: float) -> None:
        """Add a wave of online devices, those in the expert's domain first. If none remain, finish or wait."""
        rollout = self.rollout
        deployed_names = {name for wave in rollout.waves for name in wave}
        candidates = sorted(
            (device for device in devices if device.is_online and device.name not in deployed_names),
            key=lambda device: not device.is_in_domain,
        )
        if candidates:
            deployed_count = len(deployed_names)
            fractions = () if rollout.at_once else self._settings.waves
            boundaries = compute_wave_boundaries(fractions, deployed_count + len(candidates))
            wave_size = next(boundary for boundary in boundaries if boundary > deployed_count) - deployed_count
            wave_names = tuple(device.name for device in candidates[:wave_size])
            self._update_rollout(waves=(*rollout.waves, wave_names), detail="sending")
            self._last_progress_s = now_s
            self._soak_start_s = math.inf
        elif rollout.accuracy == "undecided":
            detail = f"accuracy is undecided, and no device is online: {rollout.evidence}"
            self._wait_with_timeout(detail, "waiting", now_s)
        elif deployed_names or rollout.at_once or not devices:
            detail = "the remaining devices update when they reconnect" if rollout.ready < len(devices) else "complete"
            self._update_rollout(stage="done", detail=detail)
        else:
            self._update_rollout(detail="waiting for a device to come online")

    def _wait_with_timeout(self, detail: str, timeout_stage: str, now_s: float) -> None:
        """Set `detail`, and enter `timeout_stage` after `hub.rollout.patience_s` seconds without progress."""
        has_timed_out = now_s - self._last_progress_s > self._settings.patience_s
        self._update_rollout(detail=detail, stage=timeout_stage if has_timed_out else "rolling")

    def _start_rolling(self, now_s: float) -> None:
        self._update_rollout(stage="rolling", detail="starting")
        self._last_progress_s = now_s

    def _update_rollout(self, **changes: Any) -> None:
        if "detail" in changes:
            changes["detail"] = to_single_line(changes["detail"])
        self.rollout = self.rollout.model_copy(update=changes)
