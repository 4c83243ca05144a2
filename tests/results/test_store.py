import json
from pathlib import Path

import numpy as np
import pytest

from fedcvr_ray import FedCVRError, InputError, load
from fedcvr_ray.results.packing import Packed
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.results.store import Store


def record(status="ok"):
    table = {
        "site": np.array(["Zürich", "=1+1"]),
        "rows": np.array([3, 4]),
        "auc": np.array([np.nan, 1]),
    }
    summary = {"status": status, "epsilon": float("inf"), "mu": None, "rows": np.int64(7)}
    described = Packed({"name": "logistic"}, {"state/steps": np.array(4)})
    return RunRecord("abc", summary, {"sites": table}, np.arange(3, dtype=np.float32), described)


def test_a_record_comes_back_whole(tmp_path):
    Store(tmp_path).write(record())
    stored = Store(tmp_path).read("abc")
    np.testing.assert_equal(vars(stored), vars(record()))
    assert list(stored.tables["sites"]) == ["site", "rows", "auc"]
    assert stored.description.arrays["state/steps"].shape == ()


def test_a_failed_run_can_be_read_but_counts_as_missing(tmp_path):
    store = Store(tmp_path)
    store.write(record("failed"))
    assert store.read("abc").summary["status"] == "failed"
    assert not store.has("abc") and store.run_ids() == set()
    store.write(record())
    assert store.run_ids() == {"abc"} and not store.has_failed("abc")


def test_any_changed_byte_and_any_cut_is_noticed(tmp_path):
    Store(tmp_path).write(record())
    (path,) = (tmp_path / "runs").iterdir()
    sound = path.read_bytes()
    for at in range(len(sound)):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]):
            path.write_bytes(damaged)
            store = Store(tmp_path)
            assert store.is_damaged("abc") and not store.has("abc")
    with pytest.raises(FedCVRError, match=r"abc\.safetensors is damaged"):
        store.read("abc")
    store.write(record())
    assert store.has("abc") and not store.is_damaged("abc")


def test_a_store_checks_each_file_once(tmp_path, monkeypatch):
    Store(tmp_path).write(record())
    reads, read_bytes, store = [], Path.read_bytes, Store(tmp_path)
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path) or read_bytes(path))
    assert store.has("abc") and store.read("abc") and store.has("abc")
    assert len(reads) == 1


def test_a_damaged_checkpoint_is_ignored(tmp_path):
    store = Store(tmp_path)
    store.write_checkpoint("abc", Packed([1], {"0": np.ones(4)}))
    assert store.read_checkpoint("abc").header == [1]
    (path,) = (tmp_path / "runs").iterdir()
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert store.read_checkpoint("abc") is None


def test_a_foreign_or_newer_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a results folder"):
        load(tmp_path)
    manifest = {"format": "fedcvr-ray results", "format_version": 99}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="Upgrade"):
        load(tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format_version": 1}))
    with pytest.raises(InputError, match="is damaged"):
        load(tmp_path)
