import numpy as np
import pandas as pd
import pytest

import fedcvr_ray

SCHEMA = {
    "public": True,
    "label": {"name": "event", "above": 0},
    "features": {"x": {"centre": 0, "scale": 1}},
}


def patients(visits=1):
    random, rows = np.random.default_rng(0), 120 * visits
    person = random.permutation(rows) % 120
    return pd.DataFrame(
        {
            "mrn": person,
            "site": np.array(["a", "b", "c"])[person % 3],
            "x": random.normal(size=rows),
            "event": np.where(random.random(rows) < 0.1, np.nan, random.integers(0, 2, rows)),
            "fold": np.where((person % 5 < 2) | (person % 3 == 2), " Test", "train"),
        }
    )


def run(rows, **given):
    schema = SCHEMA | {"patient": "mrn"} if rows["mrn"].duplicated().any() else SCHEMA
    given = {"schema": schema, "split_column": "fold", "model": "logistic", "rounds": 2} | given
    return fedcvr_ray.run(sites=rows, site_column="site", **given)


@pytest.mark.parametrize("visits", [1, 3])
@pytest.mark.parametrize("given", [{"seed": 1}, {"search": {"server_lr": [0.1, 1]}}], ids=str)
def test_the_column_decides_who_is_tested(visits, given):
    rows = patients(visits)
    results, labelled = run(rows, mechanism="record", epsilon=1, **given), rows.dropna()
    tested = labelled[labelled["fold"] == " Test"]
    assert sorted(results.predictions()["row"] - 1) == tested.index.tolist()
    assert results.runs["training_rows"].item() == len(labelled) - len(tested)
    assert set(results.gains["scope"]) >= {"all"}


def test_another_split_is_another_run():
    rows = patients()
    other = rows.assign(fold=rows["fold"].to_numpy()[::-1])
    assert run(rows).runs["run_id"].item() != run(other).runs["run_id"].item()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.replace("train", "val"), "'val' is neither train nor test"),
        (lambda rows: rows.assign(fold="train"), "no row with a label to test on"),
        (lambda rows: rows.drop(columns="fold"), "names the column 'fold'"),
        (lambda rows: rows.assign(mrn=rows["mrn"] // 2), "in both train and test"),
    ],
)
def test_a_faulty_column_is_refused(change, message):
    with pytest.raises(fedcvr_ray.InputError, match=message):
        run(change(patients()))
