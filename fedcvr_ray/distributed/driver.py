"""The driver actor, which Tune reuses for trial after trial. A trial is a batch of runs.

It holds weights and server moments. Of the rows it has only references, which it never opens.
"""

import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import tune

from fedcvr_ray.distributed.actors import RayWorkers
from fedcvr_ray.distributed.environment import restore_home
from fedcvr_ray.federation.checkpoint import Saved
from fedcvr_ray.federation.placement import Actors
from fedcvr_ray.federation.rounds import Batch
from fedcvr_ray.federation.team import Team
from fedcvr_ray.federation.workers import DataHandle
from fedcvr_ray.results.record import RunRecord

REPORT_SECONDS = 2.0


@dataclass(frozen=True)
class Brief:
    """What every driver of a sweep is told once."""

    batches: list[Any]
    """References to each batch's runs and their checkpoints."""
    data: dict[str, DataHandle]
    actors: Actors
    team_cores: int
    most_actors: int
    checkpoint_seconds: float


@dataclass
class StepResult:
    """A step's results. The receiver empties it, so that Tune does not keep them too."""

    records: list[RunRecord] = field(default_factory=list)
    shares_done: dict[str, float] = field(default_factory=dict)
    checkpoints: dict[str, Saved] = field(default_factory=dict)


class Driver(tune.Trainable):
    def setup(self, config: dict[str, Any], brief: Brief) -> None:  # type: ignore[override]
        restore_home()
        self.brief = brief
        self.workers = RayWorkers(brief.team_cores, brief.most_actors)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.number: int = new_config["batch"]
        self.batch: Batch | None = None
        return True

    def cleanup(self) -> None:
        """Handles that were left to the interpreter's exit could meet Ray's SIGTERM, noisily."""
        self.workers.dismiss(self.workers.actors)

    def step(self) -> dict[str, Any]:
        brief = self.brief
        if self.batch is None:
            runs, saved = ray.get(brief.batches[self.number])
            data = brief.data[runs[0].data_digest]
            self.batch = Batch(
                Team(self.workers, runs, data, brief.actors, brief.most_actors), saved
            )
            self.saved_at = time.monotonic()
        records = self.batch.advance(min(REPORT_SECONDS, brief.checkpoint_seconds))
        parcel = StepResult(records, self.batch.shares_done())
        if self.batch.active and time.monotonic() - self.saved_at > brief.checkpoint_seconds:
            parcel.checkpoints, self.saved_at = self.batch.checkpoints(), time.monotonic()
        return {"parcel": parcel, "done": self.batch.finished}
