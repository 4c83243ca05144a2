"""Made-up studies whose true effects are known."""

import itertools
import math
import zlib

import numpy as np
import pandas as pd
import pytest

from fedcvr_ray.measures import METRICS
from fedcvr_ray.results.manifest import StudyInfo
from fedcvr_ray.results.tables import Tables
from fedcvr_ray.settings import BASELINES, Settings

SITES = {"framingham": 848, "cleveland": 61, "hungarian": 59, "switzerland": 25, "va": 40}
REPLICATES = ("seed", "split_seed", "holdout")
SITE_METRICS = ("auc", "auprc", "f1", "precision", "recall", "accuracy", "brier")


def make_study(arms=None, compare=(), name="made-up", **settings):
    """Lists are swept. `gain` is added to a run's metrics, and `diverge` names seeds that do."""
    arms = arms or {"": {}}
    arms = {arm: {"seed": [42, 43, 44]} | settings | own for arm, own in arms.items()}
    swept = [key for own in arms.values() for key, value in own.items() if isinstance(value, list)]
    axes = [key for key in dict.fromkeys(swept) if key not in REPLICATES]
    tables = {key: [] for key in ("runs", "rounds", "sites", "curves", "subgroups")}
    tables |= {"importance": [], "partition": [], "search": []}
    cells = {}
    for arm, own in arms.items():
        choices = [value if isinstance(value, list) else [value] for value in own.values()]
        for values in itertools.product(*choices):
            asked = dict(zip(own, values, strict=True))
            if asked.get("strategy") in BASELINES:
                asked = {
                    key: asked[key] for key in ("strategy", "gain", *REPLICATES) if key in asked
                }
            if asked.get("strategy") != "fedprox":
                asked.pop("mu", None)
            cell = cells.setdefault((arm, *(asked.get(axis) for axis in axes)), len(cells))
            run = _run(asked) | {"arm": arm, "cell": cell}
            if not any(r["run_id"] == run["run_id"] and r["cell"] == cell for r in tables["runs"]):
                if not any(r["run_id"] == run["run_id"] for r in tables["runs"]):
                    _add_details(tables, run)
                tables["runs"].append(run)
    info = StudyInfo(
        name, axes, list(compare), ["Made-up data."], True, {"numpy": np.__version__}, "fedcvr tune"
    )
    rows = [(cell, *key) for key, cell in cells.items()]
    frames = {key: pd.DataFrame(value) for key, value in tables.items()}
    return Tables(info, cells=pd.DataFrame(rows, columns=["cell", "arm", *axes]), **frames)


def _run(asked):
    number = zlib.crc32(repr(sorted(asked.items())).encode())
    rng = np.random.default_rng(number)
    run = Settings().flat() | {"clients": 5, "split_seed": asked["seed"], "searched": ""}
    run |= {"search_edge": "", "error": None, "adaptive_clip": False} | asked
    gain = run.pop("gain", 0)
    gain = gain.get(run["strategy"], 0) if isinstance(gain, dict) else gain
    target = next((key for key in ("epsilon", "epsilon_patient") if key in asked), "sigma")
    sigma = run["sigma"] if target == "sigma" else 40 / asked[target]
    epsilon = 20 / sigma if sigma else math.inf
    shared = np.random.default_rng([run["split_seed"], len(run["holdout"] or "")]).normal(0, 0.01)
    level = 0.55 + 0.25 / (1 + sigma / run["clients"] ** 0.5) + shared + gain
    diverged = run["seed"] in run.pop("diverge", ())
    return (
        run
        | {metric: None if diverged else level + rng.normal(0, 0.002) for metric in METRICS}
        | {
            "run_id": f"{number:012x}",
            "status": "diverged" if diverged else "ok",
            "diverged_round": 3 if diverged else None,
            "sigma": sigma,
            "epsilon": epsilon,
            "epsilon_patient": math.inf if run["rows_per_client"] else 2 * epsilon,
            "delta": 1e-5,
            "privacy_target": target,
            "privacy_unit": "client" if sigma else "none",
            "privacy_note": "" if sigma else "no noise is added",
            "training_rows": 4125,
            "test_rows": SITES.get(run["holdout"], 1033),
            "local_steps_total": 1000,
            "bytes_sent": 24_000 * run["clients"] * run["rounds"],
            "weights_sha256": "0" * 64,
            "train_seconds": 0.5 + run["clients"] / 1000,
        }
    )


def _add_details(tables, run):
    rng = np.random.default_rng(int(run["run_id"], 16))

    def add(table, **row):
        tables[table].append({"run_id": run["run_id"]} | row)

    final = run["auc"] or 0.5
    if run["strategy"] not in BASELINES:
        for number in range(1, (run["diverged_round"] or run["rounds"]) + 1):
            value = final - (final - 0.5) * math.exp(-number / 8) + rng.normal(0, 0.003)
            snr = {"update_snr": 1 / number, "moment_snr": 9 / number, "tracking_snr": 4 / number}
            add(
                "rounds",
                round=number,
                **dict.fromkeys(METRICS, value),
                **snr if run["measure_snr"] else {},
            )
        for (site, rows), share in itertools.product(SITES.items(), np.linspace(0, 1, 11)):
            clients = max(1, run["clients"] * rows // 1033)
            sizes = {
                "clients": clients,
                "rows": 4 * rows,
                "client_rows": 4 * rows / clients + share,
            }
            add("partition", site=site, quantile=share, client_prevalence=share**2, **sizes)
    if run["status"] != "ok":
        return
    for site in [run["holdout"]] if run["holdout"] else SITES:
        scores = {metric: final + rng.normal(-0.05, 0.01) for metric in SITE_METRICS}
        add("sites", site=site, rows=SITES[site], positives=SITES[site] // 3, **scores)
        for feature in ("age", "sex", "cp", "trestbps", "chol", "thalach"):
            add("importance", site=site, feature=feature, auc_drop=rng.normal(0.03, 0.03))
    for x in np.linspace(0, 1, 11):
        add("curves", curve="roc", x=x, y=x ** (1 / final - 1), rows=None)
        add("curves", curve="precision_recall", x=x, y=1 - x * final, rows=None)
        add("curves", curve="calibration", x=x, y=x**1.2, rows=90)
    for attribute, group in (("sex", "female"), ("sex", "male"), ("age", "<50"), ("age", "50+")):
        scores = {"recall": rng.uniform(0.3, 0.6), "auc": final}
        add("subgroups", attribute=attribute, group=group, rows=500, positives=100, **scores)
    if run["searched"]:
        for rate in (0.1, 1.0):
            add("search", candidate=f"c{rate}", server_lr=rate, score=rate / 2, chosen=rate == 1)


STRATEGIES = ["fedavg", "fedavgm", "fedprox", "scaffold", "fedadam", "fedyogi", "fedadagrad"]
TWO = ["fedavg", "fedcvr"]
REFERENCES = {
    "baselines": {"strategy": ["pooled-logistic", "site-only"], "gain": {"site-only": -0.05}}
}
AWKWARD = ["<b>50% & $x_1$</b>", "=1+1", "[a]_{b}^#~\\ σ é 漢"]
SHAPES = {
    "default": {
        "strategy": TWO,
        "sigma": [0, 0.8, 1.1, 1.5],
        "clients": [5, 100, 500],
        "gain": {"fedcvr": 0.05},
    },
    "one run": {"seed": 42},
    "six axes": {
        "strategy": TWO,
        "sigma": [0, 1],
        "clients": [5, 50],
        "batch_size": [16, 64],
        "client_lr": [0.001, 0.01],
        "partition": ["iid", "label"],
        "seed": [42, 43],
        "rounds": 10,
    },
    "named arms": {
        "arms": {
            f"{strategy}, {variant}, a long name{', held out' if holdout else ''}": {
                "strategy": strategy,
                "sigma": sigma,
                "holdout": holdout,
                "gain": -sigma / 20,
            }
            for strategy in TWO
            for variant, sigma in (("no noise", 0), ("low noise", 0.8), ("high noise", 1.5))
            for holdout in (None, list(SITES))
        }
        | REFERENCES,
        "compare": [
            {
                "arms": ["fedcvr, no noise, a long name", "fedcvr, high noise, a long name"],
                "metrics": ["auc", "f1", "rounds_to_95"],
            }
        ],
        "split_seed": 42,
        "rounds": 20,
    },
    "tuned": {
        "arms": {"tuned": {"strategy": [*STRATEGIES, "fedcvr"], "searched": "server_lr"}}
        | {"smote": {"strategy": "fedprox", "searched": "mu", "search_edge": "mu", "mu": 0.3}}
        | REFERENCES,
        "rounds": 20,
    },
    "scaling": {
        "arms": {
            "real": {"clients": [5, 100, 2000]},
            "synthetic": {"clients": [100, 10_000, 100_000], "rows_per_client": 8},
        },
        "sigma": [0, 0.3, 1.5],
        "measure_snr": True,
        "seed": [42, 43],
        "rounds": 10,
    },
    "equal epsilon": {
        "arms": {
            mechanism: {"mechanism": mechanism} for mechanism in ("local", "central", "record")
        }
        | REFERENCES,
        "strategy": TWO,
        "epsilon_patient": [0.5, 2, 8],
        "rounds": 10,
    },
    "awkward": {
        "arms": {
            AWKWARD[0]: {},
            AWKWARD[1]: {"diverge": (43,)},
            AWKWARD[2]: {"diverge": (42, 43, 44)},
        },
        "name": "<i>study</i>",
        "rounds": 10,
    },
}


@pytest.fixture(scope="session")
def made_up():
    return make_study


@pytest.fixture(scope="session")
def awkward_names():
    return AWKWARD


@pytest.fixture(scope="session")
def shaped():
    made = {}

    def study(shape):
        if shape not in made:
            made[shape] = make_study(**SHAPES[shape])
        return made[shape]

    return study


@pytest.fixture(scope="session", params=list(SHAPES))
def shape(request):
    return request.param
