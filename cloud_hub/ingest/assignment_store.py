"""The latest domain assignment of each camera, which answers a repeated alarm, even after a restart."""

from collections import defaultdict

from sqlalchemy import delete, select

from cloud_hub.storage.database import SessionFactory
from cloud_hub.storage.tables import DomainAssignmentRow
from schemas.messages import MAX_CAMERAS, Alarm, DomainAssignment


class AssignmentStore:
    """A write-through cache. Any thread may read it without I/O, and one thread at a time may write."""

    def __init__(self, session_factory: SessionFactory) -> None:
        self._session_factory = session_factory
        self._assignments: dict[str, dict[str, DomainAssignment]] = defaultdict(dict)  # By device, then by camera.
        with session_factory() as session:
            for row in session.scalars(select(DomainAssignmentRow)):
                self._assignments[row.device][row.camera] = DomainAssignment(
                    alarm=row.alarm_id, camera=row.camera, domain=row.domain, labeller=row.labeler
                )

    def find_assignment(self, device: str, alarm: Alarm) -> DomainAssignment | None:
        """Return the reply to `alarm`, if the labeler has already answered it."""
        assignment = self._assignments.get(device, {}).get(alarm.camera)
        return assignment if assignment and assignment.alarm == alarm.id else None

    def save_assignment(self, device: str, assignment: DomainAssignment) -> None:
        """Store `assignment`. If `device` has used more than MAX_CAMERAS camera names, delete its other assignments."""
        assignments = self._assignments[device]
        row = DomainAssignmentRow(
            device=device,
            camera=assignment.camera,
            alarm_id=assignment.alarm,
            domain=assignment.domain,
            labeler=assignment.labeller,
        )
        with self._session_factory.begin() as session:
            if len(assignments) > MAX_CAMERAS:
                session.execute(delete(DomainAssignmentRow).where(DomainAssignmentRow.device == device))
                assignments = {}
            session.merge(row)
        self._assignments[device] = assignments | {assignment.camera: assignment}
