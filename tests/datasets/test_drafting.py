import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedcvr_ray.datasets.loading import load_dataset, read_for_prediction
from fedcvr_ray.datasets.reading.drafted_columns import Column, draft_feature
from fedcvr_ray.datasets.reading.drafting import draft_schema
from fedcvr_ray.datasets.reading.schema_file import parse_schema
from fedcvr_ray.datasets.scaling import fixed_scaler
from fedcvr_ray.errors import InputError

ROWS = 1000


@pytest.fixture
def drafted(saved):
    """The schema, the draft's text with its notes, and the file's path."""

    def draft(columns, **options):
        rows = pd.DataFrame({"y": np.arange(ROWS) % 2} | columns)
        path = saved(rows.to_csv(index=False))
        result = draft_schema([path], "y", **options)
        return parse_schema(result.text), "\n".join([result.text, *result.notes]), path

    return draft


@pytest.mark.parametrize("wild", [[13500], [-1e9], [9999] * 15])
def test_wild_values_are_named_and_do_not_wreck_a_fit(wild, drafted):
    rng = np.random.default_rng(0)
    clean = rng.normal([130, 60], [20, 10], (ROWS, 2)).round()
    y = (clean @ [0.1, 0.05] - 16 + rng.logistic(size=ROWS) > 0).astype(int)
    typo = clean.copy()
    typo[np.flatnonzero(y == (wild[0] < 0))[:1], 0] = wild[0]
    typo[500 : 499 + len(wild), 0] = wild[1:]
    schemas, aucs = [], []
    for rows in (clean, typo):
        schema, said, path = drafted({"sbp": rows[:, 0], "age": rows[:, 1], "y": y})
        dataset = load_dataset(path, schema)
        model = LogisticRegression().fit(dataset.sites[0].features, y)
        inputs = fixed_scaler(schema).apply(clean.astype(np.float32))
        aucs.append(roc_auc_score(y, model.decision_function(inputs)))
        schemas.append(schema)
    assert schemas[0] == schemas[1] and schemas[0].features["sbp"].limits == (-70, 330)
    assert aucs[1] > aucs[0] - (0.002 if len(wild) == 1 else 0.02)
    place = f"site.csv, line {(typo != clean).any(axis=1).argmax() + 2}, column sbp"
    assert place in said and place in dataset.warnings[0]


@pytest.mark.parametrize("share", [1, 0.3, 0.02])
def test_skewed_and_mostly_zero_columns_keep_their_spread(share, drafted):
    rng = np.random.default_rng(1)
    dose = (rng.lognormal(3, 1, ROWS) * (rng.random(ROWS) < share)).round(1)
    feature = drafted({"dose": dose})[0].features["dose"]
    assert 0.5 < feature.scale / dose.std() < 3
    assert (dose[dose > 0] > feature.limits[1]).mean() <= 0.1


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.floats(-1e15, 1e15), st.integers(0, 9)), min_size=1, max_size=25))
def test_any_numbers_give_a_sound_feature_or_a_reason(cells):
    values, people = map(np.array, zip(*cells, strict=True))
    feature = draft_feature(Column.of("x", [(pa.chunked_array([values]), people)]))
    if len(set(people)) < 5:
        assert isinstance(feature, str)
    elif not isinstance(feature, str) and feature.kind == "number":
        assert feature.limits[0] < feature.limits[1] and 1e-15 <= feature.scale <= 1e15


def test_the_draft_shows_nothing_that_fewer_than_five_people_have(drafted):
    person = np.arange(ROWS) // 10
    four = person < 4
    diagnosis = np.where(four, "kuru", np.where(person < 9, "gout", "asthma"))
    columns = {"diagnosis": diagnosis, "hiv": four * 1, "dose": four * person * 77.0}
    schema, said, path = drafted({"subject": person} | columns)
    assert "kuru" not in said and list(schema.features) == ["diagnosis"]
    dataset = load_dataset(path, schema)
    assert dataset.feature_names == ["diagnosis=gout", "diagnosis=(other)"]
    assert ((dataset.sites[0].features > 0) == np.c_[diagnosis == "gout", four]).all()
    new = read_for_prediction(pd.DataFrame({"diagnosis": ["scurvy", "0", "ASTHMA", "?"]}), schema)
    assert fixed_scaler(schema).apply(new).tolist() == [[-1, 1], [-1, 1], [-1, -1], [0, 0]]
    assert list(drafted(columns)[0].features) == list(columns)  # forty rows are forty people


def test_the_draft_lists_both_sides_of_the_label_but_no_rare_value(drafted):
    y = np.resize([0, 1, 2, 3, 9], ROWS)
    y[10] = 77
    schema, said, _ = drafted({"x": np.arange(ROWS), "y": y}, positive=["1", "2"])
    assert "Positive: 1, 2. Negative: 0, 3, 9." in said and schema.label.negative == (0, 3, 9)
    assert "are not listed" in said and "line 12, column y" in said


def test_data_of_one_class_are_refused_with_their_coding(cleveland):
    recoded = cleveland.assign(num=1 + (cleveland.num > 0))
    with pytest.raises(InputError, match=r"Every row is positive.*holds 1, 2\..*0 as negative"):
        load_dataset({"a": recoded, "b": recoded})
    (warning,) = load_dataset({"a": recoded, "b": cleveland}).warnings
    assert warning.startswith("a: every row has the same label")
