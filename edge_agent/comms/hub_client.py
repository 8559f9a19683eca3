"""The background thread that receives the hub's messages and runs the device's periodic tasks."""

import logging
import threading
import time

from acclimate.errors import AcclimateError
from edge_agent.comms.connection import HubConnection
from edge_agent.comms.dispatcher import MessageDispatcher
from edge_agent.comms.frame_uploader import FrameUploader
from edge_agent.comms.result_publisher import BACKLOG_POLL_INTERVAL_S, ResultPublisher
from edge_agent.comms.status_reporter import StatusReporter
from edge_agent.tuning.service import TuningService

log = logging.getLogger(__name__)
IDLE_POLL_INTERVAL_S = 0.5


class HubClient:
    def __init__(
        self,
        connection: HubConnection,
        dispatcher: MessageDispatcher,
        status_reporter: StatusReporter,
        frame_uploader: FrameUploader,
        result_publisher: ResultPublisher,
        tuning_service: TuningService,
    ) -> None:
        self._connection = connection
        self._dispatcher = dispatcher
        self._status_reporter = status_reporter
        self._frame_uploader = frame_uploader
        self._result_publisher = result_publisher
        self._tuning_service = tuning_service
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_message_loop, name="hub-client", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop_event.set()
        self._connection.mqtt_client.wake_receiver()
        self._thread.join()

    def _run_message_loop(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._run_periodic_tasks(time.monotonic())
                timeout_s = BACKLOG_POLL_INTERVAL_S if self._result_publisher.send_pending() else IDLE_POLL_INTERVAL_S
                if received := self._connection.mqtt_client.receive_message(timeout_s):
                    self._dispatcher.handle_message(received.message)
            except AcclimateError as error:
                log.warning("%s", error)
                self._stop_event.wait(BACKLOG_POLL_INTERVAL_S)
            except Exception as error:  # No message may terminate this thread.
                log.warning("continuing after an unexpected error: %r", error, exc_info=log.isEnabledFor(logging.DEBUG))
                self._stop_event.wait(IDLE_POLL_INTERVAL_S / 5)

    def _run_periodic_tasks(self, now_s: float) -> None:
        self._connection.update_usage(now_s)
        if self._connection.can_transfer():
            self._connection.connect()
            self._tuning_service.run_periodic_tasks(now_s)
            self._status_reporter.send_reports(now_s)
            self._frame_uploader.upload_ready_frames(now_s)
        elif self._connection.is_connected:  # Even keep-alive packets count toward the quota.
            problem = "the monthly traffic quota is exhausted (privacy.monthly_mb)"
            log.warning("%s; serving offline until it resets", problem)
            self._status_reporter.send_problem(problem)
            self._connection.disconnect()
