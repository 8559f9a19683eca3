"""Read user-supplied files with a size limit."""

import stat
from pathlib import Path

from acclimate.errors import AcclimateError

MAX_CLASS_LIST_BYTES = 2**18


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        file_status = path.stat()
        if not stat.S_ISREG(file_status.st_mode):  # A device file or a pipe may never reach end of file.
            raise AcclimateError(f"{path} is not a regular file")
        if file_status.st_size > max_bytes:
            raise AcclimateError(f"{path} is over the limit of {max_bytes:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise AcclimateError(f"{path}: {error.strerror}") from None


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8 file, remove its byte order mark, and normalize its line endings."""
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise AcclimateError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def normalize_whitespace(text: str) -> str:
    """Strip `text`, and replace each run of whitespace, including tabs and no-break spaces, with one space."""
    return " ".join(text.split())


def read_class_list(path: Path) -> list[str]:
    """Read one class name per line, in order of class index."""
    lines = [normalize_whitespace(line) for line in read_text(path, MAX_CLASS_LIST_BYTES).rstrip().splitlines()]
    if not lines:
        raise AcclimateError(f"{path} contains no class names")
    if "" in lines:
        raise AcclimateError(f"{path}, line {lines.index('') + 1}: an empty line makes the class indices ambiguous")
    return lines
