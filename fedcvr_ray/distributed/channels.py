"""A Unix socket from a driver to an actor on its node, in a private folder.

A call through Ray takes about a millisecond of CPU, which is more than most sites' training. Ray
still starts, places and watches the actor, brings it its rows, and carries calls between nodes.
"""

import os
import pickle
import socket
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

BUFFER_BYTES = 2**21
LARGE_BYTES = 2**16


class Message(NamedTuple):
    """A value as a pickle. Ray passes bytes as they are, and is slow with many small arrays."""

    pickled: bytes
    arrays: Sequence[Any] = ()
    """The memory of large arrays that were left out, and which a socket carries without a copy."""

    @classmethod
    def whole(cls, value: Any) -> "Message":
        return cls(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    @classmethod
    def for_socket(cls, value: Any) -> "Message":
        arrays = []

        def stays_inside(array: pickle.PickleBuffer) -> bool:
            if large := array.raw().nbytes >= LARGE_BYTES:
                arrays.append(array)
            return not large

        pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside)
        return cls(pickled, arrays)

    def value(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.arrays)


class Connection:
    """One end of a socket. Only one message may be on its way, since reading is buffered."""

    def __init__(self, end: socket.socket) -> None:
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
        self._stream, self.fileno = end.makefile("rwb"), end.fileno
        end.close()  # The stream keeps it open for as long as it lives.

    def send(self, message: Message) -> None:
        pickle.dump(tuple(message), self._stream, pickle.HIGHEST_PROTOCOL)
        self._stream.flush()

    def receive(self) -> Message:
        try:
            return Message(*pickle.load(self._stream))
        except pickle.UnpicklingError as error:
            raise EOFError("The other end went away in the middle of a message.") from error


def serve_on_socket(answer: Callable[[Message], Message]) -> str | None:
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
            connection = Connection(listener.accept()[0])
        with suppress(EOFError, ConnectionError):
            while True:
                connection.send(answer(connection.receive()))

    threading.Thread(target=serve, daemon=True).start()
    return str(folder / "socket")


@dataclass(eq=False)
class SocketReply:
    channel: "SocketChannel"
    message: Message | None = None
    """None until the reply has been received."""

    def wait(self) -> Message:
        if self.message is None:
            self.channel.receive()
        assert self.message is not None
        return self.message


class SocketChannel:
    """The caller's end. One call is under way at a time, so neither end can block the other."""

    def __init__(self, address: str) -> None:
        end = socket.socket(socket.AF_UNIX)
        end.connect(address)
        self.connection = Connection(end)
        self.pending: SocketReply | None = None
        Path(address).unlink()
        Path(address).parent.rmdir()

    def send(self, message: Message) -> SocketReply:
        self.receive()
        self.connection.send(message)
        self.pending = SocketReply(self)
        return self.pending

    def receive(self) -> None:
        if self.pending:
            self.pending.message, self.pending = self.connection.receive(), None
