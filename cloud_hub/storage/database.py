"""The hub's SQLite database, which is migrated to the current schema when it is opened."""

from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session, sessionmaker

from acclimate.errors import AcclimateError

DATABASE_FILE = "records.sqlite"
SessionFactory = sessionmaker[Session]


def open_engine(path: Path) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 60})

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA secure_delete=ON")
        connection.execute(f"PRAGMA journal_size_limit={2**26}")

    config = Config()
    config.set_main_option("script_location", "cloud_hub.storage:migrations")
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # sqlite3 does not begin a transaction for DDL statements.
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError:
        raise AcclimateError(f"{path} was written by a newer version of Acclimate") from None
    except DatabaseError as error:
        raise AcclimateError(f"cannot open {path}: {error.orig}") from None
    return engine
