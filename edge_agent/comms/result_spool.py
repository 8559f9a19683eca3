"""Writes inference results to a local file, and buffers them in a bounded queue for the broker."""

import threading
from collections import Counter, deque
from collections.abc import Callable

from edge_agent.comms.result_file import ResultFile
from edge_agent.settings import ResultSettings
from schemas.messages import InferenceResult
from schemas.topics import TOPIC_BY_MESSAGE_TYPE

# The margin leaves space for more digits in the `missed` field, which is set at send time.
MAX_RESULT_BYTES = TOPIC_BY_MESSAGE_TYPE[InferenceResult].max_bytes - 20


class ResultSpool:
    def __init__(self, settings: ResultSettings) -> None:
        self.dropped_count = 0
        self._settings = settings
        # Each entry is (camera, JSON, the number of oversized results that the camera dropped just before).
        self._pending_results: deque[tuple[str, bytes, int]] = deque()
        self._pending_bytes = 0
        # By camera: the results that were dropped before its oldest pending result, and after its newest.
        self._missed_before_queue: Counter[str] = Counter()
        self._missed_after_queue: Counter[str] = Counter()
        self._next_result_s: dict[str, float] = {}
        self._lock = threading.Lock()
        self._file = ResultFile(settings.file, settings.file_mb) if settings.file else None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def add_result(self, result: InferenceResult, timestamp_s: float) -> None:
        with self._lock:
            if max_rate := self._settings.max_rate:
                earliest_s = self._next_result_s.get(result.camera, timestamp_s)
                if timestamp_s < earliest_s:
                    return
                self._next_result_s[result.camera] = max(earliest_s + 1 / max_rate, timestamp_s + 0.5 / max_rate)
            result_json = result.model_dump_json()
            if self._file:
                self._file.write_line(result_json)
            if self._settings.publish:
                self._enqueue_result(result.camera, result_json.encode())

    def send_pending(self, can_send: Callable[[], bool], send_payload: Callable[[bytes], bool]) -> bool:
        """Send serialized results, oldest first, while `can_send()` is true. Return whether any remain."""
        with self._lock:
            while self._pending_results and can_send():
                camera, payload, missed_count = self._pending_results[0]
                if missed_count := missed_count + self._missed_before_queue[camera]:
                    payload = b"%s:%d}" % (payload.rpartition(b":")[0], missed_count)  # `missed` is the last field.
                if not send_payload(payload):
                    break
                self._pop_oldest()
                del self._missed_before_queue[camera]
            return bool(self._pending_results)

    def _enqueue_result(self, camera: str, payload: bytes) -> None:
        if len(payload) > MAX_RESULT_BYTES:
            self._missed_after_queue[camera] += 1
            self.dropped_count += 1
            return
        self._pending_results.append((camera, payload, self._missed_after_queue.pop(camera, 0)))
        self._pending_bytes += len(payload)
        while self._pending_bytes > self._settings.spool_mb * 1e6:
            dropped_camera, _, missed_count = self._pop_oldest()
            self._missed_before_queue[dropped_camera] += missed_count + 1
            self.dropped_count += 1

    def _pop_oldest(self) -> tuple[str, bytes, int]:
        entry = self._pending_results.popleft()
        self._pending_bytes -= len(entry[1])
        return entry
