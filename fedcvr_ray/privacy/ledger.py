"""The ε of many clients at once: their worst, and each one's σ, from few calls to the accountant.

ε grows with the sampling rate and with the steps, so the highest rate and the most steps of a group
bound every client in it. All the savings here rest on that alone.
"""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.errors import InputError
from fedcvr_ray.privacy.accounting import MAX_SIGMA, MIN_SIGMA, calibrate, separation, spent

MAX_CALIBRATIONS = 40


class Exposure(NamedTuple):
    """How often a protected unit meets the noise: at what rate, in all, and in one round."""

    rate: float
    steps: int
    steps_a_round: int


@dataclass(frozen=True)
class Ledger:
    """Noise levels and exposures, such that one of the entries bounds each client."""

    entries: tuple[tuple[float, Exposure], ...]
    delta: float
    opening: float = math.inf
    """The σ of the opening round, in which every unit meets the noise once. Infinite for none."""

    @classmethod
    def at_sigma(
        cls, sigma: float, exposures: list[Exposure], delta: float, opening: float = math.inf
    ) -> "Ledger":
        """Halves whichever group has the highest bound, until that bound is a real client's."""
        groups = [sorted(exposures)]
        for replace in (False, True):
            while len(exposures) > 1:
                worst = max(
                    groups, key=lambda g: spent(sigma, *_cover(g)[:2], delta, replace, opening)
                )
                if _cover(worst)[:2] in {exposure[:2] for exposure in worst}:
                    break
                groups.remove(worst)
                groups += [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
        return cls(tuple((sigma, _cover(group)) for group in groups), delta, opening)

    def epsilon(self, replace: bool) -> float:
        return max(
            spent(s, e.rate, e.steps, self.delta, replace, self.opening) for s, e in self.entries
        )

    def patient_separation(self) -> float | None:
        """The μ of one Gaussian that is exactly as private when a unit is replaced.

        Runs compose by adding their squares. A run that samples has none.
        """
        if any(exposure.rate < 1 for _, exposure in self.entries):
            return None
        return max(separation(s, e.steps, True, self.opening) for s, e in self.entries)

    def rdp_epsilon(self) -> float:
        """The looser figure that most papers quote: Opacus's Rényi accountant."""
        from opacus.accountants import RDPAccountant

        accountant, epsilons = RDPAccountant(), []
        for sigma, exposure in self.entries:
            accountant.history = [(sigma, exposure.rate, exposure.steps)]
            accountant.history += [(self.opening, 1.0, 1)] * (self.opening < math.inf)
            with warnings.catch_warnings(action="ignore"):  # advice on orders that it chose itself
                epsilons.append(accountant.get_epsilon(self.delta))
        return float(max(epsilons))

    def epsilon_by_round(self, turns: Integers) -> Doubles:
        """A bound after each round, if no client has by then taken part more than `turns` times.

        It is computed at some rounds, always the last among them; the others take the next one's.
        """
        sampled = sum(exposure.rate < 1 for _, exposure in self.entries)
        count = max(4, 24 // sampled) if sampled else max(4, 256 // len(self.entries))
        last = max(int(turns[-1]), 1)
        if last <= count:
            knots = np.arange(1, last + 1)
        else:  # ε grows like a root of the steps, so squares make the jumps about equal
            knots = np.unique(np.ceil(last * (np.arange(1, count + 1) / count) ** 2)).astype(int)
        values = [
            max(
                spent(
                    s, e.rate, min(e.steps, knot * e.steps_a_round), self.delta, False, self.opening
                )
                for s, e in self.entries
            )
            for knot in knots[:-1].tolist()
        ] + [self.epsilon(replace=False)]  # This includes any steps after the last round.
        rising = np.minimum.accumulate(values[::-1])[::-1]
        before = 0.0 if self.opening == math.inf else spent(self.opening, 1.0, 1, self.delta, False)
        return np.where(turns > 0, rising[np.searchsorted(knots, turns)], before)


def calibrate_each(
    epsilon: float,
    exposures: list[Exposure],
    delta: float,
    replace: bool,
    opening: float = math.inf,
) -> tuple[Doubles, Ledger]:
    """The σ with which each exposure spends `epsilon`, and the ledger of that choice."""
    sigmas = np.empty(len(exposures))
    entries = []
    for group in _similar(exposures):
        cover = _cover(exposures[i] for i in group)
        sigmas[group] = sigma = calibrate(epsilon, cover.rate, cover.steps, delta, replace, opening)
        entries.append((sigma, cover))
    ledger = Ledger(tuple(entries), delta, opening)
    if not 0.995 * epsilon <= ledger.epsilon(replace) <= epsilon:
        other = "smaller" if ledger.epsilon(replace) < epsilon else "larger"
        raise InputError(
            f"{'epsilon_patient' if replace else 'epsilon'} = {epsilon:g} cannot be reached: no "
            f"sigma from {MIN_SIGMA:g} to {MAX_SIGMA:,.0f} spends it at delta = {delta:g}. The "
            f"nearest is {ledger.epsilon(replace):.4g}.\nAsk for a {other} value, or set sigma."
        )
    return sigmas, ledger


def calibrate_clients(
    epsilons: Doubles,
    exposures: list[Exposure],
    of_client: Integers,
    delta: float,
    replace: bool,
    opening: float,
) -> tuple[Doubles, Integers, Ledger]:
    """`calibrate_each` with an ε for each client. Also gives each client's index into the σ."""
    pairs, own = np.unique(np.c_[epsilons, of_client], axis=0, return_inverse=True)
    sigmas, entries = np.empty(len(pairs)), []
    for epsilon in np.unique(epsilons).tolist():
        alike = pairs[:, 0] == epsilon
        theirs = [exposures[int(place)] for place in pairs[alike, 1]]
        sigmas[alike], ledger = calibrate_each(epsilon, theirs, delta, replace, opening)
        entries += [*ledger.entries]
    return sigmas, own, Ledger(tuple(entries), delta, opening)


def _cover(group: Iterable[Exposure]) -> Exposure:
    return Exposure(*map(max, zip(*group, strict=True)))


def _similar(exposures: list[Exposure]) -> list[list[int]]:
    """Groups that share a σ: one exposure each, unless too many would need a slow calibration.

    The lowest rate (the largest client's) stays alone, so that the run spends its whole ε.
    """
    lowest = exposures.index(min(exposures))
    alone = {i for i, exposure in enumerate(exposures) if exposure.rate == 1} | {lowest}
    rest = [i for i in range(len(exposures)) if i not in alone]
    # σ is about proportional to the rate and to the root of the steps.
    places = np.log([(e.rate, e.steps**0.5) for e in exposures])[rest]
    width = 1e-3
    while True:
        cells: dict[tuple[float, ...], list[int]] = {}
        for i, cell in zip(rest, np.floor(places / width).tolist(), strict=True):
            cells.setdefault(tuple(cell), []).append(i)
        if len(cells) < MAX_CALIBRATIONS:
            return [[i] for i in sorted(alone)] + list(cells.values())
        width *= 1.2
