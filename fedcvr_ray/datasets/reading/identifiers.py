"""The columns that say whose a row is: its site, its patient, and any other identifier."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedcvr_ray.arrays import Doubles, Integers
from fedcvr_ray.datasets.reading.cells import GAP_WORDS, TRUTH_WORDS
from fedcvr_ray.datasets.reading.sheet import Sheet
from fedcvr_ray.datasets.schema import Value, name_key, spelled, word_key
from fedcvr_ray.errors import InputError

MAX_SITES = 1000

_PERSON = "patient|subject|person|participant|individual|respondent|member|client"
_NUMBER = "u?u?id|guid|identifier|no|nr|nbr|num|number|code|key|ref|hash|name|#"
# These two are matched against a name's key. The first is the surer sign of a person.
_PERSON_NAMES = (
    re.compile(
        rf"(unique|anon|anonymous|pseudo|study)?({_PERSON}|subj|pid|mrn|ssn|pseudonym)#?"
        rf"|(?!.*(in|out)patientn).*({_PERSON})(study)?({_NUMBER})"  # outpatient_num counts visits
        rf"|(id|identifier)({_PERSON})"
        rf"|(u?subj|sub|pat|pt|mrn|nhs|chi|medicalrecord)({_NUMBER})"
    ),
    re.compile(rf"u?u?id|id({_NUMBER})|identifier|[er]id|seqn|(record|study|case|rand)({_NUMBER})"),
)
# "id" as a word of its own: ward_id, visitID or id_paciente, but neither covid nor ID14.
_ID_NAME = re.compile(r"(?i:.*[ _.-]id|id[ _.-]+[^\W\d].*)|.*[a-z]I[dD]|[iI][dD][A-Z][a-z].*")
_ROW_NAME = re.compile(
    r"unnamed:\d+|indexlevel\d+|level0|row(names?|no|nr|num|number|id|index)?|index|idx|obs|x"
    r"|(s|sl|sr|serial|seq)?(no|nr|num|number|#)?"
)
_SERIAL = re.compile(r"([a-z]+[ _-]?)\d{3,}")
_HASH = re.compile(r"(?=.*[a-f])[0-9a-f-]{16,}")
_SAMPLED_CELLS = 200
_FEWEST_SERIALS = 10
_MANY_ROWS = 50
_REPEATED_SHARE = 0.1


def read_sites(sheet: Sheet, site_column: str, kind: str = "site") -> tuple[list[str], Integers]:
    """The sites' names in alphabetical order, and the position among them of each row's site."""
    position = sheet.find(site_column)
    column = sheet.columns[position].cast(pa.string())
    if column.null_count:
        row = int(column.is_null().to_numpy().argmax())
        raise sheet.cell_error(row, position, f"the cell is empty. Give every row its {kind}.")
    names = sorted(column.unique().to_pylist(), key=str.casefold)
    if len(names) > MAX_SITES:
        raise InputError(
            f"{sheet.place}: the column {site_column} names {len(names):,} {kind}s; the limit is "
            f"{MAX_SITES:,}. Check that it is the right column."
        )
    owners = pc.index_in(column, pa.array(names)).to_numpy().astype(np.int64)
    spellings: dict[str, str] = {}
    for i, name in enumerate(names):
        if (first := spellings.setdefault(word_key(name).casefold().rstrip("."), name)) != name:
            fault = (
                f"{name!r} is also spelled {first!r}, which differs only in letter case, spacing, "
                f"a full stop or its Unicode form. Spell each {kind} one way."
            )
            raise sheet.cell_error(int((owners == i).argmax()), position, fault)
    return names, owners


def identifiers(column: pa.ChunkedArray, missing: Collection[Value] = ()) -> pa.ChunkedArray:
    """The cells as text that is the same in every file format, and null at each gap.

    Letter case and a whole number's leading zeros do not count, since spreadsheets drop the zeros.
    Taking two people for one only makes the guarantee stricter; the reverse would break it.
    """
    if pa.types.is_floating(column.type):
        numbers = column.to_numpy()
        whole = (abs(numbers) < 2**53) & (numbers == np.rint(numbers))
        digits = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
        column = pc.if_else(whole, digits, column.cast(pa.string()))
    text = pc.utf8_lower(pc.utf8_normalize(column.cast(pa.string()), "NFKD"))
    padded = pc.match_substring_regex(text, r"^(0\d+|\d+[.,]0+)$")
    bare = pc.replace_substring_regex(pc.if_else(padded, text, None), r"^0*(\d+)([.,]0+)?$", r"\1")
    text = pc.coalesce(bare, text)
    gaps = [*GAP_WORDS, *(word_key(spelled(marker)) for marker in missing)]
    return pc.if_else(pc.is_in(text, pa.array(gaps)), None, text)


def read_patients(sheet: Sheet, name: str, missing: Collection[Value] = ()) -> pa.ChunkedArray:
    """Each row's identifier, from a column that must give every one in full."""
    if name_key(name) not in sheet.keys:
        raise InputError(
            f"{sheet.place} has no column {name}, which the schema names as `patient`. "
            "Add it, so that each person's rows can be kept together."
        )
    position = sheet.find(name)
    patients = identifiers(sheet.columns[position], missing)
    faults = {
        "the patient is not given. Give every row its patient's identifier.": patients.is_null(),
        "the identifier was saved as a rounded number, and has lost digits. Export the column "
        "again as text.": pc.match_substring_regex(patients, r"^\d(\.\d+)?e\+\d\d$"),
    }
    for fault, rows in faults.items():
        if (row := pc.index(rows, True).as_py()) >= 0:
            raise sheet.cell_error(row, position, fault)
    return patients


def ranks(parts: Sequence[pa.ChunkedArray]) -> Integers:
    """The rank of each identifier among the distinct ones of all parts. Gaps share the last.

    Shorter identifiers come first, so that whole numbers are in their natural order.
    """
    joined = pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.string())
    encoded = joined.combine_chunks().dictionary_encode(null_encoding="encode")
    distinct = pa.table({"length": pc.binary_length(encoded.dictionary), "id": encoded.dictionary})
    order = pc.sort_indices(distinct, [("length", "ascending"), ("id", "ascending")])
    return np.argsort(order.to_numpy()).astype(np.int64)[encoded.indices.to_numpy()]


def distinct_by_site(patients: Integers, sites: Integers) -> Integers:
    """New ranks, by site and then by patient, under which no two sites share a patient."""
    return np.unique(sites * (patients.max() + 1) + patients, return_inverse=True)[1]


def person_rank(name: str) -> int | None:
    """0 for a name such as patient_id, 1 for one such as id, and None if it names no person."""
    key = name_key(name)
    return next((i for i, names in enumerate(_PERSON_NAMES) if names.fullmatch(key)), None)


def looks_like_identifier(name: str, column: pa.ChunkedArray) -> bool:
    """Whether the name, or else the form of the cells, is that of an identifier."""
    if person_rank(name) is not None or _ID_NAME.fullmatch(name):
        # A column of yes and no is a finding, such as PID for pelvic inflammatory disease.
        return not (_only_yes_or_no(column[:_SAMPLED_CELLS]) and _only_yes_or_no(column))
    if not pa.types.is_string(column.type):
        return False
    sample = column.take(np.arange(0, len(column), 1 + len(column) // _SAMPLED_CELLS))
    cells = {cell.lower() for cell in sample.drop_null().to_pylist()} - set(GAP_WORDS)
    prefixes = {(serial := _SERIAL.fullmatch(cell)) and serial[1] for cell in cells}
    return len(cells) >= _FEWEST_SERIALS and (
        (len(prefixes) == 1 and None not in prefixes) or all(map(_HASH.fullmatch, cells))
    )


def numbers_the_rows(name: str, numbers: Doubles, sites: Integers) -> bool:
    """Whether whole numbers only tell the rows apart, as no measurement's would."""
    numbers, sites = numbers[~np.isnan(numbers)], sites[~np.isnan(numbers)]
    if not (np.isfinite(numbers) & (numbers == np.rint(numbers))).all() or not len(numbers):
        return False
    rows = pd.DataFrame({"site": sites, "number": numbers})
    if rows.duplicated().mean() > _REPEATED_SHARE:
        return False
    by_site = rows.groupby("site")["number"]
    steps = by_site.diff().dropna()
    if len(steps) < _FEWEST_SERIALS - 1:
        return False
    if _ROW_NAME.fullmatch(name_key(name)) or (steps.abs() == 1).mean() > 0.8:
        return True
    # Among this many measurements, some would be equal or out of order, or differ in length.
    dense = (by_site.max() - by_site.min()).sum() < 2 * len(steps)
    long = numbers.min() >= 10**5 and len(f"{numbers.min():.0f}") == len(f"{numbers.max():.0f}")
    return len(steps) >= _MANY_ROWS and bool(dense or long or (steps > 0).all())


def _only_yes_or_no(column: pa.ChunkedArray) -> bool:
    values = identifiers(pa.chunked_array([column.unique()])).drop_null()
    return set(values.to_pylist()) <= {*TRUTH_WORDS, "0", "1", "n", "y"}


def repeating_identifiers(
    sheet: Sheet, sites: Integers, explained: Collection[str], missing: Collection[Value] = ()
) -> Iterator[str]:
    """The columns that look like an identifier and repeat within a site, but for the `explained`.

    `sites` numbers each row's site.
    """
    known = {name_key(name) for name in explained}
    for name, column in zip(sheet.names, sheet.columns, strict=True):
        if name_key(name) not in known and looks_like_identifier(name, column):
            rows = pa.table({"site": sites, "id": identifiers(column, missing)}).drop_null()
            distinct = rows.group_by(["site", "id"], use_threads=False).aggregate([])
            # A column with one value at each site describes the site, as hospital_id does.
            if len(rows["site"].unique()) < len(distinct) < len(rows):
                yield name
