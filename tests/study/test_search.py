from dataclasses import replace

import pytest

import fedcvr_ray
from fedcvr_ray.datasets import splits
from fedcvr_ray.datasets.loading import load_dataset
from fedcvr_ray.settings import Settings
from fedcvr_ray.study import planner

TUNED = {"rounds": 8, "local_epochs": 1, "threshold": "tuned", "search": {"server_lr": "grid"}}
CHOSEN = ["weights_sha256", "server_lr", "threshold"]


def run_with_flipped_labels(monkeypatch, *, validation):
    """Flips the test or the validation labels, and keeps the split that the true labels gave."""
    dataset, split_site = load_dataset("cardio5"), splits.split_site
    true_sites, flipped = {site.name: site for site in dataset.sites}, []
    for site in dataset.sites:
        labels, rows = site.labels.copy(), split_site(site, Settings(), validation).held_out
        labels[rows] = 1 - labels[rows]
        flipped.append(replace(site, labels=labels))
    monkeypatch.setattr(planner, "load_dataset", lambda *_: replace(dataset, sites=tuple(flipped)))
    monkeypatch.setattr(
        splits, "split_site", lambda site, *rest: split_site(true_sites[site.name], *rest)
    )
    return fedcvr_ray.run(**TUNED).runs.iloc[0]


def test_test_labels_decide_nothing_and_validation_labels_do(monkeypatch):
    honest = fedcvr_ray.run(**TUNED).runs.iloc[0]
    with monkeypatch.context() as patch:
        changed = run_with_flipped_labels(patch, validation=False)
    assert changed[CHOSEN].equals(honest[CHOSEN])
    assert changed["auc"] == pytest.approx(1 - honest["auc"])
    assert (run_with_flipped_labels(monkeypatch, validation=True)[CHOSEN] != honest[CHOSEN]).all()


@pytest.mark.parametrize(("metric", "best"), [("auc", "idxmax"), ("brier", "idxmin")])
def test_the_best_candidate_is_retrained_on_all_training_rows(metric, best):
    results = fedcvr_ray.run(**TUNED, search_metric=metric)
    search, row = results.search, results.runs.iloc[0]
    winner = search.loc[getattr(search["score"], best)()]
    assert winner["chosen"] and search["chosen"].sum() == 1 and len(search) == 7
    assert (row["searched"], row["training_rows"]) == ("server_lr,threshold", 4125)
    plain = fedcvr_ray.run(rounds=8, local_epochs=1, server_lr=winner["server_lr"])
    assert plain.runs["weights_sha256"].item() == row["weights_sha256"]


def test_a_winner_on_the_edge_is_named_and_a_diverged_candidate_loses():
    def searched(rates):
        return fedcvr_ray.run(strategy="fedavg", rounds=5, search={"server_lr": rates}).runs.iloc[0]

    assert searched([1e-4, 1e-3, 1])["search_edge"] == "server_lr"
    assert searched([1e-4, 1, 1e30])[["server_lr", "search_edge"]].tolist() == [1, ""]
