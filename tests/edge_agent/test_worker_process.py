"""Tests of the device's low-priority worker process."""

import os
import time
from contextlib import closing
from pathlib import Path

import pytest

from acclimate import AcclimateError
from edge_agent import worker_process
from edge_agent.worker_process import WorkerProcess


def test_call_timeout_is_reported_as_timeout(monkeypatch):
    monkeypatch.setattr(worker_process, "CALL_TIMEOUT_S", 0.2)
    with closing(WorkerProcess()) as worker:
        with pytest.raises(AcclimateError, match=r"^the worker process timed out after 0\.2 s$"):
            worker.call_function(time.sleep, 600)
        assert worker.process.poll() is not None


def test_worker_has_low_priority_and_one_compute_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    with closing(WorkerProcess("missing_module")) as worker:
        assert worker.call_function(os.nice, 0) == min(19, os.nice(0) + worker_process.NICENESS)
        assert worker.call_function(Path.read_text, Path("/proc/self/oom_score_adj")) == "1000\n"
        assert worker.call_function(os.getenv, "OMP_NUM_THREADS") == "1"
        assert worker.call_function(os.getsid, 0) == os.getsid(0)
