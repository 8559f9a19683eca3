"""Logs the device's decisions, and retains the most recent ones for `doctor --device`."""

import logging
import time
from collections import deque

from schemas.base import to_single_line
from schemas.messages import DecisionRecord

log = logging.getLogger(__name__)
MAX_ENTRIES = 50


class DecisionLog:
    def __init__(self) -> None:
        self._entries: deque[tuple[float, str]] = deque(maxlen=MAX_ENTRIES)

    def log_decision(self, text: str) -> None:
        self._entries.append((time.monotonic(), to_single_line(text)))
        log.info("%s", to_single_line(text))

    def list_decisions(self) -> tuple[DecisionRecord, ...]:
        entries = list(self._entries)
        now_s = time.monotonic()
        return tuple(DecisionRecord(age_s=round(now_s - timestamp_s, 1), text=text) for timestamp_s, text in entries)
