"""Fixtures and pytest hooks that all tests share."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from acclimate.inference.embeddings import EmbeddingModel
from cloud_hub.labeling.jobs import build_embedding_model
from cloud_hub.settings import HubSettings
from cloud_hub.storage.object_store import create_object_store
from deploy.services.local_stack import assign_free_ports, run_local_servers
from tests.harness.processes import write_settings

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run the slow test files first, so that parallel workers finish at about the same time."""
    items.sort(key=lambda item: {"tests": 0, "deploy": 1}.get(item.path.parent.name, 2))


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real datasets. If it is missing, the test fails in CI and is skipped elsewhere."""
    directory = Path(os.environ.get("ACCLIMATE_DATA") or Path(__file__).parents[2] / "shared/data")
    if not directory.is_dir():
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip(f"the data directory {directory} does not exist; set ACCLIMATE_DATA")
    return directory


@pytest.fixture(scope="session")
def embedding_model_graph():
    return build_embedding_model()


@pytest.fixture(scope="session")
def embedding_model(embedding_model_graph):
    return EmbeddingModel(embedding_model_graph)


@pytest.fixture(scope="module")
def object_store(tmp_path_factory):
    """An object store on a real MinIO server."""
    with run_local_servers(tmp_path_factory.mktemp("servers"), assign_free_ports(HubSettings())) as servers:
        yield create_object_store(servers.settings, servers.authority)


@pytest.fixture(scope="module")
def state_directory(tmp_path_factory):
    """A state directory that has a space in its name, and settings that use free ports."""
    directory = tmp_path_factory.mktemp("hub state")
    write_settings(directory)
    return directory
