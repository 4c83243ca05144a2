"""Makes a list of runs with Ray Tune, and makes again whatever a dead actor or node left undone."""

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.air._internal import usage

from fedcvr_ray.algorithm.messages import Failure
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.datasets.sites import Dataset
from fedcvr_ray.distributed import environment
from fedcvr_ray.distributed.capacity import Allocation, Capacity, fit
from fedcvr_ray.distributed.connection import cluster_capacity
from fedcvr_ray.distributed.driver import Driver, DriverConfig, StepResult
from fedcvr_ray.errors import FedCVRError
from fedcvr_ray.federation.placement import Actors
from fedcvr_ray.federation.records import failed_record
from fedcvr_ray.federation.workers import DataHandle
from fedcvr_ray.results.store import Store

CHECKPOINT_SECONDS = 30.0
CRASHES_BEFORE_ALONE = 2
"""After this many, a run gets a batch of its own, in case it is what kills the actors."""
CRASHES_BEFORE_FAILED = 4
SECONDS_WITHOUT_CORES = 120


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
        if self.local and self.cpus and self.cpus > self.local.cores:
            print(
                f"Using {self.local.cores} of the {self.cpus} cores that --cpus asks for, since "
                "this process has no more. Add --oversubscribe to start workers for all of them.",
                file=sys.stderr,
            )

    def execute(self, runs: Sequence[Run]) -> None:
        undone = {run.run_id: run for run in runs}
        crashes: Counter[str] = Counter()
        while undone:
            allocation = self.allocate(list(undone.values()))
            suspects = {run_id for run_id in undone if crashes[run_id] >= CRASHES_BEFORE_ALONE}
            batches = [
                [run for run in each if run.run_id not in suspects] for each in allocation.batches
            ]
            batches = [*filter(None, batches), *([undone[run_id]] for run_id in suspects)]
            collector = _Collector(
                self.receive, undone, crashes, replace(allocation, batches=batches)
            )
            self._tune(collector)
            for run_id, message in collector.errors.items():
                if run_id in undone and crashes[run_id] >= CRASHES_BEFORE_FAILED:
                    self.receive(StepResult([failed_record(undone.pop(run_id), Failure(message))]))

    def allocate(self, runs: Sequence[Run]) -> Allocation:
        """Raises InputError if the nodes' memory cannot hold the runs."""
        return fit(runs, self.features, self.capacity(), self.actors)

    def capacity(self) -> Capacity:
        deadline = time.monotonic() + SECONDS_WITHOUT_CORES
        while not (capacity := self.local or cluster_capacity(self.cpus)).cores:
            if time.monotonic() > deadline:
                raise FedCVRError(
                    f"The cluster has had no node with a CPU for {SECONDS_WITHOUT_CORES} seconds. "
                    "Start its workers, and run the same command again."
                )
            time.sleep(1)
        return capacity

    def _tune(self, collector: "_Collector") -> None:
        allocation = collector.allocation
        shared = DriverConfig(
            [ray.put((batch, self._checkpoints(batch))) for batch in allocation.batches],
            self.data,
            self.actors,
            allocation.group_cores,
            allocation.most_actors,
            float(os.environ.get("FEDCVR_CHECKPOINT_SECONDS", CHECKPOINT_SECONDS)),
        )
        bundles = tune.PlacementGroupFactory([{"CPU": 1}] * allocation.group_cores, strategy="PACK")
        pending = {"TUNE_MAX_PENDING_TRIALS_PG": str(allocation.groups + 1)}
        # For its usage statistics Tune would import wandb, which is slow and makes temporary files.
        uncounted = environment.replaced(usage, "tag_callbacks", lambda _: False)
        with environment.variables(pending), uncounted, suppress(_Replan):
            tune.run(
                tune.with_parameters(Driver, shared=shared),
                name="sweep",
                config={"batch": tune.grid_search(list(range(len(allocation.batches))))},
                resources_per_trial=bundles,
                max_concurrent_trials=allocation.groups,
                reuse_actors=True,
                callbacks=[collector],
                storage_path=str(self.scratch / "tune"),
                raise_on_failed_trial=False,
                verbose=0,
            )
        # Tune keeps the last parameters, and so would keep rows and keys in a caller's own Ray.
        tune.with_parameters(Driver, shared=None)
        if collector.fatal:
            raise collector.fatal

    def _checkpoints(self, batch: Sequence[Run]) -> dict[str, Any]:
        found = {run.run_id: self.store.read_checkpoint(run.run_id) for run in batch}
        return {run_id: saved for run_id, saved in found.items() if saved}


def _explanation(trace: str) -> str:
    if re.search(
        "actor died unexpectedly|ActorUnavailableError|is unavailable|EOFError|(Pipe|Reset)Error",
        trace,
    ):
        return (
            f"Its process died {CRASHES_BEFORE_FAILED} times in a row. It may have run out of "
            "memory, or a model or strategy of your own may have ended it."
        )
    last_line = trace.strip().rpartition("\n")[2]
    return f"Its actors failed {CRASHES_BEFORE_FAILED} times in a row: {last_line}"


class _Replan(Exception):
    """Ends a pass, so that the next one is fitted to the cluster as it now is."""


class _Collector(tune.Callback):
    def __init__(
        self,
        receive: Callable[[StepResult], None],
        undone: dict[str, Run],
        crashes: Counter[str],
        allocation: Allocation,
    ) -> None:
        self.receive, self.undone, self.crashes = receive, undone, crashes
        self.allocation = allocation
        self.errors: dict[str, str] = {}
        self.fatal: Exception | None = None
        self.checked_at = time.monotonic()

    def on_trial_result(self, result: dict[str, Any], **_: Any) -> None:  # type: ignore[override]
        step = result.pop("step")
        try:
            self.receive(step)
        except Exception as error:  # Tune would wrap it, and blame the trial.
            self.fatal = error
        for run_id in step.checkpoints:
            self.crashes[run_id] = 0
        for record in step.records:
            del self.undone[record.run_id]
        step.records, step.checkpoints, step.shares_done = [], {}, {}

    def on_trial_error(self, trial: Any, **_: Any) -> None:  # type: ignore[override]
        # `trial.get_error()` finds nothing until Tune has copied this file to its storage.
        message = _explanation(Path(trial.error_file).read_text(errors="replace"))
        print("An actor or a node was lost, and with it some work.", file=sys.stderr)
        for run in self.allocation.batches[trial.config["batch"]]:
            self.crashes[run.run_id] += 1
            self.errors[run.run_id] = message

    def on_step_begin(self, **_: Any) -> None:  # type: ignore[override]
        if self.fatal:
            raise _Replan
        if time.monotonic() - self.checked_at > 2:
            self.checked_at = time.monotonic()
            if cluster_capacity(None).cores < self.allocation.group_cores:
                raise _Replan  # Nodes have gone, and a group of this size would wait for ever.
