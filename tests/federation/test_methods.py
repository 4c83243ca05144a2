"""Each method against its paper's pseudo-code, written out with torch's own SGD."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn.functional import binary_cross_entropy_with_logits

import fedcvr_ray

LR = 0.2
COMMON = {
    "model": "logistic", "client_optimizer": "sgd", "client_lr": LR, "batch_size": 5000,
    "local_epochs": 4, "rounds": 6, "clients": 9, "participation": 0.6, "partition": "quantity",
}  # fmt: skip
WHOLE_SITES = COMMON | {"clients": 5}


class Federation:
    """The data and the draws of a planned run. The papers' algorithms are written on top."""

    def __init__(self, plan):
        self.run, self.settings = plan.runs[0], plan.runs[0].settings
        self.rows = [
            (torch.tensor(x), torch.tensor(y, dtype=torch.float64)) for x, y in plan.client_rows()
        ]
        sizes = np.array([len(y) for _, y in self.rows], float)
        self.p = sizes if self.settings.weighting == "rows" else np.ones_like(sizes)
        self.first = self.run.first_weights().astype(float)

    def rounds(self):
        """Each round's clients, with the steps that they finish."""
        for number in range(1, self.settings.rounds + 1):
            cohort = self.run.schedule.cohort(number).clients
            steps = self.run.schedule.steps_taken(number, cohort, np.full(len(cohort), 4))
            yield dict(zip(cohort.tolist(), steps.tolist(), strict=True))

    def loss(self, k, w):
        x, y = self.rows[k]
        if self.settings.attack == "label-flip" and self.run.schedule.is_attacker[k]:
            y = 1 - y
        return binary_cross_entropy_with_logits(x @ torch.as_tensor(w), y)

    def solve(self, k, start, steps, penalty=lambda _: 0):
        w, settings = torch.tensor(start, requires_grad=True), self.settings
        sgd = torch.optim.SGD([w], LR, settings.client_momentum, 0, settings.weight_decay)
        for _ in range(steps):
            sgd.zero_grad()
            (self.loss(k, w) + penalty(w)).backward()
            sgd.step()
        return w.detach().numpy()

    def proximal(self, centre):
        return lambda w: self.settings.mu / 2 * (w - torch.tensor(centre)).square().sum()

    def mean(self, by_client):
        return np.average([*by_client.values()], axis=0, weights=self.p[[*by_client]])


def fedavg(f):
    w, settings = f.first, f.settings
    for cohort in filter(None, f.rounds()):
        sent = {k: f.solve(k, w, steps) - w for k, steps in cohort.items()}
        if settings.attack == "sign-flip":
            sent |= {k: -10 * sent[k] for k in sent if f.run.schedule.is_attacker[k]}
        rules = {
            "median": np.median([*sent.values()], axis=0),
            "trimmed-mean": stats.trim_mean([*sent.values()], 0.2),
        }
        w = w + rules.get(settings.aggregator, f.mean(sent))
    return w


def fednova(f):
    w, rho = f.first, f.settings.client_momentum
    for cohort in filter(None, f.rounds()):
        a = {k: sum(rho**j for i in range(n) for j in range(i + 1)) for k, n in cohort.items()}
        w = w + f.mean(a) * f.mean({k: (f.solve(k, w, n) - w) / a[k] for k, n in cohort.items()})
    return w


def feddyn(f):
    w, alpha, h = f.first, f.settings.mu, 0
    gradients = np.zeros((len(f.rows), len(w)))
    for cohort in filter(None, f.rounds()):
        local, near = {}, f.proximal(w)
        for k, steps in cohort.items():
            own = torch.tensor(gradients[k])
            local[k] = f.solve(k, w, steps, lambda v, own=own, near=near: near(v) - own @ v)
            gradients[k] -= alpha * (local[k] - w)
        h = h - alpha * sum(f.p[k] * (local[k] - w) for k in local) / f.p.sum()
        w = f.mean(local) - h / alpha
    return w


def qfedavg(f):
    w, q = f.first, f.settings.q
    for cohort in filter(None, f.rounds()):
        deltas, h = {}, {}
        for k, steps in cohort.items():
            loss, change = f.loss(k, w).item(), (w - f.solve(k, w, steps)) / LR
            deltas[k], h[k] = loss**q * change, q * loss ** (q - 1) * change @ change + loss**q / LR
        w = w - f.mean(deltas) / f.mean(h)
    return w


def personal_rounds(f):
    """Yields the clients' models and the server's after each round of Ditto or MR-MTL."""
    w, own = f.first, dict.fromkeys(range(len(f.rows)), f.first)
    for cohort in f.rounds():
        own |= {k: f.solve(k, own[k], steps, f.proximal(w)) for k, steps in cohort.items()}
        if f.settings.strategy == "mr-mtl":
            w = f.mean(own)
        elif cohort:
            w = f.mean({k: f.solve(k, w, steps) for k, steps in cohort.items()})
        yield [*own.values(), w]


SLOW = {"stragglers": 0.6}
MOMENTUM = {"client_momentum": 0.5, "weight_decay": 0.1}
SIGN_FLIP = {"attack": "sign-flip", "attackers": 0.25, "rounds": 3}


@pytest.mark.parametrize(
    ("paper", "settings"),
    [
        (fedavg, SLOW | MOMENTUM),
        (fedavg, {"attack": "label-flip", "attackers": 0.4}),
        (fedavg, SIGN_FLIP),
        (fedavg, SIGN_FLIP | {"aggregator": "median"}),
        (fedavg, SIGN_FLIP | {"aggregator": "trimmed-mean"}),
        (fednova, SLOW),
        (fednova, SLOW | MOMENTUM),
        (feddyn, {"weighting": "equal", "mu": 0.5}),
        (feddyn, {"participation": 0.1, "rounds": 10, "weight_decay": 0.1}),
        (qfedavg, {"q": 2}),
        (qfedavg, {"q": 0.5, "weighting": "equal"} | SLOW),
    ],
)
def test_a_method_equals_its_paper(planned, paper, settings):
    plan = planned(**COMMON | settings, strategy=paper.__name__)
    expected = paper(Federation(plan))
    np.testing.assert_allclose(plan.records(actors=3)[0].weights, expected, atol=1e-5)


@pytest.mark.parametrize("strategy", ["ditto", "mr-mtl"])
@pytest.mark.parametrize(("average_last", "averaged"), [(0, 1), (0.5, 3)])
def test_personal_models_equal_their_papers(planned, strategy, average_last, averaged):
    plan = planned(**WHOLE_SITES, strategy=strategy, mu=0.7, average_last=average_last)
    *own, server = np.mean(list(personal_rounds(Federation(plan)))[-averaged:], axis=0)
    batch = plan.batch(actors=2)
    (record,) = batch.advance(np.inf)
    np.testing.assert_allclose(record.weights, server, atol=1e-5)
    personal = batch.workers.personal_weights(record.run_id, record.weights)
    np.testing.assert_allclose(personal, own, atol=1e-5)


def test_a_network_on_torch_takes_the_same_momentum_and_steps(planned, tmp_path: Path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Fast(torch.nn.Module):\n"
        "    def __init__(self, n):\n"
        "        super().__init__()\n"
        "        self.a, self.b = torch.nn.Linear(n, 20), torch.nn.Linear(20, 1)\n"
        "    def forward(self, x):\n"
        "        return self.b(self.a(x).relu())\n"
        "class Slow(Fast):\n"
        "    def forward(self, x):\n"
        "        return self.b(self.a(x).clamp(min=0))\n"
    )
    models = [f"{tmp_path}/net.py:{name}" for name in ("Fast", "Slow")]
    plan = planned(**COMMON | SLOW | MOMENTUM | {"model": models, "rounds": 2}, strategy="qfedavg")
    assert [run.model.trains_in_torch for run in plan.runs] == [False, True]
    np.testing.assert_allclose(*(record.weights for record in plan.records()), atol=1e-5)


def test_stragglers_are_the_share_asked_for_and_take_any_smaller_number_of_steps(planned):
    schedule = planned(clients=4000, stragglers=0.3).runs[0].schedule
    first, second = (schedule.steps_taken(r, np.arange(4000), np.full(4000, 4)) for r in (1, 2))
    assert stats.chisquare(np.bincount(first)[1:], [400, 400, 400, 2800]).pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


def test_fednova_under_central_scales_by_no_secret_cohort(planned):
    """Its steps are FedAvg's on updates scaled to the mean steps, whoever was asked."""
    given = {"mechanism": "central", "sigma": 1e-9, "clip": 100, "server_lr": 1, "init": "xavier"}
    plan = planned(
        **COMMON | given | {"rounds": 1, "bound": "gradient", "weighting": "equal"} | SLOW,
        strategy="fednova",
    )
    f, (record,) = Federation(plan), plan.records()
    (cohort,) = f.rounds()
    everyone = f.run.schedule.steps_taken(1, np.arange(9), np.full(9, 4))
    total = sum((f.solve(k, f.first, n) - f.first) / n for k, n in cohort.items())
    assert everyone.mean() != np.mean([*cohort.values()]) and record.summary["epsilon"] < np.inf
    expected = f.first + everyone.mean() * total / (0.6 * 9)
    np.testing.assert_allclose(record.weights, expected, atol=1e-5)


def test_on_the_stroke_trial_the_robust_rules_withstand_what_wrecks_the_mean():
    def auc(**given):
        plain = {"sites": "ist", "strategy": "fedavg", "model": "logistic", "rounds": 30}
        return fedcvr_ray.run(**plain, client_lr=0.01, **given).runs["auc"].item()

    clean, attack = auc(), {"attack": "sign-flip", "attackers": 0.2}
    assert clean - auc(**attack) > 0.1
    assert all(clean - auc(**attack, aggregator=rule) < 0.02 for rule in ("median", "trimmed-mean"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "scaffold", "aggregator": "median"}, "cannot take aggregator"),
        ({"strategy": "feddyn", "aggregator": "krum"}, "cannot take aggregator"),
        ({"mechanism": "central", "sigma": 1, "aggregator": "median"}, "aggregator = mean"),
        ({"aggregator": "krum", "clients": 9000, "rows_per_client": 2}, "at most 5,000"),
        ({"attack": "sign-flip"}, "needs attackers"),
        ({"attackers": 0.2}, "Add attack ="),
        ({"attack": "sign-flip", "attackers": 0.1}, "less than one of the 5"),
        ({"client_momentum": 0.9}, "client_optimizer = sgd"),
        ({"mechanism": "secure", "epsilon": 1, "client_momentum": 0.9}, "client_momentum = 0"),
        ({"mechanism": "record", "epsilon": 1, "stragglers": 0.5}, "one step a round"),
        ({"mechanism": "record", "epsilon": 1, "strategy": "qfedavg"}, "reads the clients' losses"),
        ({"mechanism": "local", "epsilon": 1, "strategy": "ditto"}, "personal models"),
        ({"mechanism": "secure", "epsilon": 1, "strategy": "pooled"}, "or mechanism = record"),
        (
            {"mechanism": "secure", "epsilon": 1, "site_epsilon": "cleveland=4"},
            "mechanism = record",
        ),
        ({"mechanism": "record", "sigma": 1, "site_epsilon": "cleveland=4"}, "with epsilon"),
        ({"mechanism": "record", "epsilon": 1, "site_epsilon": "clevland=4"}, "mean cleveland"),
        ({"site_epsilon": {"cleveland": -1}}, "above 0"),
        ({"site_epsilon": "St Mary=1"}, "quote a name"),
        ({"init": "zeros"}, "model = linear"),
    ],
)
def test_a_pairing_without_meaning_is_refused(planned, settings, message):
    with pytest.raises(fedcvr_ray.InputError, match=message):
        planned(**settings)
