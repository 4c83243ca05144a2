import numpy as np
import pytest
from scipy.special import expit

import fedcvr_ray
from fedcvr_ray.datasets.clients.owners import held_out_owners
from fedcvr_ray.datasets.held_out import held_out
from fedcvr_ray.results.client_disclosure import shareable_clients
from fedcvr_ray.results.disclosure import shareable_tables
from fedcvr_ray.results.small_counts import RowCounts

SMALL = {"model": "logistic", "rounds": 3, "clients": 20, "client_lr": 0.05, "alpha": 0.3}


def dealt_test_rows(plan):
    run, dataset = plan.runs[0], plan.dataset
    owners = [
        held_out_owners(site, dataset.schema, run.settings, run.layout, False)
        for site in dataset.sites
    ]
    test = held_out(dataset, run.settings, False)
    return np.c_[test.features, np.ones(len(test.labels))], test.labels, np.concatenate(owners)


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "label", "quantity", "feature"])
def test_a_client_is_tested_on_patients_like_its_own(planned, partition):
    plan = planned(**SMALL, partition=partition)
    x, y, owners = dealt_test_rows(plan)
    age = plan.dataset.feature_names.index("age")
    for client, (own_x, own_y) in enumerate(plan.client_rows()[:16]):  # These are Framingham's.
        mine = owners == client
        assert mine.sum() == pytest.approx(len(own_y) / 4, rel=0.3, abs=2)
        if partition in ("dirichlet", "label"):
            assert y[mine].sum() == pytest.approx(own_y.sum() / 4, rel=0.2, abs=1.5)
        if partition == "feature":
            assert x[mine, age].mean() == pytest.approx(own_x[:, age].mean(), abs=0.05)


@pytest.mark.parametrize("strategy", ["fedavg", "mr-mtl"])
def test_each_client_is_scored_with_its_own_model(planned, strategy):
    plan = planned(**SMALL, partition="dirichlet", strategy=strategy)
    batch, (x, y, owners) = plan.batch(actors=2), dealt_test_rows(plan)
    (record,) = batch.advance(np.inf)
    weights = record.weights
    if strategy == "mr-mtl":
        weights = batch.workers.personal_weights(record.run_id, weights)[owners]
    errors, table = (expit((x * weights).sum(axis=1)) - y) ** 2, record.tables["clients"]
    expected = [errors[owners == client].mean() for client in table["client"]]
    np.testing.assert_allclose(table["brier"], expected, rtol=1e-5)
    assert record.summary["brier"] == pytest.approx(errors.mean(), rel=1e-5)
    assert table["rows"].sum() == len(y)


def test_clients_are_scored_only_where_that_is_asked_or_can_differ():
    assert fedcvr_ray.run(**SMALL).clients.empty
    assert fedcvr_ray.run(**SMALL, partition="label", score_clients=False).clients.empty
    assert len(fedcvr_ray.run(**SMALL, score_clients=True).clients) == 20


def test_on_own_data_only_large_clients_figures_are_shared_and_without_a_name():
    results = fedcvr_ray.run(**SMALL, partition="dirichlet", benchmark_data=False)
    whole, shared = results.clients, shareable_tables(results).clients
    shown = whole["brier"].isin(shared["brier"])
    assert set(shared) == {"run_id", "auc", "auprc", "brier", "log_loss"} and shown.any()
    people = whole[["positive_patients", "negative_patients"]]
    assert people[~shown].isin(range(1, 5)).any(axis=None)
    assert not people[shown].isin(range(1, 5)).any(axis=None)


def test_a_second_client_is_hidden_where_the_sites_total_would_give_one_away():
    positives, rows = np.array([2, 9, 30, 20]), np.array([50, 40, 90, 70])
    clients = {"site": np.array([*"aaab"]), "rows": rows, "positives": positives, "brier": rows}
    clients |= {"positive_patients": positives, "negative_patients": rows - positives}
    sites = {"site": np.array([*"ab"]), "rows": np.array([180, np.nan])}
    assert shareable_clients(clients, sites, RowCounts(4))["brier"].tolist() == [90]
