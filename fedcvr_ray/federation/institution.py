"""An institution: it holds rows, and does the clients' half of each round for them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from fedcvr_ray.algorithm.client_block import ClientBlock, RowSource, bounded
from fedcvr_ray.algorithm.messages import Failure, Reply, Request, attempt
from fedcvr_ray.algorithm.round import client_round
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import ClientRows, Floats, Integers, Table, joined
from fedcvr_ray.datasets.clients.site_clients import SiteClients, describe
from fedcvr_ray.datasets.schema import Schema
from fedcvr_ray.datasets.sites import Site
from fedcvr_ray.federation.placement import Shard, Stack
from fedcvr_ray.strategies.state import Leaves

SMALL_SITE_BYTES = 4 * 2**20
"""Sites below this are copied into one block of rows, so that one call trains them all."""

Assignment = tuple[Stack, Shard, Leaves | None]
"""A shard of a stack, with its clients' state if it resumes from a checkpoint."""


class Institution:
    """Serves shards of several stacks at once, in an actor or in the caller's own process."""

    def open(
        self, assignments: Sequence[Assignment], schema: Schema, *sites: Site
    ) -> dict[str, Failure]:
        """Replaces the stacks that it serves. Returns those that could not start."""
        self.schema, self.sites = schema, {site.name: site for site in sites}
        self.blocks: dict[str, list[ClientBlock]] = {}
        self.described: dict[str, dict[int, list[SiteClients]]] = defaultdict(dict)
        self._matrices: dict[tuple[int, ...], tuple[list[Floats], Floats]] = {}
        by_stack = defaultdict(list)
        for assignment in sorted(assignments, key=lambda each: each[1].start):
            by_stack[assignment[0][0].run_id].append(assignment)
        started = {stack_id: attempt(self._start, own) for stack_id, own in by_stack.items()}
        self._matrices = {}
        return {stack_id: failure for stack_id, failure in started.items() if failure}

    def _start(self, assignments: list[Assignment]) -> None:
        stack = assignments[0][0]
        first = stack[0]
        self.blocks[first.run_id] = []
        for group in self._neighbours(assignments):
            shards = [shard for _, shard, _ in group]
            start, stop = shards[0].start, shards[-1].stop
            rows: ClientRows | RowSource
            if first.settings.rows_per_client:
                rows = partial(_drawn, first, self._site_clients(first, shards[0], start), start)
            else:
                parts = [
                    self._site_clients(run, shard, start).rows(np.arange(shard.start, shard.stop))
                    for run in stack
                    for shard in shards
                ]
                rows = bounded(first, joined(parts, self._join))
            saved = [state for *_, state in group if state is not None]
            state = [np.concatenate(parts) for parts in zip(*saved, strict=True)] if saved else None
            self.blocks[first.run_id].append(ClientBlock(stack, start, stop, rows, state))

    def _site_clients(self, run: Run, shard: Shard, block: int) -> SiteClients:
        site = self.sites[shard.site]
        clients = SiteClients(site, self.schema, run.settings, run.layout, run.validating)
        if shard.start == clients.first:
            self.described[run.run_id].setdefault(block, []).append(clients)
        return clients

    def _neighbours(self, assignments: list[Assignment]) -> Iterator[list[Assignment]]:
        """Groups the shards of small sites whose clients follow each other."""
        group: list[Assignment] = []
        for assignment in assignments:
            if group and not (
                group[-1][1].stop == assignment[1].start
                and self._is_small(group[-1])
                and self._is_small(assignment)
            ):
                yield group
                group = []
            group.append(assignment)
        yield group

    def _is_small(self, assignment: Assignment) -> bool:
        stack, shard, _ = assignment
        stored = not stack[0].settings.rows_per_client
        return stored and self.sites[shard.site].features.nbytes < SMALL_SITE_BYTES

    def _join(self, parts: list[Floats]) -> Floats:
        """Runs on the same sites share the copy. Keeping the parts keeps their ids unique."""
        key = tuple(map(id, parts))
        if key not in self._matrices:
            self._matrices[key] = parts, np.concatenate(parts)
        return self._matrices[key][1]

    def train(self, requests: Mapping[str, Request]) -> dict[str, Reply | Failure]:
        with np.errstate(all="ignore"):  # An overflow shows as a diverged run.
            return {name: attempt(self._answer, name, each) for name, each in requests.items()}

    def _answer(self, stack_id: str, request: Request) -> Reply:
        blocks = self.blocks[stack_id]
        return reduce(Reply.merged, (client_round(block, request) for block in blocks))

    def client_state(self, run_id: str) -> list[tuple[int, Leaves]]:
        """Returns each block's first client and its clients' state."""
        return [(block.start, block.state) for block in self.blocks[run_id]]

    def personal_weights(self, run_id: str, weights: Floats) -> list[tuple[int, Floats]] | Failure:
        """Returns each block's first client and its clients' own models."""
        blocks = self.blocks[run_id]
        return attempt(lambda: [(each.start, each.personal_weights(weights)) for each in blocks])

    def describe(self, run_ids: Sequence[str]) -> list[tuple[str, int, Table]]:
        """Returns how sites are divided, for each block's sites whose first client it holds."""
        return [
            (run_id, sites[0].first, describe(sites))
            for run_id in run_ids
            for sites in self.described.get(run_id, {}).values()
        ]


def _drawn(run: Run, clients: SiteClients, start: int, positions: Integers) -> ClientRows:
    return bounded(run, clients.rows(start + positions))
