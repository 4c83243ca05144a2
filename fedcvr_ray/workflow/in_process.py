"""Makes runs in this process, with the institutions and round loop that Ray's actors use."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.compiled import is_compiled, mark_compiled
from fedcvr_ray.distributed.capacity import check_memory, this_machine
from fedcvr_ray.errors import FedCVRError
from fedcvr_ray.federation.batch import RunBatch
from fedcvr_ray.federation.worker_group import WorkerGroup
from fedcvr_ray.federation.workers import DataHandle, InProcessPool
from fedcvr_ray.results.assembly import assemble
from fedcvr_ray.results.folder import read_secret
from fedcvr_ray.results.store import MemoryStore
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.study.study import Study
from fedcvr_ray.workflow.origin import Origin
from fedcvr_ray.workflow.results import Results


def run_study(study: Study) -> Results:
    """Stores nothing, and on a user's own data draws a fresh secret. A failed run raises."""
    store = MemoryStore()
    plan = StudyPlan(study, store, read_secret(None))
    for warning in plan.warnings():
        print(f"Warning: {warning}", file=sys.stderr)
    for note in plan.planner.notes:
        print(note, file=sys.stderr)
    compile_once()
    _execute(plan.missing_candidates(), plan)
    plan.decide()
    _execute(plan.missing_runs(), plan)
    return Results.of(assemble(plan.manifest(), store.records), Origin(plan=plan))


def _execute(runs: Sequence[Run], plan: StudyPlan) -> None:
    for run in runs:
        dataset = plan.planner.dataset(run.settings)
        check_memory(run, len(dataset.feature_names), this_machine().memory)
        batch = RunBatch(WorkerGroup(InProcessPool(), [run], DataHandle.of(dataset)))
        while not batch.finished:
            for record in batch.advance(math.inf):
                if record.summary["status"] == "failed":
                    raise FedCVRError(record.summary["error"])
                plan.store.write(record)


_WARM_UP: Mapping[str, Any] = {"rounds": 1, "local_epochs": 1, "sigma": 1, "rows_per_client": 4}


def compile_once() -> None:
    """On first use, compiles the kernel here and now, so that no run's time includes it."""
    if not is_compiled():
        print("Compiling the training kernel. This happens once.", file=sys.stderr, flush=True)
        plan = StudyPlan(study_from(None, _WARM_UP), MemoryStore(), read_secret(None))
        _execute(plan.missing_runs(), plan)
        mark_compiled()
