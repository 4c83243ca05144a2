"""Takes several runs through their rounds side by side, so that one call carries many."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedcvr_ray.algorithm.messages import Failure, Reply, Request, StackReply, StackRequest, attempt
from fedcvr_ray.algorithm.round import OpenRound, finish, start_round
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.server import Diverged, Server, ServerState
from fedcvr_ray.arrays import Floats, Table, stacked
from fedcvr_ray.federation.checkpoint import Checkpoint, Saved, restore, save
from fedcvr_ray.federation.cost import seconds_of
from fedcvr_ray.federation.placement import stacks_of
from fedcvr_ray.federation.records import baseline_record, failed_record, federated_record
from fedcvr_ray.federation.worker_group import WorkerGroup
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.strategies.state import Leaves
from fedcvr_ray.strategies.traits import Use

UNSCORED_BYTES = 4 * 1024 * 1024
"""Weights wait to be scored, many rounds at a time, until they take this much memory."""
_NOBODY = np.empty(0, np.int64)


@dataclass
class Progress:
    """How far one run has come."""

    run: Run
    server: Server
    state: ServerState
    cost: float
    """The estimated seconds of a round."""
    uncharged: float = 0.0
    """The estimated seconds of the rounds that `seconds` does not cover yet."""
    seconds: float = 0.0
    diagnostics: list[dict[str, float]] = field(default_factory=list)
    scores: list[Table] = field(default_factory=list)
    unscored: list[Floats] = field(default_factory=list)
    open_round: OpenRound | None = None
    """The server's half of the round, while it waits for the clients' reply."""
    stopped: Diverged | Failure | None = None

    @property
    def ended(self) -> bool:
        return self.stopped is not None or self.state.rounds_done == self.run.settings.rounds


class RunBatch:
    """Runs on one data set that share their workers. Call `advance` until `finished`."""

    def __init__(self, workers: WorkerGroup, saved: Mapping[str, Saved] | None = None) -> None:
        self.workers = workers
        self.baselines = [run for run in workers.runs if run.strategy is None]
        self.active: dict[str, Progress] = {}
        self.records: list[RunRecord] = []
        self._await_scores: Callable[[], dict[str, Any]] = dict
        self._unscored_bytes, self._seconds = 0, seconds_of(workers.runs)
        client_states: dict[str, Leaves] = {}
        for run in workers.runs:
            if run.strategy and (failure := attempt(self._begin, run, saved or {}, client_states)):
                self.records.append(failed_record(run, failure))
        done = {run_id: progress.state.rounds_done for run_id, progress in self.active.items()}
        stacks = stacks_of([each.run for each in self.active.values()], done, workers.pool.cores)
        self._stacks = {own[0].run_id: [self.active[run.run_id] for run in own] for own in stacks}
        for stack_id, failure in workers.open(stacks, client_states).items():
            for progress in self._stacks.pop(stack_id):
                del self.active[progress.run.run_id]
                self.records.append(failed_record(progress.run, failure))

    def _begin(
        self, run: Run, saved: Mapping[str, Saved], client_states: dict[str, Leaves]
    ) -> None:
        server = Server(run)
        cost = self._seconds[run.run_id] / run.settings.rounds
        progress = Progress(run, server, server.first_state(), cost)
        if run.run_id in saved and (point := restore(saved[run.run_id], progress.state)):
            progress.state, progress.seconds = point.state, point.seconds
            progress.diagnostics, progress.scores = point.diagnostic_rows(), [point.scores]
            if point.client_state:
                client_states[run.run_id] = point.client_state
        self.active[run.run_id] = progress

    @property
    def finished(self) -> bool:
        return not (self.active or self.baselines or self.records)

    def shares_done(self) -> dict[str, float]:
        """The share of its rounds that each unfinished run has behind it."""
        return {
            run_id: max(progress.state.rounds_done, 0) / progress.run.settings.rounds
            for run_id, progress in self.active.items()
        }

    def advance(self, seconds: float) -> list[RunRecord]:
        """Works for about this long. Returns the runs that have ended."""
        start, working = time.perf_counter(), list(self.active.values())
        if working:
            with np.errstate(all="ignore"):  # An overflow shows as a diverged run.
                self._rounds(working, start + seconds)
            self._conclude([progress for progress in working if progress.ended], working, start)
        elif self.baselines:
            self._make_baselines(start)
        records, self.records = self.records, []
        return records

    def _rounds(self, working: list[Progress], deadline: float) -> None:
        """A stack starts its next round as soon as its last is in, whatever the others do."""
        for stack_id in self._stacks:
            self._ask(stack_id)
        for stack_id, answer in self.workers.replies():
            self._step_stack(self._stacks[stack_id], answer)
            if time.perf_counter() < deadline:
                self._ask(stack_id)
            if self._unscored_bytes > UNSCORED_BYTES:
                self._start_scoring(working)

    def _ask(self, stack_id: str) -> None:
        stack = self._stacks[stack_id]
        requests = list(map(_next_request, stack))
        if going := next(filter(None, requests), None):
            # A run that has stopped keeps its row in the stack, and asks nobody.
            idle = going._replace(clients=_NOBODY)
            rows = [request or idle for request in requests]
            self.workers.ask(stack_id, StackRequest.of(rows, stack[0].run.layout.clients))

    def _step_stack(self, stack: list[Progress], answer: StackReply | Failure) -> None:
        replies: Iterable[Reply | Failure] = (
            [answer] * len(stack) if isinstance(answer, Failure) else answer.of_each_run()
        )
        for progress, reply in zip(stack, replies, strict=True):
            if not progress.stopped:
                self._step(progress, reply)

    def _step(self, progress: Progress, reply: Reply | Failure) -> None:
        if isinstance(reply, Failure):
            progress.stopped = reply
            return
        assert progress.open_round is not None
        outcome = attempt(finish, progress.open_round, reply)
        if isinstance(outcome, (Diverged, Failure)):
            progress.stopped = outcome
            return
        progress.state, diagnostics = outcome
        if not diagnostics:
            return
        progress.diagnostics.append(diagnostics)
        if not progress.run.validating:
            progress.unscored.append(progress.state.model)
            self._unscored_bytes += progress.state.weights.nbytes

    def _start_scoring(self, runs: list[Progress]) -> None:
        """Scores in the background, while the next rounds train."""
        self._collect_scores()
        histories = {each.run.run_id: np.array(each.unscored) for each in runs if each.unscored}
        for progress in runs:
            progress.unscored = []
        self._unscored_bytes -= sum(history.nbytes for history in histories.values())
        self._await_scores = self.workers.score(histories)

    def _collect_scores(self) -> None:
        for run_id, scores in self._await_scores().items():
            if isinstance(scores, Failure):
                self.active[run_id].stopped = scores
            else:
                self.active[run_id].scores.append(scores)
        self._await_scores = dict

    def _conclude(self, ended: list[Progress], working: list[Progress], start: float) -> None:
        evaluations: dict[str, Any] = {}
        partitions: dict[str, Table] = {}
        if ended:
            self._start_scoring(ended)
            finals = {each.run.run_id: self._final(each) for each in ended if not each.stopped}
            whole = [progress for progress in ended if not progress.stopped]
            finals = {each.run.run_id: finals[each.run.run_id] for each in whole}
            await_evaluations = self.workers.conclude(finals)
            described = [each.run.run_id for each in whole if not each.run.validating]
            partitions = self.workers.partitions(described) if described else {}
            self._collect_scores()
            evaluations = await_evaluations()
        _charge(working, time.perf_counter() - start)
        for progress in ended:
            run_id = progress.run.run_id
            del self.active[run_id]
            outcome = progress.stopped or evaluations[run_id]
            point = _checkpoint(progress, [])
            self.records.append(
                federated_record(progress.run, point, outcome, partitions.get(run_id, {}))
            )

    def _final(self, progress: Progress) -> Floats:
        """The weights to evaluate: the server's, or each client's own."""
        run, weights = progress.run, progress.state.model
        if Use.PERSONAL not in run.traits.uses:
            return weights
        personal = self.workers.personal_weights(run.run_id, weights)
        if isinstance(personal, Failure):
            progress.stopped = personal
            return weights
        return np.vstack([personal, weights])

    def _make_baselines(self, start: float) -> None:
        count = self.workers.pool.cores
        runs, self.baselines = self.baselines[:count], self.baselines[count:]
        results = self.workers.baselines([run.run_id for run in runs])
        seconds = (time.perf_counter() - start) / len(runs)
        self.records += [
            baseline_record(*pair, seconds) for pair in zip(runs, results, strict=True)
        ]

    def checkpoints(self) -> dict[str, Saved]:
        """All that a new batch needs to go on from here, for each run that can be saved."""
        self._start_scoring(list(self.active.values()))
        self._collect_scores()
        saved = {}
        for run_id, progress in self.active.items():
            if not progress.ended and progress.server.keeps_no_state():
                keeps = Use.CLIENT_STATE in progress.run.traits.uses
                client_state = self.workers.client_state(run_id) if keeps else []
                if point := save(_checkpoint(progress, client_state)):
                    saved[run_id] = point
        return saved


def _next_request(progress: Progress) -> Request | None:
    if progress.ended:
        return None
    progress.open_round = start_round(progress.server, progress.state)
    request = attempt(progress.open_round.__next__)
    if isinstance(request, Failure):
        progress.stopped = request
        return None
    progress.uncharged += progress.cost
    return request


def _charge(runs: list[Progress], seconds: float) -> None:
    """Shares out wall time by the work that each run did in it."""
    total = sum(progress.uncharged for progress in runs) or 1.0
    for progress in runs:
        progress.seconds += seconds * progress.uncharged / total
        progress.uncharged = 0.0


def _checkpoint(progress: Progress, client_state: Leaves) -> Checkpoint:
    rows = progress.diagnostics
    diagnostics = {
        name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())
    }
    return Checkpoint(
        progress.state, diagnostics, stacked(progress.scores), progress.seconds, client_state
    )
