"""Retention limits for the hub's stored data, and erasure of a device's frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import text

from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.ingest.service import IngestService
from cloud_hub.storage.audit_log import AuditLog
from cloud_hub.storage.database import SessionFactory
from cloud_hub.storage.frame_pool import FramePool
from cloud_hub.storage.model_registry import ModelRegistry, list_referenced_objects
from cloud_hub.storage.object_store import CHECKPOINTS, MODELS, ROUNDS, URL_TTL, ObjectStore
from cloud_hub.storage.tables import FrameRow

ORPHAN_TTL = timedelta(days=1)  # A running job may not yet have recorded the objects that it stored.


@dataclass
class RetentionService:
    session_factory: SessionFactory
    device_registry: DeviceRegistry
    ingest_service: IngestService
    frame_pool: FramePool
    model_registry: ModelRegistry
    object_store: ObjectStore
    audit_log: AuditLog

    def enforce_retention(self) -> None:
        """Renew certificates, and delete old log entries, expired frames, retired experts and orphaned objects."""
        self.device_registry.renew_certificates()
        self.audit_log.delete_old_entries()
        self.frame_pool.remove_expired_frames()
        pins = [pin for row in self.device_registry.rows.values() for pin in row.pins.values()]
        self.model_registry.retire_old_experts({pin.hash for pin in pins})
        ttl_by_directory = {MODELS: ORPHAN_TTL, CHECKPOINTS: ORPHAN_TTL, ROUNDS: URL_TTL}
        old_objects = {
            (directory, sha256)
            for directory, ttl in ttl_by_directory.items()
            for sha256 in self.object_store.list_hashes(directory, ttl)
        }
        with self.session_factory() as session:
            orphaned_objects = old_objects - list_referenced_objects(session) - {(MODELS, pin.hash) for pin in pins}
        for directory, sha256 in orphaned_objects:
            self.object_store.delete_object(directory, sha256)
        for group in self._list_groups():
            self.frame_pool.delete_orphaned_images(group, ORPHAN_TTL)

    def erase_device_frames(self, device_names: Sequence[str]) -> int:
        """Delete the devices' images, labels and embeddings, refit the taxonomies, and return the frame count."""
        with self.ingest_service.begin_erasure(device_names):
            self.device_registry.record_erasure(device_names)
            device_filter = FrameRow.device.in_(device_names)
            frames = self.frame_pool.list_frames(device_filter)
            self.frame_pool.remove_frames(device_filter)
            for group in self._list_groups():
                self.frame_pool.delete_orphaned_images(group, timedelta())
                if affected_domains := {frame.assigned_domain or () for frame in frames if frame.group == group}:
                    self.model_registry.refit_taxonomy(group, self.frame_pool.load_embeddings(group), affected_domains)
            with self.session_factory() as session:
                session.execute(text("PRAGMA wal_checkpoint(TRUNCATE)"))  # The write-ahead log contains the old pages.
        return len(frames)

    def _list_groups(self) -> set[str]:
        """Include groups that only device rows reference: after a restore, the store may still have their images."""
        device_groups = (row.group for row in self.device_registry.rows.values() if not row.is_observer)
        return {*self.model_registry.groups, *device_groups}
