"""An institution: it holds rows, trains its clients, protects their updates and sums them."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from fedcvr_ray.arrays import Floats, Integers, Table
from fedcvr_ray.datasets.clients.site_clients import SiteClients
from fedcvr_ray.datasets.schema import Schema
from fedcvr_ray.datasets.sites import Site
from fedcvr_ray.federation.exact_sum import add_counts, add_updates
from fedcvr_ray.federation.messages import GRID, Failure, Reply, Request, attempt
from fedcvr_ray.federation.placement import Shard
from fedcvr_ray.federation.run import Run
from fedcvr_ray.training.model import LocalPlan, Trainer

CHUNK_BYTES = 512 * 1024
"""Updates are summed in chunks that stay in a core's own cache."""


class ShardWork:
    """One run's work on a range of one site's clients."""

    def __init__(
        self, run: Run, shard: Shard, clients: SiteClients, memory: Floats | None = None
    ) -> None:
        self.run, self.shard, self.clients = run, shard, clients
        self.plan = LocalPlan.from_settings(run.settings, run.layout.seed)
        self.trainer: Trainer = run.model.trainer(self.plan)
        self.sizes = run.layout.sizes
        self.chunk = max(1, CHUNK_BYTES // (4 * run.model.size))
        remembering = shard.stop - shard.start if run.control_variates else 0
        self.memory = np.zeros((remembering, run.model.size), np.float32)
        if memory is not None:
            self.memory[:] = memory

    def train(self, request: Request, clients: Integers) -> Reply:
        run, control = self.run, request.control
        total, counts = np.zeros(run.model.size), np.zeros(8)
        per_step = 0.0 if control is None else np.zeros(run.model.size)
        magnitude, clipped = 0.0, 0
        for start in range(0, len(clients), self.chunk):
            chunk = clients[start : start + self.chunk]
            rows, sizes = self.clients.rows(chunk), self.sizes[chunk]
            private = run.mechanism.private_steps(chunk, sizes)
            steps = self.plan.steps(rows.sizes) if private is None else private.steps
            corrections = None if control is None else control - self.memory[self._slots(chunk)]
            local = self.trainer.train(
                request.weights, rows, chunk, request.round_number, corrections, private
            )
            clipped += run.mechanism.protect(
                local.updates, chunk, request.round_number, request.clip
            )
            weights = run.client_weights(sizes)
            factors = weights / (run.expected_weight * GRID)
            magnitude += add_updates(total, local.updates, factors)
            add_counts(counts, weights, sizes, local.losses, steps, local.seen, local.clipped)
            if corrections is not None:
                add_updates(per_step, local.updates, factors / steps)
                self._remember(chunk, local.updates, corrections, steps)
        return Reply(total, per_step, magnitude, clipped, *counts.tolist())

    def _slots(self, clients: Integers) -> Integers:
        return clients - self.shard.start

    def _remember(
        self, clients: Integers, updates: Floats, corrections: Floats, steps: Integers
    ) -> None:
        """SCAFFOLD's option II. It reads the protected update alone, so it spends no privacy."""
        with np.errstate(all="ignore"):
            updates *= (-1 / (steps * self.run.settings.client_lr)).astype(np.float32)[:, None]
            updates -= corrections
        self.memory[self._slots(clients)] = updates


Assignment = tuple[Run, Shard, Floats | None]
"""A shard of a run, with its clients' memory if the run resumes from a checkpoint."""


class Institution:
    """Serves shards of several runs at once, in an actor or in the caller's own process."""

    def __init__(self) -> None:
        self.work: dict[str, list[ShardWork]] = {}

    def open(
        self, assignments: Sequence[Assignment], schema: Schema, *sites: Site
    ) -> dict[str, Failure]:
        """Replaces the runs that it serves. Returns those that could not start."""
        by_name = {site.name: site for site in sites}

        def start(run: Run, shard: Shard, memory: Floats | None) -> None:
            site = by_name[shard.site]
            clients = SiteClients(site, schema, run.settings, run.layout, run.validating)
            self.work.setdefault(run.run_id, []).append(ShardWork(run, shard, clients, memory))

        self.work = {}
        started = [(each[0].run_id, attempt(start, *each)) for each in assignments]
        return {run_id: failure for run_id, failure in started if failure}

    def train(self, requests: Sequence[Request]) -> list[Reply | Failure]:
        return [attempt(self._answer, request) for request in requests]

    def _answer(self, request: Request) -> Reply:
        replies = (
            work.train(request, work.shard.among(request.clients))
            for work in self.work[request.run_id]
        )
        return reduce(Reply.merged, replies)

    def client_state(self, run_id: str) -> list[tuple[Shard, Floats]]:
        return [(work.shard, work.memory) for work in self.work[run_id]]

    def describe(self, run_ids: Sequence[str]) -> list[tuple[str, Shard, Table]]:
        """How each site is divided, from whoever holds the site's first client."""
        return [
            (run_id, work.shard, work.clients.describe())
            for run_id in run_ids
            for work in self.work.get(run_id, [])
            if work.shard.start in work.run.layout.bounds
        ]
