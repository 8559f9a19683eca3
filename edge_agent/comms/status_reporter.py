"""Sends the device's state, alarms, camera reports and telemetry to the hub."""

import math
import time

from acclimate.version import VERSION
from edge_agent.comms.connection import HubConnection
from edge_agent.comms.result_spool import ResultSpool
from edge_agent.models.downloader import ModelDownloader
from edge_agent.pipeline.engine import EngineStatus, InferenceEngine
from edge_agent.pipeline.frame_sampler import Prediction, ServingKey
from edge_agent.settings import AgentSettings
from edge_agent.tuning.service import TuningService
from schemas.messages import CameraReport, CameraState, StateReport, Telemetry


class StatusReporter:
    """Not thread-safe."""

    def __init__(
        self,
        connection: HubConnection,
        boot_id: str,
        settings: AgentSettings,
        engine: InferenceEngine,
        downloader: ModelDownloader,
        tuning_service: TuningService,
        result_spool: ResultSpool,
    ) -> None:
        self._connection = connection
        self._boot_id = boot_id
        self._settings = settings
        self._engine = engine
        self._downloader = downloader
        self._tuning_service = tuning_service
        self._result_spool = result_spool
        self._start_s = time.monotonic()
        # The start of the telemetry window, and the engine's counters at that time.
        self._window_start_s = self._start_s
        self._window_start_status = engine.get_status()
        self._reported_serving_keys: dict[str, ServingKey] = {}
        self._reported_state: StateReport | None = None

    def send_reports(self, now_s: float) -> None:
        """Send what has changed or is due at `now_s`."""
        # The status is read second, so that the hub has a camera's state before it receives that camera's alarm.
        alarms = self._engine.collect_due_alarms(now_s) if self._connection.is_connected else []
        status = self._engine.get_status()
        if self._send_state(self._build_state_report(status)):
            self._downloader.wake_thread()  # A camera in another domain may require other experts.
        for alarm in alarms:
            self._connection.send_message(alarm)
        has_window_ended = now_s - self._window_start_s >= self._settings.window_s
        for camera_name, camera in status.cameras.items():
            if (prediction := camera.last_prediction) and (
                has_window_ended or self._reported_serving_keys.get(camera_name) != prediction.serving_key
            ):
                self._send_camera_report(camera_name, prediction.serving_key, now_s)
        if has_window_ended:
            self._send_telemetry(status, now_s)

    def send_problem(self, problem: str) -> None:
        """Send the state with `problem`. The next `send_reports` replaces it."""
        self._send_state(self._build_state_report(self._engine.get_status()).model_copy(update={"problem": problem}))

    def resend_camera_reports(self) -> None:
        """Make the next `send_reports` report every camera."""
        self._reported_serving_keys.clear()

    def _send_state(self, state_report: StateReport) -> bool:
        """Send `state_report` if it differs from the last one, and return whether it does."""
        if has_changed := state_report != self._reported_state:
            self._reported_state = state_report
            self._connection.send_message(state_report)
        return has_changed

    def _build_state_report(self, status: EngineStatus) -> StateReport:
        models = status.models
        return StateReport(
            boot=self._boot_id,
            version=VERSION,
            runtime=" and ".join(sorted(models.runtime_names)) or None,
            accelerator=models.accelerator,
            fallback=models.fallback_reason,
            serial=models.manifest_serial,
            cameras={name: _build_camera_state(camera.last_prediction) for name, camera in status.cameras.items()},
            held=tuple(sorted(models.latencies_s)),
            fastest_ms={
                expert_hash: _quantize_latency_ms(latency_s) for expert_hash, latency_s in models.latencies_s.items()
            },
            refused=models.rejected_experts,
            downloading=self._downloader.downloading_hash,
            tuning=self._tuning_service.status,
            problem=self._downloader.last_error,
        )

    def _send_camera_report(self, camera_name: str, serving_key: ServingKey, now_s: float) -> None:
        self._reported_serving_keys[camera_name] = serving_key
        accuracy, age_s = self._engine.measure_accuracy(camera_name, serving_key, now_s)
        can_upload = not self._settings.privacy.never_upload
        self._connection.send_message(
            CameraReport(camera=camera_name, domain=serving_key[0], accuracy=accuracy, age_s=age_s, uploads=can_upload)
        )

    def _send_telemetry(self, status: EngineStatus, now_s: float) -> None:
        """Send the telemetry of the window that ends at `now_s`, and start the next window."""
        duration_s = now_s - self._window_start_s
        frame_count = status.frame_count - self._window_start_status.frame_count
        busy_s = status.busy_s - self._window_start_status.busy_s
        self._window_start_s = now_s
        self._window_start_status = status
        telemetry = Telemetry(
            boot=self._boot_id,
            uptime_s=round(now_s - self._start_s),
            fps=round(frame_count / duration_s, 2),
            latency_ms=round(1000 * busy_s / frame_count, 2) if frame_count else None,
            frames=status.frame_count,
            switches=status.switch_count,
            results_dropped=self._result_spool.dropped_count,
            traffic_bytes=self._connection.traffic_bytes,
        )
        self._connection.send_message(telemetry)


def _build_camera_state(prediction: Prediction | None) -> CameraState:
    if not prediction:
        return CameraState(domain=(), expert=None)
    domain, expert_hash = prediction.serving_key
    return CameraState(domain=domain, expert=expert_hash, adapter=prediction.adapter, fault=prediction.fault)


def _quantize_latency_ms(latency_s: float) -> float:
    """Round to a power of 1.2 in milliseconds, so that a slightly faster frame does not trigger a new state report."""
    return round(1.2 ** round(math.log(1000 * latency_s, 1.2)), 2)
