"""Downloads and loads models on a background thread, so that inference never blocks on one."""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from acclimate.errors import AcclimateError
from acclimate.inference.weight_deltas import apply_delta
from acclimate.utils.backoff import Backoff
from edge_agent.models.manager import ModelManager, RequiredBlob
from edge_agent.storage.blob_cache import BlobCache
from schemas.base import to_single_line
from schemas.manifest import Blob
from schemas.messages import BlobUrl

log = logging.getLogger(__name__)
URL_TIMEOUT_S = 5.0
INITIAL_RETRY_INTERVAL_S = 2.0
MAX_RETRY_INTERVAL_S = 120.0


class ModelDownloader:
    """Repeatedly applies the plan of `model_manager`, and obtains the blobs that it requires, in order.

    `request_url` asks the hub for a download URL, and returns whether the request was sent.
    """

    def __init__(
        self,
        blob_cache: BlobCache,
        model_manager: ModelManager,
        request_url: Callable[[Blob], bool],
        on_change: Callable[[], None],
    ) -> None:
        self.downloading_hash: str | None = None
        self.last_error: str | None = None
        self._blob_cache = blob_cache
        self._model_manager = model_manager
        self._request_url = request_url
        self._on_change = on_change
        self._url_queue: queue.Queue[BlobUrl | None] = queue.Queue()
        # The key is the blob's hash.
        self._backoffs = defaultdict[str, Backoff](lambda: Backoff(INITIAL_RETRY_INTERVAL_S, MAX_RETRY_INTERVAL_S))
        self._wake_event = threading.Event()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_download_loop, name="downloader", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop_event.set()
        self._url_queue.put(None)
        self._wake_event.set()
        self._thread.join()

    def wake_thread(self, reset_backoff: bool = False) -> None:
        if reset_backoff:
            self._backoffs.clear()
        self._wake_event.set()

    def handle_blob_url(self, blob_url: BlobUrl) -> None:
        if blob_url.sha256 == self.downloading_hash:
            self._url_queue.put(blob_url)

    def _run_download_loop(self) -> None:
        while not self._stop_event.is_set():
            self._wake_event.clear()
            try:
                self._run_next_step()
            except Exception as error:  # No model would load again if this thread ended.
                action = "access the model cache" if isinstance(error, OSError) else "update the models"
                self.last_error = to_single_line(f"cannot {action}: {str(error) or repr(error)}")
                self._stop_event.wait(INITIAL_RETRY_INTERVAL_S)

    def _run_next_step(self) -> None:
        now_s = time.monotonic()
        plan = self._model_manager.build_plan()
        self._model_manager.apply_plan(plan)
        if not plan.required_blobs:
            self.last_error = None
            self._backoffs.clear()
        eligible_blobs = (
            candidate for candidate in plan.required_blobs if self._backoffs[candidate.blob.sha256].is_due(now_s)
        )
        if required_blob := next(eligible_blobs, None):
            self._obtain_blob(required_blob)
        else:
            self._model_manager.measure_trial_latencies()
            self._wake_event.wait(1)

    def _obtain_blob(self, required_blob: RequiredBlob) -> None:
        blob = required_blob.blob
        try:
            required_blob.on_available(
                self._blob_cache.read_blob(blob) or self._rebuild_from_delta(required_blob) or self._download_blob(blob)
            )
            self._backoffs.pop(blob.sha256, None)
        except Exception as error:  # A runtime can raise any exception type for a bad graph; inference must continue.
            error_text = to_single_line(f"cannot load model {blob.sha256[:8]}: {error}")
            if error_text != self.last_error and not self._stop_event.is_set():
                log.warning("%s", error_text)
            self.last_error = error_text
            self._backoffs[blob.sha256].schedule_retry(time.monotonic())
        finally:
            self.downloading_hash = None
            self._on_change()

    def _rebuild_from_delta(self, required_blob: RequiredBlob) -> bytes | None:
        """Apply a delta to a cached base graph. Return None if no delta gives the expected hash."""
        for delta in required_blob.deltas:
            if base_graph := self._blob_cache.read_blob(delta.base):
                patch = self._blob_cache.read_blob(delta.patch) or self._download_blob(delta.patch)
                with suppress(AcclimateError):
                    if self._blob_cache.write_blob(required_blob.blob, graph := apply_delta(base_graph, patch)):
                        return graph
        return None

    def _download_blob(self, blob: Blob) -> bytes:
        self.downloading_hash = blob.sha256
        if not self._request_url(blob):
            raise AcclimateError("the broker is unreachable")
        self._on_change()
        try:
            while blob_url := self._url_queue.get(timeout=URL_TIMEOUT_S):
                if blob_url.sha256 == blob.sha256:
                    return self._blob_cache.download_blob(blob, blob_url.url, self._stop_event)
        except queue.Empty:
            pass
        raise AcclimateError(f"the hub sent no download URL within {URL_TIMEOUT_S:g} s")
