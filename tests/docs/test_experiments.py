"""Each bundled study runs, shortened, and the ones that must match a known figure do."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedcvr_ray
from fedcvr_ray.analysis.report import write_report
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SHORTENED = (
    "clients", "epsilon_patient", "client_dropout", "alpha", "site_count", "attackers", "partition",
)  # fmt: skip


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.stem)
def test_a_study_runs_to_its_report(path, tmp_path):
    study = tomllib.loads(path.read_text("utf-8"))
    for level in (study, *study.get("arm", ())):
        if "candidates" in level.get("search", {}):
            level["search"]["candidates"] = 2
        for name in SHORTENED:
            if isinstance(level.get(name), list):
                level[name] = level[name][:2]
        if "holdout_by" in level:
            level["holdout"] = ["SWED", "NORW", "POLA"]
    if path.stem == "school":  # Its data are not bundled.
        columns = [*study["schema"]["features"], "score"]
        values = np.random.default_rng(0).integers(1, 70, (200, len(columns)))
        study["sites"] = pd.DataFrame(values, columns=columns).assign(school=[1, 2] * 100)
    tables = run_study(study_from(study, {"rounds": 2, "seed": 42}))
    assert set(tables.runs["status"]) == {"ok"}
    assert set(tables.runs["arm"]) == {arm["name"] for arm in study.get("arm", [{"name": ""}])}
    write_report([tables], tmp_path)
    if path.stem == "paper":
        papers_five = {"performance", "sites", "ablation", "significance", "sensitivity"}
        assert papers_five <= {table.stem for table in tmp_path.glob("tables/*.csv")}


def test_flambys_published_accuracies_come_out():
    runs = run_study(study_from(EXPERIMENTS / "flamby.toml", {})).runs
    published = {"FedAvg": 0.685, "FedAdam": 0.726, "FedYogi": 0.731, "FedAdagrad": 0.731}
    assert runs.groupby("arm")["site_accuracy"].mean().to_dict() == pytest.approx(
        published, abs=0.01
    )


def test_the_papers_settings_behave_as_its_code_does():
    exact = {"preprocessing": "site", "server_lr": 1, "split_seed": 42}

    def mean_auc(strategy):
        runs = [fedcvr_ray.run(strategy=strategy, seed=s, **exact).runs for s in range(42, 47)]
        return sum(each["auc"].item() for each in runs) / len(runs)

    assert mean_auc("fedavg") == pytest.approx(0.72, abs=0.02)
    assert mean_auc("fedcvr") < 0.66
