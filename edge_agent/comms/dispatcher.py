"""Passes each message from the hub to the components that handle it."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from edge_agent.comms.connection import HubConnection
from edge_agent.comms.status_reporter import StatusReporter
from edge_agent.credentials import CredentialRenewer
from edge_agent.federation.client import FederationClient
from edge_agent.models.downloader import ModelDownloader
from edge_agent.pipeline.engine import InferenceEngine
from edge_agent.tuning.service import TuningService
from schemas import messages
from schemas.base import Model
from schemas.federation import RoundRequest
from schemas.taxonomy import Taxonomy

CLOCK_TOLERANCE_S = 2.0


@dataclass
class MessageDispatcher:
    connection: HubConnection
    engine: InferenceEngine
    downloader: ModelDownloader
    tuning_service: TuningService
    federation_client: FederationClient
    status_reporter: StatusReporter
    credential_renewer: CredentialRenewer
    run_checks: Callable[[], list[messages.CheckResult]]
    # The hub's Unix time minus the local monotonic clock.
    _hub_clock_offset_s: float | None = field(default=None, init=False)

    def handle_message(self, message: Model) -> None:
        match message:
            case messages.DesiredState():
                self._handle_desired_state(message)
            case Taxonomy():
                self.engine.set_taxonomy(message)
            case messages.DomainAssignment():
                self.engine.handle_domain_assignment(message)
            case messages.BlobUrl():
                self.downloader.handle_blob_url(message)
            case messages.ClockSync():
                self._handle_clock_sync(message)
            case messages.FrameRequest():
                self.engine.handle_frame_request(message)
            case messages.FrameLabels():
                self.engine.handle_labels(message, time.monotonic())
                self.tuning_service.handle_labels(message, time.monotonic())
            case RoundRequest():
                self.federation_client.handle_round(message)
            case messages.DiagnosisRequest():
                threading.Thread(target=self._send_diagnosis, args=(message,), name="diagnostics", daemon=True).start()

    def is_clock_trusted(self) -> bool:
        """Return whether the wall clock agrees with the hub's last ClockSync message."""
        return (
            self._hub_clock_offset_s is not None
            and abs(time.time() - time.monotonic() - self._hub_clock_offset_s) < CLOCK_TOLERANCE_S
        )

    def _handle_desired_state(self, desired_state: messages.DesiredState) -> None:
        old_manifest = self.engine.get_manifest()
        self.engine.apply_desired_state(desired_state)
        new_manifest = self.engine.get_manifest()
        if old_manifest and new_manifest and new_manifest.erasures != old_manifest.erasures:
            self.tuning_service.clear_samples()
        self.downloader.wake_thread(reset_backoff=True)

    def _handle_clock_sync(self, clock_sync: messages.ClockSync) -> None:
        """The hub sends this whenever it or the device reconnects, so repeat everything that it may have missed."""
        self._hub_clock_offset_s = clock_sync.time - time.monotonic()
        self.credential_renewer.is_unknown_to_hub = not clock_sync.member
        if clock_sync.repeat:
            self.connection.mqtt_client.resend_retained()
        self.status_reporter.resend_camera_reports()
        self.downloader.wake_thread(reset_backoff=True)
        self.engine.reset_alarm_backoff()

    def _send_diagnosis(self, request: messages.DiagnosisRequest) -> None:
        checks = tuple(self.run_checks())
        decisions = self.engine.decision_log.list_decisions()
        self.connection.send_message(messages.Diagnosis(id=request.id, checks=checks, decisions=decisions))
