"""A worker on a Ray cluster. If its node fails, Ray restarts it on another node and its job is retried."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from acclimate.errors import AcclimateError
from cloud_hub.workers.base import Job, Reply, ShutdownError, Worker, WorkerFailureError, configure_process, execute_job
from schemas.base import to_single_line

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray

POLL_INTERVAL_S = 0.5


class _WorkerActor:
    """A long-lived process, so that large models stay loaded between jobs."""

    def __init__(self) -> None:
        self._progress = 0.0
        self._job_lock = threading.Lock()
        configure_process()

    def run(self, job: Job) -> Reply:
        with self._job_lock:  # The previous job may still be running if the hub lost its connection to it.
            self._progress = 0.0
            return execute_job(job, lambda fraction: setattr(self, "_progress", fraction))

    def get_progress(self) -> float:
        return self._progress


class RayWorker(Worker):
    """Relies on `Worker.run` to retry, because Ray exhausts its own retries before it detects a failed node."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # Reserve half of the smallest node, so that both workers fit on any single remaining node.
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        cpu_count = min((resources["CPU"] for resources in node_resources), default=2) // 2 or 0.5
        gpu_count = 0.5 if any(resources.get("GPU") for resources in node_resources) else 0
        make_actor_class = ray.remote(num_cpus=cpu_count, num_gpus=gpu_count, max_restarts=-1, max_concurrency=2)
        self._actor = make_actor_class(_WorkerActor).remote()
        self._get_progress = self._actor.get_progress.options(max_task_retries=-1)

    def _attempt_job(self, job: Job) -> Reply:
        try:
            self._wait_for_result(self._get_progress.remote())  # This returns once the actor has started.
            return self._wait_for_result(self._actor.run.remote(job))
        except ray.exceptions.RayError as error:
            raise WorkerFailureError(f"failed on Ray: {to_single_line(str(error)[-200:])}") from None

    def _kill_process(self) -> None:
        ray.kill(self._actor, no_restart=False)

    def _wait_for_result(self, result_ref: Any) -> Any:
        """Return the value of `result_ref`, and update `progress` while it is pending."""
        progress_ref = None
        while not ray.wait([result_ref], timeout=POLL_INTERVAL_S)[0]:
            if self._is_closed:
                raise ShutdownError
            if progress_ref and ray.wait([progress_ref], timeout=0)[0]:
                self._set_progress(ray.get(progress_ref))
                progress_ref = None
            progress_ref = progress_ref or self._get_progress.remote()
        return ray.get(result_ref)


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to the Ray cluster at `address`. Exiting the context terminates the workers."""
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise AcclimateError(f"cannot connect to the Ray cluster at {address}: {to_single_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()
