"""The round. Every run, the audit, the network baselines and fine-tuning go through it.

It has two halves, which meet at the `yield` of `server_round` and may run on different machines.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import numpy as np

from fedcvr_ray.algorithm.attacks import as_sent
from fedcvr_ray.algorithm.messages import Reply, Request, StackReply, StackRequest
from fedcvr_ray.algorithm.opening import first_intercepts, opening_run
from fedcvr_ray.algorithm.server import Diverged, RoundResult, Server, ServerState

if TYPE_CHECKING:  # A driver needs only the server's half, and so imports no training code.
    from fedcvr_ray.algorithm.client_block import ClientBlock

OpenRound = Generator[Request, Reply, RoundResult | Diverged]


def server_round(server: Server, state: ServerState) -> OpenRound:
    """Yields the request for the clients, and goes on when it is sent their merged reply."""
    run, strategy, number = server.run, server.strategy, state.rounds_done + 1
    cohort = run.schedule.cohort(number)
    broadcast = strategy.broadcast(state.strategy_state)

    reply = yield Request(number, state.weights, cohort.clients, state.clip, broadcast)

    mean = server.aggregate(reply, cohort, number, state.clip)  # a release, or a strategy's rule
    strategy_state = server.receive(reply, cohort, number, state.strategy_state)
    step, strategy_state = server.step(mean, strategy_state)
    weights = (state.weights + step).astype(np.float32)
    return server.conclude(state, cohort, reply, mean, weights, strategy_state)


def client_round(block: "ClientBlock", request: StackRequest) -> StackReply:
    """What the clients of one block do with a request, a few at a time."""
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
    """The run's next round, which may be its opening one."""
    return _opening_round(server) if state.rounds_done < 0 else server_round(server, state)


def _opening_round(server: Server) -> OpenRound:
    """Estimates the outcomes' shares through the same round, and starts the intercepts there."""
    run, opener = server.run, Server(opening_run(server.run))
    result = yield from server_round(opener, opener.first_state()._replace(rounds_done=-1))
    if isinstance(result, Diverged):
        return result
    return RoundResult(server.first_state(first_intercepts(run, result.state.weights)), {})


def finish(open_round: OpenRound, reply: Reply) -> RoundResult | Diverged:
    try:
        open_round.send(reply)
    except StopIteration as end:
        result: RoundResult | Diverged = end.value
        return result
    raise AssertionError("A round makes one request.")


def rounds_in_process(
    server: Server, block: "ClientBlock", state: ServerState
) -> Iterator[RoundResult | Diverged]:
    """The rest of a run whose clients are all in one block."""
    while state.rounds_done < server.run.settings.rounds:
        with np.errstate(all="ignore"):  # An overflow shows as a diverged run.
            open_round = start_round(server, state)
            request = StackRequest.of([next(open_round)], server.run.layout.clients)
            result = finish(open_round, *client_round(block, request).of_each_run())
        yield result
        if isinstance(result, Diverged):
            return
        state = result.state
