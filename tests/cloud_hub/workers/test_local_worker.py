"""Process reuse, retries, progress, core sharing and shutdown in `LocalWorker`."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from acclimate import AcclimateError
from acclimate.errors import StoreUnavailableError
from cloud_hub.workers.base import JobCanceledError, ShutdownError, report_progress, unwrap_reply
from cloud_hub.workers.local_worker import create_local_workers


@pytest.fixture
def executor():
    with ThreadPoolExecutor() as thread_pool:
        yield thread_pool


@pytest.fixture
def workers(executor):
    """Two workers, which are closed before `executor` waits for its threads."""
    local_workers = create_local_workers("first", "second")
    yield local_workers
    for worker in local_workers:
        worker.close()


def crash_until_attempt(log_path, successful_attempt):
    with log_path.open("a") as log_file:
        log_file.write("x")
    if len(log_path.read_text()) < successful_attempt:
        os._exit(3)
    return "finished"


def install_fake_torch(thread_count):
    torch = sys.modules["torch"] = SimpleNamespace(thread_count=thread_count)
    torch.get_num_threads = lambda: torch.thread_count
    torch.set_num_threads = lambda count: setattr(torch, "thread_count", count)


def get_thread_count():
    return sys.modules["torch"].thread_count


def report_thread_count_forever():
    while True:
        report_progress(get_thread_count() / 8)
        time.sleep(0.01)


def test_worker_process_survives_expected_error_and_is_replaced_after_unexpected_error_or_crash():
    (worker,) = create_local_workers("test")
    first_pid = worker.run(os.getpid)
    with pytest.raises(AcclimateError, match="invalid input"):
        worker.run(unwrap_reply, ("error", "invalid input"))
    assert worker.run(os.getpid) == first_pid != os.getpid()
    with pytest.raises(AcclimateError, match="ValueError: invalid literal"):
        worker.run(int, "x")
    assert (second_pid := worker.run(os.getpid)) != first_pid
    with pytest.raises(AcclimateError, match="died with exit code 3"):
        worker.run(os._exit, 3)
    assert worker.run(os.getpid) != second_pid
    worker.close()
    with pytest.raises(ShutdownError):
        worker.run(os.getpid)


def test_job_is_attempted_three_times(workers, tmp_path):
    assert workers[0].run(crash_until_attempt, tmp_path / "recovers", successful_attempt=3) == "finished"
    with pytest.raises(AcclimateError, match=r"^the first worker died with exit code 3 \(attempt 3 of 3\)$"):
        workers[0].run(crash_until_attempt, tmp_path / "fails", successful_attempt=4)
    assert (tmp_path / "fails").read_text() == "xxx"


def report_half_and_block():
    report_progress(0.25)
    report_progress(0.5)
    threading.Event().wait()


def test_canceled_job_is_killed_without_retry_and_next_job_runs(workers):
    worker = workers[0]
    first_pid = worker.run(os.getpid)
    fractions = []
    with pytest.raises(JobCanceledError):
        worker.run_cancelable(report_half_and_block, lambda fraction: fractions.append(fraction) or fraction == 0.5)
    assert fractions == [0.25, 0.5] and worker.progress == 0
    assert worker.run(report_progress, 0.5) is None and worker.run(os.getpid) != first_pid


def test_job_errors_keep_their_type_and_are_one_bounded_line(workers):
    with pytest.raises(StoreUnavailableError, match=r"^connection refused$"):
        workers[0].run(unwrap_reply, ("store_unavailable", "connection\n  refused"))
    with pytest.raises(AcclimateError) as error_info:
        workers[0].run(unwrap_reply, ("error", "word\n" * 1000))
    assert 400 < len(str(error_info.value)) <= 500
    with pytest.raises(AcclimateError, match="the first worker failed: cannot pickle"):
        workers[0].run(threading.Event)


def test_busy_workers_share_cores_and_close_interrupts_job(workers, executor):
    from tests.harness.support import wait_until  # Each worker process imports this module, and the harness is slow.

    first_worker, second_worker = workers
    for worker in workers:
        worker.run(install_fake_torch, 8)
    first_future = executor.submit(first_worker.run, report_thread_count_forever)
    wait_until(lambda: first_worker.progress == 1)
    assert second_worker.run(get_thread_count) == 4
    second_future = executor.submit(second_worker.run, report_thread_count_forever)
    wait_until(lambda: first_worker.progress == second_worker.progress == 0.5)
    second_worker.close()
    assert isinstance(second_future.exception(30), ShutdownError) and second_worker.progress == 0
    wait_until(lambda: first_worker.progress == 1)
    assert not first_future.done()
