"""SMOTETomek on each client's own rows."""

import numpy as np
from imblearn.over_sampling import SMOTE
from imblearn.under_sampling import TomekLinks
from sklearn import config_context
from threadpoolctl import threadpool_limits

from fedcvr_ray.arrays import ClientRows, Floats

NEIGHBOURS = 5


def smote_tomek(rows: ClientRows, rng: np.random.Generator) -> ClientRows:
    seeds = rng.integers(2**32, size=len(rows.sizes))
    owned = np.split(rows.index, rows.starts[1:])
    # One thread, so that ties between neighbours fall the same way on any number of cores.
    with threadpool_limits(1), config_context(assume_finite=True, skip_parameter_validation=True):
        clients = [
            _balance(rows.features[own], rows.labels[own], int(seed))
            for own, seed in zip(owned, seeds, strict=True)
        ]
    sizes = np.array([len(labels) for _, labels in clients])
    features, labels = (np.concatenate(part) for part in zip(*clients, strict=True))
    return ClientRows(features, labels, np.arange(len(labels)), np.cumsum(sizes) - sizes, sizes)


def _balance(features: Floats, labels: Floats, seed: int) -> tuple[Floats, Floats]:
    """The two steps of imbalanced-learn's SMOTETomek, without its cloning and repeated checks."""
    classes, counts = np.unique(labels, return_counts=True)
    several = counts > 1  # A class of one row has nothing to interpolate between.
    if several.sum() < 2:
        return features, labels
    smote = SMOTE(
        sampling_strategy=dict.fromkeys(classes[several].tolist(), int(counts.max())),
        k_neighbors=min(NEIGHBOURS, int(counts[several].min()) - 1),
        random_state=seed,
    )
    balanced = smote.fit_resample(features, labels)
    cleaned = TomekLinks(sampling_strategy="all").fit_resample(*balanced)
    return cleaned if len(cleaned[1]) else balanced
