"""Files of a results folder that are no longer as they were written."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from fedcvr_ray import InputError, load
from fedcvr_ray.cli.main import main
from fedcvr_ray.export.exporting import export_run
from fedcvr_ray.results.store import Store

OPTIONS = ("--wandb", "disabled", "--cpus", 1, "--actors", 1, "--no-report")


@pytest.fixture(scope="module")
def sound(tmp_path_factory, fedcvr):
    out = tmp_path_factory.mktemp("sound")
    fedcvr("tune", "--rounds", 2, "--model", "logistic", "--seed", 1, 2, 3, "--out", out, *OPTIONS)
    return out


@pytest.fixture
def folder(sound, tmp_path):
    return Path(shutil.copytree(sound, tmp_path / "results"))


def test_damaged_runs_are_refused_by_export_and_made_again(folder, fedcvr):
    before = load(folder).runs
    (path,), damaged = (folder / "runs").iterdir(), before["run_id"][:2].tolist()
    weights = Store(folder).read(damaged[0]).weights.tobytes()
    content = path.read_bytes().replace(weights, bytes(len(weights)))
    seed = b'"seed\\": %d' % before["seed"][1]
    path.write_bytes(content.replace(seed, seed[:-1] + b"9"))
    for run_id in damaged:
        with pytest.raises(InputError, match=r"is damaged.*fedcvr tune"):
            export_run(folder, run_id)
    done = fedcvr("tune", "--out", folder, *OPTIONS)
    assert done.stderr.count("is damaged") == 2 and "2 made, 1 reused" in done.stdout
    assert load(folder).runs["weights_sha256"].equals(before["weights_sha256"])


def test_damaged_tables_are_built_again(folder, sound, capsys):
    cut, altered = folder / "runs.parquet", folder / "sites.parquet"
    cut.write_bytes(cut.read_bytes()[:-50])
    pd.read_parquet(altered).assign(auc=1.0).to_parquet(altered)
    (folder / "summary.parquet").write_bytes(b"")
    for name in ("runs", "sites"):
        assert load(folder)[name].to_csv() == load(sound)[name].to_csv()
    assert "sites.parquet is damaged" in capsys.readouterr().err

    assert main(["report", str(folder)]) == 0
    for name in ("runs.parquet", "sites.parquet", "summary.parquet"):
        pd.testing.assert_frame_equal(pd.read_parquet(folder / name), pd.read_parquet(sound / name))
    capsys.readouterr()
    load(folder)
    assert not capsys.readouterr().err
