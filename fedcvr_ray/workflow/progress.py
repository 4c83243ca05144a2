"""Progress on standard error: a bar in a terminal or notebook, a line now and then in a log."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.federation.cost import run_seconds

SECONDS_BETWEEN_LINES = 15


class Meter:
    """Counts runs by their expected time, so that the time left holds when their sizes differ."""

    def __init__(self, title: str, runs: Sequence[Run], cores: int) -> None:
        self.title, self.cores = title, cores
        self.costs = {run.run_id: run_seconds(run) for run in runs}
        self.total, self.ended, self.ended_cost = sum(self.costs.values()), 0, 0.0
        self.under_way: dict[str, float] = {}
        self.started = self.logged = time.monotonic()
        self.console = Console(stderr=True)
        self.live = self.console.is_terminal or self.console.is_jupyter
        columns = TextColumn(title), BarColumn(), TaskProgressColumn(), "{task.description}"
        self.bar = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=2,
            disable=not self.live,
        )  # fmt: skip
        self.task = self.bar.add_task(self._status(0.0), total=self.total)

    @contextmanager
    def shown(self) -> Iterator["Meter"]:
        if self.live:
            with self.bar:
                yield self
        else:
            self._log(0.0)
            yield self

    def update(self, ended: Sequence[str], shares_done: Mapping[str, float]) -> None:
        self.under_way.update(shares_done)
        for run_id in ended:
            self.under_way.pop(run_id, None)
            self.ended, self.ended_cost = self.ended + 1, self.ended_cost + self.costs[run_id]
        done = self.ended_cost + sum(self.costs[n] * share for n, share in self.under_way.items())
        self.bar.update(self.task, completed=done, description=self._status(done))
        if not self.live and time.monotonic() - self.logged > SECONDS_BETWEEN_LINES:
            self._log(done)

    def _log(self, done: float) -> None:
        self.logged = time.monotonic()
        self.console.print(f"{self.title} {self._status(done)}", highlight=False)

    def _status(self, done: float) -> str:
        pace = (time.monotonic() - self.started) / done if done else 1 / self.cores
        left = timedelta(seconds=round(max(0.0, self.total - done) * pace))
        return f"{self.ended:,}/{len(self.costs):,}, about {left} left"
