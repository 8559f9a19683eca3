"""Tests for the hub's background loops."""

import threading
from types import SimpleNamespace

from acclimate import AcclimateError
from cloud_hub.loops import Loop, run_loops
from cloud_hub.workers.base import ShutdownError
from tests.harness.support import wait_until


def test_retry_delay_doubles_and_resets_after_success(caplog):
    error = AcclimateError("no store")
    outcomes = iter([error, error, None, error, ShutdownError()])
    delays_s = []

    def step():
        if outcome := next(outcomes):
            raise outcome
        return True

    Loop("test", step, warm_up=step).run(SimpleNamespace(is_set=lambda: False, wait=delays_s.append))
    assert delays_s == [0.5, 1, 0.5]
    assert caplog.messages == ["test failed: no store"] * 3


def test_idle_loop_resumes_on_wake_event_and_exit_interrupts_blocked_step():
    calls = []
    interrupted = threading.Event()
    idle_loop = Loop("idle", lambda: calls.append("step"), interval_s=3600)
    with run_loops([idle_loop, Loop("blocked", interrupted.wait)], [interrupted.set]):
        wait_until(lambda: calls)
        idle_loop.wake_event.set()
        wait_until(lambda: len(calls) == 2)
    assert len(calls) == 2
