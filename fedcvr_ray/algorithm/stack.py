"""Stacks: runs that go through their rounds in step, so that one call trains all their clients.

A small run's round costs less than a call does. Each run of a stack gets the same bits as it would
alone.
"""

from operator import attrgetter

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.settings import DECLARED, NOISE_SETTINGS, STRATEGY_SETTINGS

FREE_SETTINGS = frozenset({
    "seed", "split_seed", "client_lr", "clip", *NOISE_SETTINGS, "delta", *STRATEGY_SETTINGS,
    "threshold",
})  # fmt: skip
"""The runs of a stack may differ in these. They share every other setting, and so any new one."""
_shared_settings = attrgetter(*(name for name in DECLARED if name not in FREE_SETTINGS))


def can_stack(run: Run) -> bool:
    """Whether its clients take the plain step, on the kernel and on stored rows."""
    # Who attacks or straggles differs between seeds.
    if run.settings.attack or run.settings.stragglers or run.settings.measure_snr:
        return False
    plain = not (run.traits.uses or run.traits.bytes_down) and run.plan.loss_table is None
    return plain and not run.model.trains_in_torch and not run.settings.rows_per_client


def stack_key(run: Run) -> object:
    """Runs with the same key may be stacked."""
    settings, mechanism, layout = run.settings, run.mechanism, run.layout
    if not can_stack(run):
        return run.run_id
    return (
        repr(_shared_settings(settings)),
        (run.data_digest, run.validating, run.model.digest, layout.sites, layout.bounds.tobytes()),
        (type(mechanism), mechanism.weighting, mechanism.input_bound, run.opening is None),
    )
