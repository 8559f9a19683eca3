"""The local results file, which has one JSON object on each line and is rotated to `FILE.1`."""

import logging
import math
import sys
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

log = logging.getLogger(__name__)


class ResultFile(RotatingFileHandler):
    """A write error loses the line. Only the first of consecutive errors is logged."""

    def __init__(self, path: Path, max_mb: float) -> None:
        is_rotatable = path.is_file() or not path.exists()  # A pipe or a terminal is not.
        max_bytes = math.ceil(max_mb * 1e6) if is_rotatable else 0
        super().__init__(path, maxBytes=max_bytes, backupCount=1, encoding="utf-8")
        self._write_error: BaseException | None = None

    def write_line(self, line: str) -> None:
        previous_error, self._write_error = self._write_error, None
        self.emit(logging.LogRecord(__name__, logging.INFO, "", 0, line, None, None))
        if self._write_error and not previous_error:
            log.warning("cannot write or rotate the results file %s: %s", self.baseFilename, self._write_error)

    def doRollover(self) -> None:
        try:
            super().doRollover()
        except OSError as error:  # A bind-mounted file cannot be renamed. `emit` reopens it and appends the line.
            self._write_error = error

    def handleError(self, record: logging.LogRecord) -> None:
        self._write_error = sys.exc_info()[1]

    def close(self) -> None:
        with suppress(OSError):  # Closing retries a write that has already failed and been logged.
            super().close()
