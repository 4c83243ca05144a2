"""A made-up cohort, with an outcome of each kind."""

import numpy as np
import pandas as pd

FEATURES = {
    "age": {"centre": 60, "scale": 10},
    "sex": {"kind": "code", "codes": ["f", "m"], "centre": 0.5, "scale": 0.5},
    "marker": {},
}
LABELS = {
    "number": {"name": "stay", "kind": "number", "centre": 20, "scale": 5},
    "classes": {"name": "grade", "kind": "classes", "codes": ["mild", "moderate", "severe"]},
    "survival": {
        "name": "died", "kind": "survival", "negative": [0], "positive": [1], "time": "days",
        "horizon": 30, "intervals": [3, 10],
    },
}  # fmt: skip


def made_up(*sizes, seed=0, visits=1):
    """Whole days give tied times and times of zero."""
    rng, count = np.random.default_rng(seed), sum(sizes) * visits
    age, marker = rng.normal(size=(2, count))
    score = 0.6 * age + 0.8 * marker
    death, censoring = rng.exponential(40 * np.exp(-score)), rng.exponential(70, count)
    grades = np.argmax(np.outer(score, [-1, 0, 1]) + rng.gumbel(size=(count, 3)), axis=1)
    return pd.DataFrame(
        {
            "site": np.repeat([f"h{n}" for n in range(len(sizes))], np.array(sizes) * visits),
            "person": np.arange(count) // visits,
            "age": (60 + 10 * age).round(),
            "sex": rng.choice(["f", "m"], count),
            "marker": marker.round(3),
            "stay": (22 + 4 * score + rng.normal(0, 3, count)).round(1),
            "grade": np.array(LABELS["classes"]["codes"])[grades],
            "died": (death <= censoring).astype(int),
            "days": np.minimum(death, censoring).astype(int),
        }
    )


def settings_for(rows, label):
    """The settings that read these rows, with this label."""
    schema = {"public": True, "sex": "sex", "age": "age", "patient": "person"}
    schema |= {"label": label, "features": FEATURES}
    return {"sites": rows, "site_column": "site", "schema": schema}
