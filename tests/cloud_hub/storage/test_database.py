"""Migrations and the schema version check of the hub's database."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from acclimate import AcclimateError
from cloud_hub.storage.database import open_engine
from cloud_hub.storage.tables import Base


def test_migrations_match_orm_metadata(tmp_path):
    with open_engine(tmp_path / "100% odd?.sqlite").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_open_engine_rejects_database_from_newer_version(tmp_path):
    with open_engine(tmp_path / "records").begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(AcclimateError, match="newer version"):
        open_engine(tmp_path / "records")
