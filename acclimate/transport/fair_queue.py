"""A bounded round-robin queue of incoming packets. A sender that floods it delays and loses only its own packets."""

import time
from collections import Counter

from acclimate.transport.codec import Packet
from acclimate.transport.round_robin_queue import RoundRobinQueue

MAX_TOTAL_BYTES = 256 * 2**20
MAX_SENDER_BYTES = 32 * 2**20
PACKET_OVERHEAD_BYTES = 1024  # Added to each packet's size to account for its Python objects.
RESERVED_SENDER_BYTES = 2**14  # Available to each sender even when the queue is at MAX_TOTAL_BYTES.
# A sender is flooding if it exceeds FLOOD_MESSAGE_COUNT or FLOOD_BYTES within FLOOD_WINDOW_S.
FLOOD_MESSAGE_COUNT = 2000
FLOOD_BYTES = 128 * 2**20
FLOOD_WINDOW_S = 2.0


class FairQueue(RoundRobinQueue[str, Packet]):
    def __init__(self) -> None:
        super().__init__()
        self._window_start_s = 0.0
        self._window_bytes_by_sender = Counter[str]()
        self._flooding_senders: set[str] = set()

    def put_packet(self, packet: Packet) -> None:
        """Queue `packet` if its sender has capacity.

        An empty packet only clears a retained message. It is dropped, but counts toward flood detection.
        """
        sender = packet.path.rpartition("/")[0].rpartition("/")[2]
        size_bytes = len(packet.payload) + len(packet.header or "") + PACKET_OVERHEAD_BYTES
        now_s = time.monotonic()
        with self._condition:
            if now_s - self._window_start_s > FLOOD_WINDOW_S:
                self._window_start_s = now_s
                self._window_bytes_by_sender = Counter()
            self._window_bytes_by_sender[sender] += max(size_bytes, FLOOD_BYTES // FLOOD_MESSAGE_COUNT)
            if self._window_bytes_by_sender[sender] > FLOOD_BYTES:
                self._flooding_senders.add(sender)
            limit_bytes = (
                MAX_SENDER_BYTES if self._total_bytes < MAX_TOTAL_BYTES else RESERVED_SENDER_BYTES - size_bytes
            )
            if packet.payload and self._bytes_by_key.get(sender, 0) < limit_bytes:
                self._put_item(sender, packet, size_bytes)

    def get_packet(self, timeout_s: float) -> Packet | None:
        """Return the next sender's oldest packet, or None after `timeout_s` or a call to `wake_reader`."""
        return self._get_item(timeout_s)

    def pop_flooding_senders(self) -> set[str]:
        """Return the senders that have exceeded the flood limits since the previous call."""
        with self._condition:
            flooding_senders = self._flooding_senders
            self._flooding_senders = set()
            return flooding_senders
