"""The hub's database tables. A schema change requires a migration; a test compares the two."""

from typing import Any

from pydantic import JsonValue, TypeAdapter
from sqlalchemy import Index, String, Text, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from schemas.api import DomainScores, TimelineEvent
from schemas.domain import Domain
from schemas.federation import FederatedJob, Learned, TestSet
from schemas.manifest import Blob, Expert, ModelSpec, ModelVariant
from schemas.model_options import TrainingConfig
from schemas.outputs import Annotation
from schemas.rollouts import Rollout, RolloutMode
from schemas.taxonomy import Taxonomy
from schemas.teachers import FittedTeacher


class JsonColumn(TypeDecorator[Any]):
    """Stores a value of `value_type` as JSON text, and validates it when it is loaded."""

    impl = Text
    cache_ok = True

    def __init__(self, value_type: Any) -> None:
        super().__init__()
        self.value_type = value_type
        self._type_adapter = TypeAdapter(value_type)

    def process_bind_param(self, value: Any, dialect: Any) -> str | None:
        return None if value is None else self._type_adapter.dump_json(value).decode()

    def process_result_value(self, value: str | None, dialect: Any) -> Any:
        return None if value is None else self._type_adapter.validate_json(value)


class DomainColumn(TypeDecorator[Domain]):
    """Stores a domain as text such as "night/rainy/", so that a prefix match selects a subtree."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Domain | None, dialect: Any) -> str | None:
        return None if value is None else "".join(f"{part}/" for part in value)

    def process_result_value(self, value: str | None, dialect: Any) -> Domain | None:
        return None if value is None else tuple(value.split("/")[:-1])


class Base(DeclarativeBase):
    pass


class DeviceRow(Base):
    """A device or a named observer. `expiry_s` is the expiry of its certificate, or else of its join token."""

    __tablename__ = "devices"

    name: Mapped[str] = mapped_column(primary_key=True)
    group: Mapped[str]
    secret: Mapped[str]
    expiry_s: Mapped[float] = mapped_column("expires")
    certificate: Mapped[str | None]
    is_observer: Mapped[bool] = mapped_column("observer", default=False)
    revoked: Mapped[bool] = mapped_column(default=False)
    tags: Mapped[tuple[str, ...]] = mapped_column(JsonColumn(tuple[str, ...]), default=())
    hardware: Mapped[str | None]
    erasure_count: Mapped[int] = mapped_column("erasures", default=0)
    sources: Mapped[dict[str, str]] = mapped_column(JsonColumn(dict[str, str]), default=dict)
    pins: Mapped[dict[str, Expert]] = mapped_column(JsonColumn(dict[str, Expert]), default=dict)


class CertificateRow(Base):
    """A certificate that was issued to a device or an observer. The row is deleted some time after `expiry_s`."""

    __tablename__ = "certificates"

    serial: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(index=True)
    expiry_s: Mapped[float] = mapped_column("expires")
    revoked: Mapped[bool]


class SettingsRow(Base):
    """The settings overrides for one name in one `scope`: "group", "tag" or "device"."""

    __tablename__ = "settings"

    scope: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    settings: Mapped[dict[str, JsonValue]] = mapped_column(JsonColumn(dict[str, JsonValue]))


class AuditEntryRow(Base):
    __tablename__ = "changes"

    id: Mapped[int] = mapped_column(primary_key=True)
    timestamp_s: Mapped[float] = mapped_column("at")
    actor: Mapped[str]
    text: Mapped[str]


class TimelineEventRow(Base):
    __tablename__ = "moments"

    id: Mapped[int] = mapped_column(primary_key=True)
    device: Mapped[str] = mapped_column(index=True)
    event: Mapped[TimelineEvent] = mapped_column("moment", JsonColumn(TimelineEvent))


class GroupRow(Base):
    """A device group. `spec` is set when the group's first expert is published."""

    __tablename__ = "groups"

    name: Mapped[str] = mapped_column(primary_key=True)
    dimensions: Mapped[tuple[str, ...]] = mapped_column(JsonColumn(tuple[str, ...]))
    embedding_model: Mapped[Blob] = mapped_column("probe", JsonColumn(Blob))
    spec: Mapped[ModelSpec | None] = mapped_column(JsonColumn(ModelSpec))
    taxonomy: Mapped[Taxonomy | None] = mapped_column(JsonColumn(Taxonomy))
    domain_scores: Mapped[tuple[DomainScores, ...]] = mapped_column(
        "standings", JsonColumn(tuple[DomainScores, ...]), default=()
    )
    mode: Mapped[RolloutMode] = mapped_column(String, default="automatic")
    teacher: Mapped[FittedTeacher | None] = mapped_column(JsonColumn(FittedTeacher))


class FrameRow(Base):
    """A frame from a device, or from an upload if `device` is None. `source` is the source of `annotation`.

    `assigned_domain` is the labeler's output for the frame's batch. `domain` is where the frame is pooled. It is deeper
    than `assigned_domain` if the labeler abstained on a dimension that it had assigned earlier for that camera.
    """

    __tablename__ = "frames"
    __table_args__ = (
        UniqueConstraint("group", "sha256"),
        Index("frames_by_domain", "group", "domain", "source", "held_out"),
        Index("frames_by_source", "source"),
        Index("frames_by_age", "received"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    group: Mapped[str]
    sha256: Mapped[str]
    received_timestamp_s: Mapped[float] = mapped_column("received")
    device: Mapped[str | None]
    batch_id: Mapped[str] = mapped_column("batch")
    batch_index: Mapped[int] = mapped_column("position")
    held_out: Mapped[bool]
    width: Mapped[int]
    height: Mapped[int]
    size_bytes: Mapped[int] = mapped_column("size")
    is_grayscale: Mapped[bool] = mapped_column("grey")
    domain: Mapped[Domain | None] = mapped_column(DomainColumn)
    assigned_domain: Mapped[Domain | None] = mapped_column("verdict", DomainColumn)
    labeler: Mapped[str | None] = mapped_column("labeller")
    source: Mapped[str | None]
    embedding: Mapped[bytes] = mapped_column("signature")
    annotation: Mapped[Annotation | None] = mapped_column(JsonColumn(Annotation))


class ExpertRow(Base):
    """An expert and its rollout. `is_curated` marks one from `train` or `push`. A pushed expert has no `checkpoint`."""

    __tablename__ = "experts"
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[Rollout] = mapped_column(JsonColumn(Rollout))
    training_config: Mapped[TrainingConfig | None] = mapped_column("recipe", JsonColumn(TrainingConfig))
    checkpoint: Mapped[str | None]
    is_curated: Mapped[bool] = mapped_column("curated")
    has_user_labels: Mapped[bool] = mapped_column("user_labels")
    is_stored: Mapped[bool] = mapped_column("stored", default=True)  # False once its objects are deleted.

    @property
    def expert(self) -> Expert:
        return self.rollout.expert


class VariantRow(Base):
    """An expert's variant for one accelerator. It is rebuilt when `inputs_key`, a summary of its inputs, changes."""

    __tablename__ = "forms"

    expert_hash: Mapped[str] = mapped_column("expert", primary_key=True)
    accelerator: Mapped[str] = mapped_column(primary_key=True)
    inputs_key: Mapped[str] = mapped_column("basis")
    variant: Mapped[ModelVariant] = mapped_column("form", JsonColumn(ModelVariant))


class AttemptRow(Base):
    """One training job: the data that it used, up to `newest_frame_id`, and its outcome."""

    __tablename__ = "attempts"

    id: Mapped[int] = mapped_column(primary_key=True)
    group: Mapped[str] = mapped_column(index=True)
    domain: Mapped[Domain] = mapped_column(DomainColumn)
    frame_count: Mapped[int] = mapped_column("frames")
    branch_count: Mapped[int] = mapped_column("branches")
    newest_frame_id: Mapped[int] = mapped_column("newest")
    outcome: Mapped[str]
    detail: Mapped[str]
    end_timestamp_s: Mapped[float] = mapped_column("ended")


class JobRow(Base):
    """A federated job. `snapshot` (JSON) and `test_set` are set while it runs, and `learned_model` after it ends."""

    __tablename__ = "jobs"

    id: Mapped[int] = mapped_column(primary_key=True)
    job: Mapped[FederatedJob] = mapped_column(JsonColumn(FederatedJob))
    snapshot: Mapped[str | None] = mapped_column(Text)
    test_set: Mapped[TestSet | None] = mapped_column("test", JsonColumn(TestSet), deferred=True)
    learned_model: Mapped[Learned | None] = mapped_column("learned", JsonColumn(Learned))


class DomainAssignmentRow(Base):
    """The latest domain assignment for a camera, which is resent if the device repeats the alarm `alarm_id`."""

    __tablename__ = "verdicts"

    device: Mapped[str] = mapped_column(primary_key=True)
    camera: Mapped[str] = mapped_column(primary_key=True)
    alarm_id: Mapped[str] = mapped_column("alarm")
    domain: Mapped[Domain] = mapped_column(DomainColumn)
    labeler: Mapped[str | None] = mapped_column("labeller")
