"""The defaults that docs/settings.md states are those that real runs record."""

from pathlib import Path

import pandas as pd
import pytest

import fedcvr_ray

PAGE = (Path(__file__).parents[2] / "docs" / "settings.md").read_text("utf-8")


def table(title):
    lines = PAGE.partition(f"## {title}\n\n")[2].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return pd.DataFrame(rows, columns=header).set_index(header[0])


def assert_recorded(stated, **settings):
    row = fedcvr_ray.run(rounds=1, **settings).runs.iloc[0]
    assert len(stated)
    for name, text in stated.items():
        if text == "-":
            assert pd.isna(row[name]), name
        elif text != "auto":  # A run records the clip that this led to.
            assert row[name] == type(row[name])(text), name


@pytest.mark.parametrize("mechanism", ["local", "central", "record", "secure"])
def test_each_mechanisms_defaults(mechanism):
    assert_recorded(table("Defaults by mechanism")[mechanism], mechanism=mechanism, sigma=1)


def test_each_strategys_defaults():
    strategies = table("Defaults by strategy")
    assert len(strategies) == 13
    for strategy, stated in strategies.iterrows():
        assert_recorded(stated, strategy=strategy, sigma=1)
