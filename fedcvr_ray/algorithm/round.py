"""The round. Every run, the audit, the network baselines and fine-tuning go through it.

It has two halves, which meet at the `yield` of `server_round` and may run on different machines.
Both serve a whole stack of runs at once.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import numpy as np

from fedcvr_ray.algorithm.attacks import as_sent
from fedcvr_ray.algorithm.messages import Failure, Reply, Request
from fedcvr_ray.algorithm.opening import first_intercepts, opening_run
from fedcvr_ray.algorithm.server import RoundResult, Server, ServerState
from fedcvr_ray.errors import FedCVRError

if TYPE_CHECKING:  # A driver needs only the server's half, and so imports no training code.
    from fedcvr_ray.algorithm.client_block import ClientBlock

OpenRound = Generator[Request, Reply, RoundResult]
BUFFER_SIZE = 1024
"""numpy copies rows that are shorter than its buffer to broadcast them, at twice the cost."""


def server_round(server: Server, state: ServerState) -> OpenRound:
    """Yields the request for the clients, and goes on when it is sent their merged reply."""
    number = state.rounds_done + 1
    cohorts, broadcast = server.cohorts(number), server.broadcast(state)

    reply = yield Request(number, state.weights, state.clips, cohorts.clients, broadcast)

    means = server.aggregate(reply, cohorts.first, number, state.clips)  # a release, or a rule
    strategy_states = server.receive(reply, cohorts.first, number, state.strategy_states)
    steps, strategy_states, failures = server.step(means, strategy_states)
    weights = (state.weights + steps).astype(np.float32)
    return server.conclude(state, cohorts, reply, means, weights, strategy_states, failures)


@np.errstate()  # Leaving it restores the buffer's size.
def client_round(block: "ClientBlock", request: Request) -> Reply:
    """What the clients of one block do with a request, a few at a time."""
    np.setbufsize(BUFFER_SIZE)
    block = block.for_round(request)
    strategy, mechanism, sums = block.strategy, block.run.mechanism, block.new_sums(request)
    for chunk in block.chunks(request):
        training, state = block.training(chunk, request, sums), block.state_of(chunk)
        clients = training.as_clients()
        if "client_step" in strategy.hooks:
            updates = strategy.client_step(clients, request.weights[0], state)
        else:  # The plain step serves all the runs of a stack at once.
            updates = training.train(request.weights, by_run=True)
        clips = request.clips[chunk.runs]
        clipped = mechanism.protect(updates, chunk.ids, chunk.sizes, request.round_number, clips)
        sums.add(chunk, clients.sent, as_sent(block.run, chunk.ids, updates), clipped)
        strategy.client_finish(clients, updates, state)
        block.keep_state(chunk, state)
    return sums.reply()


def start_round(server: Server, state: ServerState) -> OpenRound:
    """The stack's next round, which may be its opening one."""
    return _opening_round(server) if state.rounds_done < 0 else server_round(server, state)


def _opening_round(server: Server) -> OpenRound:
    """Estimates the outcomes' shares through the same round, and starts the intercepts there."""
    opener = Server(list(map(opening_run, server.runs)))
    result = yield from server_round(opener, opener.first_state()._replace(rounds_done=-1))
    intercepts = list(map(first_intercepts, server.runs, np.nan_to_num(result.state.weights)))
    return RoundResult(server.first_state(intercepts), None, result.stopped)


def finish(open_round: OpenRound, reply: Reply) -> RoundResult:
    try:
        open_round.send(reply)
    except StopIteration as end:
        result: RoundResult = end.value
        return result
    raise AssertionError("A round makes one request.")


def rounds_in_process(
    server: Server, block: "ClientBlock", state: ServerState
) -> Iterator[RoundResult]:
    """The rest of a lone run whose clients are all in one block. It ends early if it diverges."""
    while state.rounds_done < server.run.settings.rounds:
        with np.errstate(all="ignore"):  # An overflow shows as a diverged run.
            open_round = start_round(server, state)
            result = finish(open_round, client_round(block, next(open_round)))
        if isinstance(stop := result.stopped.get(0), Failure):
            raise FedCVRError(stop.message)
        yield result
        if stop:
            return
        state = result.state
