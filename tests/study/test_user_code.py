import textwrap
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

import fedcvr_ray
from fedcvr_ray import FedCVRError, InputError
from fedcvr_ray.usercode.fingerprint import fingerprint

HALVED = """
from dataclasses import dataclass

@dataclass
class Scaled:
    factor: float = 0.5

    def init(self, weights):
        return 0

    def step(self, update, rounds):
        return self.factor * update, rounds + 1
"""


@dataclass
class Scaled:
    factor: float = 0.5

    def init(self, weights):
        return None

    def step(self, update, state):
        return self.factor * update, state


def saved(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    return f"{tmp_path / 'mine.py'}:Scaled"


def row(**settings):
    return fedcvr_ray.run(rounds=3, local_epochs=1, **settings).runs.iloc[0]


def test_a_file_a_class_and_an_instance_get_privacy_and_their_own_settings(tmp_path):
    expected = row(strategy="fedavg", server_lr=0.25, sigma=1)
    for given in (
        {"strategy": saved(tmp_path, HALVED), "factor": 0.25},
        {"strategy": Scaled, "factor": "0.25"},
        {"strategy": Scaled(0.25)},
    ):
        own = row(**given, sigma=1)
        assert own[["weights_sha256", "epsilon"]].equals(expected[["weights_sha256", "epsilon"]])
        assert own["factor"] == 0.25 and str(tmp_path) not in own["strategy"]


def test_an_edit_changes_the_run_id_and_a_move_does_not(tmp_path):
    first = row(strategy=saved(tmp_path, HALVED))["run_id"]
    (tmp_path / "elsewhere").mkdir()
    assert row(strategy=saved(tmp_path / "elsewhere", HALVED))["run_id"] == first
    assert row(strategy=saved(tmp_path, HALVED.replace("rounds + 1", "0")))["run_id"] != first


def test_partials_and_methods_are_hashed_with_their_arguments():
    assert fingerprint(partial(Scaled, factor=1)) != fingerprint(partial(Scaled, factor=2))
    assert fingerprint(Scaled(1).step) != fingerprint(Scaled(2).step)
    expected = row(strategy="fedavg", server_lr=0.25)["weights_sha256"]
    assert row(strategy=partial(Scaled, factor=0.25))["weights_sha256"] == expected


def test_a_notebooks_class_is_hashed_with_what_it_refers_to():
    def defined(constant, factor):
        source = f"""
        LIMIT = {constant}
        def helper(x): return min(x, LIMIT)
        class Own:
            def step(self, update, state): return [helper(x) * {factor} for x in update], state
        """
        namespace = {"__name__": "notebook"}
        exec(textwrap.dedent(source), namespace)
        return fingerprint(namespace["Own"])

    assert defined(1, 2) == defined(1, 2)
    assert len({defined(1, 2), defined(3, 2), defined(1, 3)}) == 3


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("self.factor *", "self.fctor *", r"mine.py, line 12: `return self.fctor .*AttributeError"),
        ("return 0", "return 0 0", "not valid Python.*line 9"),
        ("class Scaled", "class Scaledd", "Did you mean Scaledd"),
        ("update, rounds + 1", "update", r"must return \(step, state\)"),
        ("factor: float = 0.5", "factor: float", "needs a default"),
        ("factor: float", "sigma: float", "already a setting"),
        ("from dataclasses", "import neighbour\nfrom dataclasses", "imports neighbour"),
    ],
)
def test_a_mistake_is_refused_before_any_work(tmp_path, old, new, words):
    (tmp_path / "neighbour.py").touch()
    with pytest.raises(InputError, match=words):
        row(strategy=saved(tmp_path, HALVED.replace(old, new)))


def test_a_late_error_shows_the_users_line(tmp_path):
    late = HALVED.replace("rounds + 1", "rounds + 1 + 0 // (2 - rounds)")
    with pytest.raises(FedCVRError, match=r"line 12: .* ZeroDivisionError"):
        row(strategy=saved(tmp_path, late))


@pytest.mark.parametrize("line", ["nn.Linear(features, number)", "nn.Linear(features, 4)"])
def test_a_module_that_reads_another_file_is_run_again_when_that_changes(tmp_path, line):
    side = tmp_path / "number.txt"
    (tmp_path / "net.py").write_text(f"""
from pathlib import Path
from torch import nn

class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.number = number = int(Path({str(side)!r}).read_text())
        self.layer = {line}

    def forward(self, rows):
        return self.layer(rows).mean(1) / self.number
""")

    def run_id(number):
        side.write_text(str(number))
        return fedcvr_ray.run(model=f"{tmp_path}/net.py:Net", rounds=1, local_steps=1).runs.run_id[
            0
        ]

    assert run_id(2) == run_id(2) != run_id(3)


def test_a_modules_arguments_are_settings():
    example = f"{Path(__file__).parents[2]}/examples/own_model.py:WideAndDeep"
    given = {"model": example, "rounds": 1, "local_steps": 2}
    rows = [
        fedcvr_ray.run(**given, **changed).runs.iloc[0]
        for changed in ({}, {"width": 32, "dropout": 0.2}, {"width": 3}, {"dropout": 0})
    ]
    assert rows[0][["width", "dropout"]].tolist() == [32, 0.2]
    assert len({row["weights_sha256"] for row in rows}) == 3
    assert rows[0]["run_id"] == rows[1]["run_id"]
    assert rows[2]["bytes_sent"] == 2 * 5 * 4 * (14 + 14 * 3 + 2 * 3 + 4)
    searched = fedcvr_ray.run(**given, search={"width": [2, 4]})
    assert searched.search["width"].tolist() == [2, 4]
