"""Reads video files and directories of images."""

import re
from collections.abc import Generator, Sequence
from itertools import islice
from pathlib import Path

import cv2

from acclimate.errors import AcclimateError
from acclimate.media import images
from acclimate.media.images import Image
from acclimate.utils.file_readers import read_bytes

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm", ".ts", ".mpg", ".mpeg", ".h264"})
MAX_DIRECTORY_ENTRIES = 2_000_000
MAX_FRAME_INTERVAL_S = 3600
TimestampedFrames = Generator[tuple[float, Image], None, None]


def build_natural_sort_key(path: Path) -> list[str | int]:
    """Return a key that sorts frame2 before frame10."""
    parts = re.split(r"(\d{1,40})", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def find_files(directory: Path, suffixes: frozenset[str]) -> list[Path]:
    """List matching files recursively in natural order, skipping the hidden files that macOS and editors create."""
    entries = directory.rglob("*")
    matches = [
        path for path in islice(entries, MAX_DIRECTORY_ENTRIES) if path.suffix.lower() in suffixes and not path.is_dir()
    ]
    if next(entries, None):
        raise AcclimateError(f"{directory} is over the limit of {MAX_DIRECTORY_ENTRIES:,} files")
    visible_paths = (
        path for path in matches if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )
    return sorted(visible_paths, key=build_natural_sort_key)


def read_image_file(path: Path) -> tuple[Image, bytes]:
    """Return the decoded image and the raw bytes of the file."""
    data = read_bytes(path, images.MAX_BYTES)
    try:
        return images.decode_image(data), data
    except AcclimateError as error:
        raise AcclimateError(f"{path}: {error}") from None


def open_with_ffmpeg(source: str, display_name: object, options: Sequence[int] = ()) -> cv2.VideoCapture:
    """Open a file or stream with its rotation metadata applied. Error messages refer to it as `display_name`."""
    capture = cv2.VideoCapture(source, cv2.CAP_FFMPEG, options)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # The default depends on the OpenCV version.
    try:
        width = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH))
        height = int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
        images.check_pixel_count(width, height)
    except AcclimateError as error:
        capture.release()
        raise AcclimateError(f"{display_name}: {error}") from None
    return capture


class VideoReader:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        capture = self._open_at_first_frame()
        reported_fps = capture.get(cv2.CAP_PROP_FPS)
        self.fps = reported_fps if 1 / MAX_FRAME_INTERVAL_S <= reported_fps <= 1000 else 25.0
        self.frame_count = max(1, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        capture.release()

    def iter_frames(self, interval_s: float = 0) -> TimestampedFrames:
        """Yield (seconds from the start, frame) pairs that are `interval_s` apart, rounded to the nearest frame."""
        capture = self._open_at_first_frame()
        try:
            timestamp_s = next_sample_s = 0.0
            while True:
                if timestamp_s >= next_sample_s and (retrieve_result := capture.retrieve())[0]:
                    yield timestamp_s, retrieve_result[1]
                    next_sample_s = timestamp_s + interval_s - 0.5 / self.fps
                if not capture.grab():
                    return
                reported_s = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                is_plausible = timestamp_s < reported_s <= timestamp_s + MAX_FRAME_INTERVAL_S
                timestamp_s = reported_s if is_plausible else timestamp_s + 1 / self.fps
        finally:
            capture.release()

    def _open_at_first_frame(self) -> cv2.VideoCapture:
        if re.search(r"[\ud800-\udfff]", str(self._path)):  # OpenCV crashes on surrogate code points.
            raise AcclimateError(f"the path {str(self._path)!a} is not UTF-8; rename the file")
        if not (self._path.is_file() and (capture := open_with_ffmpeg(str(self._path), self._path)).grab()):
            raise AcclimateError(f"{self._path} is not a readable video")
        return capture
