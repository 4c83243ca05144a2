"""The tracker's child process, which writes stored runs through the W&B client.

It reads a job and then listings from standard input, and tells its news on standard output. All
are lines of JSON.
"""

import json
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import wandb

from fedcvr_ray.results.manifest import StudyInfo
from fedcvr_ray.results.store import Store
from fedcvr_ray.tracking.content import Listing, RunContent, run_content
from fedcvr_ray.tracking.folder import WandbFolder
from fedcvr_ray.tracking.tracker import Job, kill_with_children

IMPERSONAL: dict[str, Any] = {
    "host": "",
    "username": "",
    "program": "fedcvr",
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "label_disable": True,
    "sagemaker_disable": True,
    "symlink": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_disable_viewer": True,
    "x_save_requirements": False,
}
"""Turns off all that the client would record about the machine, the user and the code."""

BATCH_SECONDS = 1.0
"""How long offline runs are gathered before their logs are closed, which costs as much as a run."""
PARALLEL_UPLOADS = 8
RETRIES = 2
PAGE = 500
PAUSES_TO_CONFIRM = (0, 0.2, 1, 3)
"""A server may take a moment to show that a run has finished."""
REPORT_SECONDS = 240
"""The report API makes about a hundred requests, each with its own time limit."""
ID_IS_SPENT = re.compile(r"deleted|Duplicate entry|\b409\b")
"""How servers word their refusal of a deleted run's id."""
_NEWS = os.dup(sys.stdout.fileno())
"""The pipe to the parent, which nothing that a library prints or starts may share."""


@cache
def _store(folder: str) -> Store:
    return Store(Path(folder))


def read_run(job: Job, listing: Listing) -> RunContent:
    record = _store(job.folder).read(listing.run_id, described=False)
    return run_content(record, listing, job.info, job.diagnostics)


def write_run(job: Job, content: RunContent, wandb_id: str) -> Path:
    """Writes a run offline or online, as WANDB_MODE says, and returns its local folder."""
    with wandb.init(
        id=wandb_id,
        project=job.project,
        entity=job.entity,
        name=content.name,
        group=content.group,
        config=content.config,
        reinit="create_new",
    ) as run:
        for row in content.history:
            run.log(row, step=int(row["round"]), commit=True)
            if row["round"] % 10_000 == 0:
                _tell(round=row["round"])  # A long run must not look like a silent server.
        run.summary.update(content.summary)
        return Path(run.settings.sync_dir)


def log_offline(job: Job, listings: Iterable[Listing]) -> None:
    logs = WandbFolder(Path(job.folder))
    for batch in _batches(listings):
        staged = {}
        wandb.setup(wandb.Settings(**IMPERSONAL))
        for listing in batch:
            with _errors_told():
                staged[listing.run_id] = write_run(job, read_run(job, listing), listing.run_id)
        wandb.teardown()  # `finish` can return before a log is on disk, but this waits for it.
        _stop_if_orphaned(job)  # The next command may already be clearing the staging folder.
        for run_id, folder in staged.items():
            logs.add(run_id, folder, job.info, job.diagnostics)
            _tell(done=run_id)


def _batches(listings: Iterable[Listing]) -> Iterator[Iterator[Listing]]:
    """Each batch yields listings as they come, until BATCH_SECONDS after its first."""
    queue: SimpleQueue[Listing | None] = SimpleQueue()

    def gather() -> None:
        for listing in listings:
            queue.put(listing)
        queue.put(None)

    def batch(listing: Listing | None) -> Iterator[Listing]:
        deadline = time.monotonic() + BATCH_SECONDS
        with suppress(Empty):
            while listing:
                yield listing
                if (left := deadline - time.monotonic()) <= 0:
                    return
                listing = queue.get(timeout=left)
            queue.put(None)  # The end of the listings also ends the batches.

    threading.Thread(target=gather, daemon=True).start()
    return map(batch, iter(queue.get, None))


class Uploader:
    """Uploads the runs that the server does not show as finished. It trusts no local record."""

    api: wandb.Api
    entity: str

    def __init__(self, job: Job) -> None:
        self.job = job
        self.wandb_ids: dict[str, str] = {}
        """The id on the server of each `run_id` that is there."""
        self.finished: set[str] = set()
        self._connected = False
        self._lock = threading.RLock()

    def upload_all(self, listings: Iterable[Listing]) -> bool:
        """Runs that fail are tried again after the others. Returns whether all arrived."""
        wandb.setup(wandb.Settings(**IMPERSONAL))
        for _ in range(1 + RETRIES):
            with ThreadPoolExecutor(PARALLEL_UPLOADS) as pool:
                tries = [(listing, pool.submit(self._arrives, listing)) for listing in listings]
            listings = [listing for listing, arrived in tries if not arrived.result()]
        return not listings

    def _arrives(self, listing: Listing) -> bool:
        with _errors_told():
            self._connect()
            if listing.run_id not in self.finished:
                self._upload(listing)
            _tell(done=listing.run_id)
            return True
        return False

    def _connect(self) -> None:
        with self._lock:
            if not self._connected:
                self.api = wandb.Api()
                self.entity = self.job.entity or self.api.default_entity or ""
                with suppress(ValueError):  # The project does not exist yet.
                    self._ask({})
                self._connected = True

    def _ask(self, filters: dict[str, Any]) -> None:
        """Notes the runs that the server has. A new id is the `run_id`, a hyphen and a suffix."""
        with self._lock:
            self.api.flush()
            runs = self.api.runs(f"{self.entity}/{self.job.project}", filters, per_page=PAGE)
        for count, run in enumerate(runs, 1):
            if (run_id := run.id.partition("-")[0]) not in self.finished:
                self.wandb_ids[run_id] = run.id
                if run.state == "finished":
                    self.finished.add(run_id)
            if count % PAGE == 0:
                _tell(listed=count)  # A large project must not look like a silent server.

    def _upload(self, listing: Listing) -> None:
        run_id, content = listing.run_id, read_run(self.job, listing)
        if run_id not in self.wandb_ids:
            self.wandb_ids[run_id] = self._reserve_id(run_id)
        write_run(self.job, content, self.wandb_ids[run_id])
        # `finish` also returns when the server has refused the rows, so the server is asked.
        for pause in PAUSES_TO_CONFIRM:
            time.sleep(pause)
            self._ask({"name": {"$in": [self.wandb_ids[run_id]]}})
            if run_id in self.finished:
                return
        raise wandb.Error("the server did not take the whole run")

    def _reserve_id(self, run_id: str) -> str:
        """A deleted run's id is refused for good. `wandb.init` would retry it for minutes."""
        where = {"project": self.job.project, "entity": self.entity}
        try:
            return self.api.create_run(run_id=run_id, **where).id
        except Exception as error:
            if not ID_IS_SPENT.search(str(error)):
                raise
        return self.api.create_run(run_id=f"{run_id}-{secrets.token_hex(3)}", **where).id


def _tell(**news: object) -> None:
    """One write for each line keeps the lines of several threads apart."""
    os.write(_NEWS, f"{json.dumps(news)}\n".encode())


@contextmanager
def _errors_told() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _tell(error=" ".join(str(error).split())[:300] or type(error).__name__)


def _stop_if_orphaned(job: Job) -> None:
    if os.getppid() != job.parent:
        kill_with_children(os.getpid())


def _watch_parent(job: Job) -> None:
    while True:
        time.sleep(0.5)
        _stop_if_orphaned(job)


def serve() -> None:
    given = json.loads(sys.stdin.readline())
    job = Job(**given | {"info": StudyInfo(**given["info"])})
    threading.Thread(target=_watch_parent, args=[job], daemon=True).start()
    listings = (Listing(**json.loads(line)) for line in sys.stdin)
    if job.mode in ("auto", "offline"):
        log_offline(job, listings)
    elif (uploader := Uploader(job)).upload_all(listings) and job.mode == "sync":
        _tell(extra_seconds=REPORT_SECONDS)
        from fedcvr_ray.tracking.report import save_report

        _tell(report_url=save_report(job, uploader.api, uploader.entity, uploader.wandb_ids))


if __name__ == "__main__":
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with _errors_told():
        if sys.argv[1] == "login":
            sys.exit(0 if wandb.login(prompt=False, verify=False) else 1)
        serve()
    kill_with_children(os.getpid())  # The client's own exit may wait for a server that is gone.
