"""Which sites are in a run's federation: those that are not held out, or a draw from them."""

import hashlib
from dataclasses import replace

import numpy as np

from fedcvr_ray.datasets.sites import Dataset, Site
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.settings import Settings, score_column
from fedcvr_ray.streams import stream


def fold_of(site: Site, settings: Settings) -> str:
    """The value of `holdout` that leaves this site out."""
    return site.groups[settings.holdout_by] if settings.holdout_by else site.name


def is_held_out(site: Site, settings: Settings) -> bool:
    return settings.holdout is not None and fold_of(site, settings) == settings.holdout


def is_drawn(site: Site, settings: Settings) -> bool:
    return settings.drawn_sites is None or site.number in settings.drawn_sites


def folds(dataset: Dataset, settings: Settings) -> list[str]:
    """The sites or groups that have a row to test on."""
    check_named_columns(dataset, settings)
    names = dict.fromkeys(fold_of(site, settings) for site in dataset.sites if len(site.labels))
    return sorted(names, key=str.casefold) if settings.holdout_by else list(names)


def with_members(dataset: Dataset, settings: Settings) -> Settings:
    """Checks the columns that the settings name, and draws `site_count` of them.

    The draw reads no row. Within a replicate, a larger count keeps the sites of a smaller one.
    """
    check_named_columns(dataset, settings)
    if not isinstance(count := settings.site_count, int):
        return settings
    available = [site.number for site in dataset.sites if not is_held_out(site, settings)]
    if count > len(available):
        beside = "" if settings.holdout is None else f" beside {settings.holdout}"
        raise InputError(
            f"site_count = {count}, but the data have {len(available):,} site(s){beside}. "
            'Give at most that many, or "all".'
        )
    if count == len(available):
        return replace(settings, site_count=None)
    order = stream(settings.training_seed(False), "members").permutation(available)
    return replace(settings, drawn_sites=frozenset(order[:count].tolist()))


def check_named_columns(dataset: Dataset, settings: Settings) -> None:
    score = score_column(settings.strategy)
    for site in dataset.sites if score or settings.holdout_by or settings.split_column else ():
        for setting, name, found in (
            ("holdout_by", settings.holdout_by, site.groups),
            ("strategy", score, site.scores),
            ("split_column", settings.split_column, site.tested),
        ):
            if name is not None and name not in found:
                raise InputError(
                    f"{setting} names the column {name!r}, which the rows of the site {site.name} "
                    f"lack.{suggestion(name, site.ignored) or ' Name a column of the data.'}"
                )
    if score and all(np.isnan(site.scores[score]).all() for site in dataset.sites):
        raise InputError(f"strategy = {settings.strategy}, but that column is empty. Name another.")


def holds_risks(dataset: Dataset, column: str) -> bool:
    """Whether a score is a risk from 0 to 1. Any other, and a flag of 0 or 1, counts as points."""
    scores = np.concatenate([site.scores[column] for site in dataset.sites])
    return bool(((scores > 0) & (scores < 1)).any() and not ((scores < 0) | (scores > 1)).any())


def score_warnings(dataset: Dataset, column: str) -> list[str]:
    gaps = sum(int(np.isnan(site.scores[column]).sum()) for site in dataset.sites)
    points = (
        f"{column} is not a risk from 0 to 1, so it counts as points, which a logistic fit on the "
        "training rows turns into risks."
    )
    empty = f"{column} is empty in {gaps:,} row(s), whose risk is the training rows' prevalence."
    return [points] * (not holds_risks(dataset, column)) + [empty] * bool(gaps)


def named_digest(dataset: Dataset, settings: Settings) -> str | None:
    """A hash of the columns that the run names, which the data set's own digest leaves out."""
    score = score_column(settings.strategy)
    if not (score or settings.holdout_by or settings.split_column):
        return None
    digest = hashlib.sha256(repr([fold_of(site, settings) for site in dataset.sites]).encode())
    for site in dataset.sites if score else ():
        digest.update(site.scores[score or ""].tobytes())
    for site in dataset.sites if settings.split_column else ():
        digest.update(site.tested[settings.split_column or ""].tobytes())
    return digest.hexdigest()


def check_holdout(dataset: Dataset, settings: Settings) -> None:
    if (holdout := settings.holdout) is None:
        return
    names = list(dict.fromkeys(fold_of(site, settings) for site in dataset.sites))
    if holdout not in names:
        kind = f"a value of {settings.holdout_by}" if settings.holdout_by else "a site"
        more = f" and {len(names) - 40:,} more" * (len(names) > 40)
        hint = suggestion(holdout, names) or f" Use one of: {', '.join(names[:40])}{more}."
        raise InputError(f"holdout = {holdout!r} is not {kind}.{hint}")
    if names == [holdout]:
        raise InputError(f"holdout = {holdout!r} leaves no site to train. Add sites, or unset it.")
