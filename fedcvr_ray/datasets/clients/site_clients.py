"""A site's clients in one run: its real training rows divided, or synthetic rows drawn."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedcvr_ray.arrays import ClientRows, Doubles, Integers, Table, joined, text_column
from fedcvr_ray.datasets import splits
from fedcvr_ray.datasets.clients import partitions
from fedcvr_ray.datasets.clients.layout import Layout, concentration
from fedcvr_ray.datasets.held_out import site_scaler
from fedcvr_ray.datasets.schema import Schema
from fedcvr_ray.datasets.sites import Site
from fedcvr_ray.settings import Settings
from fedcvr_ray.streams import stream

QUANTILES = np.arange(11) / 10
DESCRIBED_ROWS = 10_000
"""Synthetic clients are described from a sample of about this many rows."""


class SiteClients:
    """Streams are keyed by the site's position, so renaming a file changes no result."""

    def __init__(
        self, site: Site, schema: Schema, settings: Settings, layout: Layout, validating: bool
    ) -> None:
        position = layout.positions[site.name]
        self.name = site.name
        self.first, end = layout.bounds[position : position + 2].tolist()
        self.count = end - self.first
        self._synthetic = None
        self.has_positives = site.label_kind in ("binary", "survival")
        training = splits.split_patients(site, settings, validating).training
        if settings.rows_per_client:
            from fedcvr_ray.datasets.clients.synthetic_clients import SyntheticClients

            scaler = site_scaler(site, schema, settings, validating)
            real, _ = site.roster.rows(training)
            rng = stream(layout.seed, "synthetic clients", position)
            self._synthetic = SyntheticClients(
                site.values[real], site.labels[real], scaler, settings, rng, self.count
            )
            return
        features = site.features
        if settings.preprocessing != "fixed":
            features = site_scaler(site, schema, settings, validating).apply(site.values)
        if self.count == 1:
            sizes = np.array([len(training)])
        else:
            sizes = layout.real_sizes(position)
            training = _dealt(site, schema, settings, layout, training, sizes)
        index, visits = site.roster.rows(training)
        starts = sizes.cumsum() - sizes
        self._divided = ClientRows(features, site.labels, index, starts, sizes, visits)
        self._stored = self._divided
        if settings.resample:
            from fedcvr_ray.datasets.clients.resampling import smote_tomek

            self._stored = smote_tomek(
                self._divided.by_row(), stream(layout.seed, "resample", position)
            )

    def rows(self, clients: Integers) -> ClientRows:
        """The rows of these clients of the site, given by their sorted global ids."""
        own = clients - self.first
        if self._synthetic:
            return self._synthetic.draw(own)
        return self._stored if len(own) == self.count else self._stored.of(own)

    def described_rows(self) -> ClientRows:
        """The rows before any resampling, or those of a sample of the synthetic clients."""
        if not self._synthetic:
            return self._divided
        sampled = min(self.count, max(1, DESCRIBED_ROWS // self._synthetic.size))
        return self._synthetic.draw(np.arange(sampled) * self.count // sampled)


def _dealt(
    site: Site,
    schema: Schema,
    settings: Settings,
    layout: Layout,
    training: Integers,
    sizes: Integers,
) -> Integers:
    """The training patients, one client's after another's."""
    if settings.partition == "dirichlet":
        owners = layout.dirichlet_owners(site, training, settings)
        return training[np.argsort(owners, kind="stable")]
    rng = stream(layout.seed, "partition", layout.positions[site.name])
    shuffled = rng.permutation(training)
    if settings.partition == "label":
        labels = site.roster.highest(site.strata)
        return partitions.by_label(shuffled, labels, sizes, concentration(settings), rng)
    if settings.partition == "feature":
        ages = site.roster.highest(site.values[:, schema.position(schema.age or "")])
        return partitions.by_age(shuffled, ages)
    return shuffled


def describe(sites: Sequence[SiteClients]) -> Table:
    """Quantiles of each site's clients' labelled patients and prevalences."""
    samples = [site.described_rows() for site in sites]
    # Only the labels are read, so the features are left out of the copy.
    rows = joined([replace(each, features=each.features[:, :0]) for each in samples])
    by_row, patients = rows.by_row(), rows.sizes
    if rows.visits is not None:
        patients = _client_sums(np.diff(rows.visits) > 0, rows)
    clients = np.array([site.count for site in sites])
    sampled = np.array([len(sample.sizes) for sample in samples])
    owners = np.repeat(np.arange(len(sites)), sampled)
    totals = np.bincount(owners, patients).astype(np.int64) * clients // sampled
    positives = _client_sums(rows.labels[rows.index] > 0, by_row)
    shares = positives / np.where(by_row.sizes > 0, by_row.sizes, np.nan)
    if not sites[0].has_positives:
        shares[:] = np.nan
    return {
        "site": text_column([site.name for site in sites]).repeat(len(QUANTILES)),
        "clients": np.repeat(clients, len(QUANTILES)),
        "rows": np.repeat(totals, len(QUANTILES)),
        "quantile": np.tile(QUANTILES, len(sites)),
        "client_rows": _deciles(patients, owners),
        "client_prevalence": _deciles(shares, owners),
    }


def _deciles(values: np.ndarray, owners: Integers) -> Doubles:
    """`np.nanquantile` of each owner's values, for all owners at once."""
    ordered = values[np.lexsort((values, owners))]
    firsts = np.searchsorted(owners, np.arange(owners[-1] + 1))[:, None]
    places = QUANTILES * np.maximum(np.bincount(owners, ~np.isnan(values)) - 1, 0)[:, None]
    below, above = (ordered[firsts + at(places).astype(np.int64)] for at in (np.floor, np.ceil))
    deciles: Doubles = below + (above - below) * (places % 1)
    return deciles.ravel()


def _client_sums(flags: np.ndarray, clients: ClientRows) -> Integers:
    """How many of each client's flags are set. A client may have none at all."""
    before = np.append(0, np.cumsum(flags))
    return before[clients.starts + clients.sizes] - before[clients.starts]
