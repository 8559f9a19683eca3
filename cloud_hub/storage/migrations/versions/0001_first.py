"""Create the initial tables."""

from typing import Any

from alembic import op
from sqlalchemy import (
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    PrimaryKeyConstraint,
    String,
    Text,
    UniqueConstraint,
)

revision = "0001"
down_revision = None


def _build_columns(nullable: bool = False, **column_types: Any) -> list[Column[Any]]:
    return [Column(name, column_type, nullable=nullable) for name, column_type in column_types.items()]


def upgrade() -> None:
    op.create_table(
        "devices",
        *_build_columns(name=String, group=String, secret=String, expires=Double, observer=Boolean, revoked=Boolean),
        *_build_columns(tags=Text, sources=Text, pins=Text, erasures=Integer),
        *_build_columns(nullable=True, certificate=String, hardware=String),
        PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "certificates",
        *_build_columns(serial=String, name=String, expires=Double, revoked=Boolean),
        PrimaryKeyConstraint("serial"),
        Index("ix_certificates_name", "name"),
    )
    op.create_table(
        "settings", *_build_columns(scope=String, name=String, settings=Text), PrimaryKeyConstraint("scope", "name")
    )
    op.create_table(
        "changes", *_build_columns(id=Integer, at=Double, actor=String, text=String), PrimaryKeyConstraint("id")
    )
    op.create_table(
        "moments",
        *_build_columns(id=Integer, device=String, moment=Text),
        PrimaryKeyConstraint("id"),
        Index("ix_moments_device", "device"),
    )
    op.create_table(
        "groups",
        *_build_columns(name=String, dimensions=Text, probe=Text, standings=Text, mode=String),
        *_build_columns(nullable=True, spec=Text, taxonomy=Text),
        PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "frames",
        *_build_columns(id=Integer, group=String, sha256=String, received=Double, batch=String, position=Integer),
        *_build_columns(held_out=Boolean, width=Integer, height=Integer, size=Integer, grey=Boolean),
        *_build_columns(nullable=True, device=String, domain=Text, verdict=Text, labeller=String, source=String),
        *_build_columns(signature=LargeBinary),
        *_build_columns(nullable=True, annotation=Text),
        PrimaryKeyConstraint("id"),
        UniqueConstraint("group", "sha256"),
        Index("frames_by_domain", "group", "domain", "source", "held_out"),
        Index("frames_by_source", "source"),
        Index("frames_by_age", "received"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "experts",
        *_build_columns(id=Integer, rollout=Text, curated=Boolean, user_labels=Boolean, stored=Boolean),
        *_build_columns(nullable=True, recipe=Text, checkpoint=String),
        PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "forms",
        *_build_columns(expert=String, accelerator=String, basis=String, form=Text),
        PrimaryKeyConstraint("expert", "accelerator"),
    )
    op.create_table(
        "attempts",
        *_build_columns(id=Integer, group=String, domain=Text, frames=Integer, branches=Integer, newest=Integer),
        *_build_columns(outcome=String, detail=String, ended=Double),
        PrimaryKeyConstraint("id"),
        Index("ix_attempts_group", "group"),
    )
    op.create_table(
        "jobs",
        *_build_columns(id=Integer, job=Text),
        *_build_columns(nullable=True, snapshot=Text, test=Text, learned=Text),
        PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "verdicts",
        *_build_columns(device=String, camera=String, alarm=String, domain=Text),
        *_build_columns(nullable=True, labeller=String),
        PrimaryKeyConstraint("device", "camera"),
    )
