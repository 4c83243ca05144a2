"""Estimates of a run's time and memory, for spreading work. No result depends on them.

The constants were fitted on one core of the machine that docs/performance.md names.
"""

from collections.abc import Iterable

import numpy as np

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.stack import can_stack, stack_key
from fedcvr_ray.arrays import Doubles, Integers, spans
from fedcvr_ray.settings import score_column
from fedcvr_ray.strategies.traits import Use

FLOPS = 9e10
SECONDS_PER_ROW = 7e-9
SECONDS_PER_WEIGHT_STEP = 3e-10
SECONDS_PER_NOISY_WEIGHT = 1e-9
SECONDS_PER_TORCH_STEP = 2e-4
SECONDS_PER_OPACUS_STEP = 1.5e-3
SECONDS_PER_SYNTHETIC_ROW = 2e-7
SECONDS_PER_CALL = 3e-5
SECONDS_PER_CLIENT = 7e-8
SECONDS_PER_SERVER_ROUND = 3e-5
SECONDS_PER_SERVER_WEIGHT = 2.5e-8
SECONDS_PER_SCORED_ROW = 1.5e-8
SECONDS_PER_RUN = 0.005
SECONDS_PER_SITE = 6e-5
SECONDS_PER_BOOSTED_ROW = 5e-5
BYTES_PER_ROUND = 800
SAMPLE = 256
MOST_SITES_WITH_OWN_ACTORS = 8
"""More sites than this share one actor for each core, since every actor is a process."""
CHECKPOINT_COPIES = 4
"""How many times the clients' state is in memory while a checkpoint is on its way to the disk."""
SYNTHETIC_ROWS = "the synthetic rows that are drawn together"


def is_predictable(run: Run) -> bool:
    """False if a user's strategy does more than the server's step, which may take any time."""
    return not (run.strategy and run.strategy.is_users and run.traits.uses)


def round_seconds(run: Run, bounds: Integers) -> Doubles:
    """One round's local training of each range of clients, judged by a sample of them."""
    settings, size, counts = run.settings, run.model.size, np.diff(bounds)
    sampled = np.minimum(counts, SAMPLE)
    within, _ = spans(np.zeros_like(sampled), sampled)
    strides = np.repeat(counts / sampled, sampled)
    clients = np.repeat(bounds[:-1], sampled) + (within * strides).astype(np.int64)
    sizes = run.layout.sizes[clients]
    private = run.mechanism.private_steps(clients, sizes)
    per_step = size * SECONDS_PER_WEIGHT_STEP
    if private is None:
        steps = run.plan.steps(sizes)
        rows = steps * sizes / np.ceil(sizes / settings.batch_size)
    else:
        steps, rows = private.steps, private.steps * private.rates * sizes
        per_step += size * SECONDS_PER_NOISY_WEIGHT
    if run.model.trains_in_torch:
        per_step += SECONDS_PER_TORCH_STEP if private is None else SECONDS_PER_OPACUS_STEP
    rows = rows * (run.layout.training_rows / run.layout.training_patients)
    each = rows * (run.model.row_flops / FLOPS + SECONDS_PER_ROW) + (steps + 2) * per_step
    each = (each + SECONDS_PER_CLIENT) * max(1, run.traits.passes)
    if settings.rows_per_client:
        each += sizes * SECONDS_PER_SYNTHETIC_ROW
    answering = max(run.schedule.rate * (1 - settings.client_dropout), 1e-9)  # Times are divisors.
    totals: Doubles = np.add.reduceat(each * strides, np.cumsum(sampled) - sampled)
    return totals * answering


def whole_round_seconds(run: Run) -> float:
    return float(round_seconds(run, np.array([0, run.layout.clients]))[0])


def evaluation_seconds(run: Run) -> float:
    """What a run costs beside the held-out rows: its evaluation, or all of a baseline."""
    settings, rows = run.settings, run.layout.real_rows
    if settings.strategy in ("pooled-logistic", "site-prevalence") or score_column(
        settings.strategy
    ):
        return SECONDS_PER_RUN + rows * SECONDS_PER_BOOSTED_ROW / 20
    if settings.strategy == "pooled-boosting":
        return SECONDS_PER_RUN + rows * SECONDS_PER_BOOSTED_ROW
    scored_rows = 0 if run.validating else rows / 4
    each_round = scored_rows * (run.model.row_flops / 3 / FLOPS + SECONDS_PER_SCORED_ROW)
    if run.strategy is None:
        each_round += whole_round_seconds(run)
    return SECONDS_PER_RUN + SECONDS_PER_SITE * len(run.layout.sites) + settings.rounds * each_round


def run_seconds(run: Run) -> float:
    """A whole run on one core."""
    if run.strategy is None:
        return evaluation_seconds(run)
    each_round = (
        whole_round_seconds(run)
        + SECONDS_PER_SERVER_ROUND
        + SECONDS_PER_SERVER_WEIGHT * run.model.size
    )
    if not can_stack(run):
        each_round += SECONDS_PER_CALL * min(len(run.layout.sites), MOST_SITES_WITH_OWN_ACTORS)
    return evaluation_seconds(run) + run.settings.rounds * each_round


def seconds_of(runs: Iterable[Run]) -> dict[str, float]:
    """`run_seconds` by run id. Runs that could share a stack share an estimate."""
    known: dict[object, float] = {}
    keys = ((run, stack_key(run) if run.strategy else run.run_id) for run in runs)
    return {
        run.run_id: known.get(key) or known.setdefault(key, run_seconds(run)) for run, key in keys
    }


def run_bytes(run: Run, features: int) -> dict[str, int]:
    """The memory that a run holds at its peak, by what it is for. Shared rows are not counted."""
    settings, layout, weights = run.settings, run.layout, 4 * run.model.size
    own_copies = 0.3 + (settings.preprocessing == "site") + 2 * bool(settings.resample)
    cohort = run.schedule.expected_cohort
    held = {
        "its own copies of the rows": layout.real_rows * (24 + 4 * features * own_copies),
        "its model": weights * (20 + 10 * len(layout.sites)),
        "its history of rounds": settings.rounds * BYTES_PER_ROUND,
        "the state that the strategy keeps for each client": (
            CHECKPOINT_COPIES * run.traits.state_bytes * layout.clients
        ),
    }
    if Use.SINGLE_UPDATES in run.traits.uses:
        held["the single updates that the strategy reads"] = 3 * weights * cohort
    if settings.rows_per_client:
        from fedcvr_ray.algorithm.client_block import CHUNK_BYTES  # It would load numba.

        at_once = min(cohort, max(1, CHUNK_BYTES // weights))
        held[SYNTHETIC_ROWS] = at_once * settings.rows_per_client * (4 * features + 12)
    return {purpose: int(size) for purpose, size in held.items()}
