"""One pass of Ray Tune over some batches of runs. Each batch is a trial."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ray import tune
from ray.tune.schedulers import FIFOScheduler

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.distributed import environment
from fedcvr_ray.distributed.capacity import Allocation
from fedcvr_ray.distributed.driver import Driver, DriverConfig, StepResult

SECONDS_BETWEEN_CHECKS = 1.0
WAITING_TRIALS = 8
"""On a cluster, at least this many trials wait for cores. That is what its autoscaler sees."""


class Loss(NamedTuple):
    """How a trial ended that did not finish."""

    error: Exception | None
    silent_seconds: float


def run_trials(
    allocation: Allocation,
    shared: DriverConfig,
    scratch: Path,
    receive: Callable[[StepResult], None],
    gives_up: Callable[[float], bool],
) -> dict[int, Loss]:
    """Returns the batches that were lost, by their numbers.

    Every second, `gives_up` is told for how long no trial has been running, and may end the pass.
    """
    bundles = tune.PlacementGroupFactory([{"CPU": 1}] * allocation.group_cores, strategy="PACK")
    collector = _Collector(receive, gives_up)
    configs = [settings_covered(batch) for batch in allocation.batches]
    space = {
        "batch": tune.grid_search(list(range(len(configs)))),
        "settings": tune.sample_from(lambda config: configs[config["batch"]]),
    }
    waiting = max(allocation.groups + 1, WAITING_TRIALS)
    with environment.variables({"TUNE_MAX_PENDING_TRIALS_PG": str(waiting)}):
        trials = tune.run(
            tune.with_parameters(Driver, shared=shared),
            name="sweep",
            config=space,
            resources_per_trial=bundles,
            max_concurrent_trials=allocation.most_groups,
            reuse_actors=True,
            scheduler=collector,
            stop=_Stopper(collector.is_over),
            storage_path=str(scratch / "tune"),
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        ).trials
    # Tune keeps the last parameters, and so would keep rows and keys in a caller's own Ray.
    tune.with_parameters(Driver, shared=None)
    if collector.error:
        raise collector.error
    return {
        trial.config["batch"]: Loss(trial.get_pickled_error(), collector.silences.get(trial, 0.0))
        for trial in trials
        if trial.status == trial.ERROR
    }


def settings_covered(runs: Sequence[Run]) -> dict[str, Any]:
    """Returns each setting that the runs use: its value, or a list of their different values."""
    values: dict[str, list[Any]] = defaultdict(list)
    for run in runs:
        for name, value in run.settings.flat().items():
            if value is not None and name not in run.unused and value not in values[name]:
                values[name].append(value)
    return {name: own if len(own) > 1 else own[0] for name, own in values.items()}


class _Stopper(tune.Stopper):
    """Tune asks this several times a second whether the pass is over."""

    def __init__(self, is_over: Callable[[], bool]) -> None:
        self.is_over = is_over

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune writes its stopper to disk, so that copy must not lead to the runs' privacy keys."""
        return _Stopper, (bool,)

    def __call__(self, *_: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.is_over()


class _Collector(FIFOScheduler):
    """Passes on each step's result. As a `tune.Callback`, it would make Tune import wandb."""

    def __init__(
        self, receive: Callable[[StepResult], None], gives_up: Callable[[float], bool]
    ) -> None:
        super().__init__()
        self.receive, self.gives_up = receive, gives_up
        self.error: Exception | None = None
        self.given_up = False
        self.checked_at = self.busy_at = time.monotonic()
        self.heard_at: dict[Any, float | None] = {}
        """When each unfinished trial last gave a result. None until it has."""
        self.silences: dict[Any, float] = {}

    def is_over(self) -> bool:
        now = time.monotonic()
        if now - self.checked_at > SECONDS_BETWEEN_CHECKS and not (self.given_up or self.error):
            self.checked_at = now
            if any(trial.status == trial.RUNNING for trial in self.heard_at):
                self.busy_at = now
            self._pass_on(StepResult())  # The time left is worked out again, even without news.
            self.given_up = self.gives_up(now - self.busy_at)
        return self.given_up or self.error is not None

    def _pass_on(self, step: StepResult) -> None:
        try:
            self.receive(step)
        except Exception as error:  # Tune would wrap it, and blame the trial.
            self.error = error
        step.records, step.checkpoints, step.shares_done = [], {}, {}

    def on_trial_add(self, _controller: Any, trial: Any) -> None:
        self.heard_at[trial] = None

    def on_trial_result(self, _controller: Any, trial: Any, result: dict[str, Any]) -> str:
        self._pass_on(result["step"])
        self.heard_at[trial], self.busy_at = time.time(), time.monotonic()
        return self.CONTINUE

    def on_trial_complete(self, controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self.on_trial_result(controller, trial, result)
        del self.heard_at[trial]

    def on_trial_error(self, _controller: Any, trial: Any) -> None:
        since = self.heard_at.pop(trial, None) or trial.run_metadata.start_time
        self.silences[trial] = time.time() - since if since else 0.0
