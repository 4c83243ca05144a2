"""Makes a list of runs with Ray Tune, and makes again whatever a fault has left undone."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from fedcvr_ray.algorithm.messages import Failure
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.distributed.capacity import Allocation, Capacity, fit
from fedcvr_ray.distributed.cluster import cluster_capacity, free_cores, total_cores
from fedcvr_ray.distributed.driver import STALL_FACTOR, DriverConfig, StepResult
from fedcvr_ray.distributed.leftovers import check_space
from fedcvr_ray.distributed.trials import Loss, run_trials, settings_covered
from fedcvr_ray.federation.cost import run_seconds
from fedcvr_ray.federation.placement import Actors
from fedcvr_ray.federation.records import failed_record
from fedcvr_ray.federation.workers import DataHandle
from fedcvr_ray.results.store import PackedRecord, Store
from fedcvr_ray.settings import is_built_in_model

CHECKPOINT_SECONDS = 30.0
CRASHES_BEFORE_ALONE = 2
"""After this many, a run gets a batch of its own, in case it is what kills the actors."""
CRASHES_BEFORE_FAILED = 4
STALL_SECONDS = 60.0
SECONDS_WITHOUT_A_GROUP = 10.0
"""If no group can start for this long, the runs are fitted again to the cores that are free."""


@dataclass
class Tuner:
    """Needs a connected Ray. `receive` gets each step's result, in this process."""

    datasets: Sequence[Dataset]
    store: Store
    receive: Callable[[StepResult], None]
    scratch: Path
    actors: Actors
    cpus: int | None
    local: Capacity | None
    """This machine's capacity, if Ray is our own."""

    def __post_init__(self) -> None:
        self.data = {each.digest: DataHandle.of(each, ray.put) for each in self.datasets}
        self.features = {each.digest: len(each.feature_names) for each in self.datasets}
        self.stall_seconds = float(os.environ.get("FEDCVR_STALL_SECONDS", STALL_SECONDS))
        self.seconds_without_a_group = SECONDS_WITHOUT_A_GROUP
        self.undone: dict[str, Run] = {}
        self.crashes: Counter[str] = Counter()
        self.alone: set[str] = set()
        """Runs that get a batch of their own, to find out which of them is at fault."""
        self.stuck: set[str] = set()
        """Runs that have stalled alone. They get one more try, after all the others."""
        if self.local and self.cpus and self.cpus > self.local.cores:
            _say(
                f"Using {self.local.cores} of the {self.cpus} cores that --cpus asks for, since "
                "this process has no more. Add --oversubscribe to start workers for all of them."
            )

    def allocate(self, runs: Sequence[Run]) -> Allocation:
        """Waits for a free core. Raises InputError if the nodes' memory cannot hold the runs."""
        return fit(runs, self.features, self.local or cluster_capacity(self.cpus), self.actors)

    def execute(self, runs: Sequence[Run], allocation: Allocation) -> None:
        """`allocation` is for the first pass. Each further pass fits what is left anew."""
        self.undone = {run.run_id: run for run in runs}
        self._make_pass(allocation)
        while self.undone:
            healthy = [run for run in self.undone.values() if run.run_id not in self.stuck]
            allocation = self.allocate(healthy or [*self.undone.values()])
            batches = [
                [run for run in each if run.run_id not in self.alone] for each in allocation.batches
            ]
            batches += [
                [run] for each in allocation.batches for run in each if run.run_id in self.alone
            ]
            self._make_pass(replace(allocation, batches=[*filter(None, batches)]))

    def _make_pass(self, allocation: Allocation) -> None:
        batches = allocation.batches
        shared = DriverConfig(
            [ray.put((batch, self._checkpoints(batch))) for batch in batches],
            [self._stall_seconds(batch) for batch in batches],
            self.data,
            self.actors,
            allocation.group_cores,
            allocation.most_actors,
            float(os.environ.get("FEDCVR_CHECKPOINT_SECONDS", CHECKPOINT_SECONDS)),
        )

        def gives_up(idle_seconds: float) -> bool:
            return not self.local and self._is_starved(allocation.group_cores, idle_seconds)

        losses = run_trials(allocation, shared, self.scratch, self._receive, gives_up)
        for number, loss in losses.items():
            check_space(self.scratch)
            runs = [run for run in batches[number] if run.run_id in self.undone]
            limit = shared.stall_seconds[number]
            if limit and loss.silent_seconds >= limit:
                self._note_stall(runs, loss.silent_seconds)
            else:
                self._note_crash(runs, loss)

    def _receive(self, step: StepResult) -> None:
        self.receive(step)
        for run_id in step.checkpoints:
            self.crashes[run_id] = 0
        for record in step.records:
            del self.undone[record.run_id]

    def _checkpoints(self, batch: Sequence[Run]) -> dict[str, Any]:
        found = {run.run_id: self.store.read_checkpoint(run.run_id) for run in batch}
        return {run_id: saved for run_id, saved in found.items() if saved}

    def _is_starved(self, group_cores: int, idle_seconds: float) -> bool:
        """Whether nodes have left, or other jobs have come, so that no group has room."""
        if idle_seconds and total_cores() < group_cores:
            return True
        if idle_seconds > self.seconds_without_a_group and free_cores() < group_cores:
            self.seconds_without_a_group *= 2  # The cores may be held by our own slow start.
            return True
        return False

    def _stall_seconds(self, batch: Sequence[Run]) -> float | None:
        if not any(map(_has_users_code, batch)):
            return None
        # A step takes at least a round of each run, or the whole of a baseline.
        step = sum(run_seconds(run) / (run.settings.rounds if run.strategy else 1) for run in batch)
        seconds = max(self.stall_seconds, STALL_FACTOR * step)
        return seconds * STALL_FACTOR if batch[0].run_id in self.stuck else seconds

    def _note_stall(self, runs: Sequence[Run], seconds: float) -> None:
        silence = f"has not finished a round in {seconds:,.0f} seconds"
        self.alone |= {run.run_id for run in runs}
        if len(runs) != 1:
            _say(f"A batch of {len(runs):,} runs {silence}. They are now made one at a time.")
        elif runs[0].run_id not in self.stuck:
            self.stuck.add(runs[0].run_id)
            _say(
                f"Run {_named(runs[0])} {silence}, and seems to be stuck. It is tried once more "
                f"after the others, with {STALL_FACTOR} times as long."
            )
        else:
            self._fail(
                runs[0],
                f"It {silence}. Look for an endless loop or wait in your strategy or model. If a "
                "round really takes that long, set FEDCVR_STALL_SECONDS to more.",
            )

    def _note_crash(self, runs: Sequence[Run], loss: Loss) -> None:
        _say("An actor or a node was lost, and with it some work.")
        for run in runs:
            self.crashes[run.run_id] += 1
            if self.crashes[run.run_id] >= CRASHES_BEFORE_FAILED:
                self._fail(run, _explained(loss.error))
            elif self.crashes[run.run_id] >= CRASHES_BEFORE_ALONE:
                self.alone.add(run.run_id)

    def _fail(self, run: Run, message: str) -> None:
        self._receive(StepResult([PackedRecord.of(failed_record(run, Failure(message)))]))


def _has_users_code(run: Run) -> bool:
    own_strategy = run.strategy is not None and run.strategy.is_users
    return own_strategy or not is_built_in_model(run.settings.model)


def _named(run: Run) -> str:
    values = settings_covered([run])
    names = ("strategy", "model", *run.settings.own(), "seed")
    return f"{run.run_id} ({', '.join(f'{n} = {values[n]}' for n in names if n in values)})"


def _explained(error: Exception | None) -> str:
    """Explains a batch's last error. A socket whose actor has died raises one of Python's own."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if cause is None or isinstance(cause, (RayActorError, EOFError, ConnectionError)):
        return (
            f"Its process died {CRASHES_BEFORE_FAILED} times in a row. It may have run out of "
            "memory, or a model or strategy of your own may have ended it."
        )
    times = f"{CRASHES_BEFORE_FAILED} times in a row"
    return f"Its actors failed {times}: {type(cause).__name__}: {cause}"


def _say(message: str) -> None:
    print(message, file=sys.stderr)
