import tomllib
from types import SimpleNamespace

import numpy as np
import pytest

import fedcvr_ray
from fedcvr_ray.study.cells import expand
from fedcvr_ray.study.reading import study_from

STUDY = """
strategy = ["fedavg", "fedprox", "fedcvr"]
seed = [1, 2]

[search]
candidates = 12
server_lr = { min = 0.001, max = 1 }
beta1 = { min = 0, max = 0.96 }
local_epochs = { min = 1, max = 4, log = false }
mu = "grid"
"""


def candidates(text):
    """By strategy and seed."""
    cells = expand(
        study_from(tomllib.loads(text), {}), SimpleNamespace(completed=lambda s: s)
    ).cells
    return {
        (cell.asked["strategy"], seed): replicate.candidates
        for cell in cells
        for (seed, *_), replicate in cell.replicates.items()
    }


def test_rivals_get_as_many_candidates_which_cover_each_range_evenly():
    found = candidates(STUDY)
    assert {len(each) for each in found.values()} == {12} and len(found) == 6
    rates = {key: [each.server_lr for each in own] for key, own in found.items()}
    assert rates["fedavg", 1] == rates["fedcvr", 1] != rates["fedcvr", 2]
    drawn = found["fedcvr", 1]
    assert sorted(int(4 * (np.log10(each.server_lr) + 3)) for each in drawn) == list(range(12))
    assert sorted(int(each.beta1 / 0.08) for each in drawn) == list(range(12))
    assert np.bincount([each.local_epochs for each in drawn]).tolist() == [0, 3, 3, 3, 3]
    assert len({each.mu for each in found["fedprox", 1]}) == 7


def test_a_stored_study_draws_the_same_candidates():
    assert candidates(study_from(tomllib.loads(STUDY), {}).to_toml()) == candidates(STUDY)


def test_the_best_of_the_default_number_is_chosen():
    results = fedcvr_ray.run(
        model="logistic", rounds=2, local_steps=1, search={"server_lr": {"min": 0.01, "max": 10}}
    )
    assert len(results.search) == 20
    best = results.search.loc[results.search["score"].idxmin(), "server_lr"]
    assert results.runs["server_lr"].item() == best


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("server_lr = { min = 1, max = 0.1 }", "smaller as min"),
        ("server_lr = { from = 0.1, to = 1 }", "takes min, max"),
        ("server_lr = { min = 0, max = 1 }", "above 0"),
        ("beta1 = { min = 0, max = 0.9, log = true }", "min above 0"),
        ("client_optimizer = { min = 'adam', max = 'sgd' }", "a list of values"),
        ("server_lr = 'grid'\ncandidates = 1", "at least 2"),
        ("server_lr = 'grid'\ncandidate = 9", "Did you mean candidates"),
        ("mu = { min = 0.1, max = 1 }", "unequal numbers"),
    ],
)
def test_a_bad_range_is_refused(line, message):
    with pytest.raises(fedcvr_ray.InputError, match=message):
        candidates(f'strategy = ["fedprox", "fedcvr"]\n[search]\n{line}')
