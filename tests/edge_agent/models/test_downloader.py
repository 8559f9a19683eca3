"""Tests of the model downloader with a real model manager and object store. The tests send the download URLs."""

import ssl
import time
from unittest.mock import Mock

import pytest

from acclimate.errors import AcclimateError
from cloud_hub.storage.object_store import MODELS
from edge_agent.models import downloader as downloader_module
from edge_agent.models.downloader import ModelDownloader
from schemas.messages import BlobUrl
from tests.edge_agent.offline_device import OfflineDevice
from tests.harness.support import wait_until


class FakeHub:
    """Records each URL request in `requested_blobs`, and passes it to `respond`, which by default sends the URL."""

    def __init__(self, device, object_store):
        self.requested_blobs = []
        self.respond = self.send_url
        self.downloader = ModelDownloader(device.blob_cache, device.manager, self._handle_request, lambda: None)
        self._device = device
        self._object_store = object_store

    def send_url(self, blob, data=None):
        stored_blob = self._object_store.put_object(MODELS, data or self._device.contents[blob])
        url = self._object_store.presign_url(stored_blob.sha256)
        self.downloader.handle_blob_url(BlobUrl(sha256=blob.sha256, url=url))
        return True

    def _handle_request(self, blob):
        self.requested_blobs.append(blob)
        return self.respond(blob)


@pytest.fixture
def device(object_store, tmp_path):
    return OfflineDevice(tmp_path, tls_context=ssl.create_default_context(cadata=object_store.trusted_cas))


@pytest.fixture
def hub(device, object_store):
    hub = FakeHub(device, object_store)
    hub.downloader.start()
    yield hub
    hub.downloader.stop()


def publish_experts(device, hub, *experts):
    device.set_manifest(*experts)
    hub.downloader.wake_thread(reset_backoff=True)


def wait_until_loaded(device, expert):
    wait_until(lambda: expert.hash in device.manager.predictors)


def test_downloader_requests_only_blobs_that_are_not_cached(device, hub):
    device.blob_cache.write_blob(device.embedding_model_blob, device.contents[device.embedding_model_blob])
    publish_experts(device, hub, expert := device.make_expert())
    wait_until_loaded(device, expert)
    assert hub.requested_blobs == [expert.bundle.graph] and device.manager.embedding_model


@pytest.mark.parametrize("is_patch_valid", [True, False])
def test_successor_is_rebuilt_from_delta_or_else_downloaded_in_full(device, hub, is_patch_valid):
    publish_experts(device, hub, expert := device.make_expert())
    wait_until_loaded(device, expert)
    successor = device.make_successor(expert)
    (delta,) = successor.bundle.deltas
    if not is_patch_valid:
        delta = delta.model_copy(update={"patch": device.make_blob(b"not a patch")})
        successor = device.make_expert(graph=device.contents[successor.bundle.graph], deltas=(delta,))
    publish_experts(device, hub, successor)
    wait_until_loaded(device, successor)
    assert hub.requested_blobs[2:] == ([delta.patch] if is_patch_valid else [delta.patch, successor.bundle.graph])


def test_failed_blob_waits_for_backoff_reset_and_does_not_block_others(device, hub, monkeypatch):
    monkeypatch.setattr(downloader_module, "INITIAL_RETRY_INTERVAL_S", 100)
    root_expert = device.make_expert()
    day_expert = device.make_expert("day", seed=1)
    hub.respond = lambda blob: hub.send_url(blob, b"corrupt" if blob == root_expert.bundle.graph else None)
    publish_experts(device, hub, root_expert, day_expert)
    wait_until_loaded(device, day_expert)
    assert "does not match its signed hash" in hub.downloader.last_error
    assert hub.requested_blobs.count(root_expert.bundle.graph) == 1
    hub.respond = hub.send_url
    hub.downloader.wake_thread(reset_backoff=True)
    wait_until_loaded(device, root_expert)
    wait_until(lambda: hub.downloader.last_error is None)


def test_failed_blob_is_retried_after_backoff(device, hub, monkeypatch):
    monkeypatch.setattr(downloader_module, "INITIAL_RETRY_INTERVAL_S", 0.01)
    hub.respond = lambda blob: hub.requested_blobs.count(blob) > 1 and hub.send_url(blob)
    publish_experts(device, hub, expert := device.make_expert())
    wait_until_loaded(device, expert)
    assert hub.requested_blobs.count(expert.bundle.graph) == 2


def raise_quota_error(_):
    raise AcclimateError("over the quota")


@pytest.mark.parametrize(
    ("respond", "expected_error"),
    [(lambda _: False, "broker is unreachable"), (lambda _: True, "no download URL"), (raise_quota_error, "quota")],
)
def test_failed_url_request_is_reported(device, hub, monkeypatch, respond, expected_error):
    monkeypatch.setattr(downloader_module, "URL_TIMEOUT_S", 0.01)
    hub.respond = respond
    publish_experts(device, hub, device.make_expert())
    assert expected_error in wait_until(lambda: hub.downloader.last_error)


def test_stop_interrupts_wait_for_url(device, hub, monkeypatch):
    monkeypatch.setattr(downloader_module, "URL_TIMEOUT_S", 60)
    hub.respond = lambda _: True
    publish_experts(device, hub, device.make_expert())
    wait_until(lambda: hub.requested_blobs)
    assert hub.downloader.downloading_hash == device.embedding_model_blob.sha256
    start_s = time.monotonic()
    hub.downloader.stop()
    assert time.monotonic() - start_s < 30 and hub.downloader.downloading_hash is None


def test_downloader_survives_unexpected_error_in_trial(device, hub, monkeypatch):
    monkeypatch.setattr(downloader_module, "INITIAL_RETRY_INTERVAL_S", 0.01)
    measure_trial_latencies = Mock(side_effect=MemoryError)
    monkeypatch.setattr(device.manager, "measure_trial_latencies", measure_trial_latencies)
    wait_until(lambda: measure_trial_latencies.called)
    publish_experts(device, hub, expert := device.make_expert())
    wait_until(lambda: expert.hash in device.manager.predictors, 10)
