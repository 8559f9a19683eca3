"""A worker in a subprocess, where a crash or an oversized model cannot stop the hub."""

import sys
import threading
from collections.abc import Callable
from functools import cache

from acclimate.utils.rpc_process import ProcessExitError, RemoteCallError, RpcProcess
from cloud_hub.workers.base import Job, Reply, ShutdownError, Worker, WorkerFailureError, configure_process, execute_job
from schemas.base import to_single_line


def create_local_workers(*names: str) -> list[Worker]:
    """Return one worker for each name. The workers share this machine's cores."""
    busy_workers = set[Worker]()
    return [LocalWorker(name, busy_workers) for name in names]


class LocalWorker(Worker):
    def __init__(self, name: str, busy_workers: set[Worker]) -> None:
        super().__init__(name)
        self._busy_workers = busy_workers
        self._child: RpcProcess | None = None
        self._child_lock = threading.Lock()

    def close(self) -> None:
        super().close()
        self._kill_process()

    def _attempt_job(self, job: Job) -> Reply:
        child = self._ensure_process()
        self._busy_workers.add(self)
        try:
            busy_count = len(self._busy_workers)
            return child.call_function(_execute_local_job, job, busy_count, on_progress=self._handle_progress)
        except ProcessExitError:
            raise WorkerFailureError(f"died with exit code {child.process.returncode}") from None
        except RemoteCallError as error:  # The job's module failed to import, or its result cannot be pickled.
            self._kill_process()
            raise WorkerFailureError(f"failed: {to_single_line(error)}") from None
        finally:
            self._busy_workers.remove(self)

    def _handle_progress(self, fraction: float) -> int:
        """Record `fraction`, and return the current number of busy workers to the child."""
        self._set_progress(fraction)
        return len(self._busy_workers)

    def _ensure_process(self) -> RpcProcess:
        with self._child_lock:
            if self._is_closed:
                raise ShutdownError
            if not self._child or self._child.process.poll() is not None:
                self._child = RpcProcess(f"{self._name} worker", configure_process)
            return self._child

    def _kill_process(self) -> None:
        with self._child_lock:
            if self._child:
                self._child.close()


def _execute_local_job(send_progress: Callable[[float], int], job: Job, busy_count: int) -> Reply:
    _share_cores(busy_count)
    return execute_job(job, lambda fraction: _share_cores(send_progress(float(fraction))))


def _share_cores(busy_count: int) -> None:
    """Divide the cores among `busy_count` workers, because oversubscription makes all of them much slower."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(max(1, _get_initial_thread_count() // busy_count))


@cache
def _get_initial_thread_count() -> int:
    return sys.modules["torch"].get_num_threads()
