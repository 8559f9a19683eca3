"""Sources that produce frames whether or not they are read: network streams, GStreamer pipelines and webcams."""

import logging
import math
import os
import queue
import threading
import time
from contextlib import closing, suppress

import cv2

from acclimate.errors import AcclimateError
from acclimate.media.images import Image
from acclimate.media.video import TimestampedFrames, open_with_ffmpeg
from edge_agent.capture.source_parser import LiveSourceType, redact_source

log = logging.getLogger(__name__)
CAPTURE_TIMEOUT_MS = 5000
HANG_TIMEOUT_S = 15.0  # Limits the wait for OpenCV calls that have no timeout of their own.
RECONNECT_INTERVAL_S = 1.0
# Older OpenCV versions fail to open a GStreamer pipeline if timeouts are passed.
SUPPORTS_PIPELINE_TIMEOUTS = (cv2.getVersionMajor(), cv2.getVersionMinor()) >= (4, 7)


class LiveSource:
    """Yields only the latest frame, so that a slow model accumulates no lag, and reconnects after a failure."""

    def __init__(self, source: str, source_type: LiveSourceType) -> None:
        self._source = source
        self._source_type = source_type
        self._display_name = redact_source(source)
        if source_type == "pipeline" and not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
            raise AcclimateError(
                f"{self._display_name} is a GStreamer pipeline, but OpenCV {cv2.__version__} was built without "
                "GStreamer; use the board vendor's OpenCV build, or pass the camera's URL"
            )
        # Without this, OpenCV opens one stream at a time, and a camera that hangs blocks all the others.
        os.environ.setdefault("OPENCV_FFMPEG_IS_THREAD_SAFE", "1")
        self._latest_frame: tuple[float, Image] | None = None
        self._frame_available = threading.Condition()
        self._is_online = True

    def is_available(self) -> bool:
        result_queue: queue.SimpleQueue[bool] = queue.SimpleQueue()

        def read_first_frame() -> None:
            has_frame = False
            with suppress(AcclimateError), closing(self._read_until_failure()) as frames:
                has_frame = next(frames, None) is not None
            result_queue.put(has_frame)

        (reader_thread := threading.Thread(target=read_first_frame, name="camera", daemon=True)).start()
        reader_thread.join(HANG_TIMEOUT_S)
        return not result_queue.empty() and result_queue.get()

    def read_frames(self, stop_event: threading.Event) -> TimestampedFrames:
        reader_stop_event = threading.Event()
        last_frame_s = time.monotonic()
        reader_thread = threading.Thread(target=self._run_reader, args=(reader_stop_event,), name="camera", daemon=True)
        reader_thread.start()
        try:
            while not stop_event.is_set():
                with self._frame_available:
                    self._frame_available.wait_for(lambda: self._latest_frame, 0.2)
                    frame, self._latest_frame = self._latest_frame, None
                if frame:
                    yield frame
                    last_frame_s = time.monotonic()
                elif time.monotonic() - last_frame_s > HANG_TIMEOUT_S:
                    self._mark_offline()
        finally:
            reader_stop_event.set()
            reader_thread.join(HANG_TIMEOUT_S)

    def _open_capture(self) -> cv2.VideoCapture:
        if self._source_type == "webcam":
            return cv2.VideoCapture(int(self._source) if self._source.isdecimal() else self._source)
        timeouts = [
            cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
            CAPTURE_TIMEOUT_MS,
            cv2.CAP_PROP_READ_TIMEOUT_MSEC,
            CAPTURE_TIMEOUT_MS,
        ]
        if self._source_type == "pipeline":
            return cv2.VideoCapture(self._source, cv2.CAP_GSTREAMER, timeouts if SUPPORTS_PIPELINE_TIMEOUTS else [])
        return open_with_ffmpeg(self._source, self._display_name, timeouts)

    def _read_until_failure(self) -> TimestampedFrames:
        """Yield the frames of one connection. OpenCV errors are suppressed because they can contain the password."""
        with suppress(cv2.error):
            capture = self._open_capture()
            try:
                deadline_s = math.inf
                # A read that times out can still report success, with a stale frame that was buffered in the decoder.
                while (read_result := capture.read())[0] and (timestamp_s := time.monotonic()) < deadline_s:
                    deadline_s = timestamp_s + CAPTURE_TIMEOUT_MS / 1000
                    yield timestamp_s, read_result[1]
            finally:
                capture.release()

    def _run_reader(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            try:
                for frame in self._read_until_failure():
                    if stop_event.is_set():
                        return
                    if not self._is_online:
                        log.warning("%s is back online", self._display_name)
                    with self._frame_available:
                        self._latest_frame = frame
                        self._is_online = True
                        self._frame_available.notify()
            except AcclimateError as error:
                self._mark_offline(error)
            if not stop_event.is_set():
                self._mark_offline()
            stop_event.wait(RECONNECT_INTERVAL_S)

    def _mark_offline(self, error: AcclimateError | None = None) -> None:
        if self._is_online:
            log.warning("%s; reconnecting", error or f"{self._display_name} gives no frames")
        self._is_online = False
