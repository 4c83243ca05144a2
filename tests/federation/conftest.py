import math
from itertools import pairwise

import numpy as np
import pytest

from fedcvr_ray.datasets.clients.site_clients import SiteClients
from fedcvr_ray.federation.batch import RunBatch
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

    def client_rows(self):
        """The inputs, with a column of ones, and the labels of each client of the first run."""
        run, clients = self.runs[0], []
        for site, (start, stop) in zip(
            self.dataset.sites, pairwise(run.layout.bounds), strict=True
        ):
            held = SiteClients(site, self.dataset.schema, run.settings, run.layout, False)
            rows = held.rows(np.arange(start, stop)).by_row()
            for first, size in zip(rows.starts, rows.sizes, strict=True):
                index = rows.index[first : first + size]
                clients.append((np.c_[rows.features[index], np.ones(size)], rows.labels[index]))
        return clients

    def batch(self, actors=1, runs=None, saved=None):
        data = DataHandle.of(self.dataset)
        return RunBatch(WorkerGroup(InProcessPool(), runs or self.runs, data, actors, 99), saved)

    def records(self, actors=1, runs=None, saved=None):
        batch, records = self.batch(actors, runs, saved), {}
        while not batch.finished:
            records |= {record.run_id: record for record in batch.advance(math.inf)}
        return [records[run.run_id] for run in runs or self.runs]


@pytest.fixture(scope="session")
def planned():
    return Planned
