"""What a cluster has room for. It may grow or shrink, and other jobs may hold its cores."""

import sys
import time

import ray

from fedcvr_ray.distributed.capacity import Capacity

SECONDS_TO_SETTLE = 1.0
"""Ray's count of free cores lags by up to this long, also after our own groups have ended."""
SECONDS_BETWEEN_REMINDERS = 60


def total_cores() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def free_cores() -> int:
    return int(ray.available_resources().get("CPU", 0))


def cluster_capacity(cpus: int | None) -> Capacity:
    """Returns the cores that are free now. If there is none, it says so and waits."""
    while not (free := _settled_free_cores()):
        _wait_for_a_core()
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    working = [each for each in resources if each.get("CPU", 0) >= 1]
    cores = [int(each["CPU"]) for each in working] or [free]
    memory = int(sum(each.get("memory", 0) for each in working))
    return Capacity(cores, memory, min(free, cpus or free), most_cores=cpus or sys.maxsize)


def _settled_free_cores() -> int:
    deadline = time.monotonic() + SECONDS_TO_SETTLE
    while (free := free_cores()) < total_cores() and time.monotonic() < deadline:
        time.sleep(0.05)
    return free


def _wait_for_a_core() -> None:
    """Asks for one, because an autoscaler adds a node only for a request that is waiting."""
    request = ray.util.placement_group([{"CPU": 1}])
    try:
        while True:
            total = total_cores()
            cause = f"other jobs hold all {total:,}" if total else "it has no node with one"
            print(
                f"Waiting for a CPU of the cluster: {cause}. An autoscaler, if there is one, has "
                "been asked for more. Ctrl-C stops the wait.",
                file=sys.stderr,
            )
            # In short waits, since Ray sees no Ctrl-C during one.
            if any(request.wait(1) for _ in range(SECONDS_BETWEEN_REMINDERS)):
                return
    finally:
        ray.util.remove_placement_group(request)
