"""A low-priority subprocess for jobs that must not delay inference. It runs one function at a time."""

import importlib
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from acclimate.utils.rpc_process import RpcProcess

# This gets about 10% of a contended core. At the lowest priority, a job on a busy device would never finish.
NICENESS = 10
CALL_TIMEOUT_S = 1800


class WorkerProcess(RpcProcess):
    """Starts the subprocess immediately, so that it imports `preload_modules` (which can take seconds) in advance."""

    def __init__(self, *preload_modules: str) -> None:
        thread_limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        initializer = partial(_initialize_process, *preload_modules)
        super().__init__("worker process", initializer, timeout_s=CALL_TIMEOUT_S, env=os.environ | thread_limits)


def _initialize_process(*preload_modules: str) -> None:
    os.nice(NICENESS)
    with suppress(OSError):  # Make the Linux OOM killer select this process instead of the agent.
        Path("/proc/self/oom_score_adj").write_text("1000")
    for module_name in preload_modules:
        with suppress(ImportError):  # The call that needs the module reports the error.
            importlib.import_module(module_name)
