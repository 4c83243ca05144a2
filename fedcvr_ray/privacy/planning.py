"""From a run's settings to its mechanism and the guarantee that the mechanism gives."""

import math

import numpy as np

from fedcvr_ray.arrays import Integers
from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy.conditions import Breach, DataFacts, breaches
from fedcvr_ray.privacy.guarantee import Guarantee
from fedcvr_ray.privacy.mechanisms import (
    FIRST_ADAPTIVE_CLIP,
    Central,
    Local,
    Mechanism,
    Private,
    Record,
)
from fedcvr_ray.privacy.sampling import Batches, Schedule
from fedcvr_ray.settings import BASELINES, Settings
from fedcvr_ray.streams import derive_key


def public_key(seed: int) -> bytes:
    """The key of a benchmark's noise, and of whatever need not be secret."""
    return derive_key("public privacy key", seed)


def plan_privacy(
    settings: Settings,
    sizes: Integers,
    key: bytes,
    seed: int,
    data: DataFacts,
    *,
    control_variates: bool,
    real_patients: int,
) -> tuple[Mechanism, Guarantee]:
    """`sizes` holds each client's patients, from the roster."""
    found = list(breaches(settings, data, control_variates=control_variates))
    fatal = [breach for breach in found if not breach.patient_only]
    _refuse("epsilon", settings.epsilon, fatal)
    _refuse("epsilon_patient", settings.epsilon_patient, found)

    delta = settings.delta or min(1e-5, 0.1 / max(real_patients, int(sizes.sum())))
    mechanism = _build(settings, len(sizes), key, seed, control_variates)
    if fatal or not isinstance(mechanism, Private):
        never = np.broadcast_to(math.inf, settings.rounds)
        note = _note("No guarantee", fatal)
        return mechanism, Guarantee(mechanism.sigma, delta, math.inf, math.inf, "none", note, never)

    if target := settings.epsilon or settings.epsilon_patient:
        for_patient = settings.epsilon is None
        mechanism, ledger, turns = mechanism.calibrated(
            target, sizes, delta, for_patient=for_patient
        )
    else:
        ledger, turns = mechanism.account(sizes, delta)
    return mechanism, Guarantee(
        sigma=mechanism.sigma,
        delta=delta,
        epsilon=ledger.epsilon(replace=False),
        epsilon_patient=math.inf if found else ledger.epsilon(replace=True),
        unit="patient" if data.by_patient and mechanism.unit == "record" else mechanism.unit,
        note=_note("No guarantee for a patient", found),
        epsilon_by_round=ledger.epsilon_by_round(turns),
        ledger=ledger,
    )


def _build(
    settings: Settings, clients: int, key: bytes, seed: int, control_variates: bool
) -> Mechanism:
    """The mechanism, with σ at 0 if it is still to be calibrated."""
    rate = settings.participation or min(1.0, (settings.clients_per_round or clients) / clients)
    # Only `central` keeps its cohorts secret. Elsewhere the schedule decides σ, and is public.
    secret = settings.mechanism == "central"
    schedule = Schedule(key if secret else public_key(seed), clients, rate, settings.rounds)
    if settings.strategy in BASELINES or (settings.sigma == 0 and not settings.clip_without_noise):
        return Mechanism(schedule=schedule, key=key)
    if settings.clip is None:
        raise InputError("clip = none, but noise is scaled by the clip.\nSet clip to a number.")
    adaptive = settings.clip == "adaptive"
    if adaptive and settings.mechanism != "central":
        raise InputError(
            f"clip = adaptive needs mechanism = central, not {settings.mechanism}.\n"
            "Set clip to a number, or change the mechanism."
        )
    clip = FIRST_ADAPTIVE_CLIP if adaptive else float(settings.clip)
    sigma = float(settings.sigma or 0)
    if settings.mechanism == "central":
        return Central(schedule=schedule, key=key, sigma=sigma, first_clip=clip, adaptive=adaptive)
    if settings.mechanism == "local":
        return Local(
            schedule=schedule,
            key=key,
            sigma=sigma,
            first_clip=clip,
            noises_each_client=control_variates,
        )
    epochs = None if settings.local_steps else settings.local_epochs
    batches = Batches(settings.sampling_rate, settings.batch_size, epochs, settings.local_steps)
    return Record(schedule=schedule, key=key, sigma=sigma, batches=batches, row_clip=clip)


def _refuse(name: str, asked: float | None, found: list[Breach]) -> None:
    if asked is not None and found:
        reason, remedy, _ = found[0]
        raise InputError(
            f"{name} = {asked:g} cannot be guaranteed: {reason}.\n"
            f"{remedy}, or set sigma to add noise without a guarantee."
        )


def _note(opening: str, found: list[Breach]) -> str:
    return f"{opening}: {'; '.join(breach.reason for breach in found)}." if found else ""
