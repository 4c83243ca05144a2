import math

import pytest

from fedcvr_ray.federation.rounds import Batch
from fedcvr_ray.federation.worker_group import WorkerGroup
from fedcvr_ray.federation.workers import DataHandle, InProcessPool
from fedcvr_ray.results.store import MemoryStore
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.reading import study_from


class Planned:
    """The runs of a study, ready to be made in this process on any placement."""

    def __init__(self, **settings):
        plan = StudyPlan(study_from(settings, {}), MemoryStore(), bytes(32))
        self.runs = plan.missing_candidates() + plan.missing_runs()
        (self.dataset,) = plan.planner.datasets

    def batch(self, actors=1, runs=None, saved=None):
        data = DataHandle.of(self.dataset)
        return Batch(WorkerGroup(InProcessPool(), runs or self.runs, data, actors, 99), saved)

    def records(self, actors=1, runs=None, saved=None):
        batch, records = self.batch(actors, runs, saved), {}
        while not batch.finished:
            records |= {record.run_id: record for record in batch.advance(math.inf)}
        return [records[run.run_id] for run in runs or self.runs]


@pytest.fixture(scope="session")
def planned():
    return Planned
