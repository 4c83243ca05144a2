"""Progress on standard error: a bar in a terminal or notebook, a line now and then in a log."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

SECONDS_BETWEEN_LINES = 15
ACTORS_START_SECONDS = 4.0
PACE_SECONDS = 30.0
"""The pace is that of the last half minute or so, since nodes and other jobs come and go."""


class Forecast:
    """The time left for an amount of work, which is given in estimated seconds of one core."""

    def __init__(self, total: float, cores: int, now: float) -> None:
        self.total, self.cores, self.asked_at = total, cores, now
        self.marks: deque[tuple[float, float]] = deque()
        """Recent times at which the work done had grown, with that work. Start-up is not in it."""

    def note(self, done: float, now: float) -> None:
        if not self.marks or done > self.marks[-1][1]:
            self.marks.append((now, done))
        while len(self.marks) > 4 and now - self.marks[1][0] > PACE_SECONDS:
            self.marks.popleft()

    def seconds_left(self, now: float) -> int:
        """At least 1, because some work is always left when this is asked."""
        if not self.marks:
            start_up = max(1.0, ACTORS_START_SECONDS - (now - self.asked_at))
            return math.ceil(start_up + self.total / self.cores)
        (first_time, first_done), (last_time, done) = self.marks[0], self.marks[-1]
        if done == first_done:
            return max(1, math.ceil(max((self.total - done) / self.cores, now - first_time)))
        # A silence slows the pace only once it is longer than the usual gap between two marks.
        gap = (last_time - first_time) / (len(self.marks) - 1)
        pace = (max(last_time, now - gap) - first_time) / (done - first_done)
        return max(1, math.ceil((self.total - done) * pace))


class Meter:
    """Counts runs by their expected time, so that the time left holds when their sizes differ."""

    def __init__(self, title: str, costs: Mapping[str, float], cores: int) -> None:
        self.title, self.costs = title, costs
        self.ended, self.done = 0, 0.0
        self.shares: dict[str, float] = {}
        """How far each run has come."""
        self.logged = time.monotonic()
        self.forecast = Forecast(sum(costs.values()), cores, self.logged)
        self.console = Console(stderr=True)
        self.live = self.console.is_terminal or self.console.is_jupyter
        columns = TextColumn(title), BarColumn(), TaskProgressColumn(), "{task.description}"
        self.bar = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=2,
            disable=not self.live,
        )  # fmt: skip
        self.task = self.bar.add_task(self._status(), total=self.forecast.total)

    @contextmanager
    def shown(self) -> Iterator["Meter"]:
        if self.live:
            with self.bar:
                yield self
        else:
            self._log()
            yield self

    def update(self, ended: Sequence[str], shares_done: Mapping[str, float]) -> None:
        for run_id, share in {**shares_done, **dict.fromkeys(ended, 1.0)}.items():
            self.done += self.costs[run_id] * (share - self.shares.get(run_id, 0.0))
            self.shares[run_id] = share
        self.ended += len(ended)
        if ended or shares_done:
            self.forecast.note(self.done, time.monotonic())
        self.bar.update(self.task, completed=self.done, description=self._status())
        if not self.live and time.monotonic() - self.logged > SECONDS_BETWEEN_LINES:
            self._log()

    def _log(self) -> None:
        self.logged = time.monotonic()
        self.console.print(f"{self.title} {self._status()}", highlight=False)

    def _status(self) -> str:
        count = f"{self.ended:,}/{len(self.costs):,}"
        if self.ended == len(self.costs):
            return count
        left = timedelta(seconds=self.forecast.seconds_left(time.monotonic()))
        return f"{count}, {'' if self.forecast.marks else 'starting, '}about {left} left"
