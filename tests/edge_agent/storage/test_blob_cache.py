"""Tests of the blob cache against a real object store."""

import ssl
import threading

import pytest

from acclimate import AcclimateError
from acclimate.utils.filesystem import describe_blob
from cloud_hub.storage.object_store import MODELS
from edge_agent.storage.blob_cache import BlobCache

CONTENT = bytes(range(256)) * 4000


@pytest.fixture
def blob_cache(object_store, tmp_path):
    return BlobCache(tmp_path, ssl.create_default_context(cadata=object_store.trusted_cas))


def test_interrupted_download_resumes(object_store, blob_cache):
    blob = object_store.put_object(MODELS, CONTENT)
    stop_event = threading.Event()
    stop_event.set()
    with pytest.raises(AcclimateError, match="stopping"):
        blob_cache.download_blob(blob, object_store.presign_url(blob.sha256), stop_event)
    assert 0 < blob_cache.traffic_bytes < blob.size and blob_cache.read_blob(blob) is None
    downloaded_content = blob_cache.download_blob(blob, object_store.presign_url(blob.sha256), threading.Event())
    assert downloaded_content == blob_cache.read_blob(blob) == CONTENT
    assert blob_cache.traffic_bytes == blob.size


def test_content_with_wrong_hash_is_not_stored(object_store, blob_cache, tmp_path):
    other_blob = object_store.put_object(MODELS, CONTENT[::-1])
    with pytest.raises(AcclimateError, match="does not match"):
        blob_cache.download_blob(describe_blob(CONTENT), object_store.presign_url(other_blob.sha256), threading.Event())
    assert not blob_cache.write_blob(describe_blob(CONTENT), CONTENT[1:])
    assert not list(tmp_path.iterdir())


def test_read_blob_returns_none_for_corrupt_file(blob_cache, tmp_path):
    blob = describe_blob(CONTENT)
    assert blob_cache.write_blob(blob, CONTENT)
    (tmp_path / blob.sha256).write_bytes(CONTENT[:-1] + b"!")
    assert blob_cache.read_blob(blob) is None
