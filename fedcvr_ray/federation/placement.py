"""How many workers a batch has, and which clients each serves. No result depends on it."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Literal, NamedTuple

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.stack import stack_key
from fedcvr_ray.federation.cost import (
    MOST_SITES_WITH_OWN_ACTORS,
    evaluation_seconds,
    is_predictable,
    round_seconds,
    seconds_of,
    whole_round_seconds,
)

Actors = Literal["auto", "client"] | int
Stack = Sequence[Run]
"""Runs with one `stack_key`. The first one's id is the stack's."""


class Shard(NamedTuple):
    """Clients `start` to `stop` of one site."""

    site: str
    start: int
    stop: int


class PlacedShard(NamedTuple):
    stack: Stack
    shard: Shard
    seconds: float
    """The estimated time of one round."""


Placement = dict[str, list[PlacedShard]]
"""Each institution actor's shards, by the actor's name. The busiest actor comes first."""

SECONDS_WORTH_AN_ACTOR = 0.5
"""A further actor must save more time than it takes to start."""
MOST_RUNS_IN_A_STACK = 128
STACK_ROUND_SECONDS = 0.1
"""A stack whose round takes this long gains nothing from further runs."""
STACKS_FOR_A_CORE = 3
"""With several cores, the institutions need some stacks to train while the driver steps others."""


def stacks_of(runs: Sequence[Run], resumed: Container[str], cores: int) -> list[Stack]:
    """Groups the runs that can go through their rounds in step. A `resumed` one goes on alone."""
    alike = defaultdict(list)
    for run in runs:
        alike[run.run_id if run.run_id in resumed else stack_key(run)].append(run)
    fair = len(runs) if cores == 1 else len(runs) // (STACKS_FOR_A_CORE * cores)
    stacks: list[Stack] = []
    for members in alike.values():
        each = whole_round_seconds(members[0])
        most = max(1, min(MOST_RUNS_IN_A_STACK, fair, math.ceil(STACK_ROUND_SECONDS / each)))
        count = math.ceil(len(members) / most)
        stacks += [members[first::count] for first in range(count)]
    return stacks


def institution_count(runs: Sequence[Run], actors: Actors, cores: int) -> int:
    """Returns the most institution actors that runs on one data set can use."""
    clients = max(run.layout.clients for run in runs)
    if actors != "auto":
        return clients if actors == "client" else min(actors, clients)
    sites = len({site for run in runs for site in run.layout.sites})
    return cores if sites > MOST_SITES_WITH_OWN_ACTORS else sites + cores - 1


def evaluation_worker_count(runs: Sequence[Run], cores: int) -> int:
    """Gives evaluation as large a share of the cores as it has of the work."""
    share = sum(map(evaluation_seconds, runs)) / sum(seconds_of(runs).values())
    return max(1, math.floor(cores * share + 0.5))


def place(stacks: Sequence[Stack], actors: Actors, cores: int, most_actors: int) -> Placement:
    """Spreads the stacks' clients over institution actors. `most_actors` limits only "auto"."""
    by_site = defaultdict(list)
    for stack in stacks:
        for placed in _whole_sites(stack):
            by_site[placed.shard.site].append(placed)
    shards = [placed for own in by_site.values() for placed in own]
    if actors == "client":
        placement = _one_per_client(shards)
    elif actors == "auto" and len(by_site) <= min(most_actors, MOST_SITES_WITH_OWN_ACTORS):
        total, placement = _seconds(shards), {}
        spare = most_actors - len(by_site)
        for site, own in by_site.items():
            count = min(_worthwhile_actors(own, cores * _seconds(own) / total), spare + 1)
            spare -= count - 1
            placement |= {f"{site} {i}": part for i, part in enumerate(_cut(own, count))}
    else:
        count = institution_count([stack[0] for stack in stacks], actors, cores)
        if actors == "auto":
            count = min(_worthwhile_actors(shards, cores), most_actors)
        placement = {f"shared #{i}": part for i, part in enumerate(_cut(shards, count))}
    return dict(sorted(placement.items(), key=lambda item: -_seconds(item[1])))


def _worthwhile_actors(shards: Sequence[PlacedShard], cores: float) -> int:
    if not all(is_predictable(placed.stack[0]) for placed in shards):
        return math.ceil(cores)
    work = sum(seconds * stack[0].settings.rounds for stack, _, seconds in shards)
    return math.ceil(min(cores, work / SECONDS_WORTH_AN_ACTOR))


def _whole_sites(stack: Stack) -> list[PlacedShard]:
    run = stack[0]
    bounds = run.layout.bounds.tolist()
    shards = map(Shard, run.layout.sites, bounds, bounds[1:])
    seconds = (len(stack) * round_seconds(run, run.layout.bounds)).tolist()
    return [PlacedShard(stack, *pair) for pair in zip(shards, seconds, strict=True)]


def _seconds(shards: Sequence[PlacedShard]) -> float:
    return sum(placed.seconds for placed in shards)


def _one_per_client(shards: Sequence[PlacedShard]) -> Placement:
    placement = defaultdict(list)
    for stack, (site, start, stop), seconds in shards:
        for client in range(start, stop):
            shard = Shard(site, client, client + 1)
            each = seconds / (stop - start)
            placement[f"client {client}"].append(PlacedShard(stack, shard, each))
    return placement


def _cut(shards: Sequence[PlacedShard], count: int) -> list[list[PlacedShard]]:
    """Divides the clients, in their order, into parts that take about equal time."""
    parts: list[list[PlacedShard]] = [[] for _ in range(count)]
    share, position = _seconds(shards) / count, 0.0
    for stack, (site, start, stop), seconds in shards:
        each, first = seconds / (stop - start), start
        while first < stop:
            # A client belongs to the part in which its middle lies.
            part = min(count - 1, int((position + (first - start + 0.5) * each) / share))
            end = start + round(((part + 1) * share - position) / each)
            end = stop if part == count - 1 else min(stop, max(first + 1, end))
            parts[part].append(PlacedShard(stack, Shard(site, first, end), each * (end - first)))
            first = end
        position += seconds
    return [part for part in parts if part]
