"""The device's content-addressed file cache, with resumable downloads."""

import logging
import ssl
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from acclimate.errors import AcclimateError
from acclimate.utils import filesystem
from schemas.manifest import Blob

log = logging.getLogger(__name__)


class BlobCache:
    def __init__(self, directory: Path, tls_context: ssl.SSLContext) -> None:
        directory.mkdir(exist_ok=True)
        self.traffic_bytes = 0
        self._directory = directory
        self._tls_context = tls_context
        self._protection_counts: Counter[str] = Counter()  # By blob hash.
        self._lock = threading.Lock()

    def get_path(self, blob: Blob) -> Path:
        return self._directory / blob.sha256

    def read_blob(self, blob: Blob) -> bytes | None:
        """Return the contents of `blob`, or None if its file is missing, unreadable or corrupt (and then deleted)."""
        path = self.get_path(blob)
        try:
            data = path.read_bytes()
            if filesystem.describe_blob(data) == blob:
                return data
            path.unlink()
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("ignoring the cached file %s: %s", path, error.strerror)
        return None

    def write_blob(self, blob: Blob, data: bytes) -> bool:
        """Store `data` if it has the hash and size of `blob`, and return whether it does."""
        if is_match := filesystem.describe_blob(data) == blob:
            with self.protect_blobs(blob):
                filesystem.write_atomically(self.get_path(blob), data)
        return is_match

    def download_blob(self, blob: Blob, url: str, stop_event: threading.Event) -> bytes:
        """Download, verify, store and return `blob`, resuming a partial download if there is one."""
        partial_path = self._directory / f"{blob.sha256}.part"
        with self.protect_blobs(blob):
            offset = partial_path.stat().st_size if partial_path.exists() else 0
            if offset < blob.size:
                self._download_range(url, partial_path, offset, blob.size, stop_event)
            data = partial_path.read_bytes()
            if filesystem.describe_blob(data) != blob:
                partial_path.unlink()
                raise AcclimateError(f"the download does not match its signed hash {blob.sha256[:8]}")
            filesystem.commit_file(partial_path, self.get_path(blob))
        return data

    @contextmanager
    def protect_blobs(self, *blobs: Blob) -> Iterator[None]:
        """Keep `prune_files` from deleting the complete or partial files of `blobs` while the context is active."""
        counts = Counter(blob.sha256 for blob in blobs)
        with self._lock:
            self._protection_counts += counts
        try:
            yield
        finally:
            with self._lock:
                self._protection_counts -= counts

    def prune_files(self, get_retained_hashes: Callable[[], Collection[str]]) -> None:
        """Delete every complete or partial file that is not protected and whose hash is not retained.

        No protection starts or ends between the call of `get_retained_hashes` and the deletion.
        """
        with self._lock:
            retained_hashes = {*get_retained_hashes(), *self._protection_counts}
            for path in self._directory.iterdir():
                if path.stem not in retained_hashes:
                    path.unlink(missing_ok=True)

    def _download_range(
        self, url: str, partial_path: Path, offset: int, expected_size: int, stop_event: threading.Event
    ) -> None:
        headers = {"range": f"bytes={offset}-", "accept-encoding": "identity"}
        try:
            with httpx.stream(
                "GET", url, headers=headers, verify=self._tls_context, trust_env=False, timeout=15
            ) as response:
                if not response.is_success:
                    raise AcclimateError(f"the object store returned HTTP {response.status_code}")
                with partial_path.open("ab" if response.status_code == httpx.codes.PARTIAL_CONTENT else "wb") as file:
                    for chunk in response.iter_raw():
                        self.traffic_bytes += file.write(chunk)
                        if stop_event.is_set():
                            raise AcclimateError("download interrupted: the agent is stopping")
                        if file.tell() > expected_size:
                            break
        except httpx.TransportError as error:
            raise AcclimateError(f"cannot reach the object store: {error}") from None
