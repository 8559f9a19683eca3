"""Tests that the files of every release load without data loss. Fix a failure with a migration, not new samples."""

import json
import sqlite3
import time
from contextlib import closing

import pytest
from cryptography import x509
from sqlalchemy import Text, select, type_coerce

from acclimate.graphs.importer import import_model
from acclimate.inference.weight_deltas import apply_delta
from acclimate.learners import predict
from acclimate.runtimes.selection import select_backend
from acclimate.transport import crypto
from acclimate.utils.filesystem import describe_blob
from acclimate.version import VERSION
from cloud_hub.devices.registry import DeviceRegistry
from cloud_hub.federation.coordinator import Coordinator
from cloud_hub.federation.service import _decode_test_set
from cloud_hub.federation.state import Snapshot
from cloud_hub.maintenance import backup
from cloud_hub.security.broker_admin import BrokerAdmin
from cloud_hub.security.certificate_authority import KEYS_FILE, CertificateAuthority, KeysFile
from cloud_hub.settings import HubSettings
from cloud_hub.storage.database import DATABASE_FILE
from cloud_hub.storage.object_store import MODELS
from cloud_hub.storage.tables import Base, ExpertRow, JobRow, JsonColumn
from edge_agent.comms.traffic_quota import TrafficUsage
from edge_agent.credentials import CREDENTIALS_FILE, DeviceIdentity, _StoredCredentials
from edge_agent.federation.client import BudgetStates
from edge_agent.models.adapter_store import StoredAdapters
from edge_agent.pipeline.engine import InferenceEngine
from edge_agent.settings import AgentSettings
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.state_store import LoadFailureCounts, StateStore, StoredExperts, StoredReferences
from schemas.federation import Learned
from schemas.manifest import Manifest
from schemas.messages import DesiredState
from schemas.model_options import ModelOptions
from schemas.provisioning import JoinRequest
from schemas.taxonomy import Taxonomy
from tests.formats.samples import SAMPLES_DIRECTORY, unpack_sample
from tests.harness import tiny_models
from tests.harness.support import make_box_image

RECORD_TYPES_BY_FILE_NAME = {
    record_type.file_name: record_type
    for record_type in (
        BudgetStates,
        DesiredState,
        LoadFailureCounts,
        StoredAdapters,
        StoredExperts,
        StoredReferences,
        Taxonomy,
        TrafficUsage,
    )
}
RELEASES = {path.name for path in SAMPLES_DIRECTORY.glob("[0-9]*")} | (set() if ".dev" in VERSION else {VERSION})


@pytest.fixture(params=sorted(RELEASES))
def state_directory(request, tmp_path):
    sample_directory = SAMPLES_DIRECTORY / request.param
    assert sample_directory.exists(), "write this version's samples with `python -m tests.formats.samples`"
    return unpack_sample(sample_directory, tmp_path / "state")


def assert_json_preserved(stored_value, reserialized_value):
    """Assert that no stored key or value is lost. Models ignore unknown fields, so a rename raises no error."""
    if isinstance(stored_value, dict):
        assert stored_value.keys() <= reserialized_value.keys()
        for key in stored_value:
            assert_json_preserved(stored_value[key], reserialized_value[key])
    elif isinstance(stored_value, list):
        for pair in zip(stored_value, reserialized_value, strict=True):
            assert_json_preserved(*pair)
    else:
        assert stored_value == reserialized_value


def parse_losslessly(text, record_type):
    record = record_type.model_validate_json(text)
    assert_json_preserved(json.loads(text), json.loads(record.model_dump_json()))
    return record


def count_rows_by_table(database_path):
    with closing(sqlite3.connect(database_path)) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: database.execute(f"SELECT count(*) FROM '{name}'").fetchone()[0] for name in tables}


def test_database_rows_load_without_data_loss(state_directory):
    row_counts = count_rows_by_table(database_path := state_directory / "hub" / DATABASE_FILE)
    assert all(row_counts.values())
    with backup._open_database(database_path) as session_factory, session_factory() as session:
        for table in Base.metadata.tables.values():
            assert len(session.execute(select(table)).all()) == row_counts.pop(table.name, 0)
            for column in (column for column in table.columns if isinstance(column.type, JsonColumn)):
                for stored_text, value in session.execute(select(type_coerce(column, Text).label("text"), column)):
                    reserialized_text = column.type.process_bind_param(value, None)
                    assert_json_preserved(json.loads(stored_text or "null"), json.loads(reserialized_text or "null"))
        finished_row, running_row = session.scalars(select(JobRow).order_by(JobRow.id))
        learned_model = finished_row.learned_model
        assert learned_model == parse_losslessly((state_directory / "learned.json").read_text(), Learned)
        snapshot = parse_losslessly(running_row.snapshot, Snapshot)
        assert snapshot.model_dump_json() == JsonColumn(Snapshot).process_bind_param(snapshot, None)
        coordinator = Coordinator(snapshot, 0, test_table := _decode_test_set(running_row.test_set))
    assert row_counts.keys() == {"alembic_version", "sqlite_sequence"}
    assert coordinator.is_active and coordinator.get_status().version == running_row.job.version > 2
    expected_labels = list(test_table.labels)
    assert predict(learned_model, test_table) == predict(coordinator.export_model(), test_table) == expected_labels


def test_hub_preserves_devices_join_tokens_and_revocations(state_directory, monkeypatch):
    hub_directory = state_directory / "hub"
    keys = parse_losslessly((hub_directory / KEYS_FILE).read_text(), KeysFile)
    settings = HubSettings.load_settings(state_directory)
    monkeypatch.setattr(time, "time", lambda: 0)  # The sample's token and certificates have expired in real time.
    crl = (state_directory / "hub/broker/crl.pem").read_bytes()
    authority = CertificateAuthority(hub_directory)
    authority.write_certificates([settings.host])
    with backup._open_database(hub_directory / DATABASE_FILE) as session_factory:
        devices = DeviceRegistry(settings, session_factory, authority, BrokerAdmin(hub_directory, settings, authority))
        identity = DeviceIdentity(state_directory / "camera/device")
        token = crypto.decode_token((state_directory / "join-token").read_text())
        device_key = crypto.load_key((state_directory / "camera/device/key.pem").read_bytes())
        renewed_credentials = devices.join_device(
            JoinRequest(name="camera", secret=identity.token.secret, csr=crypto.create_csr(device_key))
        )
        new_csr = crypto.create_csr(crypto.generate_key())
        devices.join_device(JoinRequest(name=token.name, secret=token.secret, csr=new_csr))
    assert renewed_credentials.model_dump(exclude={"revision"}) == identity.credentials.model_dump(exclude={"revision"})
    assert token.ca == authority.fingerprint and len(keys.cross_certificates) == 1
    assert list(devices.joined_devices) == ["camera", "invited"]
    assert (state_directory / "hub/broker/crl.pem").read_bytes() == crl and len(x509.load_pem_x509_crl(crl)) == 1


def test_backup_restores_and_its_delta_reconstructs_expert(state_directory, tmp_path):
    hub_directory = state_directory / "hub"
    (restored_directory := tmp_path / "restored/hub").mkdir(parents=True)
    backup.restore_backup(restored_directory, state_directory / "hub.tar", ())
    expected_row_counts = count_rows_by_table(hub_directory / DATABASE_FILE) | {"frames": 2}
    assert count_rows_by_table(restored_directory / DATABASE_FILE).items() >= expected_row_counts.items()
    assert CertificateAuthority(restored_directory).history_pem == CertificateAuthority(hub_directory).history_pem
    assert HubSettings.load_settings(restored_directory.parent) == HubSettings.load_settings(state_directory)
    with backup._open_database(restored_directory / DATABASE_FILE) as session_factory, session_factory() as session:
        _, bundle = (row.expert.bundle for row in session.scalars(select(ExpertRow).order_by(ExpertRow.id)))
    (delta,) = bundle.deltas
    models_directory = restored_directory / backup.RESTORED_DIRECTORY / MODELS
    graph = apply_delta(*((models_directory / blob.sha256).read_bytes() for blob in (delta.base, delta.patch)))
    assert describe_blob(graph) == bundle.graph
    assert import_model(graph, ModelOptions()).spec == bundle.spec


def test_device_serves_stored_expert_and_adapter_offline(state_directory):
    device_directory = state_directory / "camera/device"
    record_types = RECORD_TYPES_BY_FILE_NAME | {CREDENTIALS_FILE: _StoredCredentials}
    records = {
        record_types[path.name]: parse_losslessly(path.read_text(), record_types[path.name])
        for path in device_directory.glob("*.json")
    }
    assert records[StoredReferences].cameras["main"] and records[BudgetStates].jobs
    identity = DeviceIdentity(device_directory)
    backend = select_backend("cpu", 1, device_directory / "engines")
    state_store = StateStore(device_directory)
    blob_cache = BlobCache(device_directory / "cache", identity.tls)
    engine = InferenceEngine(AgentSettings(), identity, "boot", state_store, blob_cache, backend, list)
    assert engine.policy.manifest == parse_losslessly(records[DesiredState].manifest.manifest, Manifest)
    assert set(engine.policy.loaded_experts.values()) == set(records[StoredExperts].experts)
    (adapter,) = records[StoredAdapters].adapters
    adapter_predictor = engine.model_manager.adapter_store.find_adapter(adapter.expert.hash, adapter.domain)[1]
    assert adapter_predictor(make_box_image(0)[0]).names
    prediction, *_ = engine.process_frame("main", make_box_image(0)[0], 0)
    assert set(prediction.output.names) == set(tiny_models.SPEC.classes)
