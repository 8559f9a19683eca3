"""Add each group's fitted teacher."""

from alembic import op
from sqlalchemy import Column, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("groups", Column("teacher", Text, nullable=True))
