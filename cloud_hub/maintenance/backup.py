"""Backup and restore of a hub, as an uncompressed tar archive of its database, keys and stored objects.

Device frames are excluded, so that a backup does not defeat their expiry or erasure.
"""

import hashlib
import io
import re
import shutil
import sqlite3
import tarfile
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sqlalchemy import delete, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from acclimate.config.loader import SETTINGS_FILE
from acclimate.errors import AcclimateError
from acclimate.utils.filesystem import commit_file, write_atomically
from cloud_hub.devices.registry import mark_revoked
from cloud_hub.security.certificate_authority import KEYS_FILE, KeysFile
from cloud_hub.storage.database import DATABASE_FILE, SessionFactory, open_engine
from cloud_hub.storage.model_registry import list_referenced_objects
from cloud_hub.storage.object_store import ObjectStore, get_frames_directory
from cloud_hub.storage.tables import CertificateRow, DeviceRow, FrameRow

TOKEN_FILE = "access/token"
RESTORED_DIRECTORY = "restored"
OBJECT_PATH_PATTERN = re.compile(rf"{RESTORED_DIRECTORY}/(models|checkpoints|frames/[A-Za-z0-9][\w.-]*)/[0-9a-f]{{64}}")
CHUNK_BYTES = 2**20
MembershipRow = DeviceRow | CertificateRow


@contextmanager
def _open_database(path: Path) -> Iterator[SessionFactory]:
    engine = open_engine(path)
    try:
        yield sessionmaker(engine, expire_on_commit=False)
    finally:
        engine.dispose()


def write_backup(hub_directory: Path, object_store: ObjectStore, archive_path: Path) -> None:
    """Write a backup to `archive_path`. This is safe while the hub is running."""
    temporary_path = archive_path.with_name(f"{archive_path.name}.new")
    with tempfile.TemporaryDirectory(dir=hub_directory) as temporary_directory:
        snapshot_path = Path(temporary_directory, DATABASE_FILE)
        with (
            closing(sqlite3.connect(hub_directory / DATABASE_FILE)) as live_database,
            closing(sqlite3.connect(snapshot_path)) as snapshot_database,
        ):
            live_database.backup(snapshot_database)
        with _open_database(snapshot_path) as session_factory, session_factory.begin() as session:
            session.execute(delete(FrameRow).where(FrameRow.device.is_not(None)))
            objects = _list_required_objects(session)
        paths_by_member_name = {
            DATABASE_FILE: snapshot_path,
            KEYS_FILE: hub_directory / KEYS_FILE,
            TOKEN_FILE: hub_directory / TOKEN_FILE,
            SETTINGS_FILE: hub_directory.parent / SETTINGS_FILE,
        }
        temporary_path.touch(0o600)
        try:
            with tarfile.open(temporary_path, "w", format=tarfile.USTAR_FORMAT) as archive:
                for member_name, path in paths_by_member_name.items():
                    if path.exists():
                        _add_member(archive, member_name, path.read_bytes())
                for directory, sha256 in sorted(objects):
                    member_name = f"{RESTORED_DIRECTORY}/{directory}/{sha256}"
                    _add_member(archive, member_name, object_store.get_object(directory, sha256))
            commit_file(temporary_path, archive_path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _list_required_objects(session: Session) -> set[tuple[str, str]]:
    """Return the (directory, hash) of each frame, model and checkpoint that the database references."""
    frames = session.execute(select(FrameRow.group, FrameRow.sha256))
    return {*((get_frames_directory(group), sha256) for group, sha256 in frames), *list_referenced_objects(session)}


def _add_member(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    member.mode = 0o600
    archive.addfile(member, io.BytesIO(data))


def restore_backup(hub_directory: Path, archive_path: Path, revoked_names: Collection[str] | None) -> None:
    """Restore `archive_path` into `hub_directory`, whose current keys and fleet membership take precedence.

    If `hub_directory` has lost its membership rows, `revoked_names` must list the revocations since the backup.
    """
    with tempfile.TemporaryDirectory(dir=hub_directory) as temporary_directory:
        staging_directory = Path(temporary_directory)
        _extract_archive(archive_path, staging_directory)
        if (hub_directory / KEYS_FILE).exists() and _read_first_ca(hub_directory) != _read_first_ca(staging_directory):
            raise AcclimateError(f"{hub_directory.parent} belongs to a different hub; restore into an empty --dir")
        objects_directory = staging_directory / RESTORED_DIRECTORY
        with _open_database(staging_directory / DATABASE_FILE) as session_factory, session_factory.begin() as session:
            objects = _list_required_objects(session)
            if not all((objects_directory / directory / sha256).exists() for directory, sha256 in objects):
                raise _build_invalid_backup_error(archive_path, "it lacks some experts or frames")
            if not _merge_membership(session, _load_membership(hub_directory)):
                if revoked_names is None:
                    raise AcclimateError(
                        "cannot determine which devices were revoked after the backup; "
                        "give --revoked NAME, or --none-revoked"
                    )
                # Expire the unused join tokens, because any of them may have been used after the backup.
                session.execute(update(DeviceRow).where(DeviceRow.certificate.is_(None)).values(expiry_s=0))
            if unknown_names := [name for name in revoked_names or () if not session.get(DeviceRow, name)]:
                raise AcclimateError(f"the backup has no device or observer named {unknown_names[0]}")
            mark_revoked(session, [session.get_one(DeviceRow, name) for name in revoked_names or ()])
        for path in sorted(objects_directory.rglob("*")):
            if path.is_file():
                write_atomically(hub_directory / path.relative_to(staging_directory), path.read_bytes())
        target_directories = {KEYS_FILE: hub_directory, TOKEN_FILE: hub_directory, SETTINGS_FILE: hub_directory.parent}
        for file_name, target_directory in target_directories.items():
            if (staging_directory / file_name).exists() and not (target_directory / file_name).exists():
                write_atomically(target_directory / file_name, (staging_directory / file_name).read_bytes())
        for stale_file in "broker/acl", f"{DATABASE_FILE}-wal", f"{DATABASE_FILE}-shm":
            (hub_directory / stale_file).unlink(missing_ok=True)
        commit_file(staging_directory / DATABASE_FILE, hub_directory / DATABASE_FILE)


def upload_restored_objects(hub_directory: Path, object_store: ObjectStore) -> None:
    """Move the objects that `restore_backup` left on disk into `object_store`, which is offline during a restore."""
    objects_directory = hub_directory / RESTORED_DIRECTORY
    for path in objects_directory.rglob("*"):
        if path.is_file():
            object_store.put_object(str(path.parent.relative_to(objects_directory)), path.read_bytes())
    shutil.rmtree(objects_directory, ignore_errors=True)


def _extract_archive(archive_path: Path, output_directory: Path) -> None:
    """Extract only uncompressed regular files with expected names, so the output is no larger than the archive.

    Headers are parsed one at a time, because `tarfile.open` loads an extended header into memory in full, and treats
    truncation as the end of the archive.
    """
    with archive_path.open("rb") as archive:
        try:
            while (header := archive.read(tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE):
                if len(header) < tarfile.BLOCKSIZE:
                    raise tarfile.TarError("it is truncated")
                _extract_member(archive, tarfile.TarInfo.frombuf(header, "ascii", "replace"), output_directory)
            _read_first_ca(output_directory)
            if not _is_valid_database(output_directory / DATABASE_FILE):
                raise tarfile.TarError("its database is missing or damaged")
        except tarfile.HeaderError:
            raise _build_invalid_backup_error(archive_path, "it is damaged, or not a plain tar file") from None
        except tarfile.TarError as error:
            raise _build_invalid_backup_error(archive_path, str(error)) from None
        except (ValueError, FileNotFoundError):
            raise _build_invalid_backup_error(archive_path, "its keys are missing or damaged") from None


def _build_invalid_backup_error(archive_path: Path, reason: str) -> AcclimateError:
    return AcclimateError(f"{archive_path} is not a valid hub backup: {reason}")


def _extract_member(archive: BinaryIO, member: tarfile.TarInfo, output_directory: Path) -> None:
    is_object = OBJECT_PATH_PATTERN.fullmatch(member.name)
    path = output_directory / member.name
    has_expected_name = is_object or member.name in (DATABASE_FILE, KEYS_FILE, TOKEN_FILE, SETTINGS_FILE)
    if not has_expected_name or member.type != tarfile.REGTYPE or member.size < 0 or path.exists():
        raise tarfile.TarError(f"it contains the unexpected entry {member.name[:100]!r}")
    # The keys, token and settings files are later read into memory in full.
    if not is_object and member.name != DATABASE_FILE and member.size > CHUNK_BYTES:
        raise tarfile.TarError(f"{member.name} is too large ({member.size:,} bytes, limit {CHUNK_BYTES:,})")
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    remaining_bytes = member.size
    with path.open("wb") as output_file:
        while remaining_bytes:
            if not (chunk := archive.read(min(remaining_bytes, CHUNK_BYTES))):
                raise tarfile.TarError("it is truncated")
            digest.update(chunk)
            remaining_bytes -= output_file.write(chunk)
    archive.read(-member.size % tarfile.BLOCKSIZE)
    if is_object and digest.hexdigest() != path.name:
        raise tarfile.TarError(f"{member.name} is damaged: its content does not match its hash")


def _read_first_ca(hub_directory: Path) -> str:
    """Return the hub's first CA certificate, which identifies the hub across key rotations."""
    return KeysFile.model_validate_json((hub_directory / KEYS_FILE).read_bytes()).certificates[0]


def _is_valid_database(path: Path) -> bool:
    if path.exists():
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as database:
            database.execute("SELECT version_num FROM alembic_version")
            return bool(database.execute("PRAGMA quick_check").fetchone() == ("ok",))
    return False


def _load_membership(hub_directory: Path) -> list[MembershipRow]:
    database_path = hub_directory / DATABASE_FILE
    if (hub_directory / KEYS_FILE).exists() and _is_valid_database(database_path):
        with suppress(DBAPIError), _open_database(database_path) as session_factory, session_factory() as session:
            return [*session.scalars(select(DeviceRow)), *session.scalars(select(CertificateRow))]
    return []


def _merge_membership(session: Session, local_rows: Collection[MembershipRow]) -> bool:
    """Merge `local_rows` into the backup's `session`. Return whether they were at least as recent as the backup.

    They are not if the local database was lost and recreated, or was itself restored from an older backup.
    """
    backup_devices = {row.name: row for row in session.scalars(select(DeviceRow))}
    revoked_serials = set(session.scalars(select(CertificateRow.serial).where(CertificateRow.revoked)))
    local_devices = [row for row in local_rows if isinstance(row, DeviceRow)]
    local_certificates = [row for row in local_rows if isinstance(row, CertificateRow)]
    stale_names = {row.name for row in local_certificates if row.serial in revoked_serials and not row.revoked}
    stale_names |= {row.name for row in local_devices if _is_stale(row, backup_devices.get(row.name))}
    for row in local_rows:
        if row.revoked or row.name not in stale_names:
            session.merge(row)
    mark_revoked(session, session.scalars(select(DeviceRow).where(DeviceRow.revoked)).all())
    return bool(local_devices) and not stale_names and backup_devices.keys() <= {row.name for row in local_devices}


def _is_stale(local_row: DeviceRow, backup_row: DeviceRow | None) -> bool:
    """Return whether `local_row` predates `backup_row`. A token's states are ordered: invited, joined, revoked."""
    if not backup_row or backup_row.secret != local_row.secret:
        return False
    return (local_row.revoked, bool(local_row.certificate)) < (backup_row.revoked, bool(backup_row.certificate))
