"""Persists the device's state across restarts, so that the agent can start offline."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import ConfigDict, Field

from acclimate.utils import filesystem
from edge_agent.shift.detector import ReferenceEmbedding
from schemas.base import StoredModel
from schemas.manifest import Expert

log = logging.getLogger(__name__)
FLUSH_INTERVAL_S = 3600
RecordT = TypeVar("RecordT", bound=StoredModel)


class StoredExperts(StoredModel):
    """The loaded experts, which are loaded again at the next start."""

    file_name = "held.json"

    experts: tuple[Expert, ...]


class LoadFailureCounts(StoredModel):
    """For each model hash, the number of times that the agent's process died while loading the model."""

    file_name = "strikes.json"

    models: dict[str, int] = {}


class StoredReferences(StoredModel):
    """Each camera's reference embeddings, and the hash of the model that computed them."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    file_name = "references.json"

    embedding_model_hash: str = Field(alias="probe")
    cameras: dict[str, Sequence[ReferenceEmbedding]]


class StateStore:
    """Stores one JSON file for each record type. The hub can supply the state again, so corruption is not fatal."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._pending_records: dict[type[StoredModel], StoredModel] = {}
        self._flush_deadline_s = time.monotonic() + FLUSH_INTERVAL_S

    def load_record(self, record_type: type[RecordT]) -> RecordT | None:
        path = self._get_path(record_type)
        try:
            return record_type.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValueError:
            log.warning("ignoring the corrupt state file %s", path)
        except OSError as error:
            log.warning("ignoring the unreadable state file %s: %s", path, error.strerror)
        return None

    def save_record(self, record: StoredModel) -> None:
        try:
            filesystem.write_atomically(self._get_path(type(record)), record.model_dump_json())
        except OSError as error:
            log.warning("cannot write %s: %s", self._get_path(type(record)), error.strerror)

    def save_record_deferred(self, record: StoredModel, flush_now: bool) -> None:
        """Write `record` at most once per FLUSH_INTERVAL_S unless `flush_now` is set, to limit SD card wear."""
        self._pending_records[type(record)] = record
        if flush_now or time.monotonic() > self._flush_deadline_s:
            self.flush_records()

    def flush_records(self) -> None:
        self._flush_deadline_s = time.monotonic() + FLUSH_INTERVAL_S
        while self._pending_records:
            self.save_record(self._pending_records.popitem()[1])

    def _get_path(self, record_type: type[StoredModel]) -> Path:
        return self._directory / record_type.file_name
