"""Tests of the fair queue's ordering, size limits and flood detection."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acclimate.transport import fair_queue
from acclimate.transport.codec import Packet
from acclimate.transport.fair_queue import FairQueue
from schemas.topics import PREFIX

LARGE_PAYLOAD = bytes(2**20)


def make_packet(sender, payload=b"{}", leaf="alarm"):
    return Packet(f"{PREFIX}/up/{sender}/{leaf}", payload)


def drain_queue(queue):
    """Return the (sender, payload) of every queued packet, in delivery order."""
    return [(packet.path.split("/")[-2], packet.payload) for packet in iter(lambda: queue.get_packet(0), None)]


@given(st.lists(st.tuples(st.sampled_from("aaaabc"), st.sampled_from(["alarm", "state"])), max_size=60))
def test_queue_is_round_robin_and_preserves_each_senders_order(senders_and_leaves):
    queue = FairQueue()
    for index, (sender, leaf) in enumerate(senders_and_leaves):
        queue.put_packet(make_packet(sender, bytes([index]), leaf))
    deliveries = drain_queue(queue)
    count_by_sender = Counter()
    round_numbers = []
    for sender, _ in deliveries:
        count_by_sender[sender] += 1
        round_numbers.append(count_by_sender[sender])
    assert round_numbers == sorted(round_numbers)
    expected_deliveries = sorted((sender, bytes([index])) for index, (sender, _) in enumerate(senders_and_leaves))
    assert sorted(deliveries, key=lambda delivery: delivery[0]) == expected_deliveries


@pytest.mark.parametrize("flooding_sender_count", [1, 40])
def test_flood_stays_within_limits_and_does_not_starve_other_senders(flooding_sender_count):
    queue = FairQueue()
    for _ in range(2):  # The second iteration verifies that draining releases all capacity.
        for sender in list(range(flooding_sender_count)) * 50:
            queue.put_packet(make_packet(sender, LARGE_PAYLOAD))
        queue.put_packet(make_packet("normal"))
        deliveries = drain_queue(queue)
        assert deliveries.index(("normal", b"{}")) == flooding_sender_count
        expected_bytes = min(fair_queue.MAX_TOTAL_BYTES, flooding_sender_count * fair_queue.MAX_SENDER_BYTES)
        assert (len(deliveries) - 1) * len(LARGE_PAYLOAD) == expected_bytes


@pytest.mark.parametrize(
    ("payload", "packet_count"), [(b"{}", 2001), (b"", 2001), (LARGE_PAYLOAD, 128)], ids=["many", "empty", "large"]
)
def test_flood_detection_reports_only_sender_over_threshold(payload, packet_count, monkeypatch):
    monkeypatch.setattr(fair_queue, "FLOOD_WINDOW_S", float("inf"))
    queue = FairQueue()
    for sender in ["under-limit"] * (packet_count - 1) + ["over-limit"] * packet_count:
        queue.put_packet(make_packet(sender, payload))
    assert (queue.pop_flooding_senders(), queue.pop_flooding_senders()) == ({"over-limit"}, set())
    assert bool(queue.get_packet(0)) == bool(payload)


def test_flood_detection_resets_counts_each_window(monkeypatch):
    monkeypatch.setattr(fair_queue, "FLOOD_WINDOW_S", -1)
    queue = FairQueue()
    for _ in range(2 * fair_queue.FLOOD_MESSAGE_COUNT):
        queue.put_packet(make_packet("steady"))
    assert not queue.pop_flooding_senders()
