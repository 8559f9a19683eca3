"""Opens frame sources. A source yields each frame with a non-decreasing timestamp in seconds."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from acclimate.errors import AcclimateError
from acclimate.media.images import IMAGE_SUFFIXES, Image
from acclimate.media.video import TimestampedFrames, VideoReader, find_files, read_image_file
from edge_agent.capture.live_source import LiveSource
from edge_agent.capture.source_parser import parse_live_source_type, redact_source, validate_source_text

log = logging.getLogger(__name__)
PREFETCH_FRAME_COUNT = 2


class FrameSource(Protocol):
    def is_available(self) -> bool:
        """Return whether a frame can be read now. This can block for several seconds."""

    def read_frames(self, stop_event: threading.Event) -> TimestampedFrames: ...


def open_source(source: str, *, directory_fps: float, loop: bool, paced: bool) -> FrameSource:
    """Open a URL, a GStreamer pipeline, a webcam index or device file, a video file, or a directory of images.

    This does not connect to a camera, so an offline camera is not an error.
    """
    validate_source_text(source)
    # Unlike the Path methods, these return False instead of raising for an overlong name, such as a pipeline.
    if os.path.isfile(source):  # noqa: PTH113
        video = VideoReader(Path(source))
        return RecordedSource(video.iter_frames, video.fps, loop, paced)
    if os.path.isdir(source):  # noqa: PTH112
        if not (image_paths := find_files(Path(source), IMAGE_SUFFIXES)):
            raise AcclimateError(f"the source directory {source} contains no images")
        return RecordedSource(lambda: _read_images(image_paths, directory_fps), directory_fps, loop, paced)
    if not (source_type := parse_live_source_type(source)):
        raise AcclimateError(f"the source {redact_source(source)} does not exist")
    return LiveSource(source, source_type)


def _read_images(paths: list[Path], fps: float) -> TimestampedFrames:
    has_readable_image = False
    for index, path in enumerate(paths):
        try:
            image = read_image_file(path)[0]
        except AcclimateError as error:
            log.warning("skipped %s", error)
        else:
            has_readable_image = True
            yield index / fps, image
    if not has_readable_image:
        raise AcclimateError(f"no image in {paths[0].parent} is readable")


def _prefetch_frames(frames: Iterator[tuple[float, Image]]) -> TimestampedFrames:
    """Yield `frames`, decoding up to PREFETCH_FRAME_COUNT of them in advance on a background thread."""
    decoded_frames: queue.SimpleQueue[tuple[float, Image] | Exception | None] = queue.SimpleQueue()
    decode_permits: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def decode_frames() -> None:
        try:
            while decode_permits.get():
                decoded_frames.put(next(frames, None))
        except Exception as error:
            decoded_frames.put(error)

    for _ in range(PREFETCH_FRAME_COUNT):
        decode_permits.put(True)
    (decoder_thread := threading.Thread(target=decode_frames, name="decoder", daemon=True)).start()
    try:
        while frame := decoded_frames.get():
            if isinstance(frame, Exception):
                raise frame
            decode_permits.put(True)
            yield frame
    finally:
        decode_permits.put(False)
        decoder_thread.join()


class RecordedSource:
    """Yields every frame, even if the consumer is slower than real time. If `paced`, it is never faster."""

    def __init__(
        self, iter_frames: Callable[[], Iterator[tuple[float, Image]]], fps: float, loop: bool, paced: bool
    ) -> None:
        self._iter_frames = iter_frames
        self._fps = fps
        self._is_looped = loop
        self._is_paced = paced

    def is_available(self) -> bool:
        return True

    def read_frames(self, stop_event: threading.Event) -> TimestampedFrames:
        start_s = time.monotonic()
        loop_offset_s = 0.0
        timestamp_s = 0.0
        while True:
            for position_s, image in _prefetch_frames(self._iter_frames()):
                timestamp_s = loop_offset_s + position_s
                if stop_event.wait(start_s + timestamp_s - time.monotonic()) if self._is_paced else stop_event.is_set():
                    return
                yield timestamp_s, image
            if not self._is_looped or stop_event.is_set():
                return
            loop_offset_s = timestamp_s + 1 / self._fps
