"""Tests of the round-robin queue's replacement, byte counts and blocking reads."""

from concurrent.futures import ThreadPoolExecutor

from hypothesis import given, seed
from hypothesis import strategies as st

from acclimate.transport.round_robin_queue import RoundRobinQueue

PUT_OPERATIONS = st.tuples(st.sampled_from("abc"), st.integers(0, 9), st.booleans())  # (key, size_bytes, replace)


def put_item(queue, *arguments):
    with queue._condition:
        queue._put_item(*arguments)


@seed(0)
@given(st.lists(st.none() | PUT_OPERATIONS, max_size=60))
def test_order_and_byte_counts_match_list_model(operations):
    queue = RoundRobinQueue()
    expected_keys = []
    expected_items = []
    for index, operation in enumerate(operations):
        if operation:
            key, size_bytes, replace = operation
            put_item(queue, key, (key, size_bytes, index), size_bytes, replace)
            expected_keys += [] if key in expected_keys else [key]
            expected_items = [item for item in expected_items if not (replace and item[0] == key)]
            expected_items.append((key, size_bytes, index))
        elif expected_keys:
            key = expected_keys.pop(0)
            oldest_item, *remaining_items = (item for item in expected_items if item[0] == key)
            assert queue._get_item(0) == oldest_item
            expected_items.remove(oldest_item)
            expected_keys += [key] if remaining_items else []
        else:
            assert queue._get_item(0) is None
        expected_bytes = {key: sum(item[1] for item in expected_items if item[0] == key) for key in expected_keys}
        assert (queue._bytes_by_key, queue._total_bytes) == (expected_bytes, sum(expected_bytes.values()))


def test_blocked_reader_returns_after_put_or_wake():
    queue = RoundRobinQueue()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(queue._get_item, 60)
        put_item(queue, "key", "item", 1)
        assert future.result(30) == "item"
        future = executor.submit(queue._get_item, 60)
        queue.wake_reader()
        assert future.result(30) is None
