"""Fits a list of runs to the cores and memory at hand: groups of workers, and batches of runs."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.distributed.limits import core_limits, memory_limits
from fedcvr_ray.errors import InputError
from fedcvr_ray.federation.cost import SYNTHETIC_ROWS, is_predictable, run_bytes, seconds_of
from fedcvr_ray.federation.placement import Actors, institution_count

ACTOR_BYTES = 200 * 2**20
TORCH_ACTOR_BYTES = 450 * 2**20
BATCH_BYTES = 256 * 2**20
MOST_RUNS_IN_A_BATCH = 256
BATCH_SECONDS = 8.0
"""Runs in a batch end together, so this is about the most that Ctrl-C can cost short runs."""
CHEAP_ROUND_SECONDS = 0.1
"""A round this long makes the calls through Ray a small share of it."""
SECONDS_WORTH_A_CORE = 2.0
GROUP_CORES = (4, 3, 5, 6)
"""A group's cores, best first. Fewer need more memory a core, and more wait for the driver."""


@dataclass(frozen=True)
class Capacity:
    node_cores: Sequence[int]
    memory: int
    cores: int
    """How many of the nodes' cores may be used now."""
    most_cores: int
    """How many may be used if more become free, or if nodes join."""


@dataclass(frozen=True)
class Allocation:
    """Each group is a driver with its own workers, and makes one batch of runs at a time."""

    groups: int
    most_groups: int
    """How many there may be if the cluster grows."""
    group_cores: int
    most_actors: int
    batches: list[list[Run]]
    seconds: dict[str, float]
    """Each run's estimated time on one core."""


def this_machine(cpus: int | None = None, oversubscribe: bool = False) -> Capacity:
    """The cores and memory allotted to this process, by a scheduler or a container too."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    cores = min([cores, *core_limits()])
    memory = min([psutil.virtual_memory().available, *memory_limits()])
    if cpus:
        cores = cpus if oversubscribe else min(cpus, cores)
    return Capacity([cores], memory, cores, cores)


def check_memory(run: Run, features: int, memory: int) -> None:
    parts = run_bytes(run, features)
    if (needed := sum(parts.values())) > memory:
        largest = max(parts, key=parts.__getitem__)
        fewer = "a smaller rows_per_client" if largest == SYNTHETIC_ROWS else "fewer clients"
        raise InputError(
            f"A run of {run.settings.strategy} with {run.layout.clients:,} clients needs about "
            f"{needed / 1e9:,.1f} GB, of which {parts[largest] / 1e9:,.1f} GB for {largest}, and "
            f"{memory / 1e9:,.1f} GB is free. Use {fewer}, a smaller model or another strategy."
        )


def fit(
    runs: Sequence[Run], features: Mapping[str, int], capacity: Capacity, actors: Actors
) -> Allocation:
    """Raises InputError for what the memory cannot hold. `features` is by data digest."""
    sizes = {run.run_id: sum(run_bytes(run, features[run.data_digest]).values()) for run in runs}
    seconds = seconds_of(runs)
    largest = max(runs, key=lambda run: sizes[run.run_id])
    check_memory(largest, features[largest.data_digest], capacity.memory)
    uses_torch = any(run.model.trains_in_torch for run in runs)
    actor_bytes = TORCH_ACTOR_BYTES if uses_torch else ACTOR_BYTES

    group_cores = _group_cores(capacity)
    wanted = _institutions(runs, actors, group_cores)
    group_bytes = (wanted + 2) * actor_bytes + sizes[largest.run_id]
    if actors != "auto" and group_bytes > capacity.memory:
        raise InputError(
            f"--actors {actors} would start {wanted:,} actors, which need about "
            f"{group_bytes / 1e9:,.1f} GB, and {capacity.memory / 1e9:,.1f} GB is free. "
            "Use --actors auto or a smaller number: the results are the same."
        )
    worthwhile = math.ceil(sum(seconds.values()) / (SECONDS_WORTH_A_CORE * group_cores))
    if not all(map(is_predictable, runs)):
        worthwhile = len(runs)
    places = sum(cores // group_cores for cores in capacity.node_cores)
    groups = min(places, capacity.cores // group_cores, worthwhile, len(runs))
    memory_decides = capacity.memory // group_bytes < max(groups, places)
    groups = max(1, min(groups, capacity.memory // group_bytes))
    # Cores that no group would use go to runs whose rounds are long enough to share out further.
    longest_round = max(seconds[run.run_id] / run.settings.rounds for run in runs)
    usable = min(capacity.cores // groups, int(longest_round / CHEAP_ROUND_SECONDS * 10))
    group_cores = max(group_cores, usable)
    fitting = (capacity.memory // groups - sizes[largest.run_id]) // actor_bytes - 2
    most_actors = max(1, min(fitting, _institutions(runs, actors, group_cores)))
    batches = _batches(runs, seconds, sizes, groups, group_cores)
    # Tune counts only cores, so where memory is the limit, it is not told of further groups.
    most_groups = min(capacity.most_cores // group_cores, len(batches))
    most_groups = groups if memory_decides else max(groups, min(most_groups, worthwhile))
    return Allocation(groups, most_groups, group_cores, most_actors, batches, seconds)


def _group_cores(capacity: Capacity) -> int:
    cores = min(min(capacity.node_cores), capacity.cores)
    return cores if cores <= max(GROUP_CORES) else min(GROUP_CORES, key=lambda size: cores % size)


def _institutions(runs: Sequence[Run], actors: Actors, cores: int) -> int:
    by_data = defaultdict(list)
    for run in runs:
        by_data[run.data_digest].append(run)
    return max(institution_count(own, actors, cores) for own in by_data.values())


def _batches(
    runs: Sequence[Run],
    seconds: Mapping[str, float],
    sizes: Mapping[str, int],
    groups: int,
    group_cores: int,
) -> list[list[Run]]:
    """Alike runs share a batch. The longest go first, so that the groups finish together."""
    alike = defaultdict(list)
    for run in sorted(runs, key=lambda run: -seconds[run.run_id]):
        alike[run.data_digest, run.settings.rounds, run.strategy is None].append(run)
    batches: list[list[Run]] = []
    for members in alike.values():
        each = sum(seconds[run.run_id] for run in members) / len(members)
        enough = max(BATCH_SECONDS, CHEAP_ROUND_SECONDS * members[0].settings.rounds) * group_cores
        fitting = BATCH_BYTES // max(sizes[run.run_id] for run in members)
        most = max(1, min(MOST_RUNS_IN_A_BATCH, fitting, math.ceil(enough / each)))
        count = min(len(members), math.ceil(len(members) / most / groups) * groups)
        batches += [members[first::count] for first in range(count)]
    return sorted(batches, key=lambda batch: -sum(seconds[run.run_id] for run in batch))
