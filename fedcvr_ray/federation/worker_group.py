"""A driver's calls to the workers of a batch of runs. One call carries many stacks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fedcvr_ray.algorithm.messages import Failure, Reply, Request
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import Floats, Table, stacked
from fedcvr_ray.federation.placement import Actors, Stack, evaluation_worker_count, place
from fedcvr_ray.federation.workers import (
    DataHandle,
    Future,
    LazyClass,
    WorkerHandle,
    WorkerPool,
    gather,
)
from fedcvr_ray.strategies.state import Leaves

if TYPE_CHECKING:
    from fedcvr_ray.baselines.run import BaselineResult
    from fedcvr_ray.evaluation.evaluator import Evaluation
    from fedcvr_ray.federation.evaluation_worker import EvaluationWorker
    from fedcvr_ray.federation.institution import Institution
else:
    EvaluationWorker = LazyClass("fedcvr_ray.federation.evaluation_worker", "EvaluationWorker")
    Institution = LazyClass("fedcvr_ray.federation.institution", "Institution")

Value = TypeVar("Value")
Answer = Reply | Failure


class WorkerGroup:
    """The institutions and evaluation workers of a batch. Callers name runs and stacks.

    Stacks do not wait for each other. Whenever a core is free, the idle institution with the most
    work waiting gets all of it in one call. So small sites are called seldom, and the institutions
    train some stacks while the driver steps others.
    """

    def __init__(
        self,
        pool: WorkerPool,
        runs: Sequence[Run],
        data: DataHandle,
        actors: Actors = 1,
        most_actors: int = 1,
    ) -> None:
        self.pool, self.runs, self.data = pool, runs, data
        self._actors, self._most_actors = actors, most_actors
        count = evaluation_worker_count(runs, pool.cores)
        self._evaluated_by = {run.run_id: f"evaluation #{i % count}" for i, run in enumerate(runs)}
        self._trained_by: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        """For each stack, its institutions and the seconds that each spends on a round of it."""
        self._waiting: dict[str, dict[str, Request]] = defaultdict(dict)
        self._waiting_seconds: dict[str, float] = defaultdict(float)
        self._running: dict[Future[dict[str, Answer]], str] = {}
        self._replies: dict[str, list[Answer]] = defaultdict(list)

    def _institution(self, name: str) -> "WorkerHandle[Institution]":
        return WorkerHandle(self.pool, name)

    def _evaluation_worker(self, name: str) -> "WorkerHandle[EvaluationWorker]":
        return WorkerHandle(self.pool, name)

    def open(
        self, stacks: Sequence[Stack], client_states: Mapping[str, Leaves]
    ) -> dict[str, Failure]:
        """Hands out the runs, with the clients' state of those that resume.

        Returns the stacks that could not start.
        """
        cores = self.pool.cores
        self.placement = place(stacks, self._actors, cores, self._most_actors) if stacks else {}
        for name, shards in self.placement.items():
            for stack, _, seconds in shards:
                self._trained_by[stack[0].run_id][name] += seconds
        # One call more than the cores keeps them busy while the driver steps other stacks. With a
        # single stack, it would only slow the calls that the round is waiting for.
        self._most_calls = cores + (cores > 1 and len(stacks) > 1)
        evaluated = self._by_evaluation_worker({run.run_id: run for run in self.runs})
        self.pool.start(
            dict.fromkeys(self.placement, Institution) | dict.fromkeys(evaluated, EvaluationWorker)
        )
        description, sites = self.data.description, self.data.sites.values()

        def calls() -> Iterator[Future[dict[str, Failure] | None]]:
            for name in self.placement:
                yield self._open_institution(name, client_states)
            for name, runs in evaluated.items():
                worker = self._evaluation_worker(name)
                yield worker.submit(EvaluationWorker.open, [*runs.values()], description, *sites)

        return _joined([failures or {} for failures in gather(self.pool, calls())])

    def _open_institution(
        self, name: str, client_states: Mapping[str, Leaves]
    ) -> Future[dict[str, Failure]]:
        assignments = [
            (stack, shard, saved and [leaf[shard.start : shard.stop] for leaf in saved])
            for stack, shard, _ in self.placement[name]
            for saved in [client_states.get(stack[0].run_id)]
        ]
        sites = [self.data.sites[site] for site in {shard.site for _, shard, _ in assignments}]
        schema = self.data.description.schema
        return self._institution(name).submit(Institution.open, assignments, schema, *sites)

    def ask(self, stack_id: str, request: Request) -> None:
        """Queues one round of a stack. Its reply comes from `replies`."""
        for name, seconds in self._trained_by[stack_id].items():
            self._waiting[name][stack_id] = request
            self._waiting_seconds[name] += seconds

    def replies(self) -> Iterator[tuple[str, Answer]]:
        """Yields each stack's merged reply until none is owed. The caller may ask meanwhile."""
        while self._fill_cores():
            future = self.pool.first_done(list(self._running))
            del self._running[future]
            for stack_id, reply in future.result().items():
                earlier = self._replies[stack_id]
                if len(earlier) + 1 < len(self._trained_by[stack_id]):
                    earlier.append(reply)
                else:
                    yield stack_id, _merged(reply, self._replies.pop(stack_id))

    def _fill_cores(self) -> bool:
        """Sends waiting requests to idle institutions. Returns whether any call is under way."""
        while len(self._running) < self._most_calls:
            idle = [name for name in self._waiting if name not in self._running.values()]
            if not idle:
                break
            name = max(idle, key=self._waiting_seconds.__getitem__)
            del self._waiting_seconds[name]
            future = self._institution(name).submit(Institution.train, self._waiting.pop(name))
            self._running[future] = name
        return bool(self._running)

    def client_state(self, run_id: str) -> Leaves:
        """Returns what a run's clients keep between rounds, in the clients' order."""
        institutions = map(self._institution, self._trained_by[run_id])
        calls = (each.submit(Institution.client_state, run_id) for each in institutions)
        parts = [part for parts in gather(self.pool, calls) for part in parts]
        states = [state for _, state in sorted(parts, key=itemgetter(0))]
        return [np.concatenate(leaves) for leaves in zip(*states, strict=True)]

    def personal_weights(self, run_id: str, weights: Floats) -> Floats | Failure:
        """Returns each client's own model, in the clients' order."""
        institutions = map(self._institution, self._trained_by[run_id])
        calls = (
            each.submit(Institution.personal_weights, run_id, weights) for each in institutions
        )
        parts = []
        for answer in gather(self.pool, calls):
            if isinstance(answer, Failure):
                return answer
            parts += answer
        return np.concatenate([own for _, own in sorted(parts, key=itemgetter(0))])

    def partitions(self, run_ids: Sequence[str]) -> dict[str, Table]:
        """Returns, for each run, how its sites are divided into clients."""
        institutions = map(self._institution, self.placement)
        calls = (each.submit(Institution.describe, run_ids) for each in institutions)
        parts = [part for parts in gather(self.pool, calls) for part in parts]
        tables: dict[str, list[Table]] = {run_id: [] for run_id in run_ids}
        for run_id, _, table in sorted(parts, key=itemgetter(1)):
            tables[run_id].append(table)
        return {run_id: stacked(own) for run_id, own in tables.items()}

    def score(self, histories: Mapping[str, Floats]) -> Callable[[], dict[str, Table | Failure]]:
        """Starts to score each run's weights of many rounds. Call the result to wait for it."""
        return self._evaluate(EvaluationWorker.score, histories)

    def conclude(
        self, finals: Mapping[str, Floats]
    ) -> "Callable[[], dict[str, Evaluation | Failure]]":
        """Starts to evaluate each run's final weights. See `EvaluationWorker.conclude`.

        Call the result to wait for it.
        """
        return self._evaluate(EvaluationWorker.conclude, finals)

    def _evaluate(
        self,
        method: "Callable[[EvaluationWorker, Mapping[str, Floats]], dict[str, Value]]",
        weights: Mapping[str, Floats],
    ) -> Callable[[], dict[str, Value]]:
        futures = [
            self._evaluation_worker(name).submit(method, own)
            for name, own in self._by_evaluation_worker(weights).items()
        ]
        if futures and self.pool.cores == 1:
            self.pool.first_done(futures)  # There is no second core to work in the background.
        return lambda: _joined([future.result() for future in futures])

    def baselines(self, run_ids: Sequence[str]) -> "list[BaselineResult | Failure]":
        def calls() -> "Iterator[Future[BaselineResult | Failure]]":
            for run_id in run_ids:
                worker = self._evaluation_worker(self._evaluated_by[run_id])
                yield worker.submit(EvaluationWorker.baseline, run_id)

        return gather(self.pool, calls())

    def _by_evaluation_worker(self, by_run: Mapping[str, Value]) -> dict[str, dict[str, Value]]:
        shares: dict[str, dict[str, Value]] = defaultdict(dict)
        for run_id, value in by_run.items():
            shares[self._evaluated_by[run_id]][run_id] = value
        return shares


def _merged(total: Answer, others: list[Answer]) -> Answer:
    for reply in others:
        if isinstance(total, Reply):
            total = total.merged(reply) if isinstance(reply, Reply) else reply
    return total


def _joined(parts: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
    return {key: value for part in parts for key, value in part.items()}
