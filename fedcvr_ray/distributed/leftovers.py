"""Removes a sweep's scratch folder, however the sweep ends. Ray may have put patient rows there.

Run as a script, this waits for its parent to die, and then removes the folder that it is given.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LONGEST_FOLDER = 32
"""Ray's sockets lie about 70 characters below the folder, and a socket's path may have 103."""

_folders: set[Path] = set()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    short = len(tempfile.gettempdir()) + len("/fedcvr-12345678") <= LONGEST_FOLDER
    parent = None if short or sys.platform == "win32" else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="fedcvr-", dir=parent))
    _folders.add(folder)
    # In a session of its own, the watcher survives a signal to our whole process group.
    with subprocess.Popen(
        [sys.executable, "-P", __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            _folders.discard(folder)
            watcher.kill()


def remove_scratch_folders() -> None:
    """For a command that exits without unwinding."""
    for folder in list(_folders):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()  # The parent's death closes this pipe.
    # Ray's agents live on for a minute, and one that was still starting makes the folder again.
    for _ in range(70):
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        time.sleep(1)
