import json

import pytest

from fedcvr_ray.cli.main import main


@pytest.fixture
def privacy(capsys):
    def answer(flags):
        assert main(["privacy", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return answer


@pytest.mark.parametrize(
    ("flags", "epsilon", "patient"),
    [
        ("--sigma 0.8", 130.58, 418.20),
        ("--mechanism central --sigma 1.1 --participation 0.1 --init xavier", 5.913, 9.188),
        (
            "--mechanism record --sigma 1 --sampling-rate 0.01 --local-steps 10 --init xavier",
            1.828,
            2.843,
        ),
    ],
)
def test_sigma_to_epsilon(privacy, flags, epsilon, patient):
    row = privacy(flags)
    assert (row["epsilon"], row["epsilon_patient"]) == pytest.approx((epsilon, patient), rel=2e-3)
    assert "lie outside" in row["paragraph"] and row["delta"] == 1e-5


def test_epsilon_to_sigma(privacy):
    assert privacy("--mechanism local --epsilon 4")["sigma"] == pytest.approx(10.812, abs=5e-4)


def test_a_sweep_is_a_list_and_infinity_is_valid_json(privacy):
    silent, noisy = privacy("--sigma 0 1.1")
    assert (silent["epsilon"], noisy["sigma"]) == ("inf", 1.1)
    assert "no noise" in silent["privacy_note"]


def test_the_renyi_figure_is_looser(privacy):
    row = privacy("--mechanism central --sigma 1.1 --participation 0.1 --rdp")
    assert row["epsilon"] < row["epsilon_rdp"] < 1.2 * row["epsilon"]


def test_the_text_has_the_figures_and_the_paragraph(capsys):
    assert main(["privacy", "--sigma", "0.8"]) == 0
    heading, figures, paragraph = capsys.readouterr().out.split("\n", 2)
    assert dict(zip(heading.split(), figures.split(), strict=True))["epsilon"] == "130.58"
    assert "differentially private" in paragraph


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", "noise level"),
        (
            "--mechanism record --epsilon 1 --preprocessing site --benchmark-data false",
            "site preprocessing",
        ),
        ("--mechanism local --epsilon 1e12", "cannot be reached"),
    ],
)
def test_what_cannot_be_had_exits_2(capsys, flags, reason):
    assert main(["privacy", *flags.split()]) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["secure", "central --clients 100", "record --sampling-rate 0.1"])
def test_the_sigma_for_an_epsilon_gives_that_epsilon_back(capsys, flags):
    def stated(*words):
        assert main(["privacy", "--mechanism", *flags.split(), *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    sigma = stated("--epsilon-patient", 1)["sigma"]
    assert stated("--sigma", sigma)["epsilon_patient"] == pytest.approx(1, rel=0.005)
