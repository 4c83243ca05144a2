"""How many workers a batch has, and which clients each serves. No result depends on it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import Integers
from fedcvr_ray.federation.cost import evaluation_seconds, round_seconds, run_seconds

Actors = Literal["auto", "client"] | int


class Shard(NamedTuple):
    """Clients `start` to `stop` of one site."""

    site: str
    start: int
    stop: int

    def among(self, clients: Integers) -> Integers:
        """Returns those of the sorted clients that belong to this shard."""
        return clients[clients.searchsorted(self.start) : clients.searchsorted(self.stop)]


class PlacedShard(NamedTuple):
    run: Run
    shard: Shard
    seconds: float
    """The estimated time of one round."""


Placement = dict[str, list[PlacedShard]]
"""Each institution actor's shards, by the actor's name. The busiest actor comes first."""

MOST_SITES_WITH_OWN_ACTORS = 8
"""More sites than this share one actor for each core, since every actor is a process."""
SECONDS_WORTH_AN_ACTOR = 0.5
"""A further actor must save more time than it takes to start."""


def institution_count(runs: Sequence[Run], actors: Actors, cores: int) -> int:
    """Returns the most institution actors that runs on one data set can use."""
    clients = max(run.layout.clients for run in runs)
    if actors != "auto":
        return clients if actors == "client" else min(actors, clients)
    sites = len({site for run in runs for site in run.layout.sites})
    return cores if sites > MOST_SITES_WITH_OWN_ACTORS else sites + cores - 1


def evaluation_worker_count(runs: Sequence[Run], cores: int) -> int:
    """Gives evaluation as large a share of the cores as it has of the work."""
    share = sum(map(evaluation_seconds, runs)) / sum(map(run_seconds, runs))
    return max(1, math.floor(cores * share + 0.5))


def place(runs: Sequence[Run], actors: Actors, cores: int, most_actors: int) -> Placement:
    """Spreads the runs' clients over institution actors. `most_actors` limits only "auto"."""
    by_site = defaultdict(list)
    for run in runs:
        for placed in _whole_sites(run):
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
        count = institution_count(runs, actors, cores)
        if actors == "auto":
            count = min(_worthwhile_actors(shards, cores), most_actors)
        placement = {f"shared #{i}": part for i, part in enumerate(_cut(shards, count))}
    return dict(sorted(placement.items(), key=lambda item: -_seconds(item[1])))


def _worthwhile_actors(shards: Sequence[PlacedShard], cores: float) -> int:
    work = sum(seconds * run.settings.rounds for run, _, seconds in shards)
    return math.ceil(min(cores, work / SECONDS_WORTH_AN_ACTOR))


def _whole_sites(run: Run) -> list[PlacedShard]:
    bounds = run.layout.bounds.tolist()
    shards = map(Shard, run.layout.sites, bounds, bounds[1:])
    seconds = round_seconds(run, run.layout.bounds).tolist()
    return [PlacedShard(run, *pair) for pair in zip(shards, seconds, strict=True)]


def _seconds(shards: Sequence[PlacedShard]) -> float:
    return sum(placed.seconds for placed in shards)


def _one_per_client(shards: Sequence[PlacedShard]) -> Placement:
    placement = defaultdict(list)
    for run, (site, start, stop), seconds in shards:
        for client in range(start, stop):
            shard = Shard(site, client, client + 1)
            placement[f"client {client}"].append(PlacedShard(run, shard, seconds / (stop - start)))
    return placement


def _cut(shards: Sequence[PlacedShard], count: int) -> list[list[PlacedShard]]:
    """Divides the clients, in their order, into parts that take about equal time."""
    parts: list[list[PlacedShard]] = [[] for _ in range(count)]
    share, position = _seconds(shards) / count, 0.0
    for run, (site, start, stop), seconds in shards:
        each, first = seconds / (stop - start), start
        while first < stop:
            # A client belongs to the part in which its middle lies.
            part = min(count - 1, int((position + (first - start + 0.5) * each) / share))
            end = start + round(((part + 1) * share - position) / each)
            end = stop if part == count - 1 else min(stop, max(first + 1, end))
            parts[part].append(PlacedShard(run, Shard(site, first, end), each * (end - first)))
            first = end
        position += seconds
    return [part for part in parts if part]
