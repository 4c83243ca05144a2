"""Removes a sweep's scratch folder, however the sweep ends. Ray may have put patient rows there.

Run as a script, this waits for its parent to die. It then ends what is left of the parent's Ray,
removes the folder that it is given, and prints the parent's last words.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedcvr_ray.errors import FedCVRError

LONGEST_FOLDER = 32
"""Ray's sockets lie about 70 characters below the folder, and a socket's path may have 103."""
LEAST_FREE_BYTES = 4 * 2**20
"""Ray cannot write its logs in less."""

_folders: dict[Path, "subprocess.Popen[bytes]"] = {}
"""Each scratch folder's watcher."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    short = len(tempfile.gettempdir()) + len("/fedcvr-12345678") <= LONGEST_FOLDER
    parent = None if short or sys.platform == "win32" else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="fedcvr-", dir=parent))
    # In a session of its own, the watcher survives a signal to our whole process group.
    with subprocess.Popen(
        [sys.executable, "-m", __name__, folder],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        _folders[folder] = watcher
        try:
            check_space(folder)
            yield folder
        except Exception as error:
            if not isinstance(error, FedCVRError):
                check_space(folder)  # Ray's own errors do not say that this was their cause.
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            del _folders[folder]
            watcher.kill()


def set_last_words(scratch: Path, line: str) -> None:
    """The watcher prints this line if this process ends without unwinding."""
    with suppress(OSError):
        pipe = _folders[scratch].stdin
        assert pipe is not None
        os.write(pipe.fileno(), f"{line}\n".encode())


def check_space(scratch: Path) -> None:
    if shutil.disk_usage(scratch).free < LEAST_FREE_BYTES:
        raise FedCVRError(
            f"The temporary folder {scratch.parent} is full. Free some space there, or set TMPDIR "
            "to another folder with a short path, and run the same command again."
        )


def remove_scratch_folders() -> None:
    """For a command that exits without unwinding."""
    for folder in list(_folders):
        shutil.rmtree(folder, ignore_errors=True)


def _end_ray_in(folder: Path) -> None:
    """Ray's agents, and workers that were starting, would try for a minute to reach their node.

    They run this same Python, which tells them from a user's program that has a log open.
    """
    python = psutil.Process().exe()
    for process in psutil.process_iter():
        with suppress(Exception):  # On macOS, psutil may raise OSError or SystemError as well.
            if process.exe() == python:
                paths = [*process.cmdline(), *(file.path for file in process.open_files())]
                if any(f"{folder.name}/ray/" in path for path in paths):
                    process.kill()


if __name__ == "__main__":
    lines = sys.stdin.read().splitlines()  # The parent's death closes this pipe.
    with suppress(OSError):
        if lines and lines[-1]:
            print(lines[-1], file=sys.stderr, flush=True)
        os.close(2)
    for second in range(20):  # A process that has yet to notice may make the folder again.
        if second < 3:
            _end_ray_in(Path(sys.argv[1]))
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        time.sleep(1)
