"""The child side of `RpcProcess`. Usage: rpc_server.py NAME SOCKET_FD, where NAME only labels the process in `ps`.

This script also runs in environments without this project or its dependencies, so it imports only the standard library.

Every message is a pickle. The parent sends the import paths, the initializer, and then one request at a time. The child
responds to a request with any number of PROGRESS messages, each of which the parent acknowledges, and then with one
RESULT or ERROR message.
"""

from __future__ import annotations

import importlib
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

PROGRESS = "progress"
RESULT = "result"
ERROR = "error"
PICKLE_PROTOCOL = 5  # Explicit, because the two sides can run different Python versions.


def encode_message(message: Any) -> bytes:
    return pickle.dumps(message, PICKLE_PROTOCOL)


class _RpcServer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._incoming_messages: SimpleQueue[bytes] = SimpleQueue()
        self._exchange_lock = threading.Lock()  # A function may report progress from several threads.

    def run(self) -> None:
        threading.Thread(target=self._read_messages, daemon=True).start()
        script_directory = str(Path(__file__).resolve().parent)
        default_paths = [path for path in sys.path if path != script_directory]
        sys.path[:] = dict.fromkeys(pickle.loads(self._incoming_messages.get()) + default_paths)
        if initializer := pickle.loads(self._incoming_messages.get()):
            initializer()
        request = self._incoming_messages.get()
        while True:
            request = self._exchange_messages(self._handle_request(request))

    def _read_messages(self) -> None:
        """Read continuously, so that the process exits as soon as its parent does, even during a call."""
        try:
            while True:
                self._incoming_messages.put(self._connection.recv_bytes())
        finally:
            os._exit(1)

    def _exchange_messages(self, message: bytes) -> bytes:
        """Send `message` and return the parent's next message."""
        with self._exchange_lock:
            try:
                self._connection.send_bytes(message)
            except ConnectionError:  # The parent has exited.
                os._exit(1)
            return self._incoming_messages.get()

    def _handle_request(self, request: bytes) -> bytes:
        try:
            function, arguments, reports_progress = pickle.loads(request)
            if isinstance(function, str):
                module_name, function_name = function.split(":")
                function = getattr(importlib.import_module(module_name), function_name)
            result = function(self._send_progress, *arguments) if reports_progress else function(*arguments)
            return encode_message((RESULT, result))
        except Exception as error:  # Send text, because the parent may be unable to import the exception's class.
            return encode_message((ERROR, (str(error) or repr(error), traceback.format_exc())))

    def _send_progress(self, progress: Any) -> Any:
        return pickle.loads(self._exchange_messages(encode_message((PROGRESS, progress))))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    socket_fd = int(sys.argv[2])
    os.set_inheritable(socket_fd, False)  # A grandchild that held the socket open would hide a crash from the parent.
    _RpcServer(Connection(socket_fd)).run()
