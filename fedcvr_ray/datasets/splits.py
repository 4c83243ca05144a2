"""Which patients of a site train, and which are held out."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.datasets.members import is_drawn, is_held_out
from fedcvr_ray.datasets.sites import Site
from fedcvr_ray.settings import Settings
from fedcvr_ray.streams import stream

TEST_SHARES = {"random": 0.2, "stratified": 0.2, "flamby": 0.34}
FLAMBY_SEED = 43
_CACHED_ROWS = 100_000


class Split(NamedTuple):
    training: Integers
    held_out: Integers


def split_site(site: Site, settings: Settings, validating: bool) -> Split:
    """`split_patients`, as positions among the site's rows."""
    training, held_out = split_patients(site, settings, validating)
    return Split(site.roster.rows(training)[0], site.roster.rows(held_out)[0])


def split_patients(site: Site, settings: Settings, validating: bool) -> Split:
    """Places on the site's roster. When validating, its test patients are in neither part."""
    everyone = np.arange(site.roster.size)
    if is_held_out(site, settings):
        # A patient who also trains at another site is no test of the model.
        return Split(everyone[:0], everyone[:0] if validating else everyone[~_elsewhere(site)])
    if settings.split_column:
        tested = site.tested[settings.split_column]
        split = Split(everyone[~tested], everyone[tested])
    else:
        split = _divide(site, everyone, settings, TEST_SHARES[settings.split], "test")
    if settings.row_share < 1 or not is_drawn(site, settings):
        split = Split(_taking_part(site, split.training, settings), split.held_out)
    if validating:
        return _divide(site, split.training, settings, settings.validation_share, "validation")
    return split


def count_split(site: Site, settings: Settings, validating: bool) -> tuple[int, int, int]:
    """The training patients, their rows, and the rows held out."""
    by_size = site.patients is None and not (site.unlabelled_rows or settings.split_column)
    if not by_size or is_held_out(site, settings):
        split = split_patients(site, settings, validating)
        training, held_out = (len(site.roster.rows(side)[0]) for side in split)
        return len(split.training), training, held_out
    rows = site.roster.size
    kept = _kept(rows, TEST_SHARES[settings.split])
    tested, kept = rows - kept, _count_taking_part(site, kept, settings)
    if validating and kept:
        tested = kept - _kept(kept, settings.validation_share)
        return kept - tested, kept - tested, tested
    return kept, kept, 0 if validating else tested


def _taking_part(site: Site, training: Integers, settings: Settings) -> Integers:
    """Those of a site's training patients who train. A larger share keeps those of a smaller."""
    if not (count := _count_taking_part(site, len(training), settings)):
        return training[:0]
    rng = stream(settings.training_seed(False), "row share", site.number)
    return rng.permutation(training)[:count]


def _count_taking_part(site: Site, training: int, settings: Settings) -> int:
    if not is_drawn(site, settings):
        return 0
    return min(training, max(1, round(settings.row_share * training)))


def _divide(site: Site, places: Integers, settings: Settings, share: float, part: str) -> Split:
    seed = settings.seed if settings.split_seed is None else settings.split_seed
    if site.also_elsewhere is not None:
        # A patient of several sites is placed by a coin of their own, so that all sites agree.
        elsewhere = _elsewhere(site)[places]
        places, shared = places[~elsewhere], places[elsewhere]
        coins = _coins(seed, part, int(site.also_elsewhere[-1]).bit_length())
        held = coins[site.roster.patients[shared]] < share

    if len(places) < 2:
        own = Split(np.arange(len(places)), places[:0])
    elif settings.split == "random":
        own = _random_split(len(places), share, stream(seed, f"{part} split", site.number))
    else:
        by_label: Callable[[Floats, float, int], Split] = _split
        if settings.split == "flamby" and part == "test":
            by_label, seed = _flamby_split, FLAMBY_SEED
        # A patient with no label goes with the negative ones.
        own = by_label(np.nan_to_num(site.roster.highest(site.strata)[places]), share, seed)
    if site.also_elsewhere is None:
        return Split(places[own.training], places[own.held_out])
    return Split(
        np.concatenate([places[own.training], shared[~held]]),
        np.concatenate([places[own.held_out], shared[held]]),
    )


def _elsewhere(site: Site) -> np.ndarray:
    """Whether each patient on the roster has rows at another site."""
    if site.also_elsewhere is None:
        return np.zeros(site.roster.size, bool)
    return np.isin(site.roster.patients, site.also_elsewhere)


@lru_cache(maxsize=8)
def _coins(seed: int, part: str, bits: int) -> Doubles:
    """A uniform draw for each patient. A longer list begins with a shorter one."""
    return stream(seed, f"{part} coins").random(2**bits)


def _random_split(count: int, share: float, rng: np.random.Generator) -> Split:
    order, kept = rng.permutation(count), _kept(count, share)
    return Split(order[:kept], order[kept:])


def stratified_split(labels: np.ndarray, share: float, seed: int) -> Split:
    """scikit-learn's `train_test_split(stratify=labels)`, index for index.

    It is written out because scikit-learn refuses a class of one row, which small hospitals have,
    and because importing it costs each actor over a second.
    """
    rng = np.random.RandomState(seed)
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    counts = np.array([len(rows) for rows in classes])
    kept = _draw_counts(counts, _kept(len(labels), share), rng)
    _draw_counts(counts - kept, len(labels) - kept.sum(), rng)  # may advance the generator
    parts = [np.split(rng.permutation(rows), [n]) for rows, n in zip(classes, kept, strict=True)]
    return Split(*(rng.permutation(np.concatenate(side)) for side in zip(*parts, strict=True)))


def _kept(rows: int, share: float) -> int:
    """At least one, so that a site of any size trains."""
    return max(1, rows - math.ceil(share * rows))


def _draw_counts(counts: Integers, total: int, rng: np.random.RandomState) -> Integers:
    """`total` in proportion to `counts`: largest remainders first, ties broken at random."""
    exact = counts / counts.sum() * total
    drawn = np.floor(exact).astype(np.int64)
    remainders = exact - drawn
    for remainder in np.unique(remainders)[::-1]:
        if (short := total - drawn.sum()) > 0:
            tied = np.flatnonzero(remainders == remainder)
            drawn[rng.choice(tied, min(len(tied), short), replace=False)] += 1
    return drawn


def _split(labels: Floats, share: float, seed: int) -> Split:
    if len(labels) > _CACHED_ROWS:
        return stratified_split(labels, share, seed)
    return _cached_split(labels.astype(np.uint8).tobytes(), share, seed)


@lru_cache(maxsize=32)
def _cached_split(labels: bytes, share: float, seed: int) -> Split:
    split = stratified_split(np.frombuffer(labels, np.uint8), share, seed)
    for rows in split:
        rows.setflags(write=False)
    return split


def _flamby_split(labels: Floats, share: float, seed: int) -> Split:
    if 2 < labels.sum() < len(labels) - 2:
        return _split(labels, share, seed)
    shuffled = np.random.RandomState(seed).permutation(len(labels))
    tested = len(labels) - _kept(len(labels), share)
    return Split(shuffled[tested:], shuffled[:tested])
