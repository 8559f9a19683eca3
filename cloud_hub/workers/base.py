"""The `Worker` base class, and the functions that run in every worker's process."""

import ctypes
import logging
import os
import sys
import textwrap
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

from acclimate.errors import AcclimateError, StoreUnavailableError
from acclimate.utils.tqdm_lock import use_thread_lock_in_tqdm

JobParams = ParamSpec("JobParams")
ResultT = TypeVar("ResultT")
MAX_ATTEMPTS = 3  # This applies to a job whose process dies.
MAX_ERROR_LENGTH = 500
# After this reply status the process is replaced, because a full disk can leave a library partly imported.
UNEXPECTED_ERROR = "unexpected_error"
Job = Callable[[], Any]
CancelCondition = Callable[[float], bool]  # It receives the completed fraction of the running job.
Reply = tuple[str, Any]  # (status, payload)
_on_progress: Callable[[float], None] | None = None


class ShutdownError(Exception):
    """The hub is shutting down."""


class JobCanceledError(Exception):
    """The job's cancel condition became true, and its process was killed."""


class WorkerFailureError(Exception):
    """A job produced no reply, and can be retried. The message completes the sentence "the NAME worker ..."."""


class Worker(ABC):
    """Runs one job at a time in another process."""

    def __init__(self, name: str) -> None:
        self.progress = 0.0  # The completed fraction of the running job.
        self._name = name
        self._job_lock = threading.Lock()
        self._is_closed = False
        self._should_cancel: CancelCondition | None = None

    def run(self, function: Callable[JobParams, ResultT], *args: JobParams.args, **kwargs: JobParams.kwargs) -> ResultT:
        """Return `function(*args, **kwargs)`. If the process dies, retry, up to MAX_ATTEMPTS attempts in total."""
        return self.run_cancelable(partial(function, *args, **kwargs), None)

    def run_cancelable(self, job: Callable[[], ResultT], should_cancel: CancelCondition | None) -> ResultT:
        """Run `job` as `run` does. Raise JobCanceledError as soon as `should_cancel` is true for its progress."""
        with self._job_lock:
            self._should_cancel = should_cancel
            for _ in range(MAX_ATTEMPTS):
                try:
                    reply = self._attempt_job(job)
                except WorkerFailureError as error:
                    failure = str(error)
                    continue
                finally:
                    self.progress = 0.0
                if reply[0] == UNEXPECTED_ERROR:
                    self._kill_process()
                return unwrap_reply(reply)
        raise AcclimateError(f"the {self._name} worker {failure} (attempt {MAX_ATTEMPTS} of {MAX_ATTEMPTS})")

    def close(self) -> None:
        """Interrupt the running job, whose `run` call raises ShutdownError. Any thread may call this."""
        self._is_closed = True

    def _set_progress(self, fraction: float) -> None:
        self.progress = fraction
        if self._should_cancel and self._should_cancel(fraction):
            self._kill_process()
            raise JobCanceledError

    @abstractmethod
    def _attempt_job(self, job: Job) -> Reply:
        """Call `execute_job` in the worker's process and return its reply, or raise WorkerFailureError."""

    @abstractmethod
    def _kill_process(self) -> None:
        """Kill the worker's process, so that the next job runs in a new one."""


def report_progress(fraction: float) -> None:
    """Report the completed `fraction` of the current job. Call this from inside the job."""
    if _on_progress:
        _on_progress(fraction)


def execute_job(job: Job, on_progress: Callable[[float], None]) -> Reply:
    """Call `job` in the worker process. An exception is returned as a status and a message string."""
    global _on_progress
    _on_progress = on_progress
    try:
        return "result", job()
    except StoreUnavailableError as error:
        status, message = "store_unavailable", str(error)
    except AcclimateError as error:
        status, message = "error", str(error)
    except Exception as error:
        status, message = UNEXPECTED_ERROR, f"{type(error).__name__}: {error}"
    return status, textwrap.shorten(message, MAX_ERROR_LENGTH)


def unwrap_reply(reply: Reply) -> Any:
    """Return the result in `reply`, or raise its error."""
    status, payload = reply
    if status != "result":
        raise (StoreUnavailableError if status == "store_unavailable" else AcclimateError)(payload)
    return payload


def configure_process() -> None:
    """Configure this process for long-running torch jobs."""
    # The hub and the servers need the cores too, so limit how long an idle OpenMP thread spins.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    use_thread_lock_in_tqdm()
    logging.getLogger("timm").setLevel(logging.ERROR)
    # By default glibc returns large blocks to the kernel, and each training step would page-fault them in again.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold_option = -1  # M_TRIM_THRESHOLD
        mmap_threshold_option = -3  # M_MMAP_THRESHOLD
        mallopt(trim_threshold_option, 2**30)
        mallopt(mmap_threshold_option, 2**25)
