"""Takes several runs through their rounds side by side, so that one call carries many."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fedcvr_ray.algorithm.messages import Failure, attempt
from fedcvr_ray.arrays import Floats, Table, stacked
from fedcvr_ray.federation.checkpoint import Checkpoint, Saved, restore, save
from fedcvr_ray.federation.cost import seconds_of
from fedcvr_ray.federation.placement import Stack, stacks_of
from fedcvr_ray.federation.progress import RunProgress, StackProgress
from fedcvr_ray.federation.records import History, baseline_record, failed_record, federated_record
from fedcvr_ray.federation.worker_group import WorkerGroup
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.strategies.state import Leaves
from fedcvr_ray.strategies.traits import Use

UNSCORED_BYTES = 4 * 1024 * 1024
"""Weights wait to be scored, many rounds at a time, until they take this much memory."""


class RunBatch:
    """Runs on one data set that share their workers. Call `advance` until `finished`."""

    def __init__(self, workers: WorkerGroup, saved: Mapping[str, Saved] | None = None) -> None:
        self.workers, self._saved = workers, saved or {}
        self.baselines = [run for run in workers.runs if run.strategy is None]
        self.active: dict[str, RunProgress] = {}
        self.records: list[RunRecord] = []
        self._stacks: dict[str, StackProgress] = {}
        self._await_scores: Callable[[], dict[str, Any]] = dict
        self._seconds = seconds_of(workers.runs)
        federated = [run for run in workers.runs if run.strategy]
        begun, client_states = [], dict[str, Leaves]()
        for stack in stacks_of(federated, self._saved, workers.pool.cores):
            if failure := attempt(self._begin, stack, client_states):
                self.records += [failed_record(run, failure) for run in stack]
            else:
                begun.append(stack)
        for stack_id, failure in workers.open(begun, client_states).items():
            self._stacks[stack_id].fail(failure)

    def _begin(self, runs: Stack, client_states: dict[str, Leaves]) -> None:
        stack, stack_id = StackProgress(runs), runs[0].run_id
        if stack_id in self._saved and (point := restore(self._saved[stack_id], stack.state)):
            stack.state = point.state
            stack.histories[0] = History([point.diagnostics], [point.scores], point.seconds)
            if point.client_state:
                client_states[stack_id] = point.client_state
        self._stacks[stack_id] = stack
        self.active |= {run.run_id: RunProgress(run, stack, row) for row, run in enumerate(runs)}

    @property
    def finished(self) -> bool:
        return not (self.active or self.baselines or self.records)

    def shares_done(self) -> dict[str, float]:
        """The share of its rounds that each unfinished run has behind it."""
        return {
            run_id: max(progress.stack.state.rounds_done, 0) / progress.run.settings.rounds
            for run_id, progress in self.active.items()
        }

    def advance(self, seconds: float) -> list[RunRecord]:
        """Works for about this long. Returns the runs that have ended."""
        start, working = time.perf_counter(), list(self.active.values())
        if working:
            with np.errstate(all="ignore"):  # An overflow shows as a diverged run.
                self._rounds(start + seconds)
            self._conclude([progress for progress in working if progress.ended], start)
        elif self.baselines:
            self._make_baselines(start)
        records, self.records = self.records, []
        return records

    def _rounds(self, deadline: float) -> None:
        """A stack starts its next round as soon as its last is in, whatever the others do."""
        unscored_bytes = sum(stack.unscored_bytes for stack in self._stacks.values())
        for stack_id in self._stacks:
            self._ask(stack_id)
        for stack_id, reply in self.workers.replies():
            stack = self._stacks[stack_id]
            stack.take(reply)
            if time.perf_counter() < deadline:
                self._ask(stack_id)
            unscored_bytes += stack.state.weights.nbytes
            if unscored_bytes > UNSCORED_BYTES:
                self._start_scoring(self._stacks.values())
                unscored_bytes = 0

    def _ask(self, stack_id: str) -> None:
        if request := self._stacks[stack_id].request():
            self.workers.ask(stack_id, request)

    def _start_scoring(self, stacks: Iterable[StackProgress]) -> None:
        """Scores in the background, while the next rounds train."""
        self._collect_scores()
        histories = {run_id: own for stack in stacks for run_id, own in stack.flush().items()}
        self._await_scores = self.workers.score(histories)

    def _collect_scores(self) -> None:
        for run_id, scores in self._await_scores().items():
            if isinstance(scores, Failure):
                self.active[run_id].fail(scores)
            else:
                self.active[run_id].history.scores.append(scores)
        self._await_scores = dict

    def _conclude(self, ended: list[RunProgress], start: float) -> None:
        evaluations: dict[str, Any] = {}
        partitions: dict[str, Table] = {}
        if ended:
            self._start_scoring(dict.fromkeys(progress.stack for progress in ended))
            finals = {each.run.run_id: self._final(each) for each in ended if not each.stopped}
            whole = [progress for progress in ended if not progress.stopped]
            finals = {each.run.run_id: finals[each.run.run_id] for each in whole}
            await_evaluations = self.workers.conclude(finals)
            described = [each.run.run_id for each in whole if not each.run.validating]
            partitions = self.workers.partitions(described) if described else {}
            self._collect_scores()
            evaluations = await_evaluations()
        self._charge(time.perf_counter() - start)
        for progress in ended:
            run, weights = progress.run, progress.weights
            del self.active[run.run_id]
            outcome = progress.stopped or evaluations[run.run_id]
            partition = partitions.get(run.run_id, {})
            self.records.append(
                federated_record(run, progress.history, outcome, weights, partition)
            )

    def _charge(self, seconds: float) -> None:
        """Shares out wall time by the work that each run did in it."""
        work = {
            run_id: self._seconds[run_id] * each.stack.uncharged_rounds / each.run.settings.rounds
            for run_id, each in self.active.items()
        }
        total = sum(work.values()) or 1.0
        for run_id, progress in self.active.items():
            progress.history.seconds += seconds * work[run_id] / total
            progress.stack.uncharged_rounds = 0

    def _final(self, progress: RunProgress) -> Floats:
        """The weights to evaluate: the server's, or each client's own."""
        run, weights = progress.run, progress.weights
        if Use.PERSONAL not in run.traits.uses:
            return weights
        personal = self.workers.personal_weights(run.run_id, weights)
        if isinstance(personal, Failure):
            progress.fail(personal)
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
        self._start_scoring(self._stacks.values())
        self._collect_scores()
        saved = {}
        for run_id, progress in self.active.items():
            stack, history = progress.stack, progress.history
            if not progress.ended and (state := stack.server.state_of(stack.state, progress.row)):
                keeps = Use.CLIENT_STATE in progress.run.traits.uses
                client_state = self.workers.client_state(run_id) if keeps else []
                tables = stacked(history.diagnostics), stacked(history.scores)
                if point := save(Checkpoint(state, *tables, history.seconds, client_state)):
                    saved[run_id] = point
        return saved
