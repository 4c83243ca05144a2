"""Feeds W&B from the result store. The client runs in a child process, so it stalls nothing."""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Self

import psutil

from fedcvr_ray.errors import FedCVRError, InputError, suggestion
from fedcvr_ray.results.folder import locked
from fedcvr_ray.results.manifest import Manifest, StudyInfo
from fedcvr_ray.results.store import Store
from fedcvr_ray.tracking.content import LONGEST_NAME, Listing, listings
from fedcvr_ray.tracking.folder import WandbFolder

PATIENCE = {"auto": 10.0, "offline": math.inf, "online": 10.0, "sync": 60.0}
"""Seconds to wait at the end: since the last run for `auto`, otherwise since the last progress."""
MODES = ("auto", "offline", "online", "disabled")
_NOT_IN_NAMES = "/\\#?%:"
_ABOUT_THE_SERVER = (
    "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_APP_URL", "WANDB_CONFIG_DIR", "WANDB_ORGANIZATION",
    "WANDB_IDENTITY_TOKEN_FILE", "WANDB_CREDENTIALS_FILE", "WANDB_INSECURE_DISABLE_SSL",
    "WANDB_HTTP_TIMEOUT",
)  # fmt: skip
"""The only W&B variables passed on. Others could rename or resume runs, or add personal details."""


@dataclass(frozen=True)
class Job:
    """What the child process is told when it starts."""

    mode: str
    folder: str
    project: str
    entity: str | None
    info: StudyInfo
    diagnostics: bool
    parent: int


def check_wandb(mode: str, project: str | None, entity: str | None) -> None:
    """Refuses what would keep the runs from reaching W&B. It contacts no server."""
    if mode not in MODES:
        raise InputError(
            f"--wandb (or WANDB_MODE) is {mode!r}. Use {', '.join(MODES)}.{suggestion(mode, MODES)}"
        )
    if mode == "disabled":
        return
    for what, given in {"project": project, "entity": entity}.items():
        variable = f"WANDB_{what.upper()}"
        name = (os.environ.get(variable) or None) if given is None else given
        if name is not None and not _is_name(name):
            raise InputError(
                f"--{what} (or {variable}) is {name!r}, which W&B does not accept. Use 1 to "
                f"{LONGEST_NAME} printable characters, none of them {' '.join(_NOT_IN_NAMES)}"
            )
    if mode == "online":
        with (
            tempfile.TemporaryDirectory() as scratch,
            _client("login", Path(scratch), online=True) as login,
        ):
            said = login.communicate()[0]
        if login.returncode:
            raise InputError(
                "W&B: no usable API key was found. Run `wandb login` or set WANDB_API_KEY. "
                "A study needs none with --wandb offline, and `fedcvr sync` uploads it later. "
                + (json.loads(said)["error"] if said else "")
            )


def _is_name(name: str) -> bool:
    plain = name.isprintable() and not set(name) & set(_NOT_IN_NAMES)
    return plain and bool(name.strip()) and len(name) <= LONGEST_NAME


class Tracker:
    """Logs or uploads each submitted run once, however often it is submitted.

    Trouble with W&B never fails the study. Leaving the context says on standard error what is
    left to do, and `unfinished` holds those runs' ids. The mode `sync` is `online` with a report.
    """

    def __init__(
        self,
        folder: Path,
        mode: str,
        project: str | None,
        entity: str | None,
        info: StudyInfo,
        share_diagnostics: bool,
    ) -> None:
        self.folder, self.mode, self.project, self.entity = folder, mode, project, entity
        self.online = mode in ("online", "sync")
        self.unfinished: set[str] = set()
        self.report_url = self.last_error = ""
        self._info, self._diagnostics = info, info.public_data or share_diagnostics
        self._logs = WandbFolder(folder)
        self._submitted: set[str] = set()
        self._queue: SimpleQueue[Job | Listing | None] = SimpleQueue()
        self._running = ExitStack()
        self._listener: threading.Thread | None = None
        self._waiting_since = time.monotonic()

    def __enter__(self) -> Self:
        if self.mode != "disabled":
            self._logs.clear_staging()
            # If the folder cannot be written, the first run tries again and reports it.
            with suppress(OSError, FedCVRError):
                self._logs.destination(self.project, self.entity)
        return self

    def submit(self, listing: Listing) -> None:
        """Queues a stored run, and returns at once."""
        run_id = listing.run_id
        if self.mode == "disabled" or run_id in self._submitted:
            return
        if not self.online and self._logs.is_logged(run_id, self._info, self._diagnostics):
            return
        if not self._submitted:
            try:
                self._start()
            except (OSError, FedCVRError) as error:
                self.last_error = str(error)
        self._submitted.add(run_id)
        self.unfinished.add(run_id)
        self._waiting_since = time.monotonic()
        self._queue.put(listing)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        interrupted = kind is not None and not issubclass(kind, Exception)
        with self._running:
            self._queue.put(None)
            while not interrupted and self._is_worth_waiting():
                time.sleep(0.01)
            timed_out = self._listener is not None and self._listener.is_alive()
        if timed_out and not self.last_error:
            self.last_error = (
                "the server did not answer"
                if self.online
                else f"--wandb auto waits {PATIENCE['auto']:g} s, and --wandb offline for all"
            )
        if self.unfinished and not interrupted:
            print(
                f"W&B: {len(self.unfinished):,} run(s) were not "
                f"{'uploaded' if self.online else 'logged'} "
                f"({self.last_error or 'the W&B client stopped'}). Their results are stored, and "
                "`fedcvr sync` on this study's folder uploads them.",
                file=sys.stderr,
            )

    def _is_worth_waiting(self) -> bool:
        at_work = self._listener is not None and self._listener.is_alive()
        return at_work and time.monotonic() < self._waiting_since + PATIENCE[self.mode]

    def _start(self) -> None:
        project, entity = self._logs.destination(self.project, self.entity)
        folder = str(self.folder.absolute())
        job = Job(self.mode, folder, project, entity, self._info, self._diagnostics, os.getpid())
        staging = self._running.enter_context(self._logs.staging())
        child = self._running.enter_context(_client("serve", staging, self.online))
        self._queue.put(job)
        threading.Thread(target=self._feed, args=[child.stdin], daemon=True).start()
        self._listener = threading.Thread(target=self._listen, args=[child.stdout], daemon=True)
        self._listener.start()

    def _feed(self, pipe: IO[str]) -> None:
        """A full pipe blocks this thread, and never the sweep."""
        with suppress(OSError, ValueError), pipe:
            for order in iter(self._queue.get, None):
                print(json.dumps(asdict(order)), file=pipe, flush=True)

    def _listen(self, pipe: IO[str]) -> None:
        """Reads the child's news until it ends. Anything but an error counts as progress."""
        with suppress(OSError, ValueError):
            for news in map(json.loads, pipe):
                self.unfinished.discard(news.get("done"))
                self.report_url = news.get("report_url", self.report_url)
                if "error" in news:
                    self.last_error = news["error"]
                elif self.online:
                    self._waiting_since = time.monotonic() + news.get("extra_seconds", 0)


def sync(folder: Path, project: str | None, entity: str | None, share_diagnostics: bool) -> str:
    """Uploads the runs that the server lacks, saves the report, and returns its URL."""
    manifest, store = Manifest.read(folder), Store(folder)
    stored = [listing for run_id, listing in listings(manifest).items() if store.has(run_id)]
    if not stored:
        raise InputError(f"{folder} has no finished run yet. Run `fedcvr tune --out {folder}`.")
    check_wandb("online", project, entity)
    with (
        locked(folder),
        Tracker(folder, "sync", project, entity, manifest.info, share_diagnostics) as tracker,
    ):
        print(f"Syncing {len(stored):,} run(s) to W&B.", file=sys.stderr)
        for listing in stored:
            tracker.submit(listing)
    if tracker.unfinished:
        raise FedCVRError(
            "The W&B report needs every run. Check the connection, the key, --project and "
            "--entity, and run the same command again."
        )
    if not tracker.report_url:
        raise FedCVRError(
            f"W&B: the runs are uploaded, but the report was not saved ({tracker.last_error}). "
            "Run the same command again."
        )
    return tracker.report_url


@contextmanager
def _client(task: str, scratch: Path, online: bool) -> Iterator[subprocess.Popen[str]]:
    """Runs client.py in `scratch`, and afterwards kills whatever is left of it."""
    process = subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.client", task],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=scratch,
        env=_environment(scratch, online),
        encoding="utf-8",
        start_new_session=True,  # Ctrl-C is for the parent to handle.
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_with_children(process.pid)
        with suppress(OSError):
            process.__exit__(None, None, None)


def kill_with_children(pid: int) -> None:
    """wandb-core leaves its parent's session, so a signal to the group would miss it."""
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.Error):
                process.kill()


def _environment(scratch: Path, online: bool) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("WANDB_") or (online and name in _ABOUT_THE_SERVER)
    }
    return inherited | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "PYTHONUTF8": "1",
        "WANDB_MODE": "online" if online else "offline",
        "WANDB_SILENT": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DOCKER": "none",  # Without this, the client asks Kubernetes for the image's name.
        "WANDB_DIR": str(scratch),
        "WANDB_CACHE_DIR": str(scratch),
        "WANDB_DATA_DIR": str(scratch),
        "GOMAXPROCS": "1",  # This halves wandb-core's CPU time.
        "OPENBLAS_NUM_THREADS": "1",
    }
