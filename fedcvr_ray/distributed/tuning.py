"""Makes a list of runs with Ray Tune, and makes again whatever a dead actor or node left undone."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.schedulers import FIFOScheduler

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
SECONDS_BETWEEN_NODE_CHECKS = 2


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

        def receive(step: StepResult) -> None:
            self.receive(step)
            for run_id in step.checkpoints:
                crashes[run_id] = 0
            for record in step.records:
                del undone[record.run_id]

        while undone:
            allocation = self.allocate(list(undone.values()))
            suspects = {run_id for run_id in undone if crashes[run_id] >= CRASHES_BEFORE_ALONE}
            batches = [
                [run for run in each if run.run_id not in suspects] for each in allocation.batches
            ]
            batches = [*filter(None, batches), *([undone[run_id]] for run_id in suspects)]
            for number, error in self._tune(replace(allocation, batches=batches), receive).items():
                print("An actor or a node was lost, and with it some work.", file=sys.stderr)
                for run in batches[number]:
                    crashes[run.run_id] += 1
                    if run.run_id in undone and crashes[run.run_id] >= CRASHES_BEFORE_FAILED:
                        receive(StepResult([failed_record(run, _failure(error))]))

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

    def _tune(
        self, allocation: Allocation, receive: Callable[[StepResult], None]
    ) -> dict[int, Exception | None]:
        """Makes one pass over the batches. Returns the errors of those that were lost."""
        shared = DriverConfig(
            [ray.put((batch, self._checkpoints(batch))) for batch in allocation.batches],
            self.data,
            self.actors,
            allocation.group_cores,
            allocation.most_actors,
            float(os.environ.get("FEDCVR_CHECKPOINT_SECONDS", CHECKPOINT_SECONDS)),
        )
        bundles = tune.PlacementGroupFactory([{"CPU": 1}] * allocation.group_cores, strategy="PACK")
        stopper = _Stopper(allocation.group_cores)
        collector = _Collector(receive, stopper)
        with environment.variables({"TUNE_MAX_PENDING_TRIALS_PG": str(allocation.groups + 1)}):
            trials = tune.run(
                tune.with_parameters(Driver, shared=shared),
                name="sweep",
                config={"batch": tune.grid_search(list(range(len(allocation.batches))))},
                resources_per_trial=bundles,
                max_concurrent_trials=allocation.groups,
                reuse_actors=True,
                scheduler=collector,
                stop=stopper,
                storage_path=str(self.scratch / "tune"),
                raise_on_failed_trial=False,
                verbose=0,
            ).trials
        # Tune keeps the last parameters, and so would keep rows and keys in a caller's own Ray.
        tune.with_parameters(Driver, shared=None)
        if collector.error:
            raise collector.error
        lost = [trial for trial in trials if trial.status == trial.ERROR]
        return {trial.config["batch"]: trial.get_pickled_error() for trial in lost}

    def _checkpoints(self, batch: Sequence[Run]) -> dict[str, Any]:
        found = {run.run_id: self.store.read_checkpoint(run.run_id) for run in batch}
        return {run_id: saved for run_id, saved in found.items() if saved}


def _failure(error: Exception | None) -> Failure:
    """Explains a batch's last error. A socket whose actor has died raises one of Python's own."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if cause is None or isinstance(cause, (RayActorError, EOFError, ConnectionError)):
        return Failure(
            f"Its process died {CRASHES_BEFORE_FAILED} times in a row. It may have run out of "
            "memory, or a model or strategy of your own may have ended it."
        )
    return Failure(
        f"Its actors failed {CRASHES_BEFORE_FAILED} times in a row: {type(cause).__name__}: {cause}"
    )


class _Stopper(tune.Stopper):
    """Ends a pass on request, or when the nodes that are left could never hold a group.

    Tune writes its stopper to disk, so this must not hold the runs, which have privacy keys.
    """

    def __init__(self, group_cores: int) -> None:
        self.group_cores, self.stopping = group_cores, False
        self.checked_at = time.monotonic()

    def __call__(self, *_: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        if time.monotonic() - self.checked_at > SECONDS_BETWEEN_NODE_CHECKS:
            self.checked_at = time.monotonic()
            self.stopping |= cluster_capacity(None).cores < self.group_cores
        return self.stopping


class _Collector(FIFOScheduler):
    """Passes on each step's result. As a `tune.Callback`, it would make Tune import wandb."""

    def __init__(self, receive: Callable[[StepResult], None], stopper: _Stopper) -> None:
        super().__init__()
        self.receive, self.stopper = receive, stopper
        self.error: Exception | None = None

    def on_trial_result(self, _controller: Any, _trial: Any, result: dict[str, Any]) -> str:
        step = result["step"]
        try:
            self.receive(step)
        except Exception as error:  # Tune would wrap it, and blame the trial.
            self.error, self.stopper.stopping = error, True
        step.records, step.checkpoints, step.shares_done = [], {}, {}
        return self.CONTINUE

    def on_trial_complete(self, controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self.on_trial_result(controller, trial, result)
