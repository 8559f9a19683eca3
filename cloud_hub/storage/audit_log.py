"""The audit log of changes to the fleet, and each device's timeline of events."""

import logging
import time
from collections import Counter, deque

from sqlalchemy import delete, func, insert, select

from cloud_hub.storage.database import SessionFactory
from cloud_hub.storage.tables import AuditEntryRow, TimelineEventRow
from schemas.api import AuditEntry, TimelineEvent

log = logging.getLogger(__name__)
MAX_AUDIT_ENTRIES = 1_000_000
MAX_EVENTS_PER_DEVICE = 500
MAX_PENDING_EVENTS = 50_000
MAX_PENDING_EVENTS_PER_DEVICE = 64
MAX_TEXT_LENGTH = 4000


class AuditLog:
    def __init__(self, session_factory: SessionFactory) -> None:
        self._session_factory = session_factory
        self._pending_events: deque[tuple[str, TimelineEvent]] = deque(maxlen=MAX_PENDING_EVENTS)
        self._pending_counts: Counter[str] = Counter()

    def record_change(self, actor: str, text: str) -> None:
        log.info("%s: %s", actor, text[:300])
        with self._session_factory.begin() as session:
            session.add(AuditEntryRow(timestamp_s=time.time(), actor=actor, text=text[:MAX_TEXT_LENGTH]))

    def list_changes(self, limit: int) -> list[AuditEntry]:
        with self._session_factory() as session:
            rows = session.scalars(select(AuditEntryRow).order_by(AuditEntryRow.id.desc()).limit(limit)).all()
        return [AuditEntry(id=row.id, at=row.timestamp_s, actor=row.actor, text=row.text) for row in reversed(rows)]

    def queue_event(self, device: str, event: TimelineEvent) -> None:
        """Buffer `event` until `flush_events`, because a fleet produces too many events to sync each one to disk."""
        if self._pending_counts[device] < MAX_PENDING_EVENTS_PER_DEVICE:
            self._pending_counts[device] += 1
            self._pending_events.append((device, event))

    def flush_events(self) -> None:
        self._pending_counts = Counter()
        if events := [self._pending_events.popleft() for _ in range(len(self._pending_events))]:
            values = [{"device": device, "event": event} for device, event in events]
            with self._session_factory.begin() as session:
                session.execute(insert(TimelineEventRow), values)

    def list_events(self, device: str) -> list[TimelineEvent]:
        query = select(TimelineEventRow.event).where(TimelineEventRow.device == device)
        with self._session_factory() as session:
            return list(session.scalars(query.order_by(TimelineEventRow.id.desc()).limit(MAX_EVENTS_PER_DEVICE)))[::-1]

    def delete_old_entries(self) -> None:
        """Delete the oldest rows beyond MAX_EVENTS_PER_DEVICE and MAX_AUDIT_ENTRIES."""
        age_rank = func.row_number().over(partition_by=TimelineEventRow.device, order_by=TimelineEventRow.id.desc())
        ranked_events = select(TimelineEventRow.id, age_rank.label("age_rank")).subquery()
        old_event_ids = select(ranked_events.c.id).where(ranked_events.c.age_rank > MAX_EVENTS_PER_DEVICE)
        last_entry_id = select(func.max(AuditEntryRow.id)).scalar_subquery()
        with self._session_factory.begin() as session:
            session.execute(delete(TimelineEventRow).where(TimelineEventRow.id.in_(old_event_ids)))
            session.execute(delete(AuditEntryRow).where(AuditEntryRow.id <= last_entry_id - MAX_AUDIT_ENTRIES))
