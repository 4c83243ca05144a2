"""The trainer of a `Program`: owns the kernel's memory and hands it each call."""

from collections.abc import Callable
from functools import cache, lru_cache
from threading import get_ident
from typing import Any

import numpy as np
from numba import typeof
from numpy import ascontiguousarray as packed

from fedcvr_ray.arrays import ClientRows, Doubles, Floats, Integers
from fedcvr_ray.training.batches import seed_key
from fedcvr_ray.training.inputs import check_shape
from fedcvr_ray.training.kernel.local_training import (
    KernelPlan,
    Learners,
    Privacy,
    Visits,
    train_clients,
)
from fedcvr_ray.training.kernel.workspace import Workspace, allocate
from fedcvr_ray.training.loss_table import POINTS
from fedcvr_ray.training.noise import WORDS, Words, step_keys
from fedcvr_ray.training.plan import LocalPlan, LocalResults, PrivateSteps
from fedcvr_ray.training.program import Program, dense_program

_BLOCK_ROWS = 96
_NO_TABLE, _NO_PULLS = np.empty((0, POINTS), np.float32), np.empty(0)
_NO_WEIGHTS = np.empty(0, np.float32)
_NO_VISITS = Visits(*np.empty((3, 0), np.int64))


class KernelTrainer:
    """See `Trainer`."""

    def __init__(self, program: Program, plan: LocalPlan, *others: LocalPlan) -> None:
        self._plan, self._program, size, plans = plan, program, program.size, (plan, *others)
        self._kernel_plan = KernelPlan(
            adam=plan.optimizer == "adam",
            momentum=float(plan.momentum),
            drops_out=any(each.dropout for each in program.operations),
            lrs=np.array([each.lr for each in plans], np.float64),
            positive_weight=float(plan.positive_weight),
            batch_size=int(plan.batch_size),
            order_keys=np.array([seed_key(each.seed, "batches") for each in plans], np.int64),
            dropout_keys=np.array([seed_key(each.seed, "dropout") for each in plans], np.int64),
            loss_table=_NO_TABLE if plan.loss_table is None else packed(plan.loss_table),
        )
        self._order, self._tally = np.empty(0, np.int64), np.zeros(2, np.float32)
        self._known: tuple[Any, Integers, Visits] = None, self._order, _NO_VISITS
        self._no_linear = np.empty((0, size), np.float32)
        self._room = np.empty(WORDS, np.uint32), np.empty(size, np.float32)
        self._no_privacy = Privacy(0.0, np.empty(0), np.empty(0), *_key_rows((b"",)), *self._room)

    def train(
        self,
        weights: Floats,
        rows: ClientRows,
        clients: Integers,
        round_number: int,
        linear: Floats | None = None,
        private: PrivateSteps | None = None,
        pulls: Doubles | None = None,
        lr: float | None = None,
        runs: Integers | None = None,
        steps: Integers | None = None,
    ) -> LocalResults:
        arguments = self.arguments(
            weights, rows, clients, round_number, linear, private, pulls, lr, runs, steps
        )
        _entry_point()(*arguments)
        return LocalResults(*arguments[-1])

    def arguments(
        self,
        weights: Floats,
        rows: ClientRows,
        clients: Integers,
        round_number: int,
        linear: Floats | None = None,
        private: PrivateSteps | None = None,
        pulls: Doubles | None = None,
        lr: float | None = None,
        runs: Integers | None = None,
        steps: Integers | None = None,
    ) -> tuple[Any, ...]:
        """Those of `train_clients`, always in the same types, layout and dimensions."""
        if private is None:
            rows = rows.by_row()
            steps = self._plan.steps(rows.sizes) if steps is None else steps
        first_rows, visits = self._visits(rows)
        count, size, members = len(clients), self._program.size, len(first_rows)
        plan = self._kernel_plan
        if lr is not None:
            plan = plan._replace(lrs=np.full_like(plan.lrs, lr))
        if runs is not None:
            check_shape("weights", weights, len(plan.lrs), size)
            origins = runs = packed(runs, np.int64)
        else:
            check_shape("weights", weights, *(count,) * (weights.ndim > 1), size)
            runs = np.zeros(count, np.int64)
            origins = np.arange(count) if weights.ndim > 1 else runs
        learners = Learners(
            packed(rows.features, np.float32),
            packed(rows.labels, np.float32),
            packed(first_rows, np.int64),
            packed(rows.starts, np.int64),
            packed(rows.sizes, np.int64),
            packed(clients, np.int64),
            runs,
            origins,
            packed(steps if private is None else private.steps, np.int64),
            self._no_linear if linear is None else packed(linear, np.float32),
            _NO_PULLS if pulls is None else packed(pulls, np.float64),
            _NO_WEIGHTS if rows.weights is None else packed(rows.weights, np.float32),
        )
        stored, each = len(rows.labels), (count,)
        shapes = [(stored, self._program.features), (stored,), (members,), *[each] * 6]
        shapes += [(count * (linear is not None), size), (count * (pulls is not None),)]
        shapes += [(stored * (rows.weights is not None),)]
        if [array.shape for array in learners] != shapes:
            for name, shape in zip(learners._fields, shapes, strict=True):
                check_shape(name, getattr(learners, name), *shape)
        if len(self._order) < members:
            self._order = np.empty(members, np.int64)
        clipped, seen = np.empty(count, np.int64), np.empty(count, np.int64)
        return (
            _workspace(self._program, get_ident()),
            plan,
            packed(weights, np.float32).reshape(-1, size),
            learners,
            visits,
            self._no_privacy if private is None else self._privacy(private, count),
            int(round_number),
            self._order,
            self._tally,
            (np.empty((count, size), np.float32), np.empty(count), clipped, seen),
        )

    def _visits(self, rows: ClientRows) -> tuple[Integers, Visits]:
        """Each patient's first row, and all of their rows. Kept, since each round asks again."""
        if rows.visits is None:
            return rows.index, _NO_VISITS
        if self._known[0] is not rows.visits:
            bounds = packed(rows.visits, np.int64)
            visits = Visits(packed(rows.index, np.int64), bounds, np.arange(np.diff(bounds).max()))
            # The last patients may have no rows, and so start beyond the end of the index.
            self._known = rows.visits, np.append(rows.index, 0)[bounds[:-1]], visits
        return self._known[1:]

    def _privacy(self, private: PrivateSteps, count: int) -> Privacy:
        sigmas, rates = packed(private.sigmas, np.float64), packed(private.rates, np.float64)
        check_shape("sigmas", sigmas, count)
        check_shape("rates", rates, count)
        batch_keys, noise_keys = _key_rows(private.keys)
        check_shape("keys", noise_keys, len(self._kernel_plan.lrs), 4)
        return Privacy(float(private.clip), sigmas, rates, batch_keys, noise_keys, *self._room)


@lru_cache(maxsize=1024)
def _key_rows(keys: tuple[bytes, ...]) -> tuple[Words, Words]:
    """`step_keys`, with a row for each run."""
    batch_keys, noise_keys = zip(*map(step_keys, keys), strict=True)
    return np.array(batch_keys), np.array(noise_keys)


@lru_cache(maxsize=8)
def _workspace(program: Program, _thread: int) -> Workspace:
    """A thread's runs share one, which therefore stays in the core's cache."""
    return allocate(program, _BLOCK_ROWS)


@cache
def _entry_point() -> Callable[..., None]:
    """`train_clients` for its one signature, so that numba does not type each call's arguments."""
    floats, nobody = np.zeros(2, np.float32), np.empty(0, np.int64)
    rows = ClientRows(floats[:, None], floats, nobody, nobody, nobody)
    example = KernelTrainer(dense_program((1, 1)), LocalPlan()).arguments(floats, rows, nobody, 1)
    return train_clients.compile(tuple(map(typeof, example)))
