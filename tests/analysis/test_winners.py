"""How often the opening answer names a winner, over many real studies whose truth is known.

The suite makes a few of each kind. `python tests/analysis/test_winners.py` makes 200 and holds
them to the limits: at most 8% false winners, and at least 80% of true ones.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from fedcvr_ray.analysis.prose.answer import opening_answer
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow import in_process

TRAINING = {"strategy": "fedavg", "model": "logistic", "rounds": 3, "local_epochs": 1}
SWEEPS = {
    "seed": lambda seeds: {"seed": seeds},
    "seed on one split": lambda seeds: {"seed": seeds, "split_seed": seeds[0]},
    "split_seed": lambda seeds: {"seed": seeds[0], "split_seed": seeds},
    "holdout": lambda seeds: {"seed": seeds[0], "holdout": "each"},
}
SCHEMA = '[label]\nname = "y"\npositive = [1]\nnegative = [0]\n[features.a]\n'
ROWS = 2000


def winner(number, arms, settings):
    """The arm that the answer names, if any. The secret follows `number`."""
    study = TRAINING | settings | {"arm": [{"name": name} | arms[name] for name in arms]}
    with mock.patch.object(in_process, "read_secret", return_value=number.to_bytes(32, "big")):
        tables = in_process.run_study(study_from(study, {}))
    assert tables.runs.weights_sha256.is_unique
    name, found, _ = opening_answer(tables)[0].partition(" has the best pooled AUC by more than")
    return name if found else None


def false_winners(sweep, studies):
    """The arms differ in δ alone, which changes nothing but the draw of their noise."""
    arms = {"one": {"delta": 1e-5}, "other": {"delta": 1e-6}}
    private = {"benchmark_data": False, "sigma": 1.0}
    return sum(
        winner(n, arms, private | SWEEPS[sweep]([*range(5 * n, 5 * n + 5)])) is not None
        for n in range(studies)
    )


def true_winners(folder, studies):
    """Each study has fresh rows, whose best AUC is 0.75 from `a` and 0.80 from `a` and `b`."""
    alone, together = np.sqrt(2) * norm.ppf([0.75, 0.80])
    shifts = [alone, np.sqrt(together**2 - alone**2)]
    (folder / "worse.toml").write_text(SCHEMA)
    (folder / "better.toml").write_text(SCHEMA + "[features.b]\n")
    arms = {name: {"schema": str(folder / f"{name}.toml")} for name in ("worse", "better")}
    named = 0
    for n in range(studies):
        rng = np.random.default_rng(n)
        labels = (rng.random(ROWS) < 0.3).astype(int)
        rows = pd.DataFrame(rng.normal(np.outer(labels, shifts)), columns=["a", "b"])
        rows.assign(y=labels, site=np.arange(ROWS) % 5).to_csv(folder / f"{n}.csv", index=False)
        settings = {"sites": str(folder / f"{n}.csv"), "site_column": "site", "client_lr": 0.1}
        named += winner(n, arms, settings | {"seed": n, "split_seed": [*range(10)]}) == "better"
    return named


@pytest.mark.parametrize("sweep", SWEEPS)
def test_arms_that_are_alike_seldom_have_a_winner(sweep):
    assert false_winners(sweep, studies=12) <= 2  # At 5%, more comes once in 50.


def test_a_true_gap_is_named(tmp_path):
    assert true_winners(tmp_path, studies=5) >= 4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        false = {sweep: false_winners(sweep, 200) / 200 for sweep in SWEEPS}
        true = true_winners(Path(name), 200) / 200
    for sweep, share in false.items():
        print(f"False winners, swept by {sweep}: {share:.1%}")
    print(f"A true gap of 0.05 is named in {true:.1%}")
    sys.exit(max(false.values()) > 0.08 or true < 0.8)
