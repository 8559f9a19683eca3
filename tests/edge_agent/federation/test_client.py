"""Tests of the federation client with a real worker process and object store. The tests send the round requests."""

import queue
import ssl
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from acclimate.errors import AcclimateError
from acclimate.learners import create_learner
from acclimate.learners.base import pack_floats
from acclimate.learners.standardization import build_feature_schema
from acclimate.utils import filesystem
from cloud_hub.storage.object_store import MODELS
from edge_agent.federation.client import FederationClient
from schemas.federation import JobPlan, RoundRequest
from schemas.messages import BlobUrl
from tests.edge_agent.offline_device import OfflineDevice

PLAN = JobPlan(learner="kmeans", budget=1e6, costs="fixed")


@pytest.fixture
def device(object_store, tmp_path):
    device = OfflineDevice(tmp_path, tls_context=ssl.create_default_context(cadata=object_store.trusted_cas))
    device.table_path = tmp_path / "table.csv"
    np.savetxt(device.table_path, np.random.default_rng(0).random((40, 2)), "%.3f", ",", header="a,b", comments="")
    return device


@contextmanager
def run_client(device, can_transfer=lambda _: True):
    """Yield a client whose `exchange_messages` method returns the response to a request."""
    responses = queue.SimpleQueue()
    data_sources = SimpleNamespace(get_source=lambda _: device.table_path)
    mqtt_client = SimpleNamespace(round_trip_s=0)
    client = FederationClient(
        data_sources, device.blob_cache, device.state_store, can_transfer, responses.put, mqtt_client
    )
    client.exchange_messages = lambda request: client.handle_round(request) or responses.get(timeout=20)
    client.start()
    try:
        yield client
    finally:
        client.stop()


def make_training_request(client):
    """Run the summary round, and return the request for the first training round."""
    summary = client.exchange_messages(RoundRequest(job=1, number=1, plan=PLAN)).summary
    feature_schema = build_feature_schema([summary])
    parameters = pack_floats(create_learner(PLAN).initialize_model(feature_schema, np.random.default_rng(0)))
    return RoundRequest(job=1, number=2, plan=PLAN, steps=2, parameters=parameters, terms=feature_schema)


def test_cache_cleanup_during_parameter_download_does_not_fail_round(device, object_store, monkeypatch):
    commit_file = filesystem.commit_file

    def clean_cache_and_commit(temporary_path, path):
        if temporary_path.suffix == ".part":
            device.set_manifest(device.make_expert())
            device.apply_plan()
        commit_file(temporary_path, path)

    monkeypatch.setattr(filesystem, "commit_file", clean_cache_and_commit)
    with run_client(device) as client:
        request = make_training_request(client)
        blob = object_store.put_object(MODELS, request.parameters)
        address = BlobUrl(sha256=blob.sha256, url=object_store.presign_url(blob.sha256))
        request = request.model_copy(update={"parameters": b"", "stored": blob, "address": address})
        assert client.exchange_messages(request).outcome == "trained"
    assert not device.is_cached(blob)


def test_round_that_is_repeated_after_restart_is_reported_as_interrupted_and_charged_once(device):
    with run_client(device) as client:
        request = make_training_request(client)
        lost_response = client.exchange_messages(request)
        assert client.exchange_messages(request) == lost_response
        client.exchange_messages(RoundRequest(job=2, number=1, plan=PLAN.model_copy(update={"nonce": "other"})))
    with run_client(device) as client:
        response = client.exchange_messages(request)
        assert (response.outcome, response.spent, response.change) == ("interrupted", lost_response.spent, b"")
        assert client.exchange_messages(request.model_copy(update={"number": 3})).outcome == "trained"


def test_exhausted_quota_declines_round(device):
    with run_client(device, can_transfer=lambda _: False) as client:
        request = make_training_request(client)
        assert "traffic quota" in client.exchange_messages(request).reason


def test_worker_that_stops_before_training_is_not_reported_as_exhausted_quota(device, monkeypatch):
    with run_client(device) as client:
        request = make_training_request(client)
        monkeypatch.setattr(device.state_store, "save_record", lambda _: client._stop_worker())
        with pytest.raises(AcclimateError, match="worker process"):
            client._build_response(request)
