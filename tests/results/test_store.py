import json
from dataclasses import replace

import numpy as np
import pytest

from fedcvr_ray import FedCVRError, InputError, load
from fedcvr_ray.results.packing import Packed
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.results.store import PackedRecord, Store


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
    with pytest.raises(FedCVRError, match=r"batch-0+1\.safetensors is damaged"):
        store.read("abc")
    store.write(record())
    assert store.has("abc") and not store.is_damaged("abc")


def test_damage_to_one_run_spares_the_others_in_its_file(tmp_path):
    records = [replace(record(), run_id=name, weights=np.full(9, ord(name), "f4")) for name in "ab"]
    Store(tmp_path).write_batch(list(map(PackedRecord.of, records)), {})
    (path,) = (tmp_path / "runs").iterdir()
    path.write_bytes(path.read_bytes().replace(records[0].weights.tobytes(), bytes(36)))
    store = Store(tmp_path)
    assert store.is_damaged("a") and not store.is_damaged("b")
    assert store.read("b").weights.tolist() == [ord("b")] * 9


def test_a_file_that_was_cut_short_is_set_aside(tmp_path):
    Store(tmp_path).write(record())
    (path,) = (tmp_path / "runs").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert Store(tmp_path).set_aside_unreadable() == [path]
    assert not Store(tmp_path).is_damaged("abc")


def test_a_reader_finds_later_runs_and_the_latest_of_each(tmp_path):
    reader = Store(tmp_path)
    for weight in (1, 2):
        Store(tmp_path).write(replace(record(), weights=np.full(1, weight, "f4")))
    assert reader.read("abc").weights.tolist() == [2]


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
