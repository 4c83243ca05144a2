"""From a run's settings to its mechanism and the guarantee that the mechanism gives."""

import math

import numpy as np

from fedcvr_ray.arrays import Integers
from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy.conditions import Breach, DataFacts
from fedcvr_ray.privacy.guarantee import Guarantee
from fedcvr_ray.privacy.ledger import Ledger
from fedcvr_ray.privacy.mechanisms import MECHANISMS
from fedcvr_ray.privacy.mechanisms.base import Mechanism, Private
from fedcvr_ray.privacy.schedule import Schedule
from fedcvr_ray.settings import BASELINES, Settings
from fedcvr_ray.strategies.traits import Traits
from fedcvr_ray.streams import derive_key


def public_key(seed: int) -> bytes:
    """The key of a benchmark's noise, and of whatever need not be secret."""
    return derive_key("public privacy key", seed)


def mechanism_class(settings: Settings) -> type[Mechanism]:
    """A run that neither clips nor adds noise has the plain one, whatever `mechanism` says."""
    plain = settings.sigma == 0 and not settings.clip_without_noise
    return Mechanism if plain or settings.strategy in BASELINES else MECHANISMS[settings.mechanism]


def participation(settings: Settings, clients: int) -> float:
    return settings.participation or min(1.0, (settings.clients_per_round or clients) / clients)


def plan_privacy(
    settings: Settings,
    sizes: Integers,
    key: bytes,
    seed: int,
    data: DataFacts,
    traits: Traits,
    real_patients: int,
) -> tuple[Mechanism, Guarantee]:
    """`sizes` holds each client's patients, from the roster."""
    mechanism = _build(settings, len(sizes), key, seed, traits)
    found = _breaches(mechanism, settings, data, traits)
    fatal = [breach for breach in found if not breach.patient_only]
    _refuse("epsilon", settings.epsilon, fatal)
    _refuse("epsilon_patient", settings.epsilon_patient, found)

    delta = settings.delta or min(1e-5, 0.1 / max(real_patients, int(sizes.sum())))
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
        unit="patient" if data.by_patient and mechanism.by_patient else mechanism.unit,
        note=_note("No guarantee for a patient", found),
        epsilon_by_round=ledger.epsilon_by_round(turns),
        ledger=ledger,
        accounting=_accounting(mechanism, ledger),
    )


def _build(settings: Settings, clients: int, key: bytes, seed: int, traits: Traits) -> Mechanism:
    """The mechanism, with σ at 0 if it is still to be calibrated."""
    rate, kind = participation(settings, clients), mechanism_class(settings)
    schedule = Schedule(public_key(seed), clients, rate, settings.rounds, settings.client_dropout)
    if not issubclass(kind, Private):
        return Mechanism(schedule=schedule, key=key)
    if settings.clip is None:
        raise InputError("clip = none, but noise is scaled by the clip.\nSet clip to a number.")
    for use, reason in kind.refused.items():
        if use in traits.uses:
            others = " or ".join(name for name, each in MECHANISMS.items() if use in each.allowed)
            raise InputError(
                f"{settings.strategy} {use.value}, which mechanism = {settings.mechanism} cannot "
                f"run: {reason}.\nUse mechanism = {others}, or another strategy."
            )
    return kind.create(settings, traits, schedule, key)


def _breaches(
    mechanism: Mechanism, settings: Settings, data: DataFacts, traits: Traits
) -> list[Breach]:
    if settings.strategy in BASELINES:
        reason = f"{settings.strategy} is a baseline, which trains without noise"
        return [Breach(reason, "Give the baseline an arm of its own with sigma = 0")]
    if settings.sigma == 0 or not isinstance(mechanism, Private):
        return [Breach("no noise is added", "Set sigma or epsilon")]
    return list(mechanism.breaches(settings, data, traits))


def _accounting(mechanism: Private, ledger: Ledger) -> str:
    if any(exposure.rate < 1 for _, exposure in ledger.entries):
        method = "ε is an upper bound from privacy loss distributions (Google's dp-accounting)"
    else:
        method = "ε is exact for the composed Gaussian mechanism (Balle and Wang 2018)"
    return f"{method}{mechanism.accounting_scope()}."


def _refuse(name: str, asked: float | None, found: list[Breach]) -> None:
    if asked is not None and found:
        reason, remedy, _ = found[0]
        raise InputError(
            f"{name} = {asked:g} cannot be guaranteed: {reason}.\n"
            f"{remedy}, or set sigma to add noise without a guarantee."
        )


def _note(opening: str, found: list[Breach]) -> str:
    return f"{opening}: {'; '.join(breach.reason for breach in found)}." if found else ""
