import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from safetensors import safe_open
from sklearn import metrics as sk

from fedcvr_ray import load, load_model
from fedcvr_ray.cli.main import main
from fedcvr_ray.datasets.reading.schema_file import BUNDLED
from fedcvr_ray.datasets.splits import split_site
from fedcvr_ray.errors import InputError
from fedcvr_ray.export.exporting import export_run
from fedcvr_ray.results.folder import read_secret
from fedcvr_ray.results.store import Store
from fedcvr_ray.study.plan import StudyPlan
from fedcvr_ray.study.reading import study_from

MANUAL = Path(__file__).parents[2] / "docs" / "export.md"
MODULE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, features):
        super().__init__(nn.Linear(features, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

class Frozen(nn.Sequential):
    def __init__(self, features):
        super().__init__(nn.Linear(features, 4).requires_grad_(False), nn.Linear(4, 1))
"""
SITE = "<b>a|b"
STUDY = f"""
rounds = 3
local_epochs = 1
client_lr = 0.01
sites = {{cleveland = "bundled", "{SITE}" = "mine.csv", framingham = "bundled"}}
arm = [
    {{name = "private", sigma = 0.8, threshold = "tuned"}},
    {{name = "site", sigma = 0.8, preprocessing = "site", benchmark_data = true}},
    {{name = "own constants", sigma = 0.8, schema = "drafted.toml"}},
    {{name = "logistic", strategy = "pooled-logistic"}},
    {{name = "module", model = "net.py:Net", batch_size = 512}},
    {{name = "frozen", model = "net.py:Frozen", batch_size = 512, sigma = 0.1}},
    {{name = "fine-tuned", finetune_epochs = 1}},
    {{name = "site-only", strategy = "site-only"}},
    {{name = "site-prevalence", strategy = "site-prevalence"}},
    {{name = "diverged", strategy = "fedavg", client_optimizer = "sgd", client_lr = 1e30}},
]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, fedcvr):
    place = tmp_path_factory.mktemp("study")
    (place / "net.py").write_text(MODULE)
    mine = pd.read_csv(BUNDLED / "long_beach_va.csv").drop(columns="ca")
    mine.to_csv(place / "mine.csv", index=False)
    schema = (BUNDLED / "cardio.toml").read_text().replace("public = true", "public = false")
    schema = re.sub(r'(\[features.cp\][^[]*?kind = )"code"', r'\1"category"', schema)
    (place / "drafted.toml").write_text(schema)
    (place / "study.toml").write_text(STUDY)
    options = "--wandb", "disabled", "--cpus", 1, "--actors", 1
    fedcvr("tune", "study.toml", "--out", "out", *options, cwd=place)
    return place / "out"


@pytest.fixture(scope="module")
def runs(folder):
    return load(folder).runs.set_index("arm")


@pytest.fixture(scope="module")
def planned(folder):
    """By arm, the run as the study plans it, and its data."""
    plan = StudyPlan(study_from(folder / "study.toml", {}), Store(folder), read_secret(folder))
    return {
        slot.cell.arm: (plan.planned(slot.final), plan.planner.dataset(slot.final.settings))
        for slot in plan.slots
    }


def header(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def snippet_in(page):
    """The names that its plain-torch code defines, and the module's."""
    code = {}
    exec(MODULE + re.search(r"import json, torch.*?(?=```)", page.read_text(), re.S)[0], code)
    return code


@pytest.mark.parametrize("arm", ["private", "site", "own constants", "logistic", "module"])
def test_predict_repeats_the_run_and_plain_torch_repeats_predict(
    folder, runs, planned, tmp_path, arm
):
    row = runs.loc[arm]
    model, card = export_run(folder, row["run_id"][:10], tmp_path)
    run, dataset = planned[arm]
    snippets = [snippet_in(card), snippet_in(MANUAL)]
    flags = ["--model", f"{folder.parent}/net.py:Net"] if arm == "module" else []
    scored = []
    files = [BUNDLED / "cleveland.csv", folder.parent / "mine.csv", BUNDLED / "framingham.csv"]
    for site, file in zip(dataset.sites, files, strict=True):
        rows = split_site(site, run.settings, False).held_out
        pd.read_csv(file).iloc[rows].to_csv(tmp_path / "rows.csv", index=False)
        out = tmp_path / "risks.csv"
        words = ["predict", model, tmp_path / "rows.csv", "--site", site.name, "--out", out]
        assert main([*map(str, words), *flags]) == 0
        found = pd.read_csv(out)
        scored.append(found.assign(label=site.labels[rows]))

        values = pd.DataFrame(site.values[rows], columns=list(dataset.schema.columns))
        dicts = [each.dropna().to_dict() for _, each in values.iterrows()]
        for code in snippets:
            module = code["Net"](13) if arm == "module" else None
            plain = code["risks"](model, dicts, site.name if arm == "site" else "", module)
            assert plain.numpy() == pytest.approx(found["risk"].to_numpy(), abs=1e-6)

    rows = pd.concat(scored)
    expected = {
        "auc": sk.roc_auc_score(rows["label"], rows["risk"]),
        "brier": sk.brier_score_loss(rows["label"], rows["risk"]),
        "f1": sk.f1_score(rows["label"], rows["predicted"]),
        "accuracy": sk.accuracy_score(rows["label"], rows["predicted"]),
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-13)


def test_an_export_states_its_guarantee_and_holds_nothing_private(folder, runs, tmp_path):
    model, card = export_run(folder, runs.loc["private", "run_id"], tmp_path / "m.safetensors")
    text, secret = card.read_text(), (folder / "secret.key").read_bytes()
    assert json.loads(header(model)["privacy"])["epsilon"] == runs.loc["private", "epsilon"]
    assert "Not for clinical use" in text and "differentially private for" in text
    assert SITE not in text and r"| \<b\>a\|b | 40 |" in text
    for private in (secret, secret.hex().encode(), bytes(folder.parent), b"seed", b"train_loss"):
        assert private not in model.read_bytes() + card.read_bytes()
    export_run(folder, runs.loc["private", "run_id"], model, share_diagnostics=True)
    assert "train_loss" in card.read_text()


@pytest.mark.parametrize("arm", ["site", "own constants"])
def test_statistics_of_the_rows_void_the_exports_guarantee(folder, runs, tmp_path, arm):
    assert np.isfinite(runs.loc["site", "epsilon"])
    model, card = export_run(folder, runs.loc[arm, "run_id"], tmp_path)
    assert json.loads(header(model)["privacy"])["epsilon"] is None
    assert "This export has no privacy guarantee" in card.read_text()
    assert "differentially private for" not in card.read_text()


@pytest.mark.parametrize("arm", ["fine-tuned", "site-only", "site-prevalence", "diverged"])
def test_a_run_without_one_model_is_refused(folder, runs, tmp_path, arm):
    with pytest.raises(InputError, match=f"no single model.*{arm}"):
        export_run(folder, runs.loc[arm, "run_id"], tmp_path)
    assert not list(tmp_path.iterdir())


def test_other_files_are_not_overwritten(folder, runs, tmp_path):
    run_id = runs.loc["private", "run_id"]
    with pytest.raises(InputError, match="is not an export"):
        export_run(folder, run_id, min((folder / "runs").glob("*.safetensors")))
    model, _ = export_run(folder, run_id, tmp_path)
    rows = str(folder.parent / "mine.csv")
    assert main(["predict", str(model), rows, "--out", rows]) == 2


def test_predict_needs_the_site_and_the_module_that_were_trained(folder, runs, tmp_path):
    rows = folder.parent / "mine.csv"
    by_site, _ = export_run(folder, runs.loc["site", "run_id"], tmp_path)
    with pytest.raises(InputError, match="Did you mean cleveland"):
        load_model(by_site).predict(rows, site="clevland")
    own, _ = export_run(folder, runs.loc["module", "run_id"], tmp_path)
    assert b"Tanh" not in own.read_bytes()
    with pytest.raises(InputError, match="no code"):
        load_model(own).predict(rows)
    for old, new in [("Tanh", "ReLU"), ("4", "5")]:
        (tmp_path / "net.py").write_text(MODULE.replace(old, new))
        with pytest.raises(InputError, match="as it was then"):
            load_model(own, f"{tmp_path}/net.py:Net").predict(rows)


def test_predict_refuses_what_is_not_a_sound_export(folder, runs, tmp_path):
    rows = folder.parent / "mine.csv"
    model, card = export_run(folder, runs.loc["logistic", "run_id"], tmp_path)
    for wrong in (card, tmp_path, tmp_path / "absent", next((folder / "runs").iterdir())):
        with pytest.raises(InputError, match="fedcvr export"):
            load_model(wrong).predict(rows)
    state, described = safetensors.numpy.load_file(model), header(model)
    safetensors.numpy.save_file(state, model, described | {"format_version": "3"})
    with pytest.raises(InputError, match="Upgrade"):
        load_model(model).predict(rows)
    safetensors.numpy.save_file(state | {"0.bias": state["0.bias"] + 1}, model, described)
    with pytest.raises(InputError, match="damaged"):
        load_model(model).predict(rows)


def test_a_layer_that_is_frozen_under_privacy_comes_back_as_it_was(folder, runs, planned, tmp_path):
    path, _ = export_run(folder, runs.loc["frozen", "run_id"], tmp_path)
    run, dataset = planned["frozen"]
    record = Store(folder).read(run.run_id)
    scored = load_model(path, f"{folder.parent}/net.py:Frozen").predict(BUNDLED / "cleveland.csv")
    expected = run.model.logits(record.weights[None], dataset.sites[0].features)[0]
    np.testing.assert_array_equal(scored["logit"], expected)
