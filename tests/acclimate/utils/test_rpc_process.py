"""Tests of `RpcProcess` with real child processes, which import this module to run its functions."""

import os
import signal
import subprocess
import sys
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest

from acclimate import AcclimateError
from acclimate.utils.rpc_process import ProcessExitError, RemoteCallError, RpcProcess


@pytest.fixture
def child():
    with closing(RpcProcess("test process")) as rpc_process:
        yield rpc_process


def send_values(send_progress, values):
    with ThreadPoolExecutor(4) as executor:
        return list(executor.map(send_progress, values))


def report_and_block(send_progress):
    send_progress(os.getpid())
    time.sleep(600)


def report_forever(send_progress):
    while True:
        send_progress(0)


def test_calls_return_results_from_one_child(child):
    assert child.call_function(os.getpid) == child.call_function("os:getpid") == child.process.pid
    assert child.call_function(bytes.upper, b"a" * 2**23) == b"A" * 2**23


def test_concurrent_calls_receive_their_own_results(child):
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(partial(child.call_function, str), range(100))) == list(map(str, range(100)))


@pytest.mark.parametrize(
    ("function", "arguments", "expected_message"),
    [
        (int, ["x"], "^invalid literal"),
        (next, [iter(())], r"^StopIteration\(\)$"),
        ("missing_module:run", [], "No module named 'missing_module'"),
        ("threading:Lock", [], "cannot pickle"),
        (input, [], "EOF"),
    ],
)
def test_child_survives_failed_call(child, function, arguments, expected_message):
    with pytest.raises(RemoteCallError, match=expected_message) as error_info:
        child.call_function(function, *arguments)
    assert error_info.value.traceback_text.startswith("Traceback")
    assert child.call_function(abs, -1) == 1


@pytest.mark.parametrize(
    ("function", "argument", "exit_code"), [(os._exit, 3, 3), (sys.exit, 4, 4), (signal.raise_signal, 9, -9)]
)
def test_crash_reports_exit_code_on_this_and_later_calls(child, function, argument, exit_code):
    for _ in range(2):
        with pytest.raises(ProcessExitError, match=f"^the test process exited with code {exit_code}$"):
            child.call_function(function, argument)


def test_first_call_reports_crash_in_initializer():
    with (
        closing(RpcProcess("test process", partial(os._exit, 5))) as child,
        pytest.raises(ProcessExitError, match="code 5"),
    ):
        child.call_function(int)


def test_progress_callback_returns_its_result_to_each_child_thread(child):
    replies = child.call_function(send_values, range(100), on_progress=lambda value: -value)
    assert replies == [-value for value in range(100)]


def test_failing_progress_callback_kills_child(child):
    with pytest.raises(ZeroDivisionError):
        child.call_function(report_forever, on_progress=lambda value: 1 / value)
    assert child.process.poll() == -signal.SIGKILL


@pytest.mark.parametrize(
    ("initializer", "call"),
    [(None, [report_and_block]), (None, [report_forever]), (partial(time.sleep, 600), [max, bytes(2**23)])],
    ids=["blocked call", "continuous progress", "large request to blocked initializer"],
)
def test_timeout_kills_child(initializer, call):
    with closing(RpcProcess("test process", initializer, timeout_s=1)) as child:
        with pytest.raises(AcclimateError, match=r"^the test process timed out after 1 s$"):
            child.call_function(*call, on_progress=str)
        assert child.process.poll() == -signal.SIGKILL


def test_close_from_another_thread_interrupts_call(child):
    started_event = threading.Event()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(child.call_function, report_and_block, on_progress=lambda _: started_event.set())
        has_started = started_event.wait(60)
        child.close()
    assert has_started and isinstance(future.exception(), ProcessExitError)


def test_child_ignores_interrupt_signal(child):
    child.call_function(signal.raise_signal, signal.SIGINT)
    assert child.call_function(abs, -1) == 1


def test_busy_child_exits_when_parent_script_without_main_guard_is_killed(tmp_path):
    script_path = tmp_path / "parent.py"
    script_path.write_text(
        "from acclimate.utils.rpc_process import RpcProcess\n"
        "print('started')\n"
        f"RpcProcess('test process').call_function('{__name__}:report_and_block', on_progress=print)\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-u", script_path]
    output_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **output_options) as parent:
        try:
            assert parent.stdout.readline() == "started\n"
            assert psutil.Process(int(parent.stdout.readline())).ppid() == parent.pid
        finally:
            parent.kill()
        assert parent.communicate(timeout=30)[0] == ""  # The pipe closes only when the child has exited too.


def test_child_inherits_import_paths(tmp_path, monkeypatch):
    (tmp_path / "user_plugin.py").write_text("def get_name(): return __name__")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(RpcProcess("test process")) as child:
        assert child.call_function("user_plugin:get_name") == "user_plugin"
        assert child.call_function("importlib.util:find_spec", "rpc_process") is None


def test_child_runs_in_environment_with_only_standard_library(tmp_path, monkeypatch):
    venv.create(tmp_path / "environment", symlinks=True)
    (tmp_path / "vendor_tool.py").write_text("import sys\ndef get_prefix(): return sys.prefix")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    python = tmp_path / "environment/bin/python"
    with closing(RpcProcess("test process", python=python, import_paths=[tmp_path])) as child:
        assert Path(child.call_function("vendor_tool:get_prefix")).samefile(tmp_path / "environment")
        for module_name in "acclimate", "numpy":
            assert child.call_function("importlib.util:find_spec", module_name) is None
