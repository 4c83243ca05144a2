"""Names the cause when the private Ray itself dies, which no retry inside Ray can mend.

Ray then ends this process without a word: at once for the raylet, after a minute for the GCS.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedcvr_ray.distributed.leftovers import set_last_words

VITAL = ("raylet", "gcs_server")
SECONDS_BETWEEN_CHECKS = 0.02
SECONDS_OF_GRACE = 3.0
"""A SIGTERM to the whole process group ends Ray too. That is handled within this time."""
WAY_OUT = (
    "The system may have run out of memory. What was stored is intact: run the same command again."
)


@contextmanager
def watched(scratch: Path) -> Iterator[None]:
    """Ends this process with status 1 and a message if one of Ray's vital processes dies."""
    vital = {}
    for child in psutil.Process().children():
        with suppress(Exception):  # On macOS, psutil may raise OSError or SystemError as well.
            if (name := child.name()) in VITAL:
                vital[name] = child
    over = threading.Event()

    def watch() -> None:
        while not (dead := [name for name, process in vital.items() if _has_died(process)]):
            if over.wait(SECONDS_BETWEEN_CHECKS):
                return
        message = f"Error: Ray's {dead[0]} process died. {WAY_OUT}"
        set_last_words(scratch, message)
        if not over.wait(SECONDS_OF_GRACE):
            set_last_words(scratch, "")
            print(message, file=sys.stderr, flush=True)
            os._exit(1)

    set_last_words(scratch, f"Error: the command was killed, or Ray's raylet died. {WAY_OUT}")
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    except Exception:
        if any(map(_has_died, vital.values())):
            thread.join()  # The error is a consequence, and shutting a dead Ray down would hang.
        raise
    finally:
        over.set()
        thread.join()
        set_last_words(scratch, "")


def _has_died(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
