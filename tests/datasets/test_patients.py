from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedcvr_ray.datasets.loading import load_dataset, read_for_prediction
from fedcvr_ray.datasets.reading.drafting import draft_schema
from fedcvr_ray.datasets.reading.schema_file import parse_schema
from fedcvr_ray.errors import InputError

TASK = '[label]\nname = "y"\nabove = 0\n[features.x]\n'
BY_ROW, BY_PATIENT = parse_schema(TASK), parse_schema('patient = "Patient ID"\n' + TASK)
LONG = 2**60


def visits(ids, column="patient_id", **more):
    rows = np.arange(len(ids))
    return pd.DataFrame({column: ids, "x": rows % 7, "y": rows % 2, **more})


def patients(sites, schema=BY_PATIENT, site_column=None):
    return [site.patients.tolist() for site in load_dataset(sites, schema, site_column).sites]


def test_a_patients_number_is_their_rank_in_the_whole_data_set():
    rng = np.random.default_rng(0)
    rows = visits(rng.integers(1, 150, 300), site=rng.choice(list("abc"), 300))
    expected = (rows.patient_id.rank(method="dense") - 1).groupby(rows.site).agg(list).tolist()
    assert patients(rows, site_column="site") == patients(dict(list(rows.groupby("site"))))
    assert patients(rows, site_column="site") == expected
    assert patients(rows[::-1], site_column="site") == [site[::-1] for site in expected]
    site = load_dataset(rows, BY_PATIENT, "site").sites[0]
    assert site.patients.dtype == np.int64 and not site.ignored


def test_an_identifier_is_the_same_in_every_format(tmp_path):
    visits(["17.0", "007", "AB1", str(10**12)]).to_csv(tmp_path / "a.csv", index=False)
    visits([17, "7", " ab1", 1e12]).to_excel(tmp_path / "b.xlsx", index=False)
    visits([17.0, 7.0, 2.5, 1e12]).to_parquet(tmp_path / "c.parquet")
    sites = {path.name: path for path in sorted(tmp_path.iterdir())} | {"d": visits([17, 7])}
    assert patients(sites) == [[1, 0, 3, 4], [1, 0, 3, 4], [1, 0, 2, 4], [1, 0]]


def test_long_identifiers_keep_their_digits(tmp_path):
    rows = visits([LONG + 1, LONG, LONG + 2])
    rows.to_csv(tmp_path / "a.csv", index=False)
    rows.convert_dtypes().reindex(range(4)).to_parquet(tmp_path / "b.parquet")
    sites = {"a": tmp_path / "a.csv", "b": tmp_path / "b.parquet", "c": rows}
    assert patients(sites) == [[1, 0, 2]] * 3


def test_sites_may_number_their_own_patients():
    sites = {"a": visits([2, 1, 2]), "b": visits([1, 3])}
    assert patients(sites) == [[1, 0, 1], [0, 2]]
    assert patients(sites, replace(BY_PATIENT, patient_per_site=True)) == [[1, 0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (visits([1, None]), "row 2 .*, column patient_id: the patient is not given"),
        (visits(["a", "NA"]), "not given"),
        (visits([float(LONG), 1.0]), "row 1 .*lost digits"),
        (visits(["1", "1.23457E+15"]), "row 2 .*lost digits"),
        (visits([1, 2], "who"), "no column Patient ID"),
    ],
)
def test_training_needs_every_patient_and_prediction_none(rows, message):
    with pytest.raises(InputError, match=message):
        load_dataset(rows, BY_PATIENT)
    assert read_for_prediction(rows, BY_PATIENT)[0].tolist() == [[0], [1]]


REPEATS = np.arange(60) // 3
NAMES = "patient_id PatientID subject MRN id pid USUBJID RANDID patient_nbr ward_id idPaciente"


@pytest.mark.parametrize(
    ("name", "cells", "found"),
    [
        *((name, REPEATS, True) for name in NAMES.split()),
        *(
            (name, REPEATS, False)
            for name in ("ID14", "covid", "inpatient_num", "patient_age", "PT")
        ),
        ("Fall", [f"P{i:04}" for i in REPEATS], True),
        ("token", [f"{i + 1:x}a" * 16 for i in REPEATS], True),
        ("icd", [f"{'IJK'[i % 3]}{i:03}" for i in REPEATS], False),
        ("PID", REPEATS % 2, False),
        ("patient_id", np.arange(60), False),
        ("patient_id", [*range(58), None, None], False),
        ("hospital_id", [7] * 60, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_which_columns_are_repeating_identifiers(name, cells, found):
    dataset = load_dataset(visits(cells, name), BY_ROW)
    assert dataset.repeating_identifier == (name if found else None)


def test_what_explains_a_repeating_identifier():
    rows = visits(REPEATS, "ward_id", site=np.arange(60) % 3)

    def found(schema, site_column=None):
        return load_dataset(rows, schema, site_column).repeating_identifier

    assert found(parse_schema(TASK + "[features.ward_id]")) == "ward_id"
    assert found(replace(BY_ROW, not_patient=("Ward ID",))) is None
    assert found(replace(BY_ROW, patient="ward_id")) is None
    assert found(BY_ROW, "ward_id") is None
    assert found(BY_ROW, "site") is None  # no site has a value twice


def test_the_draft_finds_the_patient(saved):
    def draft(rows, **options):
        drafted = draft_schema([saved(rows.to_csv(index=False))], **options)
        return parse_schema(drafted.text), " ".join(drafted.notes)

    schema, notes = draft(visits(REPEATS, "MRN", id=REPEATS // 2, ward_id=REPEATS % 4))
    assert (schema.patient, list(schema.features)) == ("MRN", ["x"])
    assert "same MRN are one patient" in notes and "patient_per_site" not in notes
    schema, notes = draft(visits(REPEATS, site=np.arange(60) % 3), site_column="site")
    assert schema.patient and not schema.patient_per_site and "patient_per_site" in notes
    schema, notes = draft(visits(REPEATS, "ward_id"))
    assert schema.patient is None and 'not_patient = ["ward_id"]' in notes
    schema, notes = draft(visits([*REPEATS, None], "who"), patient="WHO")
    assert schema.patient == "who" and "line 62, column who" in notes
    with pytest.raises(InputError, match="Did you mean who"):
        draft(visits(REPEATS, "who"), patient="whom")
