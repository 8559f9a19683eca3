"""A child process that runs one function call at a time for its parent.

The standard library's executors do not fit: they cannot kill a running call on Python 3.10, they import the parent's
main script again, and they cannot use a different interpreter for one child.
"""

import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeVar

from acclimate.errors import AcclimateError
from acclimate.utils import rpc_server

EXIT_TIMEOUT_S = 5
ResultT = TypeVar("ResultT")


class RemoteCallError(AcclimateError):
    """The function raised an exception, or the child could not load it or pickle its result. The child still runs."""

    def __init__(self, message: str, traceback_text: str) -> None:
        super().__init__(message)
        self.traceback_text = traceback_text


class ProcessExitError(AcclimateError):
    """The child crashed or was killed before it responded."""


class RpcProcess:
    """Starts the child immediately. The child ignores Ctrl-C, and exits when its parent does.

    Args:
        name: The process's name in error messages and on its command line.
        initializer: A function that the child runs before the first call. The constructor does not wait for it.
        timeout_s: The time limit of each call, after which the child is killed.
        python: The interpreter of another environment, which is run in isolated mode. By default, this interpreter.
        import_paths: The directories that the child searches first for modules. By default, this process's `sys.path`.
        popen_options: Further arguments for `subprocess.Popen`.
    """

    def __init__(
        self,
        name: str,
        initializer: Callable[[], None] | None = None,
        *,
        timeout_s: float | None = None,
        python: Path | None = None,
        import_paths: Sequence[Path] | None = None,
        **popen_options: Any,
    ) -> None:
        self._name = name
        self._timeout_s = timeout_s
        self._call_lock = threading.Lock()
        # The garbage collector closes the connection, because `close` can run while another thread reads from it.
        self._connection, child_connection = Pipe()
        interpreter = [str(python), "-I"] if python else [sys.executable]
        with child_connection:
            socket_fd = child_connection.fileno()
            command = [*interpreter, rpc_server.__file__, name, str(socket_fd)]
            # Stay in the parent's session: Linux divides CPU time among sessions first, and only then by niceness.
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[socket_fd], **popen_options)
        with suppress(ConnectionError):  # The first call reports that the child has exited.
            self._send_message([str(path) for path in (sys.path if import_paths is None else import_paths)])
            self._send_message(initializer)

    def call_function(
        self,
        function: Callable[..., ResultT] | str,
        *arguments: Any,
        on_progress: Callable[[Any], Any] | None = None,
    ) -> ResultT:
        """Return `function(*arguments)`, computed in the child.

        Args:
            function: An importable function, or its name as "module:function".
            arguments: Values that the child's environment can unpickle.
            on_progress: If set, `function` receives an additional first argument: a function that calls `on_progress`
                in this process and returns its result.

        Raises:
            RemoteCallError: The call failed in the child.
            ProcessExitError: The child has exited.
            AcclimateError: The call timed out.
        """
        with self._call_lock:
            deadline_s = None if self._timeout_s is None else time.monotonic() + self._timeout_s
            try:
                self._send_message((function, arguments, on_progress is not None))
                message_type, payload = self._receive_message(deadline_s)
                while on_progress and message_type == rpc_server.PROGRESS:
                    self._send_message(on_progress(payload))
                    message_type, payload = self._receive_message(deadline_s)
            except (EOFError, OSError):
                # The socket closes during interpreter shutdown, so killing at once could replace the exit code.
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(EXIT_TIMEOUT_S)
                self.close()
                raise ProcessExitError(f"the {self._name} exited with code {self.process.returncode}") from None
            except BaseException:  # The next call would otherwise receive the response to this one.
                self.close()
                raise
        if message_type == rpc_server.ERROR:
            raise RemoteCallError(*payload)
        return payload

    def close(self) -> None:
        """Kill the child. This is safe to call from any thread, and makes a call in progress raise ProcessExitError."""
        self.process.kill()
        self.process.wait()

    def _send_message(self, message: Any) -> None:
        self._connection.send_bytes(rpc_server.encode_message(message))

    def _receive_message(self, deadline_s: float | None) -> tuple[str, Any]:
        if deadline_s is not None:
            remaining_s = deadline_s - time.monotonic()
            if remaining_s <= 0 or not self._connection.poll(remaining_s):
                raise AcclimateError(f"the {self._name} timed out after {self._timeout_s} s")
        return pickle.loads(self._connection.recv_bytes())
