"""How many clients each site has, and how many patients each client.

The roster decides both, except that the `dirichlet` partition reads the labels.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.datasets import splits
from fedcvr_ray.datasets.clients.partitions import dirichlet_owners
from fedcvr_ray.datasets.members import check_holdout, is_held_out
from fedcvr_ray.datasets.sites import Dataset, Site
from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Settings
from fedcvr_ray.streams import stream

MAX_DRAWN_VALUES = 500_000_000
"""Synthetic values in one round: 2 GB."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Site `i` of those that train owns the clients `bounds[i]:bounds[i + 1]`."""

    sites: tuple[str, ...]
    site_patients: Integers
    bounds: Integers
    real_rows: int
    """The training patients' rows. It depends on their visits, so no guarantee may rest on it."""
    rows_per_client: int | None = None
    size_alpha: float | None = None
    """The Dirichlet concentration of the clients' sizes; None makes a site's clients equal."""
    seed: int = 0
    dealt_sizes: Integers | None = None
    """Each client's patients, where the partition decides them."""

    @property
    def clients(self) -> int:
        return int(self.bounds[-1])

    @property
    def training_patients(self) -> int:
        if self.rows_per_client:
            return self.clients * self.rows_per_client
        return int(self.site_patients.sum())

    @property
    def training_rows(self) -> int:
        return self.training_patients if self.rows_per_client else self.real_rows

    @property
    def sizes(self) -> Integers:
        """Each client's patients, before any resampling."""
        if self.rows_per_client:
            return np.broadcast_to(np.int64(self.rows_per_client), self.clients)
        return self._real_sizes

    @cached_property
    def _real_sizes(self) -> Integers:
        if self.clients == len(self.sites):
            return self.site_patients
        return np.concatenate([self.real_sizes(site) for site in range(len(self.sites))])

    @cached_property
    def positions(self) -> dict[str, int]:
        return {site: position for position, site in enumerate(self.sites)}

    def real_sizes(self, site: int) -> Integers:
        """The sizes into which one site's real training patients are divided."""
        rows, clients = self.site_patients[site], self.bounds[site + 1] - self.bounds[site]
        if self.dealt_sizes is not None:
            return self.dealt_sizes[self.bounds[site] : self.bounds[site + 1]]
        if self.size_alpha is None:
            return rows // clients + (np.arange(clients) < rows % clients)
        shares = stream(self.seed, "sizes", site).dirichlet(np.full(clients, self.size_alpha))
        return 1 + _apportion(rows - clients, shares)

    def dirichlet_owners(self, site: Site, training: Integers, settings: Settings) -> Integers:
        """Which of the site's clients each of its `training` patients belongs to."""
        position = self.positions[site.name]
        # A patient with no label goes with the first class.
        classes = np.nan_to_num(site.roster.highest(site.strata)[training])
        clients = int(self.bounds[position + 1] - self.bounds[position])
        rng = stream(self.seed, "dirichlet", position)
        return dirichlet_owners(classes, clients, concentration(settings), rng)


def concentration(settings: Settings) -> float:
    """`alpha`, within the bounds beyond which a Dirichlet draw only overflows."""
    assert settings.alpha is not None
    return min(max(settings.alpha, 1e-6), 1e12)


def plan_layout(dataset: Dataset, settings: Settings, validating: bool) -> Layout:
    check_holdout(dataset, settings)
    counts = np.array([splits.count_split(site, settings, validating) for site in dataset.sites])
    _check_split(dataset, settings, counts, validating)
    sites = [site for site, count in zip(dataset.sites, counts[:, 0], strict=True) if count]
    patients = counts[counts[:, 0] > 0, 0]
    clients = len(sites) if settings.clients is None else settings.clients
    if clients < len(sites):
        raise InputError(
            f"clients = {clients}, but each of the {len(sites)} training sites needs one. "
            f"Use at least {len(sites)}, or train on fewer with site_count."
        )
    if settings.partition == "feature" and not dataset.schema.age:
        raise InputError(
            'partition = "feature" divides rows by age, but the schema names no such feature. '
            'Add age = "FEATURE" at the top of the schema, or choose another partition.'
        )
    if settings.rows_per_client:
        if (bare := (counts[:, 0] > 0) & (counts[:, 1] == 0)).any():
            raise InputError(
                "rows_per_client draws rows like a site's own, but no training row of "
                f"{dataset.sites[bare.argmax()].name} has a label. Leave that site out."
            )
        _check_synthetic(settings, clients, settings.rows_per_client * len(dataset.feature_names))
    elif clients > patients.sum():
        aside = " once validation rows are set aside" if validating else ""
        unit = "rows" if sites[0].patients is None else "patients"
        raise InputError(
            f"clients = {clients}, but the sites have {patients.sum():,} training {unit}{aside}. "
            f"Use at most {patients.sum()}, or set rows_per_client to draw synthetic clients."
        )
    layout = Layout(
        tuple(site.name for site in sites),
        patients,
        np.cumsum([0, *_share_clients(clients, patients)]),
        int(counts[:, 1].sum()),
        settings.rows_per_client,
        concentration(settings) if settings.partition == "quantity" else None,
        settings.training_seed(validating),
    )
    if settings.partition != "dirichlet" or clients == len(sites):
        return layout
    owners = [
        layout.dirichlet_owners(
            site, splits.split_patients(site, settings, validating).training, settings
        )
        for site in sites
    ]
    return replace(layout, dealt_sizes=np.concatenate([np.bincount(own) for own in owners]))


def _check_split(dataset: Dataset, settings: Settings, counts: Integers, validating: bool) -> None:
    """`counts` has a row of `splits.count_split` for each site."""
    tested = [
        count
        for site, count in zip(dataset.sites, counts[:, 2], strict=True)
        if validating or settings.holdout is None or is_held_out(site, settings)
    ]
    if settings.holdout is not None and not validating and not any(tested):
        raise InputError(
            f"holdout = {settings.holdout!r} leaves nobody to test on: each of its patients has "
            "no label or is also at a site that trains. Hold out another site or, if each site "
            "numbers its own patients, set patient_per_site = true in the schema."
        )
    if settings.split_column and not (any(tested) and counts[:, 1].any()):
        raise InputError(
            f"split_column = {settings.split_column!r} leaves no row with a label to "
            f"{'test' if counts[:, 1].any() else 'train'} on. Mark some rows train and some test."
        )
    if not any(tested) or not counts[:, 1].any():
        raise InputError(
            "The sites have too few patients with a label to both train and hold some out. Add "
            "some, or check that site_column and the schema's patient name the right columns."
        )


def _check_synthetic(settings: Settings, clients: int, values_per_client: int) -> None:
    if settings.partition in ("quantity", "dirichlet"):
        raise InputError(
            f"""partition = "{settings.partition}" varies the clients' sizes, but """
            "rows_per_client fixes them. Unset one of the two."
        )
    if settings.resample:
        raise InputError(
            "resample works on stored rows, but rows_per_client draws rows as they are needed. "
            "Unset one of the two; positive_weight balances synthetic clients."
        )
    cohort = settings.clients_per_round or clients * (settings.participation or 1)
    if max(cohort, 1) * values_per_client > MAX_DRAWN_VALUES:
        raise InputError(
            f"A round would draw {max(cohort, 1) * values_per_client:,.0f} synthetic values; the "
            f"limit is {MAX_DRAWN_VALUES:,}. Lower rows_per_client or clients_per_round."
        )


def _share_clients(clients: int, rows: Integers) -> Integers:
    """In proportion to rows, once the sites too small for a whole client have one each."""
    small = np.zeros(len(rows), bool)
    while (short := ~small & ((clients - small.sum()) * rows < rows[~small].sum())).any():
        small |= short
    return small + _apportion(clients - small.sum(), np.where(small, 0.0, rows))


def _apportion(total: int, weights: Doubles) -> Integers:
    """Whole numbers that add up to `total`, by largest remainder."""
    exact = total * weights / weights.sum()
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts
