import tomllib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedcvr_ray.datasets.held_out import held_out
from fedcvr_ray.datasets.loading import load_dataset, read_for_prediction
from fedcvr_ray.datasets.reading.drafted_columns import Column, draft_feature
from fedcvr_ray.datasets.reading.drafting import draft_schema
from fedcvr_ray.datasets.reading.schema_file import parse_schema
from fedcvr_ray.datasets.scaling import fixed_scaler
from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import Settings

ROWS = 1000
NOISE = np.random.default_rng(9).normal(50, 10, ROWS).round()


@pytest.fixture
def drafted(saved):
    """The schema, the draft's text with its notes, and the file's path."""

    def draft(columns, **options):
        rows = pd.DataFrame({"y": np.arange(ROWS) % 2} | columns)
        path = saved(rows.to_csv(index=False))
        result = draft_schema([path], "y", **options)
        return parse_schema(result.text), "\n".join([result.text, *result.notes]), path

    return draft


@pytest.mark.parametrize("wild", [[13500], [-1e9], [8888] * 15])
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
    new, _ = read_for_prediction(
        pd.DataFrame({"diagnosis": ["scurvy", "0", "ASTHMA", "?"]}), schema
    )
    assert fixed_scaler(schema).apply(new).tolist() == [[-1, 1], [-1, 1], [-1, -1], [0, 0]]
    assert list(drafted(columns)[0].features) == list(columns)  # forty rows are forty people


def test_the_draft_lists_both_sides_of_the_label_but_no_rare_value(drafted):
    y = np.resize([0, 1, 2, 3, 9], ROWS)
    y[10] = 77
    schema, said, _ = drafted({"x": NOISE, "y": y}, positive=["1", "2"])
    assert "Positive: 1, 2. Negative: 0, 3, 9." in said and schema.label.negative == (0, 3, 9)
    assert "are not listed" in said and "line 12, column y" in said


def test_unknown_outcomes_are_drafted_as_missing(drafted):
    y = np.resize(["0", "1", "2", "3", "9", "", "Unknown", "3"], ROWS)
    schema, said, path = drafted({"x": NOISE, "y": y}, positive=["1.0", 2], missing=["0", "9"])
    assert "Positive: 1, 2. Negative: 3. Unknown: 0, 9, unknown." in said and "500 of 1,000" in said
    assert load_dataset(path, schema).sites[0].labels.tolist() == [1, 1, 0, 0] * 125
    with pytest.raises(InputError, match="has no value '4'"):
        drafted({"x": NOISE, "y": y}, positive=["4"])


def test_stray_text_and_codes_among_numbers_are_gaps(drafted):
    stray, words, coded = NOISE.astype(object), NOISE.astype(object), NOISE.copy()
    stray[3], words[:30], coded[:30] = "11A", "refused", 999
    schema, said, path = drafted({"stray": stray, "words": words, "coded": coded})
    assert "11a" not in said.lower() and "line 5, column stray" in said
    dataset = load_dataset(path, schema)
    assert np.isnan(dataset.sites[0].values).sum(axis=0).tolist() == [1, 30, 30]
    assert "line 5, column stray" in dataset.warnings[0]


def test_a_draft_is_written_even_if_training_would_refuse_the_file(saved):
    for content, note in (
        ("x,y\n" + '"1,234",0\n"2,345",1\n"3,456",0\n' * 9, "Mend this before training"),
        ("x,X,y\n" + "1,2,0\n2,1,1\n" * 9, "two columns have this name"),
        ('"a\nb",y\n' + "1,0\n1,1\n" * 9, "No column can be a feature"),
    ):
        draft = draft_schema([saved(content)])
        assert tomllib.loads(draft.text)["label"]["name"] == "y" and note in " ".join(draft.notes)


def test_many_codes_make_a_category_on_one_line(drafted):
    rng = np.random.default_rng(2)
    country = np.minimum(rng.geometric(0.08, ROWS), 41)
    columns = {
        "country": [f"land {n}" for n in country],
        "gp": [f"dr {n}" for n in rng.integers(70, size=ROWS)],
    }
    schema, _, path = drafted(columns)
    assert len(schema.features["country"].codes) == (np.bincount(country) >= 5).sum() > 25
    assert len(schema.features["gp"].codes) == 50 and str(schema).count("\n") < 12
    assert "gp=(other)" in load_dataset(path, schema).feature_names


SHUFFLED = np.random.default_rng(3).permutation(ROWS)


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("row.names", SHUFFLED * 7, "only numbers the rows"),
        ("Fall", np.arange(ROWS) + 101, "only numbers the rows"),
        ("form", SHUFFLED, "only numbers the rows"),
        ("sample", 4_000_000 + SHUFFLED * 613, "only numbers the rows"),
        ("chart", [f"K{n:05}" for n in SHUFFLED], "identifier"),
        ("seen", pd.Timestamp("2020") + pd.to_timedelta(SHUFFLED % 30, "D"), "dates"),
        ("born", [f"{n % 28 + 1}.{n % 12 + 1}.19{n % 90 + 10}" for n in SHUFFLED], "dates"),
        ("weight", [f"{n:.0f} kg" for n in NOISE], "units"),
        ("remark", [f"seen {n} times" for n in SHUFFLED], "free text"),
        ("arm", ["a"] * ROWS, "one value only"),
        ("spare", [None] * ROWS, "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_column_is_left_out_for_its_true_reason(name, cells, reason, saved):
    rows = pd.DataFrame({name: cells, "x": NOISE, "cost": SHUFFLED**2, "y": NOISE % 2})
    draft = draft_schema([saved(rows.to_csv(index=False))], exclude=["X"])
    assert list(draft.schema.features) == ["cost"]
    (sentence,) = draft.left_out
    assert (
        reason in sentence
        and sentence.endswith(f": {name}.")
        and f"# {sentence[:60]}" in draft.text
    )


def test_columns_that_give_the_outcome_away_are_left_out_unless_asked_for(drafted):
    rng = np.random.default_rng(4)
    risk, chance = rng.normal(size=ROWS), rng.random(ROWS)
    died = 2.5 * risk - 2 + rng.logistic(size=ROWS) > 0
    later = {
        "status": np.where(died, 2, rng.choice([1, 3, 4, 5, 6, 7], ROWS)),
        "days": np.where(died, 170 * chance, 180 + 20 * chance).round(),
        "died_on_ward": died & (chance < 0.2),
        "autopsy_weight": np.where(died & (chance < 0.3), NOISE, np.nan),
        "home": np.where(died, None, rng.choice(["own", "care"], ROWS)),
    }
    columns = later | {"risk": risk, "frail": risk > 1, "y": died}
    schema, said, _ = drafted(columns)
    assert list(schema.features) == ["risk", "frail"] and all(name in said for name in later)
    schema, said, _ = drafted(columns, features=["Risk", "days"])
    assert list(schema.features) == ["risk", "days"] and "Kept as asked" in said
    with pytest.raises(InputError, match="Did you mean risk"):
        drafted(columns, features=["risky"])


@pytest.mark.parametrize(
    ("name", "codes", "groups"),
    [
        ("Sex", [1, 2], ["1", "2"]),
        ("gender", [1, 2, 9], ["1", "2", "9"]),
        ("male", [0, 1], ["female", "male"]),
        ("is_female", ["no", "yes"], ["male", "female"]),
    ],
)
def test_sex_and_age_are_recognised(name, codes, groups, drafted):
    cells = np.random.default_rng(5).choice(codes, ROWS)
    schema, _, path = drafted({name: cells, "Age (years)": NOISE})
    subgroups = held_out(load_dataset(path, schema), Settings(), False).subgroups
    found = {group: rows.sum() for (kind, group), rows in subgroups.items() if kind == "sex"}
    assert list(found) == groups and sum(found.values()) == 200 and schema.age == "Age (years)"


def test_data_of_one_class_are_refused_with_their_coding(cleveland):
    recoded = cleveland.assign(num=1 + (cleveland.num > 0))
    with pytest.raises(InputError, match=r"Every row is positive.*holds 1, 2\..*0 as negative"):
        load_dataset({"a": recoded, "b": recoded})
    (warning,) = load_dataset({"a": recoded, "b": cleveland}).warnings
    assert warning.startswith("a: every row has the same label")


def test_phrases_that_repeat_are_free_text_but_many_codes_are_a_category(drafted):
    beds = np.arange(ROWS) // 6
    columns = {"notes": [f"seen in bed {n}" for n in beds], "code": [f"I{n}x" for n in beds]}
    schema, text, _ = drafted(columns | {"x": NOISE})
    assert list(schema.features) == ["code", "x"] and "seen in bed" not in text


def test_the_draft_counts_the_patients_who_were_at_several_sites(drafted):
    people, sites = np.arange(ROWS) // 2, np.arange(ROWS) // 100
    sites[:14:2] = 9
    _, text, _ = drafted({"patient_id": people, "site": sites, "x": NOISE}, site_column="site")
    assert "7 of the 500 values of patient_id occur at several sites" in text
