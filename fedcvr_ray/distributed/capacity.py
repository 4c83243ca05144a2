"""Fits a list of runs to the cores and memory at hand: teams of actors, and batches of runs."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedcvr_ray.errors import InputError
from fedcvr_ray.federation.cost import run_bytes, run_seconds
from fedcvr_ray.federation.placement import Actors
from fedcvr_ray.federation.run import Run
from fedcvr_ray.settings import is_built_in_model

ACTOR_BYTES = 200 * 2**20
TORCH_ACTOR_BYTES = 450 * 2**20
BATCH_BYTES = 256 * 2**20
MOST_RUNS_IN_A_BATCH = 48
BATCH_SECONDS = 8.0
"""Runs in a batch end together, so this is about the most that Ctrl-C can cost short runs."""
CHEAP_ROUND_SECONDS = 0.1
"""A round this long makes the calls through Ray a small share of it."""
SECONDS_WORTH_A_CORE = 2.0
TEAM_CORES = (4, 3, 5, 6)
"""By preference. Fewer cost too much memory a core; more wait too long for their one driver."""


@dataclass(frozen=True)
class Capacity:
    node_cores: Sequence[int]
    memory: int
    cores: int
    """How many of the nodes' cores may be used."""


@dataclass(frozen=True)
class Shape:
    """Each team is a driver with its own institution actors, and works on one batch at a time."""

    teams: int
    team_cores: int
    most_actors: int
    batches: list[list[Run]]


def this_machine(cpus: int | None = None, oversubscribe: bool = False) -> Capacity:
    """The cores and memory allotted to this process, by a scheduler or a container too."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    memory = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if cpus:
        cores = cpus if oversubscribe else min(cpus, cores)
    return Capacity([cores], memory, cores)


def check_memory(run: Run, features: int, memory: int) -> None:
    if (needed := run_bytes(run, features)) > memory:
        cause = "SCAFFOLD keeps a vector for each client" if run.control_variates else "its model"
        raise InputError(
            f"A run of {run.settings.strategy} with {run.layout.clients:,} clients needs about "
            f"{needed / 1e9:,.1f} GB ({cause}), and {memory / 1e9:,.1f} GB is free. "
            "Use fewer clients, a smaller model or another strategy."
        )


def fit(
    runs: Sequence[Run], features: Mapping[str, int], capacity: Capacity, actors: Actors
) -> Shape:
    """Raises InputError for what the memory cannot hold. `features` is by data digest."""
    sizes = {run.run_id: run_bytes(run, features[run.data_digest]) for run in runs}
    seconds = {run.run_id: run_seconds(run) for run in runs}
    largest = max(runs, key=lambda run: sizes[run.run_id])
    check_memory(largest, features[largest.data_digest], capacity.memory)
    uses_torch = not all(is_built_in_model(run.settings.model) for run in runs)
    actor_bytes = TORCH_ACTOR_BYTES if uses_torch else ACTOR_BYTES

    team_cores = _team_cores(capacity)
    wanted = _actors_wanted(runs, actors, team_cores)
    team_bytes = (wanted + 2) * actor_bytes + sizes[largest.run_id]
    if actors != "auto" and team_bytes > capacity.memory:
        raise InputError(
            f"--actors {actors} would start {wanted:,} actors, which need about "
            f"{team_bytes / 1e9:,.1f} GB, and {capacity.memory / 1e9:,.1f} GB is free. "
            "Use --actors auto or a smaller number: the results are the same."
        )
    worthwhile = math.ceil(sum(seconds.values()) / (SECONDS_WORTH_A_CORE * team_cores))
    places = sum(cores // team_cores for cores in capacity.node_cores)
    teams = min(places, capacity.cores // team_cores, worthwhile, len(runs))
    teams = max(1, min(teams, capacity.memory // team_bytes))
    # Cores that no team would use go to runs whose rounds are long enough to share out further.
    longest_round = max(seconds[run.run_id] / run.settings.rounds for run in runs)
    usable = min(capacity.cores // teams, int(longest_round / CHEAP_ROUND_SECONDS * 10))
    team_cores = max(team_cores, usable)
    most_actors = max(1, (capacity.memory // teams - sizes[largest.run_id]) // actor_bytes - 2)
    return Shape(teams, team_cores, most_actors, _batches(runs, seconds, sizes, teams, team_cores))


def _team_cores(capacity: Capacity) -> int:
    cores = min(min(capacity.node_cores), capacity.cores)
    return cores if cores <= max(TEAM_CORES) else min(TEAM_CORES, key=lambda size: cores % size)


def _actors_wanted(runs: Sequence[Run], actors: Actors, team_cores: int) -> int:
    if actors == "auto":
        return max(len(run.layout.sites) for run in runs) + team_cores - 1
    clients = max(run.layout.clients for run in runs)
    return clients if actors == "client" else min(actors, clients)


def _batches(
    runs: Sequence[Run],
    seconds: Mapping[str, float],
    sizes: Mapping[str, int],
    teams: int,
    team_cores: int,
) -> list[list[Run]]:
    """Alike runs share a batch. The longest go first, so that the teams finish together."""
    alike = defaultdict(list)
    for run in sorted(runs, key=lambda run: -seconds[run.run_id]):
        alike[run.data_digest, run.settings.rounds, run.strategy is None].append(run)
    batches: list[list[Run]] = []
    for group in alike.values():
        each = sum(seconds[run.run_id] for run in group) / len(group)
        enough = max(BATCH_SECONDS, CHEAP_ROUND_SECONDS * group[0].settings.rounds) * team_cores
        fitting = BATCH_BYTES // max(sizes[run.run_id] for run in group)
        most = max(1, min(MOST_RUNS_IN_A_BATCH, fitting, math.ceil(enough / each)))
        count = min(len(group), math.ceil(len(group) / most / teams) * teams)
        batches += [group[first::count] for first in range(count)]
    return sorted(batches, key=lambda batch: -sum(seconds[run.run_id] for run in batch))
