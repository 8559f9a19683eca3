"""Sends spooled results as fast as the connection allows."""

import time

from edge_agent.comms.connection import HubConnection
from edge_agent.comms.result_spool import ResultSpool
from schemas.messages import InferenceResult

BACKLOG_POLL_INTERVAL_S = 0.005
FLUSH_TIMEOUT_S = 2
MAX_RESULTS_IN_FLIGHT = 16  # Below paho's limit of 20, so that control messages never queue behind results.


class ResultPublisher:
    def __init__(self, spool: ResultSpool, connection: HubConnection) -> None:
        self._spool = spool
        self._connection = connection

    def publish_result(self, result: InferenceResult, timestamp_s: float) -> None:
        """Send `result` on the caller's thread if possible, because waking the background thread costs more."""
        self._spool.add_result(result, timestamp_s)
        if self.send_pending():
            self._connection.mqtt_client.wake_receiver()

    def send_pending(self) -> bool:
        """Send as many results as the limits allow. Return whether more can be sent once these are acknowledged."""
        has_backlog = self._spool.send_pending(self._can_send_result, self._connection.send_result_payload)
        return has_backlog and self._connection.can_send_results()

    def flush_results(self) -> None:
        deadline_s = time.monotonic() + FLUSH_TIMEOUT_S
        while self.send_pending() and time.monotonic() < deadline_s:
            time.sleep(BACKLOG_POLL_INTERVAL_S)

    def _can_send_result(self) -> bool:
        connection = self._connection
        return connection.can_send_results() and connection.mqtt_client.unacknowledged_count < MAX_RESULTS_IN_FLIGHT
