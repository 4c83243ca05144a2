"""FLamby's Fed-Heart-Disease (Ogier du Terrail et al., 2022), made from the four UCI sites."""

from dataclasses import replace

import numpy as np

from fedcvr_ray.datasets.sites import Dataset, make_site

# In FLamby's order, with the one-hot inputs last: the seeded first weights go by position.
NUMBERS = ("age", "sex", "trestbps", "chol", "fbs", "thalach", "exang", "oldpeak")
CATEGORIES = ("cp", "restecg")
CREDIT = "FLamby's Fed-Heart-Disease preparation: Ogier du Terrail et al., NeurIPS 2022."


def as_flamby(uci: Dataset) -> Dataset:
    """Keeps ten features, and the rows that have them all."""
    cardio = uci.schema.features
    features = {name: replace(cardio[name], stand_in=None) for name in NUMBERS} | {
        name: replace(cardio[name], kind="category", centre=0.5, scale=0.5) for name in CATEGORIES
    }
    schema = replace(uci.schema, features=features)
    sites = []
    for site in uci.sites:
        values = site.values.take([uci.schema.position(name) for name in features], axis=1)
        complete = ~np.isnan(values).any(axis=1)
        sites.append(make_site(site.name, values[complete], site.labels[complete], schema))
    return Dataset(schema, tuple(sites), public=True, credits=[*uci.credits, CREDIT])
