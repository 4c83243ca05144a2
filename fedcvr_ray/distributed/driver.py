"""The driver actor, which Tune reuses for trial after trial. A trial is a batch of runs.

It holds weights and server moments. Of the rows it has only references, which it never opens.
"""

import faulthandler
import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import tune

from fedcvr_ray.distributed.actors import ActorPool
from fedcvr_ray.distributed.environment import collect_garbage_seldom, restore_home
from fedcvr_ray.federation.batch import RunBatch
from fedcvr_ray.federation.checkpoint import Saved
from fedcvr_ray.federation.placement import Actors
from fedcvr_ray.federation.worker_group import WorkerGroup
from fedcvr_ray.federation.workers import DataHandle
from fedcvr_ray.results.store import PackedRecord

REPORT_SECONDS = 2.0
START_UP_SECONDS = 120.0
"""The further time that a driver's first step may take, for imports and compilation."""
STALL_FACTOR = 10
"""A step has not stalled until it takes this many times as long as the batch's longest so far."""


@dataclass(frozen=True)
class DriverConfig:
    """What every driver of a sweep is told once."""

    batches: list[Any]
    """References to each batch's runs and their checkpoints."""
    stall_seconds: list[float | None]
    """For each batch, how long a step may take. Only users' code has such a limit."""
    data: dict[str, DataHandle]
    actors: Actors
    group_cores: int
    most_actors: int
    """The most institution actors of one driver. It may have an evaluation worker a core too."""
    checkpoint_seconds: float


@dataclass(repr=False)
class StepResult:
    """A step's results. The receiver empties it, so that Tune does not keep them too.

    Tune formats each result for a debug log that is off, so its `repr` must be cheap.
    """

    records: list[PackedRecord] = field(default_factory=list)
    shares_done: dict[str, float] = field(default_factory=dict)
    checkpoints: dict[str, Saved] = field(default_factory=dict)


class Driver(tune.Trainable):
    def setup(self, config: dict[str, Any], shared: DriverConfig) -> None:  # type: ignore[override]
        restore_home()
        collect_garbage_seldom()
        self.shared = shared
        self.pool = ActorPool(shared.group_cores, shared.most_actors + shared.group_cores)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.number: int = new_config["batch"]
        self.stall_seconds = self.shared.stall_seconds[self.number]
        self.batch: RunBatch | None = None
        return True

    def cleanup(self) -> None:
        """Stops the actors now. At the interpreter's exit, Ray's SIGTERM would print errors."""
        self.pool.stop(self.pool.actors)

    def step(self) -> dict[str, Any]:
        started, starting = time.monotonic(), not self.pool.actors
        if self.stall_seconds:
            # This ends the process, and so its workers, even if a user's code holds the GIL.
            limit = self.stall_seconds + START_UP_SECONDS * starting
            faulthandler.dump_traceback_later(limit, file=2, exit=True)
        try:
            # A new driver reports after one round, which marks the end of its start-up.
            result = self._work(0.0 if starting else REPORT_SECONDS)
        finally:
            faulthandler.cancel_dump_traceback_later()
        if self.stall_seconds and not starting:
            taken = time.monotonic() - started
            self.stall_seconds = max(self.stall_seconds, STALL_FACTOR * taken)
        return {"step": result, "done": self.batch and self.batch.finished}

    def _work(self, seconds: float) -> StepResult:
        shared = self.shared
        if self.batch is None:
            runs, saved = ray.get(shared.batches[self.number])
            data = shared.data[runs[0].data_digest]
            self.batch = RunBatch(
                WorkerGroup(self.pool, runs, data, shared.actors, shared.most_actors), saved
            )
            self.saved_at = time.monotonic()
        records = self.batch.advance(min(seconds, shared.checkpoint_seconds))
        result = StepResult(list(map(PackedRecord.of, records)), self.batch.shares_done())
        if self.batch.active and time.monotonic() - self.saved_at > shared.checkpoint_seconds:
            result.checkpoints, self.saved_at = self.batch.checkpoints(), time.monotonic()
        return result
