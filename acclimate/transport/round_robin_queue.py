"""The base class of the queues that serve their senders in turn. Each subclass decides which items to accept."""

import threading
from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

KeyT = TypeVar("KeyT", bound=Hashable)
ItemT = TypeVar("ItemT")


class RoundRobinQueue(Generic[KeyT, ItemT]):
    """A thread-safe queue with one FIFO queue and one byte count per key."""

    def __init__(self) -> None:
        self._entries_by_key: dict[KeyT, deque[tuple[ItemT, int]]] = {}  # Each entry is (item, size_bytes).
        self._bytes_by_key: dict[KeyT, int] = {}
        self._total_bytes = 0
        self._condition = threading.Condition()
        self._is_wake_requested = False

    def wake_reader(self) -> None:
        with self._condition:
            self._is_wake_requested = True
            self._condition.notify()

    def _put_item(self, key: KeyT, item: ItemT, size_bytes: int, replace: bool = False) -> None:
        """Queue `item`. With `replace`, it replaces all of `key`'s items, and `key` keeps its position.

        The caller must hold `_condition`, so that its capacity check and this update are atomic.
        """
        previous_bytes = self._bytes_by_key.get(key, 0)
        if replace or key not in self._entries_by_key:
            self._entries_by_key[key] = deque()
            self._total_bytes -= previous_bytes
            previous_bytes = 0
        self._entries_by_key[key].append((item, size_bytes))
        self._bytes_by_key[key] = previous_bytes + size_bytes
        self._total_bytes += size_bytes
        self._condition.notify()

    def _get_item(self, timeout_s: float) -> ItemT | None:
        """Remove and return the next key's oldest item. Return None after `timeout_s` or a call to `wake_reader`."""
        with self._condition:
            if not self._entries_by_key:
                self._condition.wait_for(lambda: self._entries_by_key or self._is_wake_requested, timeout_s)
            self._is_wake_requested = False
            if not self._entries_by_key:
                return None
            key = next(iter(self._entries_by_key))
            entries = self._entries_by_key.pop(key)
            item, size_bytes = entries.popleft()
            self._total_bytes -= size_bytes
            if entries:
                self._entries_by_key[key] = entries  # Reinsertion moves the key to the end.
                self._bytes_by_key[key] -= size_bytes
            else:
                del self._bytes_by_key[key]
            return item
