"""Each kind with the other parts of a run: what it pairs with, what is refused, and privacy."""

import numpy as np
import pytest
import torch
from statsmodels.duration.survfunc import SurvfuncRight

import fedcvr_ray
from fedcvr_ray.algorithm import round as the_round
from fedcvr_ray.datasets.clients.partitions import by_label
from fedcvr_ray.errors import InputError

SKILL = {"number": ("r2", 0.35), "classes": ("auc", 0.64), "survival": ("c_index", 0.67)}
PLAIN = {"model": "linear", "client_optimizer": "sgd", "client_lr": 0.05, "rounds": 15}
MODULE = """
from torch import nn
class Net(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.layer = nn.Linear(features, outputs)
    def forward(self, rows):
        return self.layer(rows){}
"""


@pytest.mark.parametrize(
    "settings",
    [
        *({"mechanism": name, "epsilon_patient": 8} for name in ("secure", "record")),
        *({"mechanism": name, "sigma": 0.1, "clients": 40} for name in ("central", "local")),
        *(PLAIN | {"strategy": name} for name in ("scaffold", "fednova", "ditto", "mr-mtl")),
        *(PLAIN | {"strategy": name} for name in ("pooled", "site-only", "pooled-logistic")),
        *({"clients": 20, "partition": name, "model": "mlp-8"} for name in ("label", "dirichlet")),
        {"strategy": "pooled-boosting"},
        {"strategy": "site-only", "mechanism": "record", "epsilon_patient": 20},
        PLAIN | {"strategy": "site-only", "holdout": "h1"},
        PLAIN | {"strategy": "fedavg", "finetune_epochs": 1, "split": "stratified"},
        PLAIN | {"strategy": "fedavg", "client_lr": None, "search": {"client_lr": [1e-7, 0.05]}},
    ],
    ids=lambda settings: "-".join(str(v) for k, v in settings.items() if k not in PLAIN),
)
def test_it_learns(data, kind, settings):
    given = {name: value for name, value in settings.items() if value is not None}
    run = fedcvr_ray.run(**data(kind), **given).runs.iloc[0]
    metric, least = SKILL[kind]
    assert (run.status, run.label_kind) == ("ok", kind)
    assert run[metric] > least
    assert run.epsilon_patient <= settings.get("epsilon_patient", np.inf)
    assert "search" not in settings or run.client_lr == 0.05


@pytest.mark.parametrize("ending", ["", " * 1.0"], ids=["kernel", "torch"])
def test_a_module_learns_and_is_exported(data, cohort, kind, ending, tmp_path):
    (tmp_path / "net.py").write_text(MODULE.format(ending))
    module = f"{tmp_path}/net.py:Net"
    results = fedcvr_ray.run(
        **data(kind), model=module, mechanism="secure", epsilon_patient=8, rounds=25, server_lr=0.1
    )
    metric, least = SKILL[kind]
    assert results.runs[metric][0] > least
    tested, path = results.predictions(), results.model().save(tmp_path / "net.safetensors")
    again = fedcvr_ray.load_model(path, module).predict(cohort.iloc[tested.row - 1])
    assert again.iloc[:, -1].tolist() == pytest.approx(tested.iloc[:, -1].tolist(), abs=1e-6)


def test_knowing_only_the_site_gives_its_own_outcomes(data, cohort):
    rows = cohort.assign(stay=cohort.site.str[1].astype(int) * 5 + 15)
    run = fedcvr_ray.run(**data("number", rows), strategy="site-prevalence").runs
    assert run.r2[0] == pytest.approx(1)


def test_flipped_labels_undo_the_learning(data, kind):
    attack = {"clients": 20, "attack": "label-flip", "attackers": 0.9}
    metric, least = SKILL[kind]
    assert fedcvr_ray.run(**data(kind), **PLAIN, **attack).runs[metric][0] < least - 0.05


def test_a_label_partition_skews_every_class():
    labels, rng = np.arange(4000, dtype=np.float32) % 4, np.random.default_rng(0)
    dealt = by_label(np.arange(4000), labels, np.full(100, 40), 0.1, rng)
    assert sorted(dealt) == list(range(4000))
    shares = (labels[dealt].reshape(100, 40, 1) == np.arange(4)).mean(axis=1)
    assert ((shares > 0.9).sum(axis=0) > 15).all()


def test_smote_balances_several_classes(data, cohort):
    rows = cohort[(cohort.grade != "severe") | (cohort.person % 5 == 0)]
    shares = [
        fedcvr_ray.run(**data("classes", rows), strategy="pooled-logistic", resample=resample)
        .predictions()
        .probability_severe.mean()
        for resample in (None, "smote-tomek")
    ]
    assert shares[0] < 0.15 < 0.22 < shares[1]


class OwnLoss(fedcvr_ray.FedAvg):
    def loss(self, logits, labels):
        return 2 * torch.nn.functional.cross_entropy(logits, labels, reduction="none")


def test_twice_the_loss_of_classes_is_twice_the_rate(data):
    given = data("classes") | {"client_optimizer": "sgd", "rounds": 3, "benchmark_data": True}
    own = fedcvr_ray.run(**given, strategy=OwnLoss, client_lr=0.01).runs
    usual = fedcvr_ray.run(**given, strategy="fedavg", client_lr=0.02).runs
    assert own["log_loss"][0] == pytest.approx(usual["log_loss"][0], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"positive_weight": 2}, "Leave positive_weight out"),
        ({"threshold": "tuned"}, "Leave threshold out"),
        ({"rows_per_client": 10}, "Leave rows_per_client out"),
        ({"report_metric": "f1"}, "has no such metric"),
        ({"search_metric": "recall"}, "has no such metric"),
        ({"strategy": OwnLoss}, r"has a loss\(\) of its own"),
        ({"resample": "smote-tomek"}, "Leave resample out"),
    ],
    ids=str,
)
def test_a_pairing_without_meaning_is_refused(data, kind, settings, message):
    if (kind, *settings) not in [("classes", "resample"), ("classes", "strategy")]:
        with pytest.raises(InputError, match=message):
            fedcvr_ray.run(**data(kind), **settings)


@pytest.mark.parametrize("mechanism", ["secure", "record", "central", "local"])
def test_one_patient_adds_one_bounded_term_to_the_opening_round(
    data, make_cohort, kind, mechanism, monkeypatch
):
    steps, estimate = [], the_round.first_intercepts

    def watched(run, weights):
        steps.append((run, weights.astype(float)))
        return estimate(run, weights)

    monkeypatch.setattr(the_round, "first_intercepts", watched)
    rows = make_cohort(60, 40, visits=3)
    quiet = {"mechanism": mechanism, "sigma": 0, "clip_without_noise": True, "rounds": 1}
    quiet |= {"init": "prevalence"}
    tested = fedcvr_ray.run(**data(kind, rows), **quiet).predictions().row - 1
    own = rows.person == rows.person.drop(tested).iloc[0]
    for label in ((1e9, "mild", 1, 0), (-1e9, "severe", 0, 99)):
        rows.loc[own, ["stay", "grade", "died", "days"]] = label
        fedcvr_ray.run(**data(kind, rows), **quiet)
    (run, first), (_, second) = steps[1:]
    # Each term is within the clip of a half, and there are 80 training patients.
    assert 0.3 < 80 * np.linalg.norm(first - second) <= 2 * run.opening.unit_clip == 1


def test_the_opening_round_finds_the_intercepts(data, make_cohort, kind):
    rows = make_cohort(4000, 2000)
    rows.loc[::3, ["stay", "grade", "died"]] = None
    still = {"mechanism": "secure", "sigma": 1, "rounds": 1, "server_lr": 1e-9}
    start = fedcvr_ray.run(**data(kind, rows), **still, benchmark_data=True)
    first, known = start.predictions().iloc[0], rows.dropna()
    if kind == "number":
        assert first.predicted == pytest.approx(known.stay.mean(), abs=0.3)
    elif kind == "classes":
        assert first.probability_mild == pytest.approx((known.grade == "mild").mean(), abs=0.02)
    else:
        curve = SurvfuncRight(known.days, known.died.astype(int))
        observed = 1 - curve.surv_prob[curve.surv_times.searchsorted([3, 10, 30], "right") - 1]
        assert first[["risk_3", "risk_10", "risk"]].tolist() == pytest.approx(observed, abs=0.02)


def test_a_site_without_events_trains_and_has_no_concordance(data, cohort):
    rows = cohort.assign(died=cohort.died * (cohort.site != "h2"))
    sites = fedcvr_ray.run(**data("survival", rows), **PLAIN).sites.set_index("site")
    assert sites.c_index.isna().tolist() == [False, False, True, False]
    assert sites.observed_risk["h2"] == 0


def test_a_site_that_follows_nobody_to_the_horizon_has_no_risk_there(data, cohort):
    rows = cohort.copy()
    rows.loc[(rows.site == "h2") & (rows.days > 8), ["died", "days"]] = 0, 9
    results = fedcvr_ray.run(**data("survival", rows), **PLAIN, holdout="h2")
    run = results.runs.iloc[0]
    assert run.status == "ok" and run.c_index > 0.6
    assert np.isnan([run.brier, run.auc, run.observed_expected]).all()
