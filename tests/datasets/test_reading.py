import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcvr_ray.datasets.loading import load_dataset, read_for_prediction
from fedcvr_ray.datasets.reading.formats import read_sheet
from fedcvr_ray.datasets.schema import Feature, Label, Schema
from fedcvr_ray.errors import InputError


def text(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def binary(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def workbook(**sheets):
    with pd.ExcelWriter(buffer := io.BytesIO()) as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False)
    return buffer.getvalue()


COPIES = {
    "official.data": lambda f: text(f.astype(float), header=False, na_rep="?"),
    "no-header.data": lambda f: text(f, header=False),
    "spaces.data": lambda f: text(f, header=False, na_rep="?", sep=" ").replace(" ", "  "),
    "trailing.data": lambda f: text(f, header=False).replace("\n", ",\n"),
    "counted.data": lambda f: text(f, header=[f"X{i + 1}" for i in range(14)], na_rep="-9"),
    "target.csv": lambda f: text(f.rename(columns={"num": "target"}), na_rep="NA"),
    "semicolons.csv": lambda f: text(f, sep=";", decimal=","),
    "quoted-commas.csv": lambda f: text(f, decimal=","),
    "quoted.csv": lambda f: text(f, quoting=1),
    "tabs.tsv": lambda f: text(f, sep="\t"),
    "padded.csv": lambda f: text(f).replace(",", " , "),
    "bom.csv": lambda f: "\ufeff" + text(f),
    "bom.data": lambda f: "\ufeff" + text(f, header=False),
    "cr.csv": lambda f: "Title\r\r" + text(f, lineterminator="\r"),
    "crlf.csv": lambda f: text(f, lineterminator="\r\n"),
    "upper.csv": lambda f: text(f.rename(columns=str.upper)),
    "reordered.csv": lambda f: text(f[f.columns[::-1]]),
    "ragged.csv": lambda f: text(f).replace(",1\n", ',1,,""\n').replace("\n6", "\n,\n6"),
    "spaced-quotes.csv": lambda f: text(f.assign(note="a,b")).replace(',"', ',  "'),
    "spaces-quoted.data": lambda f: text(f.assign(note="a  b"), sep=" ", na_rep="?"),
    "extra.csv": lambda f: text(f.assign(note='seen; "twice",\nwell')),
    "index.csv": lambda f: text(f, index=True),
    "blank-rows.csv": lambda f: "\n" + text(f).replace("\n", "\n\n" + "," * 13 + "\n \n", 3),
    "title.csv": lambda f: "Heart study, 2024\nExported 1 May" + "," * 13 + "\n\n" + text(f),
    "words.csv": lambda f: text(f.assign(sex=f.sex.map({0: "Female", 1: "M"}), fbs=f.fbs > 0)),
    "typed.parquet": lambda f: binary(
        f.assign(fbs=f.fbs > 0, cp=f.cp.astype("category")).to_parquet
    ),
    "single-quotes.csv": lambda f: text(f, quoting=1, quotechar="'"),
    "full-stops.csv": lambda f: text(f, na_rep="."),
    "packed.csv.gz": lambda f: gzip.compress(text(f).encode()),
    "labelled.dta": lambda f: binary(
        f.assign(sex=pd.Categorical.from_codes(1 - f.sex, ["Male", "Female"])).to_stata
    ),
    "weka.arff": lambda f: (
        "% A comment\n@relation heart\n"
        + "".join(f"@attribute {name} {'{0, 1}' if name == 'sex' else 'real'}\n" for name in f)
        + "@data\n"
        + text(f, header=False, na_rep="?")
    ),
    "sheets.xlsx": lambda f: workbook(codes=pd.DataFrame({"name": list(f)}), rows=f, blank=f[:0]),
    "offset.xlsx": lambda f: binary(lambda to: f.to_excel(to, startrow=2, startcol=1)),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_saved_another_way_is_the_same_site(name, cleveland, saved, five):
    (site,) = load_dataset(saved(COPIES[name](cleveland), name)).sites
    for array in ("values", "features", "labels"):
        np.testing.assert_array_equal(getattr(site, array), getattr(five.sites[1], array))


@pytest.mark.parametrize("writer", ["sav", "xport"])
def test_spss_and_sas_files_are_read_whole_or_refused(writer, cleveland, tmp_path, five):
    path = tmp_path / f"a.{writer.replace('xport', 'xpt')}"
    # Value labels that cover only some values leave the column as numbers.
    labels = {"variable_value_labels": {"age": {77: "oldest"}}} if writer == "sav" else {}
    getattr(pyreadstat, f"write_{writer}")(cleveland, path, **labels)
    np.testing.assert_array_equal(load_dataset(tmp_path).sites[0].values, five.sites[1].values)
    path.write_bytes(path.read_bytes()[:5001])
    with pytest.raises(InputError, match="Save it again"):
        load_dataset(path)


def test_a_workbook_is_not_misread_in_silence(cleveland, saved):
    with pytest.raises(InputError, match=r"several sheets.*\(a, b\)"):
        load_dataset(saved(workbook(a=cleveland[:9], b=cleveland[9:18]), "a.xlsx"))
    with pytest.raises(InputError, match="cell E2 holds a formula"):
        load_dataset(saved(workbook(a=cleveland[:9].assign(chol="=200+33")), "a.xlsx"))


def test_a_damaged_gzip_file_is_refused(cleveland, saved):
    for content in (gzip.compress(text(cleveland).encode())[:500], text(cleveland)):
        with pytest.raises(InputError, match="damaged"):
            load_dataset(saved(content, "a.csv.gz"))


@pytest.mark.parametrize(
    "renamed", [{"sex": "Gender"}, {"chol": "totChol_filled"}, {"age": "patient age"}]
)
def test_a_known_column_under_another_name_is_named(renamed, cleveland):
    ((feature, column),) = renamed.items()
    (warning,) = load_dataset(cleveland.rename(columns=renamed)).warnings
    assert f"{feature} is absent, and the column {column!r} is ignored" in warning


def test_rows_without_a_label_are_set_aside_and_counted(saved):
    rows = ["50,1,120,200,", "NA,NA,NA,NA,NA", "51,1,120,200,-9"]
    dataset = load_dataset(saved(HEADER + ROW + "\n".join(rows) + "\n" + ILL))
    (site,) = dataset.sites
    assert site.values[:, 0].tolist() == [61, 58] and site.labels.tolist() == [0, 1]
    assert site.roster.size == 5 and "3 of 5" in dataset.warnings[0]
    with pytest.raises(InputError, match="No row has a label"):
        load_dataset(saved(HEADER + "\n".join(rows)))
    with pytest.raises(InputError, match="never a negative one"):
        load_dataset(saved(HEADER + ILL + "\n".join(rows)))


@pytest.mark.parametrize("renamed", [{"male": "sex"}, {"TenYearCHD": "CHD"}])
def test_framinghams_other_names(renamed, bundled_frame, five):
    (site,) = load_dataset(bundled_frame("framingham").rename(columns=renamed)).sites
    np.testing.assert_array_equal(site.values, five.sites[0].values)
    np.testing.assert_array_equal(site.labels, five.sites[0].labels)


def test_every_form_of_sites_gives_one_digest(bundled_frame, tmp_path):
    frames = {name: bundled_frame(name) for name in ("cleveland", "hungarian")}
    for name, frame in frames.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    merged = pd.concat(frame.assign(Hospital=name) for name, frame in frames.items())
    own = [
        load_dataset(frames),
        load_dataset(tmp_path),
        load_dataset(merged, site_column="hospital"),
    ]
    bundled = load_dataset(dict.fromkeys(frames, "bundled"))
    assert {dataset.digest for dataset in own} == {bundled.digest}
    assert bundled.public and not any(dataset.public for dataset in own)
    frames["cleveland"].loc[0, "age"] += 1
    assert load_dataset(frames).digest != bundled.digest


def test_units_are_converted_or_noticed(cleveland, five):
    molar = cleveland.assign(chol=cleveland.chol / 38.67)
    assert "chol values look like mmol/L" in load_dataset(molar).warnings[0]
    mine = {"path": molar, "units": {"chol": "mmol/l"}}
    dataset = load_dataset({"hungarian": "bundled", "mine": mine})
    np.testing.assert_allclose(dataset.sites[1].features, five.sites[1].features, atol=1e-6)
    assert not dataset.warnings and not dataset.public
    with pytest.raises(InputError, match="mmol/L"):
        read_for_prediction(molar, "cardio")


def test_prediction_needs_no_label(cleveland, saved, five):
    for header in (True, False):
        path = saved(text(cleveland.drop(columns="num"), header=header))
        np.testing.assert_array_equal(read_for_prediction(path, "cardio")[0], five.sites[1].values)


def test_prediction_refuses_a_misspelled_feature_but_not_an_absent_one(cleveland, bundled_frame):
    with pytest.raises(InputError, match=r"thalach is absent.*'thalach_max' is ignored"):
        read_for_prediction(cleveland.rename(columns={"thalach": "thalach_max"}), "cardio")
    assert len(read_for_prediction(bundled_frame("framingham"), "cardio")[0]) == 4238


def test_the_recoded_copy_is_refused_with_its_codes(cleveland):
    recoded = cleveland.assign(cp=cleveland.cp - 1, thal=cleveland.thal.map({3: 2, 6: 1, 7: 3}))
    with pytest.raises(InputError, match=r"(?s)cp: 23 of 303 rows \(values 0.*thal.*values 1.*2"):
        load_dataset(recoded)


HEADER, ROW = "age,sex,trestbps,chol,num\n", "61,1,137,244,0\n"
ILL = "58,0,141,230,1\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + HEADER + ROW + "\n,,,,\n61,1,137,high,0", "line 7, column chol: 'high'"),
        (HEADER + ROW + "611,1,137,244,0\n", "line 3, column age: '611' is not a number from 0"),
        (HEADER + ROW + "61,1,137,inf,0\n", "line 3, column chol"),
        (HEADER + ROW + "61,1,137,244,7\n", "line 3, column num: '7'"),
        (HEADER + ROW + "61,1,137,0\n", "line 3: expected 5 cells, found 4"),
        (HEADER + ROW + '61,1,137,"1,044",0\n', "line 3, column chol: '1,044' could be"),
        ("age;sex;trestbps;chol;num\n61,5;1;137;1.044;0\n", "line 2, column chol: '1.044' could"),
        ('age,sex,trestbps,chol,num,note\n6,1,137,244,0,"a\n6,1,137,244,0,b\n', "line 2: a quot"),
        (HEADER[:-1] + ',note\n6,1,137,244,0,"a\nb"\n6,1,137,244,0,c,\n6,1,9,244,0,d', "line 5, c"),
        (HEADER + ROW + "61,1,137,244,0,,7\n", "line 3: expected 5 cells, found 7"),
        ("age,sex,male,chol,num\n" + ROW, "sex and male both stand for sex"),
        ("age,height,weight,bmi,num\n" + ROW, "has 1 of the schema's 13 features"),
        ("age,sex,trestbps,chol,ill\n" + ROW, "no label column"),
        (ROW * 3, "no column names"),
        (HEADER, "no rows"),
        ("\n \n", "no rows"),
        ("", "is empty"),
        (bytes(range(256)), "binary"),
        ((HEADER + ROW).encode("utf-16"), "UTF-8"),
        ((HEADER + ROW * 5000).encode() + b"61,1,137,\xe9,0\n", "UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_files_name_the_place_and_the_cause(content, message, saved):
    with pytest.raises(InputError, match=r"site\.csv") as refusal:
        load_dataset(saved(content))
    assert message in str(refusal.value)


def test_a_word_matches_however_it_was_typed():
    ward = Feature("category", codes=("a", "st mary's café"), other=True)
    typed = ["ST  MARY\u2019S CAFÉ", "st\xa0mary's cafe\u0301", "st mary's cafe"]
    schema = Schema(Label("y", above=0), {"ward": ward})
    (site,) = load_dataset(pd.DataFrame({"ward": typed, "y": [0, 1, 1]}), schema).sites
    assert site.features.tolist() == [[1, 0], [1, 0], [0, 1]]


@pytest.mark.parametrize("spelling", ["SÜD", "Su\u0308d", "Süd."])
def test_a_site_spelled_in_two_ways_is_refused(spelling, cleveland):
    with pytest.raises(InputError, match="Spell each site one way"):
        load_dataset(cleveland[:3].assign(site=["Süd", "Sz", spelling]), site_column="site")


def test_an_error_quotes_one_cell_of_a_row(saved):
    with pytest.raises(InputError) as refusal:
        load_dataset(saved(HEADER + ROW + "611,31337,999,2444,0\n"))
    said = str(refusal.value).partition("site.csv")[2]
    assert [cell in said for cell in ("611", "31337", "999", "2444")] == [True, False, False, False]


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.xlsx", "a.xls", "a.dta", "a.sas7bdat", "a.arff", "a.rds"]
)
def test_a_file_that_is_not_what_its_name_says(name, saved):
    with pytest.raises(InputError, match="Save it"):
        load_dataset(saved(HEADER + ROW, name))


def test_an_oversized_file_is_refused(saved, monkeypatch):
    monkeypatch.setattr("fedcvr_ray.datasets.reading.delimited.MAX_TEXT_BYTES", 1000)
    with pytest.raises(InputError, match="the limit"):
        load_dataset(saved(HEADER + ROW * 100))
    with pytest.raises(InputError, match="unpacks to over"):
        load_dataset(saved(gzip.compress((HEADER + ROW * 100).encode()), "a.csv.gz"))


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ("cardio", "Did you mean cardio5"),
        ({"clevland": "bundled"}, "Did you mean cleveland"),
        ({"mine": {"file": "a.csv"}}, "sites.mine must be"),
        ({}, "0 sites"),
        (3, "sites must be"),
    ],
)
def test_bad_sites_are_refused(sites, message):
    with pytest.raises(InputError, match=message):
        load_dataset(sites)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(["", HEADER, HEADER + ROW + ILL]), st.text('01.,;" \n\r\t-e?é', max_size=30))
def test_any_text_is_read_whole_or_refused(tmp_path_factory, start, rest):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_bytes((start + rest).encode())
    try:
        (site,) = load_dataset(path).sites
    except InputError:
        return
    assert (
        site.roster.size
        == sum(bool(line.strip(', \t"')) for line in (start + rest).splitlines()) - 1
    )


def test_a_cell_merged_downwards_stands_for_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Ward survey"], [], ["ward", "age", "event"], ["a", 50, 1], [None, 60, 0]):
        book.active.append(row)
    book.active.append([None, 70, 0])
    book.active.merge_cells("A1:C2")
    book.active.merge_cells("A4:A5")
    book.save(tmp_path / "wards.xlsx")
    sheet = read_sheet(tmp_path / "wards.xlsx", {"age", "event"})
    assert sheet.names == ["ward", "age", "event"]
    assert sheet.columns[0].to_pylist() == ["a", "a", None]
