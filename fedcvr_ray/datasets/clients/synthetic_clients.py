"""Synthetic clients, drawn on demand from a Gaussian copula of each class's training rows."""

from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import ClientRows, Doubles, Floats, Integers
from fedcvr_ray.compiled import jit
from fedcvr_ray.datasets.clients.layout import concentration
from fedcvr_ray.datasets.clients.partitions import client_log_odds
from fedcvr_ray.datasets.scaling import Scaler, measurements
from fedcvr_ray.settings import Settings
from fedcvr_ray.splitmix import mix

FITTED_ROWS = 20_000
NORMALS = 4096
"""A normal draw is a look-up among this many quantiles."""
GRID_POINTS, REACH = 512, 4.0
"""A marginal is tabulated at GRID_POINTS normal scores between -REACH and REACH."""
MIXES = 16_384
"""Under the `label` partition, a client picks its prevalence from this many draws."""


class SyntheticClients:
    """A client's rows depend on the seed, the site and its own number alone."""

    def __init__(
        self,
        raw: Floats,
        labels: Floats,
        scaler: Scaler,
        settings: Settings,
        rng: np.random.Generator,
        count: int,
    ) -> None:
        assert settings.rows_per_client
        self.size = settings.rows_per_client
        schema = scaler.schema
        self._key = rng.integers(2**64, dtype=np.uint64).view(np.int64)
        prevalence = float(labels.mean(dtype=np.float64))
        self._prevalences = np.array([prevalence])
        if settings.partition == "label" and 0 < prevalence < 1:
            log_odds = client_log_odds(prevalence, concentration(settings), MIXES, rng)
            self._prevalences = (1 + np.tanh(log_odds / 2)) / 2

        classes = [
            measurements(
                raw[np.flatnonzero(labels == label)[:FITTED_ROWS]], schema, scaler.preprocessing
            )
            for label in (0, 1)
        ]
        classes = [rows if len(rows) else classes[1 - i] for i, rows in enumerate(classes)]
        gaps = np.isnan(np.concatenate(classes))
        # Only features that the site measures get a latent normal. Age leads, so that it depends
        # on the first draw alone, which a client can then confine to its own band.
        age = schema.position(schema.age) if schema.age else -1
        drawn = sorted(
            np.flatnonzero(~gaps.all(axis=0)).tolist(), key=lambda feature: feature != age
        )
        self._bands = count if settings.partition == "feature" and drawn[:1] == [age] else 1
        latent = {feature: i for i, feature in enumerate(drawn)}
        positions = [one.position for one in schema.inputs]
        self._latent_of = np.array([latent.get(position, -1) for position in positions])
        self._gaps = np.ascontiguousarray(gaps[:, positions])
        self._gap_bounds = np.cumsum([0, *map(len, classes)])
        self._gap_inputs = scaler.scaled(np.full((1, gaps.shape[1]), np.nan, np.float32))[0]
        self._factors = np.stack([_correlation_factor(rows[:, drawn]) for rows in classes])
        self._marginals = np.stack([scaler.scaled(_marginals(rows)).T.copy() for rows in classes])

    def draw(self, clients: Integers) -> ClientRows:
        """`clients` count from 0 within the site."""
        rows = len(clients) * self.size
        features = np.empty((rows, len(self._latent_of)), np.float32)
        labels = np.empty(rows, np.float32)
        _draw(
            self._key, clients, self.size, self._bands, self._prevalences, _normal_quantiles(),
            self._factors, self._marginals, self._latent_of, self._gaps, self._gap_bounds,
            self._gap_inputs, features, labels,
        )  # fmt: skip
        starts = np.arange(len(clients)) * self.size
        return ClientRows(
            features, labels, np.arange(rows), starts, np.full_like(starts, self.size)
        )


@cache
def _normal_quantiles() -> Doubles:
    return np.array(list(map(NormalDist().inv_cdf, (np.arange(NORMALS) + 0.5) / NORMALS)))


@cache
def _grid_shares() -> Doubles:
    scores = ((np.arange(GRID_POINTS) + 0.5) / GRID_POINTS * 2 - 1) * REACH
    return np.array(list(map(NormalDist().cdf, scores)))


def _marginals(rows: Floats) -> Floats:
    """Each column's observed value at each point of the grid, so codes stay codes."""
    observed = (~np.isnan(rows)).sum(axis=0)
    ranks = (_grid_shares()[:, None] * observed).astype(np.int64)
    return np.take_along_axis(np.sort(rows, axis=0), ranks, axis=0)


def _correlation_factor(rows: Floats) -> Doubles:
    """The Cholesky factor of the correlation of the columns' normal scores.

    Written with einsum, because BLAS may round differently on another number of threads.
    """
    scores = np.zeros(rows.shape[::-1])
    for score, column in zip(scores, rows.T, strict=True):
        observed = ~np.isnan(column)
        _, value, ties = np.unique(column[observed], return_inverse=True, return_counts=True)
        if len(ties) > 1:
            midranks = (np.cumsum(ties) - ties / 2) / ties.sum()
            normal = _normal_quantiles()[(midranks * NORMALS).astype(np.int64)][value]
            score[observed] = (normal - normal.mean()) / (normal.std() * np.sqrt(len(normal)))
    # Shrunk a little, which keeps it positive definite however few the rows.
    correlation = 0.999 * np.einsum("ir,jr->ij", scores, scores)
    np.fill_diagonal(correlation, 1.0)
    factor = np.zeros_like(correlation)
    for j in range(len(factor)):
        rest = correlation[j:, j] - np.einsum("ik,k->i", factor[j:, :j], factor[j, :j])
        factor[j:, j] = rest / np.sqrt(rest[0])
    return factor


@jit
def _below(key: int, position: int, limit: int) -> np.int64:
    return np.int64(((mix(key, position) >> 32) & 0xFFFFFFFF) * limit >> 32)


@jit
def _draw(
    key: int, clients: Integers, size: int, bands: int, prevalences: Doubles,
    normals: Doubles, factors: Doubles, marginals: Floats, latent_of: Integers,
    gaps: NDArray[np.bool_], gap_bounds: Integers, gap_inputs: Floats,
    features: Floats, labels: Floats,
) -> None:  # fmt: skip
    latents = factors.shape[1]
    noise, points = np.empty(latents), np.empty(latents, np.int64)
    for k, client in enumerate(clients):
        client_key = mix(key, client)
        prevalence = prevalences[_below(client_key, 0, len(prevalences))]
        for r in range(size):
            row, row_key = k * size + r, mix(client_key, r + 1)
            label = int(_below(row_key, 0, 2**30) < prevalence * 2**30)
            labels[row] = label
            for i in range(latents):
                quantile = _below(row_key, i + 2, NORMALS)
                if i == 0 and bands > 1:
                    quantile = (client * NORMALS + quantile) // bands
                noise[i] = normals[quantile]
                score = 0.0
                for j in range(i + 1):
                    score += factors[label, i, j] * noise[j]
                points[i] = min(
                    max(int((score + REACH) * (GRID_POINTS / 2 / REACH)), 0), GRID_POINTS - 1
                )
            # The gaps are those of one real row of the class, which keeps their joint pattern.
            first = gap_bounds[label]
            donor = first + _below(row_key, 1, gap_bounds[label + 1] - first)
            for i in range(len(latent_of)):
                if gaps[donor, i]:
                    features[row, i] = gap_inputs[i]
                else:
                    features[row, i] = marginals[label, i, points[latent_of[i]]]
