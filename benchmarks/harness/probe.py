"""Times a Python call of the product from inside its process. Arguments: run|sweep|sweeps JSON"""

import json
import resource
import statistics
import sys
import time
from collections import defaultdict
from typing import Any
from unittest.mock import patch

import fedcvr_ray


def time_runs(cases: list[dict[str, Any]], repeats: int) -> dict[str, float]:
    """For each case `i`: its median seconds, its local steps, and the peak GB up to its end."""
    for settings in cases:  # Imports, and loads the compiled code.
        steps = 2 if settings.get("stragglers") else 1  # Stragglers need two; `secure` allows one.
        fedcvr_ray.run(**settings | {"rounds": 1, "local_epochs": None, "local_steps": steps})
    answer = {}
    for i, settings in enumerate(cases):
        samples = []
        for _ in range(repeats):
            start = time.perf_counter()
            runs = fedcvr_ray.run(**settings).runs
            samples.append(time.perf_counter() - start)
        _require_ok(runs)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        answer[f"seconds {i}"] = statistics.median(samples)
        answer[f"steps {i}"] = int(runs["local_steps_total"].sum())
        answer[f"peak {i}"] = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    return answer


def time_sweep(**arguments: Any) -> dict[str, float]:
    """The seconds spent on privacy accounting, and the CPU seconds of the coordinator."""
    from fedcvr_ray.study import planner

    plan_privacy, spent = planner.plan_privacy, []

    def timed(*args: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        planned = plan_privacy(*args, **keywords)
        spent.append(time.perf_counter() - start)
        return planned

    with patch.object(planner, "plan_privacy", timed):
        _require_ok(fedcvr_ray.sweep(**arguments).runs)
    if not spent:
        raise SystemExit("The sweep did not call plan_privacy, so its accounting was not timed.")
    return {"accounting": sum(spent), "coordinator": time.process_time()}


def time_sweeps(cases: list[dict[str, Any]]) -> dict[str, float]:
    """For each case `i`: a sweep's seconds from each driver's first report to its last.

    A driver reports first when its actors have started. All the sweeps share one Ray.
    """
    from fedcvr_ray.distributed.capacity import this_machine
    from fedcvr_ray.distributed.connection import connected
    from fedcvr_ray.distributed.leftovers import scratch_folder
    from fedcvr_ray.workflow.progress import Meter

    update, reports, answer = Meter.update, defaultdict(list), {}

    def timed(meter: Meter, ended: list[str], shares: dict[str, float]) -> None:
        if ended or shares:  # It is also called just to move the clock on.
            reports[meter.title].append(time.perf_counter())
        update(meter, ended, shares)

    with (
        scratch_folder() as scratch,
        connected(None, scratch, this_machine(), 0),
        patch.object(Meter, "update", timed),
    ):
        for i, settings in enumerate(cases):
            reports.clear()
            done = fedcvr_ray.sweep(settings, scratch / f"out-{i}", wandb="disabled", report=False)
            _require_ok(done.runs)
            answer[f"seconds {i}"] = sum(times[-1] - times[0] for times in reports.values())
    return answer


def _require_ok(runs: Any) -> None:
    """A run that diverges stops early, and would look fast."""
    if others := set(runs["status"]) - {"ok"}:
        raise SystemExit(f"Some runs have the status {', '.join(others)}.")


if __name__ == "__main__":
    probe: Any = {"run": time_runs, "sweep": time_sweep, "sweeps": time_sweeps}[sys.argv[1]]
    print(json.dumps(probe(**json.loads(sys.argv[2]))))
