"""Makes Ctrl-C and a scheduler's SIGTERM end a command promptly, whatever it is doing."""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

from fedcvr_ray.distributed.leftovers import remove_scratch_folders

INTERRUPTED = 130
SIGNALS = (signal.SIGINT, signal.SIGTERM)
SECONDS_TO_UNWIND = 1.5
"""Libraries may swallow a KeyboardInterrupt, or sit in compiled code and never see it."""
SECONDS_TO_DIE = 1.0
SHOW_CURSOR = "\x1b[?25h"

_exiting = threading.Lock()
_descendants: list[psutil.Process] = []
"""Noted when the signal comes, since Ray's workers and agents may outlive their parent."""


@contextmanager
def interruptible() -> Iterator[None]:
    """After either signal the process exits with 130. All that is stored is safe at any moment."""
    signalled = threading.Event()

    def interrupt(number: int, _: object) -> NoReturn:
        signalled.set()
        _ignore_signals()
        if number == signal.SIGTERM:
            # Unwinding would talk to a Ray that is ending, and Ray would exit with status 1.
            _exit()
        _note_descendants()
        sys.unraisablehook = lambda _: None
        raise KeyboardInterrupt

    def watch() -> None:
        # Python writes each signal's number here at once, even while the main thread is stuck.
        with reader:
            while number := reader.recv(1):
                if number[0] in SIGNALS:
                    signalled.set()
                    _note_descendants()
                    # A scheduler's SIGTERM ends Ray too, which would soon end us with status 1.
                    time.sleep(SECONDS_TO_UNWIND if number[0] == signal.SIGINT else 0)
                    _exit()

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=watch, daemon=True).start()
    wakeup = signal.set_wakeup_fd(writer.fileno())
    handlers = {number: signal.signal(number, interrupt) for number in SIGNALS}
    try:
        yield
    finally:
        if signalled.is_set():
            _exit()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup)
        writer.close()
        atexit.register(_ignore_signals)  # Once the work is done, its status stands.


def _ignore_signals() -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _note_descendants() -> None:
    with suppress(Exception):  # On macOS, psutil may raise OSError or SystemError as well.
        _descendants.extend(psutil.Process().children(recursive=True))


def _kill_descendants() -> None:
    """`ray.shutdown` is not enough here: the main thread may be stuck, or still starting Ray."""
    _note_descendants()
    # A Ray that is starting may add a child at any moment, so all are paused before any is killed.
    paused: set[psutil.Process] = set()
    while running := set(_descendants) - paused:
        for process in running:
            with suppress(psutil.Error):
                process.suspend()
        paused |= running
        _note_descendants()
    for process in _descendants:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + SECONDS_TO_DIE
    for process in _descendants:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def _exit() -> NoReturn:
    with _exiting:
        try:
            with suppress(OSError):
                cursor = SHOW_CURSOR if os.isatty(2) else ""
                message = f"{cursor}Interrupted. The same command goes on from what is stored.\n"
                os.write(2, message.encode())
            # Threads that are still at work would print errors as their processes end.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            with suppress(Exception):
                _kill_descendants()
            remove_scratch_folders()
        finally:
            os._exit(INTERRUPTED)
