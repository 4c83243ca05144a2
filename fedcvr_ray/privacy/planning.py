"""From a run's settings to its mechanism and the guarantee that the mechanism gives."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy.accounting import calibrate
from fedcvr_ray.privacy.conditions import Breach, DataFacts
from fedcvr_ray.privacy.guarantee import Guarantee
from fedcvr_ray.privacy.ledger import Exposure, Ledger, calibrate_clients, calibrate_each
from fedcvr_ray.privacy.mechanisms import MECHANISMS
from fedcvr_ray.privacy.mechanisms.base import OPENING_CLIP, Mechanism, Private
from fedcvr_ray.privacy.schedule import Schedule, Weighting
from fedcvr_ray.settings import NETWORK_BASELINES, Settings, is_baseline
from fedcvr_ray.strategies.traits import Traits, Use
from fedcvr_ray.streams import derive_key

OPENING_CLIENTS = 10_000


def public_key(seed: int) -> bytes:
    """The key of a benchmark's noise, and of whatever need not be secret."""
    return derive_key("public privacy key", seed)


def mechanism_class(settings: Settings) -> type[Mechanism]:
    """A run that neither clips nor adds noise has the plain one, whatever `mechanism` says."""
    plain = settings.sigma == 0 and not settings.clip_without_noise
    if is_baseline(settings.strategy):
        plain = not is_private_baseline(settings.strategy, settings.mechanism, settings.sigma)
    return Mechanism if plain else MECHANISMS[settings.mechanism]


def is_private_baseline(strategy: str, mechanism: str, sigma: float | None) -> bool:
    """`sigma` is None where an ε is asked for."""
    return strategy in NETWORK_BASELINES and sigma != 0 and MECHANISMS[mechanism].protects_alone


def participation(settings: Settings, clients: int) -> float:
    return settings.participation or min(1.0, (settings.clients_per_round or clients) / clients)


class PrivacyPlan(NamedTuple):
    mechanism: Mechanism
    guarantee: Guarantee
    opening: Mechanism | None
    """The mechanism of the opening round, if the run estimates the prevalence first."""


def plan_privacy(
    settings: Settings,
    sizes: Integers,
    key: bytes,
    seed: int,
    data: DataFacts,
    traits: Traits,
    real_patients: int,
    targets: Doubles | None = None,
) -> PrivacyPlan:
    """`sizes` holds each client's patients, from the roster, and `targets` its own ε, if any."""
    mechanism = _build(settings, sizes, key, seed, traits)
    found = _breaches(mechanism, settings, data, traits)
    fatal = [breach for breach in found if not breach.patient_only]
    _refuse("epsilon", settings.epsilon, fatal)
    _refuse("epsilon_patient", settings.epsilon_patient, found)

    delta, opening, opening_sigma = _delta(settings, sizes, real_patients), None, math.inf
    if settings.init == "prevalence":
        # All clients open with one σ, which must fit into the smallest budget.
        strictest = settings if targets is None else _asking(settings, targets.min())
        opening_sigma = _opening_sigma(mechanism, strictest, sizes, delta)
        opening = mechanism.for_opening(_opening_schedule(mechanism.schedule, seed), opening_sigma)
    if fatal or not isinstance(mechanism, Private):
        never, note = np.broadcast_to(math.inf, settings.rounds), _note("No guarantee", fatal)
        void = Guarantee(mechanism.sigma, delta, math.inf, math.inf, "none", note, never)
        return PrivacyPlan(mechanism, void, opening)

    exposures = mechanism.exposures(sizes)
    for_patient = settings.epsilon is None
    if targets is not None:
        sigmas, of_client, ledger = calibrate_clients(
            targets, exposures.distinct, exposures.of_client, delta, for_patient, opening_sigma
        )
        mechanism = mechanism.with_sigmas(sigmas, of_client)
    elif target := settings.epsilon or settings.epsilon_patient:
        sigmas, ledger = calibrate_each(
            target, exposures.distinct, delta, for_patient, opening_sigma
        )
        mechanism = mechanism.with_sigmas(sigmas, exposures.of_client)
    else:
        ledger = Ledger.at_sigma(mechanism.sigma, exposures.distinct, delta, opening_sigma)
    notes = _note("No guarantee for a patient", found), _attackers_note(mechanism, settings)
    guarantee = Guarantee(
        sigma=mechanism.sigma,
        delta=delta,
        epsilon=ledger.epsilon(replace=False),
        epsilon_patient=math.inf if found else ledger.epsilon(replace=True),
        unit="patient" if data.by_patient and mechanism.by_patient else mechanism.unit,
        note=" ".join(filter(None, notes)),
        epsilon_by_round=ledger.epsilon_by_round(exposures.turns),
        ledger=ledger,
        accounting=_accounting(mechanism, ledger) + _own_budgets(settings),
    )
    return PrivacyPlan(mechanism, guarantee, opening)


def update_noise(
    settings: Settings, sizes: Integers, real_patients: int, targets: Doubles | None = None
) -> float:
    """About the deviation of the noise in each coordinate of a round's mean update."""
    mechanism = _build(settings, sizes, b"", 0, Traits())
    if settings.sigma == 0 or not isinstance(mechanism, Private):
        return 0.0
    delta = _delta(settings, sizes, real_patients)
    exposure = min(mechanism.exposures(sizes).distinct)  # that of the largest client
    # Sampling at a rate divides the sum by it, and lowers the σ that an ε needs by about as much.
    sigma = math.sqrt(exposure.steps) / _separation(settings, exposure, delta)
    if targets is not None:  # The clients' variances add up.
        values, clients = np.unique(targets, return_counts=True)
        each = [_separation(_asking(settings, own), exposure, delta) ** -2 for own in values]
        sigma = math.sqrt(exposure.steps * np.average(each, weights=clients))
    deviation = sigma * mechanism.unit_clip * mechanism.noise_factor(sizes)
    if mechanism.by_patient:  # The noise is then added to gradients, at each step.
        deviation *= settings.client_lr * math.sqrt(exposure.steps_a_round)
    return deviation


def _asking(settings: Settings, target: float) -> Settings:
    """The settings with another value for whichever ε they ask for."""
    if settings.epsilon is None:
        return replace(settings, epsilon_patient=float(target))
    return replace(settings, epsilon=float(target))


def _delta(settings: Settings, sizes: Integers, real_patients: int) -> float:
    return settings.delta or min(1e-5, 0.1 / max(real_patients, int(sizes.sum())))


def _separation(settings: Settings, exposure: Exposure, delta: float) -> float:
    """The run's budget, as one unit's influence over the noise of one equally private Gaussian."""
    if settings.sigma:
        return exposure.rate * math.sqrt(exposure.steps) / settings.sigma
    target = settings.epsilon or settings.epsilon_patient
    return 1 / calibrate(target, 1.0, 1, delta, settings.epsilon is None)


def _opening_sigma(
    mechanism: Mechanism, settings: Settings, sizes: Integers, delta: float
) -> float:
    """The prevalence gets a fiftieth of the budget, or up to a fifth where it would be noisy."""
    if settings.sigma == 0 or not isinstance(mechanism, Private):
        return 0.0
    budget = max(_separation(settings, each, delta) for each in mechanism.exposures(sizes).distinct)
    everyone = mechanism.for_opening(_opening_schedule(mechanism.schedule, 0), 1.0)
    noise = everyone.noise_factor(sizes)
    if is_baseline(settings.strategy):  # Each learner has only its own patients to average over.
        noise *= math.sqrt(len(sizes))
    share, whole = 0.0, budget
    for _ in range(4):
        # A given σ is all for the rounds, so the whole budget grows with the share.
        whole = budget / math.sqrt(1 - share) if settings.sigma else budget
        error = OPENING_CLIP * noise / whole  # if it had the whole budget
        share = min(max(10 * error, 0.02), 0.2)
    return 1 / (whole * math.sqrt(share))


def _opening_schedule(schedule: Schedule, seed: int) -> Schedule:
    """Every client is asked, up to a number that is plenty for one mean."""
    rate = min(1.0, max(schedule.rate, OPENING_CLIENTS / schedule.clients))
    return replace(schedule, key=public_key(seed), rate=rate, rounds=0, dropout=0, stragglers=0)


def _build(settings: Settings, sizes: Integers, key: bytes, seed: int, traits: Traits) -> Mechanism:
    """The mechanism, with σ at 0 if it is still to be calibrated."""
    clients, kind = len(sizes), mechanism_class(settings)
    rate = participation(settings, clients)
    attackers = math.floor(settings.attackers * clients + 1e-9)
    if settings.attackers and not attackers:
        raise InputError(
            f"attackers = {settings.attackers:g} is less than one of the {clients} clients.\n"
            "Raise attackers or clients."
        )
    plain = Mechanism(
        schedule=Schedule(
            public_key(seed),
            clients,
            rate,
            settings.rounds,
            settings.client_dropout,
            settings.stragglers,
            attackers,
            seed,
        ),
        weighting=Weighting.named(settings.weighting, sizes),
        key=key,
    )
    if not issubclass(kind, Private):
        return plain
    if settings.clip is None:
        raise InputError("clip = none, but noise is scaled by the clip.\nSet clip to a number.")
    if settings.site_epsilon and not (kind.protects_alone and settings.sigma is None):
        raise InputError(
            "site_epsilon needs each site to add all of its own noise, and an ε for the other "
            "sites.\nUse mechanism = record with epsilon or epsilon_patient, or leave it out."
        )
    for use, reason in kind.refused.items():
        if use in traits.uses:
            others = [name for name, each in MECHANISMS.items() if traits.uses <= each.allowed]
            by_setting = use is Use.SINGLE_UPDATES and settings.aggregator != "mean"
            subject = f"aggregator = {settings.aggregator}" if by_setting else settings.strategy
            other = "aggregator = mean" if by_setting else "another strategy"
            way_out = (
                f"Use mechanism = {' or '.join(others)}, or {other}."
                if others
                else "No mechanism gives this strategy an ε. Run it with sigma alone, or none."
            )
            raise InputError(
                f"{subject} {use.value}, which mechanism = {settings.mechanism} cannot "
                f"run: {reason}.\n{way_out}"
            )
    return kind.create(settings, traits, plain, sizes)


def _breaches(
    mechanism: Mechanism, settings: Settings, data: DataFacts, traits: Traits
) -> list[Breach]:
    if is_baseline(settings.strategy) and not isinstance(mechanism, Private):
        reason = f"{settings.strategy} is a baseline, which trains without noise"
        remedy = "Give the baseline an arm of its own with sigma = 0"
        if settings.strategy in NETWORK_BASELINES:
            reason, remedy = f"{reason} except under record", f"{remedy} or mechanism = record"
        return [Breach(reason, remedy)]
    if settings.sigma == 0 or not isinstance(mechanism, Private):
        return [Breach("no noise is added", "Set sigma or epsilon")]
    return list(mechanism.breaches(settings, data, traits))


def _accounting(mechanism: Private, ledger: Ledger) -> str:
    if any(exposure.rate < 1 for _, exposure in ledger.entries):
        method = "ε is an upper bound from privacy loss distributions (Google's dp-accounting)"
    else:
        method = "ε is exact for the composed Gaussian mechanism (Balle and Wang 2018)"
    opening = (
        " It includes one release of how common each outcome is, from which the intercept started, "
        f"with σ = {ledger.opening:.4g} on a bound of {OPENING_CLIP:g}."
    )
    return f"{method}{mechanism.accounting_scope()}." + opening * (ledger.opening < math.inf)


def _attackers_note(mechanism: Private, settings: Settings) -> str:
    """An enlarged message is still private if it carried all its noise. Otherwise it is not."""
    if mechanism.noises_messages or settings.attack != "sign-flip":
        return ""
    return "No guarantee for the attackers' own patients: their updates are scaled after the clip."


def _own_budgets(settings: Settings) -> str:
    if not settings.site_epsilon:
        return ""
    stated = (
        "all rows get the smallest" if settings.strategy == "pooled" else "the largest is stated"
    )
    return f" Some sites have an ε of their own ({settings.site_epsilon}), and {stated}."


def _refuse(name: str, asked: float | None, found: list[Breach]) -> None:
    if asked is not None and found:
        reason, remedy, _ = found[0]
        raise InputError(
            f"{name} = {asked:g} cannot be guaranteed: {reason}.\n"
            f"{remedy}, or set sigma to add noise without a guarantee."
        )


def _note(opening: str, found: list[Breach]) -> str:
    return f"{opening}: {'; '.join(breach.reason for breach in found)}." if found else ""
