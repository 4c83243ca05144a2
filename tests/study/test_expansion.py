import tomllib
from types import SimpleNamespace

import pytest

from fedcvr_ray import InputError
from fedcvr_ray.study.cells import expand
from fedcvr_ray.study.reading import study_from

TWO_SITES = SimpleNamespace(folds=lambda _: ["north", "south"], completed=lambda given: given)


def cells_of(text, **flags):
    study = study_from(tomllib.loads(text), flags)
    return expand(study, TWO_SITES).cells


def runs_of(text, **flags):
    cells = cells_of(text, **flags)
    return [each.candidates[0] for cell in cells for each in cell.replicates.values()]


def test_the_default_study_has_220_runs_and_one_flag_makes_one():
    cells = expand(study_from(None, {}), TWO_SITES).cells
    assert (len(cells), {len(cell.replicates) for cell in cells}) == (22, {10})
    (cell,) = expand(study_from(None, {"clients": ["200"]}), TWO_SITES).cells
    assert len(cell.replicates) == 1


@pytest.mark.parametrize("name", ["cardio5", "flamby", "synthetic"])
def test_a_users_site_cannot_stand_in_for_a_bundled_data_set(name):
    with pytest.raises(InputError, match="another name"):
        study_from({"sites": [name, {name: "mine.csv"}]}, {})


def test_flag_beats_arm_beats_file_beats_mechanism_beats_strategy():
    text = """
    strategy = "fedavg"
    mechanism = "central"
    sigma = 1
    rounds = 7
    client_lr = 0.5
    batch_size = 9
    [[arm]]
    name = "a"
    rounds = 8
    batch_size = 10
    """
    (run,) = runs_of(text, batch_size=11)
    assert (run.batch_size, run.rounds, run.client_lr) == (11, 8, 0.5)
    assert (run.weighting, run.client_optimizer) == ("capped", "sgd")
    assert run.server_lr is None  # The planner works it out from the data's public numbers.
    assert runs_of('strategy = "fedadam"')[0].beta2 == 0.99


def test_a_later_level_replaces_the_whole_choice():
    text = """
    mechanism = "record"
    epsilon = [1, 4]
    local_epochs = 2
    [[arm]]
    name = "private"
    [[arm]]
    name = "no privacy"
    sigma = 0
    """
    found = [(run.sigma, run.epsilon, run.local_steps) for run in runs_of(text)]
    assert found == [(None, 1, None), (None, 4, None), (0, None, None)]
    assert {(run.sigma, run.epsilon_patient) for run in runs_of(text, epsilon_patient=2)} == {
        (None, 2)
    }


def test_a_batch_size_or_none_takes_away_the_mechanisms_sampling_rate():
    text = 'mechanism = "record"\nsigma = 1'
    assert runs_of(text)[0].sampling_rate is not None
    assert runs_of(text, batch_size=8)[0].sampling_rate is None
    assert runs_of(text, sampling_rate="none")[0].sampling_rate is None


def test_cells_that_mean_the_same_run_are_one():
    runs = runs_of('strategy = ["fedavg", "fedprox", "pooled"]\nmu = [0.1, 1]\nalpha = [1, 2]')
    assert [(run.strategy, run.mu) for run in runs] == [
        ("fedavg", None), ("fedprox", 0.1), ("fedprox", 1), ("pooled", None),
    ]  # fmt: skip
    assert len(runs_of("clip = [1, 2]")) == 1
    assert len(runs_of("clip = [1, 2]\nclip_without_noise = true")) == 2


def test_a_cell_keeps_its_own_title_when_the_study_grows():
    (alone,), grown = cells_of("rounds = 5"), cells_of("rounds = [5, 6]\nseed = [1, 2]")
    assert alone.title == grown[0].title != grown[1].title


def test_only_seeds_and_folds_are_replicates():
    cells = cells_of('seed = [1, 2]\nsplit_seed = [3, 4]\nholdout = ["none", "each"]')
    assert [len(cell.replicates) for cell in cells] == [4, 8]


def test_every_strategy_gets_a_grid_of_one_size_around_its_default():
    cells = cells_of('strategy = ["fedavg", "fedcvr"]\n[search]\nserver_lr = "grid"')
    grids = [
        [each.server_lr for each in r.candidates] for c in cells for r in c.replicates.values()
    ]
    assert [(len(grid), grid[3]) for grid in grids] == [(7, 1), (7, 0.01)]


def test_an_arm_or_a_flag_replaces_the_search():
    text = """
    [search]
    server_lr = "grid"
    [[arm]]
    name = "searched"
    [[arm]]
    name = "fixed"
    server_lr = 0.5
    [[arm]]
    name = "other"
    [arm.search]
    client_lr = [0.1, 0.2]
    """

    def searched(**flags):
        return [r.searched for cell in cells_of(text, **flags) for r in cell.replicates.values()]

    assert searched() == [["server_lr"], [], ["client_lr"]]
    assert searched(server_lr=1) == [[], [], ["client_lr"]]


def test_a_stored_study_means_the_same():
    text = """
    clients = [5, "none"]
    sites = {cleveland = "bundled", hungarian = "bundled"}
    [search]
    server_lr = "grid"
    [[arm]]
    name = 'a "quoted" name'
    sigma = 1
    [arm.search]
    [[arm]]
    name = "b"
    [[compare]]
    arms = ['a "quoted" name', "b"]
    """
    stored = study_from(tomllib.loads(text), {"seed": [1, 2]}).to_toml()
    assert cells_of(stored) == cells_of(text, seed=[1, 2])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sigmaa = 1", "no setting called sigmaa. Did you mean sigma"),
        ("sigma = -1", "sigma = -1 is not allowed. Give a number, at least 0"),
        ("sigma = nan", "sigma = nan is not allowed"),
        ("sigma = true", "sigma = True is not allowed"),
        ("rounds = 1.5", "a whole number"),
        ("seed = []", "empty list"),
        ('strategy = "fedavgg"', "Did you mean fedavg"),
        ('model = "mlp-0"', "no model called"),
        ('mechanism = "local"\nsigma = 1\nepsilon = 1', "sigma and epsilon are two ways"),
        ("epsilon = 1", "Add mechanism"),
        ('mechanism = "record"', "needs a noise level"),
        ("clients = 1_000_001", "at most 1,000,000"),
        ("[search]\nseed = [1, 2]", "seed cannot be searched"),
        ('[search]\nbatch_size = "grid"', "no built-in grid"),
        ('server_lr = 1\n[search]\nserver_lr = "grid"', "both set and searched"),
        ('strategy = ["fedavg", "fedprox"]\n[search]\nmu = [1, 2]', "unequal numbers"),
        ("[[arm]]\nsigma = 1", "arm 1 has no name"),
        ('[arm]\nname = "a"', "two pairs of brackets"),
        ('[[arm]]\nname = "a"\nrounds = 0', "arm 'a': rounds = 0"),
        ('[[arm]]\nname = "a"\n[[compare]]\narms = ["a", "b"]', "no arm called 'b'"),
        (f"seed = {list(range(400))}\nrounds = {list(range(1, 400))}", "159,600 runs"),
    ],
)
def test_bad_input_names_the_cause(text, words):
    with pytest.raises(InputError, match=words):
        cells_of(text)
