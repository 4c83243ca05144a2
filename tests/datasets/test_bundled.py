import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedcvr_ray.datasets.clients.layout import plan_layout
from fedcvr_ray.datasets.held_out import held_out, site_training_rows
from fedcvr_ray.datasets.loading import load_dataset
from fedcvr_ray.datasets.synthetic_sites import best_possible_auc, true_risk
from fedcvr_ray.settings import Settings
from fedcvr_ray.study.resolver import resolve
from fedcvr_ray.study.sources import Sources

# Rows, positives, empty cells, sum of all cells, training rows
FACTS = {
    "framingham": (4238, 644, 645, 2_911_876.67, 3390),
    "cleveland": (303, 139, 6, 180_793.0, 242),
    "hungarian": (294, 106, 782, 163_549.3, 235),
    "switzerland": (123, 115, 273, 38_968.5, 98),
    "long_beach_va": (200, 149, 698, 85_803.2, 160),
}
CONSTANTS = {
    "age": (50, 10), "sex": (0.5, 0.5), "cp": (2.5, 1), "trestbps": (130, 20), "chol": (200, 50),
    "fbs": (0.5, 0.5), "restecg": (1, 1), "thalach": (150, 25), "exang": (0.5, 0.5),
    "oldpeak": (1, 1), "slope": (2, 1), "ca": (1.5, 1), "thal": (5, 2),
}  # fmt: skip
FRAMINGHAM = {"male": "sex", "sysBP": "trestbps", "totChol": "chol", "diabetes": "fbs"}


def test_the_files_hold_the_published_figures(five, bundled_frame):
    layout = plan_layout(five, Settings(), False)
    assert layout.sites == tuple(FACTS)
    for site, training in zip(five.sites, layout.site_patients, strict=True):
        cells = bundled_frame(site.name).to_numpy()
        found = (len(cells), site.labels.sum(), np.isnan(cells).sum(), np.nansum(cells), training)
        assert found == pytest.approx(FACTS[site.name], rel=1e-12)
    assert five.public and not five.warnings
    assert "Detrano" in five.credits[1]


@pytest.mark.parametrize(
    ("schema", "facts", "auc"),
    [(None, (464, 19_285, 12_125), 0.79), ("ist-early-death", (466, 19_435, 1_781), 0.80)],
)
def test_the_stroke_trial_holds_the_published_figures(schema, facts, auc):
    trial = load_dataset("ist", schema)
    features = np.concatenate([site.features for site in trial.sites])
    labels = np.concatenate([site.labels for site in trial.sites])
    assert (len(trial.sites), len(labels), labels.sum()) == facts
    assert features.shape[1] == 29
    risks = cross_val_predict(LogisticRegression(), features, labels, method="decision_function")
    assert roc_auc_score(labels, risks) == pytest.approx(auc, abs=0.01)
    assert trial.public and not trial.warnings and "Sandercock" in trial.credits[0]
    assert load_dataset("ist", schema or resolve({"sites": "ist"}, Sources()).schema) is trial


def test_fixed_preprocessing_is_the_formula(five, bundled_frame):
    centre, scale = np.array(list(CONSTANTS.values())).T
    for site in five.sites:
        frame = bundled_frame(site.name).rename(columns=FRAMINGHAM).reindex(columns=list(CONSTANTS))
        frame = frame.replace({"chol": {0: np.nan}, "trestbps": {0: np.nan}})
        np.testing.assert_allclose(site.features, ((frame - centre) / scale).fillna(0), atol=1e-6)


def test_site_preprocessing_matches_scikit_learn(five, bundled_frame):
    settings = Settings(split="stratified", preprocessing="site", split_seed=42)
    held = held_out(five, settings, False)
    for i, site in enumerate(five.sites):
        frame = bundled_frame(site.name).rename(columns=FRAMINGHAM | {"heartRate": "thalach"})
        raw = frame.reindex(columns=list(CONSTANTS)).to_numpy()
        train, test = train_test_split(raw, test_size=0.2, stratify=site.labels, random_state=42)
        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        reference = make_pipeline(imputer, StandardScaler()).fit(train)
        features, _ = site_training_rows(site, five.schema, settings, False)
        np.testing.assert_allclose(features, reference.transform(train), atol=1e-5)
        own = held.features[held.bounds[i] : held.bounds[i + 1]]
        np.testing.assert_allclose(own, reference.transform(test), atol=1e-5)


@pytest.mark.parametrize("seed", [1, 42])
def test_flamby_keeps_its_own_split_and_scaling(seed, bundled_frame):
    dataset, settings = (
        load_dataset("flamby"),
        resolve({"sites": "flamby", "seed": seed}, Sources()),
    )
    held = held_out(dataset, settings, False)
    assert plan_layout(dataset, settings, False).site_patients.tolist() == [199, 172, 30, 85]
    assert np.diff(held.bounds).tolist() == [104, 89, 16, 45]
    assert dataset.public
    frames = {site.name: bundled_frame(site.name) for site in dataset.sites}
    rows = pd.concat(frames).drop(columns=["slope", "ca", "thal"]).dropna()
    rows = pd.get_dummies(rows, columns=["cp", "restecg"], drop_first=True).astype(float)
    for site in dataset.sites:
        x, y = rows.loc[site.name].drop(columns="num"), rows.loc[site.name]["num"] > 0
        strata = y if y.value_counts().min() > 2 else None
        train, _ = train_test_split(x, train_size=0.66, stratify=strata, random_state=43)
        features, _ = site_training_rows(site, dataset.schema, settings, False)
        np.testing.assert_allclose(
            features, (train - train.mean()) / (train.std() + 1e-9), atol=1e-5
        )


@pytest.mark.parametrize(("heterogeneity", "best"), [(0, 0.795), (1, 0.811), (3, 0.880)])
def test_the_true_risk_reaches_the_best_possible_auc(heterogeneity, best):
    sites = load_dataset("synthetic", heterogeneity=heterogeneity).sites
    labels = np.concatenate([site.labels for site in sites])
    risks = np.concatenate([true_risk(site.features) for site in sites])
    assert best_possible_auc(heterogeneity) == pytest.approx(best, abs=0.001)
    assert roc_auc_score(labels, risks) == pytest.approx(best, abs=0.015)
    assert (np.ptp([site.labels.mean() for site in sites]) > 0.1) == (heterogeneity > 0)


def test_what_an_actor_imports_is_light():
    code = (
        "import sys, fedcvr_ray.datasets.clients.site_clients; "
        "print(*{'pandas', 'pyarrow', 'pydantic', 'scipy', 'sklearn', 'numba'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()
