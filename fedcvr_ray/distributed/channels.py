"""A Unix socket from a driver to an actor on its node, in a private folder.

A call through Ray takes about a millisecond of CPU, which is more than most sites' training. Ray
still starts, places and watches the actor, brings it its rows, and carries calls between nodes.
"""

import os
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

BUFFER_BYTES = 2**21


def serve_on_socket(answer: Callable[[bytes], bytes]) -> str | None:
    """Answers one caller from a thread. Returns the socket's path, or None if it has none."""
    # The private Ray's folder is removed even if the command is killed before the caller connects.
    folder = Path(tempfile.mkdtemp(prefix="fedcvr-", dir=os.environ.get("RAY_TMPDIR")))
    try:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(folder / "socket"))
        listener.listen()
    except (OSError, AttributeError):  # The path is too long, or the system has no such sockets.
        folder.rmdir()
        return None

    def serve() -> None:
        with listener:
            connection = _connection(listener.accept()[0])
        with connection, suppress(EOFError, ConnectionError):
            while True:
                connection.send_bytes(answer(connection.recv_bytes()))

    threading.Thread(target=serve, daemon=True).start()
    return str(folder / "socket")


def _connection(end: socket.socket) -> Connection:
    with suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
    return Connection(end.detach())


@dataclass(eq=False)
class SocketReply:
    channel: "SocketChannel"
    message: bytes = b""
    """Empty until the reply has been received."""

    def wait(self) -> bytes:
        if not self.message:
            self.channel.receive()
        return self.message


class SocketChannel:
    """The caller's end. One call is under way at a time, so neither end can block the other."""

    def __init__(self, address: str) -> None:
        end = socket.socket(socket.AF_UNIX)
        end.connect(address)
        self.connection = _connection(end)
        self.pending: SocketReply | None = None
        Path(address).unlink()
        Path(address).parent.rmdir()

    def send(self, message: bytes) -> SocketReply:
        self.receive()
        self.connection.send_bytes(message)
        self.pending = SocketReply(self)
        return self.pending

    def receive(self) -> None:
        if self.pending:
            self.pending.message, self.pending = self.connection.recv_bytes(), None
