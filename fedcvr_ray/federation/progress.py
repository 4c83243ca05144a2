"""How far a stack and each of its runs have come."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedcvr_ray.algorithm.diagnostics import RoundLog, diagnostics
from fedcvr_ray.algorithm.messages import Failure, Reply, Request, attempt
from fedcvr_ray.algorithm.round import OpenRound, finish, start_round
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.server import Diverged, Server
from fedcvr_ray.arrays import Floats
from fedcvr_ray.federation.records import History


class StackProgress:
    """The server's half of a stack's rounds. Call `request` and `take` in turn."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.server = Server(runs)
        self.state = self.server.first_state()
        self.histories = [History() for _ in runs]
        self.stopped: dict[int, Diverged | Failure] = {}
        """The runs that have gone wrong, by their row."""
        self.uncharged_rounds = 0
        """Those that its runs' `seconds` do not cover yet."""
        self._open_round: OpenRound | None = None
        self._logs: list[RoundLog] = []
        self._models: list[Floats] = []

    @property
    def finished(self) -> bool:
        return self.state.rounds_done == self.server.run.settings.rounds

    def request(self) -> Request | None:
        """Begins the next round, unless all the runs have ended."""
        if self.finished or len(self.stopped) == len(self.histories):
            return None
        self._open_round = start_round(self.server, self.state)
        request = attempt(self._open_round.__next__)
        if isinstance(request, Failure):
            self.fail(request)
            return None
        self.uncharged_rounds += 1
        return request

    def take(self, reply: Reply | Failure) -> None:
        """Ends the round with the clients' merged reply."""
        assert self._open_round is not None
        result = reply if isinstance(reply, Failure) else attempt(finish, self._open_round, reply)
        if isinstance(result, Failure):
            self.fail(result)
            return
        self.state = result.state
        self.stopped = result.stopped | self.stopped
        if result.log:
            self._logs.append(result.log)
            if not self.server.run.validating:
                self._models.append(self.state.models)

    def fail(self, failure: Failure) -> None:
        self.stopped = dict.fromkeys(range(len(self.histories)), failure) | self.stopped

    @property
    def unscored_bytes(self) -> int:
        return len(self._models) * self.state.weights.nbytes

    def flush(self) -> dict[str, Floats]:
        """Adds the latest rounds to the runs' histories. Returns their weights, to be scored."""
        logs, models, self._logs, self._models = self._logs, np.array(self._models), [], []
        columns, unscored = diagnostics(self.server.run, logs) if logs else {}, {}
        first = self.state.rounds_done + 1 - len(logs)
        for row, run in enumerate(self.server.runs):
            stop = self.stopped.get(row)
            count = stop.round_number - first if isinstance(stop, Diverged) else len(logs)
            if count > 0 and not isinstance(stop, Failure):
                own = {name: values[row, :count].copy() for name, values in columns.items()}
                self.histories[row].diagnostics.append(own)
                if len(models):
                    unscored[run.run_id] = np.ascontiguousarray(models[:count, row])
        return unscored


class RunProgress(NamedTuple):
    """One run of a stack. The stack does not point back, so it is freed with its last run."""

    run: Run
    stack: StackProgress
    row: int

    @property
    def history(self) -> History:
        return self.stack.histories[self.row]

    @property
    def stopped(self) -> Diverged | Failure | None:
        return self.stack.stopped.get(self.row)

    @property
    def ended(self) -> bool:
        return self.stack.finished or self.row in self.stack.stopped

    @property
    def weights(self) -> Floats:
        weights: Floats = self.stack.state.models[self.row].copy()
        return weights

    def fail(self, failure: Failure) -> None:
        self.stack.stopped[self.row] = failure
