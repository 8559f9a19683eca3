"""The state directory, and atomic file writes that survive a power failure."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from acclimate.errors import AcclimateError
from schemas.manifest import Blob


def get_default_state_directory() -> Path:
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return Path(os.environ.get("ACCLIMATE_DIR") or state_home / "acclimate")


def get_cache_directory() -> Path:
    """Return the directory for files that can be downloaded again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "acclimate"


@contextmanager
def lock_directory(directory: Path, role: str, advice: str = "use a different --dir") -> Iterator[None]:
    """Create `directory` with mode 0700, and lock it exclusively. `role` and `advice` appear in the error message."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / "lock", thread_local=False)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise AcclimateError(f"another {role} is running in {directory.parent}; {advice}") from None
    try:
        yield
    finally:
        lock.release()


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_file(temporary_path: Path, path: Path) -> None:
    """Durably rename `temporary_path` to `path`. After a power failure, `path` is the complete old or new file."""
    _fsync_path(temporary_path)
    temporary_path.replace(path)
    _fsync_path(path.parent)


def write_atomically(path: Path, data: bytes | str) -> None:
    """Durably replace `path` with a file of mode 0600. Skip the write if `path` already contains `data`."""
    data = data.encode() if isinstance(data, str) else data
    with suppress(OSError):  # A missing or unreadable file is replaced.
        if path.read_bytes() == data:
            return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.touch(mode=0o600)
    temporary_path.write_bytes(data)
    commit_file(temporary_path, path)


def describe_blob(data: bytes) -> Blob:
    return Blob(sha256=hashlib.sha256(data).hexdigest(), size=len(data))
