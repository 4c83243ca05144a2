"""How far a stack and each of its runs have come."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedcvr_ray.algorithm.diagnostics import RoundLog, diagnostics
from fedcvr_ray.algorithm.messages import Failure, Reply, Request, attempt
from fedcvr_ray.algorithm.round import OpenRound, finish, start_round
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.server import Diverged, Server
from fedcvr_ray.arrays import Floats
from fedcvr_ray.federation.records import History


@dataclass
class RunProgress:
    run: Run
    stack: "StackProgress"
    row: int
    history: History = field(default_factory=History)
    stopped: Diverged | Failure | None = None

    @property
    def ended(self) -> bool:
        return self.stopped is not None or self.stack.state.rounds_done == self.run.settings.rounds

    @property
    def weights(self) -> Floats:
        weights: Floats = self.stack.state.models[self.row].copy()
        return weights


class StackProgress:
    """The server's half of a stack's rounds. Call `request` and `take` in turn."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.server = Server(runs)
        self.state = self.server.first_state()
        self.runs = [RunProgress(run, self, row) for row, run in enumerate(runs)]
        self.uncharged_rounds = 0
        """Those that its runs' `seconds` do not cover yet."""
        self._open_round: OpenRound | None = None
        self._logs: list[RoundLog] = []
        self._models: list[Floats] = []

    def request(self) -> Request | None:
        """Begins the next round, unless all the runs have ended."""
        if all(each.ended for each in self.runs):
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
        for row, stop in result.stopped.items():
            self.runs[row].stopped = self.runs[row].stopped or stop
        if result.log:
            self._logs.append(result.log)
            if not self.server.run.validating:
                self._models.append(self.state.models)

    def fail(self, failure: Failure) -> None:
        for each in self.runs:
            each.stopped = each.stopped or failure

    @property
    def unscored_bytes(self) -> int:
        return len(self._models) * self.state.weights.nbytes

    def flush(self) -> dict[str, Floats]:
        """Adds the latest rounds to the runs' histories. Returns their weights, to be scored."""
        logs, models, self._logs, self._models = self._logs, np.array(self._models), [], []
        columns, unscored = diagnostics(self.server.run, logs) if logs else {}, {}
        first = self.state.rounds_done + 1 - len(logs)
        for each in self.runs:
            stop = each.stopped
            count = stop.round_number - first if isinstance(stop, Diverged) else len(logs)
            if count > 0 and not isinstance(stop, Failure):
                own = {name: values[each.row, :count].copy() for name, values in columns.items()}
                each.history.diagnostics.append(own)
                if len(models):
                    unscored[each.run.run_id] = np.ascontiguousarray(models[:count, each.row])
        return unscored
