"""A TCP relay on loopback that can throttle, stall or close its connections."""

import math
import select
import socket
import socketserver
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cloud_hub.settings import LOOPBACK


@dataclass
class RelayControl:
    """The mutable state of a relay. `bytes_per_s` limits the traffic from the server to the client.

    `is_disconnected` closes all connections. `is_stalled` keeps them open but forwards no data.
    """

    port: int = 0
    bytes_per_s: float = math.inf
    is_disconnected: bool = False
    is_stalled: bool = False


@contextmanager
def run_relay(
    server_port: int, control: RelayControl, tls_context: ssl.SSLContext | None = None
) -> Iterator[RelayControl]:
    """Forward `control.port` to `server_port`. If `tls_context` is set, the relay terminates the clients' TLS."""

    def handle_connection(client: socket.socket, *_: object) -> None:
        with suppress(OSError), socket.create_connection((LOOPBACK, server_port)) as server:
            for connection in client, server:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with tls_context.wrap_socket(client, server_side=True) if tls_context else client as client_stream:
                _forward_traffic(client_stream, server, control)

    with socketserver.ThreadingTCPServer((LOOPBACK, control.port), handle_connection) as listener:
        listener.daemon_threads = True
        control.port = listener.server_address[1]
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield control
        finally:
            control.is_disconnected = True
            listener.shutdown()


def _forward_traffic(client: socket.socket, server: socket.socket, control: RelayControl) -> None:
    next_send_s = 0.0
    while not control.is_disconnected:
        for source in select.select([] if control.is_stalled else [client, server], [], [], 0.1)[0]:
            if not (chunk := source.recv(16_384)):
                return
            if source is server:
                next_send_s = max(next_send_s, time.monotonic() - 0.005) + len(chunk) / control.bytes_per_s
                time.sleep(max(0, next_send_s - time.monotonic()))
            (client if source is server else server).sendall(chunk)
