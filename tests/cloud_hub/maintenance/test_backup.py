"""Archive validation and membership merging in `restore_backup`. `tests/deploy/test_maintenance.py` tests the CLI."""

import gzip
import io
import tarfile
import tracemalloc
from contextlib import contextmanager

import pytest
from sqlalchemy import select

from acclimate import AcclimateError
from cloud_hub.devices.registry import mark_revoked
from cloud_hub.maintenance.backup import RESTORED_DIRECTORY, _open_database, restore_backup, write_backup
from cloud_hub.security.certificate_authority import KEYS_FILE, CertificateAuthority
from cloud_hub.storage.database import DATABASE_FILE
from cloud_hub.storage.object_store import MODELS
from cloud_hub.storage.tables import CertificateRow, DeviceRow, GroupRow

FUTURE_TIMESTAMP_S = 2**40


@contextmanager
def open_session(hub_directory):
    with _open_database(hub_directory / DATABASE_FILE) as session_factory, session_factory.begin() as session:
        yield session


@pytest.fixture
def hub_directory(tmp_path, object_store):
    """A hub directory with one joined device and one invited device."""
    directory = tmp_path / "hub"
    CertificateAuthority(directory)
    with open_session(directory) as session:
        embedding_model = object_store.put_object(MODELS, b"probe" * 200)
        session.add(GroupRow(name="g", dimensions=("time",), embedding_model=embedding_model))
    invite_devices(directory, "joined", "invited")
    join_device(directory, "joined")
    return directory


def invite_devices(hub_directory, *names, secret="first"):
    with open_session(hub_directory) as session:
        for name in names:
            invitation_fields = {"expiry_s": FUTURE_TIMESTAMP_S, "certificate": None, "revoked": False}
            session.merge(DeviceRow(name=name, group="g", secret=secret, **invitation_fields))


def join_device(hub_directory, name):
    with open_session(hub_directory) as session:
        row = session.get_one(DeviceRow, name)
        row.certificate = f"{name} {row.secret}"
        session.add(CertificateRow(serial=row.certificate, name=name, expiry_s=FUTURE_TIMESTAMP_S, revoked=False))


def revoke_device(hub_directory, name):
    with open_session(hub_directory) as session:
        mark_revoked(session, [session.get_one(DeviceRow, name)])


def list_valid_credentials(hub_directory):
    """Return the serials of the unrevoked certificates, and the names of the devices with usable join tokens."""
    with open_session(hub_directory) as session:
        rows = session.scalars(select(DeviceRow).where(~DeviceRow.revoked)).all()
        serials = set(session.scalars(select(CertificateRow.serial).where(~CertificateRow.revoked)))
    assert serials == {row.certificate for row in rows if row.certificate}
    return serials, {row.name for row in rows if not row.certificate and row.expiry_s}


def create_backup(hub_directory, object_store, file_name="hub.tar"):
    archive_path = hub_directory.parent / file_name
    write_backup(hub_directory, object_store, archive_path)
    return archive_path


def build_header(name, size=0, member_type=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size = size
    member.type = member_type
    member.linkname = "../outside" * (member_type == tarfile.SYMTYPE)
    return member.tobuf(tarfile.GNU_FORMAT)


def remove_members(archive_bytes, name_prefix):
    output = io.BytesIO()
    with (
        tarfile.open(fileobj=io.BytesIO(archive_bytes)) as input_archive,
        tarfile.open(fileobj=output, mode="w") as output_archive,
    ):
        for member in input_archive:
            if not member.name.startswith(name_prefix):
                output_archive.addfile(member, input_archive.extractfile(member))
    return output.getvalue()


def generate_invalid_archives(valid_bytes, external_path):
    """Yield each invalid archive's bytes with a fragment of its expected error message."""
    with tarfile.open(fileobj=io.BytesIO(valid_bytes)) as archive:
        member_offsets = [member.offset for member in archive]
        end_offset = archive.offset
    yield from (
        (valid_bytes[: offset + extra_bytes], "is truncated")
        for offset in (*member_offsets, end_offset)
        for extra_bytes in (0, 100, 511)
    )
    yield valid_bytes[: member_offsets[1] // 2], "is truncated"
    yield valid_bytes.replace(b"probe" * 200, b"pro8e" * 200), "is damaged"
    yield valid_bytes.replace(b"SQLite format 3", b"SQLite format 4"), "its database is missing or damaged"
    yield remove_members(valid_bytes, RESTORED_DIRECTORY), "lacks some experts"
    yield remove_members(valid_bytes, KEYS_FILE), "keys are missing"
    yield remove_members(valid_bytes, DATABASE_FILE), "database is missing or damaged"
    yield gzip.compress(build_header(DATABASE_FILE, 2**24) + bytes(2**24), 1), "not a plain tar"
    yield build_header(DATABASE_FILE, 2**50) + valid_bytes, "is truncated"
    yield build_header(KEYS_FILE, 2**31) + valid_bytes, "too large"
    yield build_header(DATABASE_FILE, -512) + valid_bytes, "unexpected entry"
    yield build_header(DATABASE_FILE) * 2 + valid_bytes, "unexpected entry"
    for member_type in tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_SPARSE:
        yield build_header(DATABASE_FILE, 2**33, member_type) + valid_bytes, "unexpected entry"
    yield build_header(DATABASE_FILE, member_type=tarfile.XHDTYPE) * 2000 + valid_bytes, "unexpected entry"
    yield build_header(DATABASE_FILE, member_type=tarfile.SYMTYPE) + valid_bytes, "unexpected entry"
    for name in "../outside", "../../outside", str(external_path), f"restored/frames/../{'0' * 64}":
        yield build_header(name) + valid_bytes, "unexpected entry"


def test_restore_rejects_invalid_archive_with_bounded_memory_and_no_changes(hub_directory, object_store, tmp_path):
    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*") if path != archive_path}

    archive_path = create_backup(hub_directory, object_store)
    valid_bytes = archive_path.read_bytes()
    expected_files = read_files()
    for invalid_bytes, expected_error in generate_invalid_archives(valid_bytes, tmp_path / "outside"):
        archive_path.write_bytes(invalid_bytes)
        tracemalloc.start()
        try:
            with pytest.raises(AcclimateError, match=f"hub.tar is not a valid hub backup: .*{expected_error}"):
                restore_backup(hub_directory, archive_path, ())
            assert tracemalloc.get_traced_memory()[1] < 2**24
        finally:
            tracemalloc.stop()
        assert read_files() == expected_files


def test_restore_rejects_backup_of_different_hub_and_unknown_revoked_name(hub_directory, object_store, tmp_path):
    other_hub_directory = tmp_path / "other"
    CertificateAuthority(other_hub_directory)
    with pytest.raises(AcclimateError, match="belongs to a different hub"):
        restore_backup(other_hub_directory, create_backup(hub_directory, object_store), ())
    with pytest.raises(AcclimateError, match="no device or observer named joind"):
        restore_backup(hub_directory, create_backup(hub_directory, object_store), ["joind"])


def test_restore_preserves_membership_changes_made_after_backup(hub_directory, object_store):
    revoke_device(hub_directory, "joined")
    archive_path = create_backup(hub_directory, object_store)
    invite_devices(hub_directory, "joined", "new", secret="second")
    join_device(hub_directory, "joined")
    revoke_device(hub_directory, "invited")
    restore_backup(hub_directory, archive_path, None)
    assert list_valid_credentials(hub_directory) == ({"joined second"}, {"new"})


@pytest.mark.parametrize("new_device_names", [(), ("new",)], ids=["lost", "recreated"])
def test_restore_requires_revoked_names_after_database_loss(hub_directory, object_store, new_device_names):
    archive_path = create_backup(hub_directory, object_store)
    (hub_directory / DATABASE_FILE).unlink()
    invite_devices(hub_directory, *new_device_names)
    with pytest.raises(AcclimateError, match="give --revoked NAME, or --none-revoked"):
        restore_backup(hub_directory, archive_path, None)
    restore_backup(hub_directory, archive_path, ["joined"])
    assert list_valid_credentials(hub_directory) == (set(), set())


def test_restore_of_older_then_newer_backup_preserves_revocations_and_joins(hub_directory, object_store):
    older_archive_path = create_backup(hub_directory, object_store, "older.tar")
    revoke_device(hub_directory, "joined")
    join_device(hub_directory, "invited")
    newer_archive_path = create_backup(hub_directory, object_store)
    (hub_directory / DATABASE_FILE).unlink()
    restore_backup(hub_directory, older_archive_path, ())
    with pytest.raises(AcclimateError, match="--none-revoked"):
        restore_backup(hub_directory, newer_archive_path, None)
    restore_backup(hub_directory, newer_archive_path, ())
    assert list_valid_credentials(hub_directory) == ({"invited first"}, set())
