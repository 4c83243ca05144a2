"""A site's clients in one run: its real training rows divided, or synthetic rows drawn."""

import numpy as np

from fedcvr_ray.arrays import ClientRows, Doubles, Integers, Table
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
        self._name = site.name
        self.first, end = map(int, layout.bounds[position : position + 2])
        self._count = end - self.first
        self._synthetic = None
        training = splits.split_patients(site, settings, validating).training
        if settings.rows_per_client:
            from fedcvr_ray.datasets.clients.synthetic_clients import SyntheticClients

            scaler = site_scaler(site, schema, settings, validating)
            real, _ = site.roster.rows(training)
            rng = stream(layout.seed, "synthetic clients", position)
            self._synthetic = SyntheticClients(
                site.values[real], site.labels[real], scaler, settings, rng, self._count
            )
            return
        features = site.features
        if settings.preprocessing != "fixed":
            features = site_scaler(site, schema, settings, validating).apply(site.values)
        sizes = layout.real_sizes(position)
        rng, roster = stream(layout.seed, "partition", position), site.roster
        dealt = rng.permutation(training)
        # A lone client's patients are not sorted, or their order would depend on their data.
        if settings.partition == "label" and len(sizes) > 1:
            labels = roster.highest(site.labels)
            dealt = partitions.by_label(dealt, labels, sizes, concentration(settings), rng)
        elif settings.partition == "feature" and len(sizes) > 1:
            ages = roster.highest(site.values[:, schema.position(schema.age or "")])
            dealt = partitions.by_age(dealt, ages)
        index, visits = roster.rows(dealt)
        starts = np.cumsum(sizes) - sizes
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
        return self._stored.of(own)

    def describe(self) -> Table:
        """Quantiles of the clients' labelled patients and prevalences, before any resampling."""
        if self._synthetic:
            sampled = min(self._count, max(1, DESCRIBED_ROWS // self._synthetic.size))
            rows = self._synthetic.draw(np.arange(sampled) * self._count // sampled)
        else:
            rows = self._divided
        by_row, patients = rows.by_row(), rows.sizes
        if rows.visits is not None:
            patients = _client_sums(np.diff(rows.visits) > 0, rows)
        total = self._count * self._synthetic.size if self._synthetic else int(patients.sum())
        positives, filled = _client_sums(rows.labels[rows.index] > 0, by_row), by_row.sizes > 0
        shares = positives[filled] / by_row.sizes[filled] if filled.any() else np.array([np.nan])
        return {
            "site": np.full(len(QUANTILES), self._name),
            "clients": np.full(len(QUANTILES), self._count),
            "rows": np.full(len(QUANTILES), total),
            "quantile": QUANTILES,
            "client_rows": _deciles(patients),
            "client_prevalence": _deciles(shares),
        }


def _deciles(values: np.ndarray) -> Doubles:
    """As `np.quantile`, whose overhead would be half of a run's time with hundreds of sites."""
    return np.interp(QUANTILES * (len(values) - 1), np.arange(len(values)), np.sort(values))


def _client_sums(flags: np.ndarray, clients: ClientRows) -> Integers:
    """How many of each client's flags are set. A client may have none at all."""
    before = np.append(0, np.cumsum(flags))
    return before[clients.starts + clients.sizes] - before[clients.starts]
