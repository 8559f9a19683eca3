"""A bounded queue of device messages that the coordinators have not yet processed."""

from acclimate.transport.round_robin_queue import RoundRobinQueue
from schemas.federation import RoundResponse
from schemas.messages import Presence

MAX_QUEUED_BYTES = 256 * 2**20
DeviceMessage = tuple[str, RoundResponse | Presence]


class UpdateQueue(RoundRobinQueue[tuple[str, int | None], DeviceMessage]):
    """A FIFO queue with one entry per device and job. A newer message replaces that entry and keeps its position."""

    def put_message(self, device: str, message: RoundResponse | Presence) -> None:
        """Queue `message`, or drop it if it would exceed MAX_QUEUED_BYTES. The coordinator then resends the request."""
        key = device, message.job if isinstance(message, RoundResponse) else None
        size_bytes = len(message.change) if isinstance(message, RoundResponse) else 0
        with self._condition:
            if self._total_bytes - self._bytes_by_key.get(key, 0) + size_bytes <= MAX_QUEUED_BYTES:
                self._put_item(key, (device, message), size_bytes, replace=True)

    def get_message(self, timeout_s: float) -> DeviceMessage | None:
        """Remove and return the first device name and message, or return None after `timeout_s`."""
        return self._get_item(timeout_s)
