"""Tests on a real Ray cluster with two worker nodes and a head node that runs no jobs."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

from acclimate import AcclimateError
from acclimate.utils import filesystem
from cloud_hub.workers.base import JobCanceledError, report_progress
from tests.deploy.test_day_night_day import run_day_night_scenario
from tests.harness.external_servers import run_external_servers
from tests.harness.support import wait_until


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    """Without this home directory and environment, the head node queries cloud metadata addresses for its provider."""
    home_directory = tmp_path_factory.mktemp("home")
    (home_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache_home = filesystem.get_cache_directory().parent
    environment = {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": cache_home, "HOME": home_directory}
    environment |= {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
    environment |= {"RAY_health_check_period_ms": 1000, "RAY_health_check_initial_delay_ms": 0}
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        from ray.cluster_utils import Cluster

        memory_limit = {"object_store_memory": 2**28}
        head_node_args = {"num_cpus": 0, "include_dashboard": False, **memory_limit}
        cluster = Cluster(initialize_head=True, head_node_args=head_node_args)
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=2, **memory_limit)
            yield cluster
        finally:
            cluster.shutdown()


@pytest.mark.skipif(not os.environ.get("ACCLIMATE_LONG_TESTS"), reason="set ACCLIMATE_LONG_TESTS; it takes minutes")
def test_day_night_scenario_on_ray_with_external_broker_and_garage(
    ray_cluster, state_directory, tmp_path, monkeypatch, caplog
):
    run_day_night_scenario(
        state_directory, tmp_path, monkeypatch, caplog, run_external_servers, "--ray", ray_cluster.address
    )


def log_node_id(log_path, job_name, release_path=None):
    """Append `job_name` and the Ray node's ID to `log_path`, then block until `release_path`, if any, exists."""
    import ray

    with log_path.open("a") as log_file:
        print(job_name, ray.get_runtime_context().get_node_id(), file=log_file)
    report_progress(0.5)
    while release_path and not release_path.exists():
        time.sleep(0.02)
    return job_name


def test_ray_worker_retries_job_after_node_failure_and_preserves_order(ray_cluster, tmp_path):
    from ray import cloudpickle

    from cloud_hub.workers import ray_worker

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    log_path = tmp_path / "log"
    release_path = tmp_path / "release"
    with ray_worker.connect_to_cluster(ray_cluster.address), ThreadPoolExecutor() as executor:
        worker = ray_worker.RayWorker("training")
        futures = [executor.submit(worker.run, log_node_id, log_path, "first", release_path)]
        wait_until(lambda: worker.progress == 0.5, 60)
        futures.append(executor.submit(worker.run, log_node_id, log_path, "second"))
        failed_node_id = log_path.read_text().split()[1]
        failed_node = next(node for node in ray_cluster.worker_nodes if node.node_id == failed_node_id)
        ray_cluster.remove_node(failed_node, allow_graceful=False)
        wait_until(lambda: len(log_path.read_text().splitlines()) > 1 or futures[0].done(), 120)
        release_path.touch()
        assert [future.result(60) for future in futures] == ["first", "second"]
        log_entries = [line.split() for line in log_path.read_text().splitlines()]
        executions = [(job_name, node_id == failed_node_id) for job_name, node_id in log_entries]
        assert executions == [("first", True), ("first", False), ("second", False)]

        with pytest.raises(AcclimateError, match="the training worker failed on Ray"):
            worker.run(os._exit, 3)
        with pytest.raises(AcclimateError, match="ValueError: invalid literal"):
            worker.run(int, "x")
        with pytest.raises(JobCanceledError):
            worker.run_cancelable(partial(log_node_id, log_path, "third", tmp_path / "missing"), (0.5).__eq__)
        assert worker.run(Path.exists, release_path)
