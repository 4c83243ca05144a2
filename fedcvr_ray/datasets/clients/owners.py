"""Gives each held-out patient to a client, so that a client is tested on patients like its own."""

from dataclasses import replace

import numpy as np

from fedcvr_ray.arrays import Floats, Integers
from fedcvr_ray.datasets import splits
from fedcvr_ray.datasets.clients.layout import Layout
from fedcvr_ray.datasets.clients.site_clients import SiteClients
from fedcvr_ray.datasets.schema import Schema
from fedcvr_ray.datasets.sites import Site
from fedcvr_ray.settings import Settings
from fedcvr_ray.streams import stream


def held_out_owners(
    site: Site, schema: Schema, settings: Settings, layout: Layout, validating: bool
) -> Integers:
    """The client of each of the site's held-out rows, or -1 if the site has no client.

    A patient goes to the client of a training row that the partition would treat most alike.
    """
    patients = splits.split_patients(site, settings, validating).held_out
    rows, visits = site.roster.rows(patients)
    if site.name not in layout.positions:
        return np.full(len(rows), -1)
    plain = replace(settings, resample=None, preprocessing="fixed")
    clients = SiteClients(site, schema, plain, layout, validating)
    training = clients.described_rows().by_row()
    if not len(training.index):
        return np.full(len(rows), clients.first)

    column = np.zeros_like(site.labels)
    if settings.partition in ("dirichlet", "label"):
        column = site.strata
    elif settings.partition == "feature":
        column = np.nan_to_num(site.values[:, schema.position(schema.age or "")], nan=np.inf)
    order = stream(layout.seed, "test owners", site.number).permutation(len(patients))
    matches = np.empty_like(order)
    matches[order] = _matched(site.roster.highest(column)[patients[order]], column[training.index])
    owners = np.repeat(clients.first + np.arange(clients.count), training.sizes)[matches]
    return owners if visits is None else np.repeat(owners, np.diff(visits))


def _matched(values: Floats, among: Floats) -> Integers:
    """For each value, the position of an equal or else the next one. Ties are shared out evenly."""
    order, ours = np.argsort(among, kind="stable"), np.argsort(values, kind="stable")
    theirs, values = among[order], values[ours]
    first, last = (np.searchsorted(values, values, side) for side in ("left", "right"))
    low, high = (np.searchsorted(theirs, values, side) for side in ("left", "right"))
    places = low + (np.arange(len(values)) + 0.5 - first) / (last - first) * (high - low)
    matches = np.empty_like(ours)
    matches[ours] = order[np.minimum(places.astype(np.int64), len(order) - 1)]
    return matches
