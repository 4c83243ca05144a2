"""What a paper about the model needs: the cohort, its gaps by site, and the equation."""

from collections.abc import Iterator

import numpy as np

from fedcvr_ray.analysis.evidence.cells import distinct, grouped
from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.tables.columns import WHO, about, count, number, words
from fedcvr_ray.analysis.tables.table_files import Column, ReportTable
from fedcvr_ray.analysis.wording import MISSING, percent, plain, rough
from fedcvr_ray.measures import EQUATION_NOTES
from fedcvr_ray.results.assembly import records
from fedcvr_ray.results.disclosure import ROUNDED_TO

_NAMES = {
    "patients": "Patients",
    "rows": "Rows with a label",
    "excluded": "Rows excluded for having no label",
}
_ROUNDED = (
    f" Counts are rounded to the nearest {ROUNDED_TO}. One of 1 to 4 people is withheld, as is one "
    "that leaves so few, and a code that so few have."
)


def _figures(value: float | None, digits: int = 4) -> str:
    return MISSING if value is None else f"{value:.{digits}g}".replace("-", "−")


def _data_column(findings: Findings) -> list[Column]:
    return [words("Data", "data")] * (len(distinct(row["data"] for row in findings.cohort)) > 1)


def _cohort_rows(figures: list[Row]) -> Iterator[Row]:
    """One data set's overall figures. A feature's first row also tells of its gaps."""
    overall = [row for row in figures if row["site"] is None]
    total = next(row["count"] for row in overall if row["kind"] == "rows")
    gaps = grouped((row for row in figures if row["kind"] == "gaps"), lambda row: row["variable"])
    features = set(gaps)
    for row in overall:
        name, kind = row["variable"], row["kind"]
        if kind == "gaps" and name not in gaps:
            continue
        shown = {key: row[key] for key in ("data", "kind", "variable", "level", "mean", "std")}
        shown["count"] = None if kind == "gaps" else row["count"]
        is_share = kind in ("outcome", "code") and row["count"] is not None and total
        shown["share"] = row["count"] / total if is_share else None
        shown |= dict.fromkeys(["gaps", "sites_with_gaps", "sites_without_values"])
        shown |= {"_first": name in gaps, "_outcome": bool(name) and name not in features}
        if name in gaps:
            everywhere, *sites = gaps.pop(name)
            if everywhere["count"] is not None:
                empty = sum(site["level"] == "all" for site in sites)
                shown |= {"sites_with_gaps": len(sites), "sites_without_values": empty}
                shown["gaps"] = everywhere["count"]
        yield shown


def cohort(findings: Findings) -> ReportTable:
    by_data = grouped(findings.cohort, lambda row: row["data"])
    rows = [row for figures in by_data.values() for row in _cohort_rows(figures)]

    def characteristic(row: Row) -> str:
        name = row["variable"] + f" = {row['level']}" * (row["kind"] == "code")
        return _NAMES.get(row["kind"]) or "Outcome: " * row["_outcome"] + name

    def value(row: Row) -> str:
        if row["mean"] is not None:
            return f"{_figures(row['mean'], 3)} ± {_figures(row['std'], 3)}"
        return plain(row["count"]) + f" ({percent(row['share'])})" * (row["share"] is not None)

    def on_first_row(header: str, key: str) -> Column:
        return Column(header, lambda row: plain(row[key]) if row["_first"] else "")

    columns = [
        *_data_column(findings),
        Column("Characteristic", characteristic, numeric=False),
        Column("Count (%), or mean ± SD", value),
        on_first_row("Gaps", "gaps"),
        on_first_row("Sites with gaps", "sites_with_gaps"),
        on_first_row("Sites with no value", "sites_without_values"),
    ]
    note = "All rows that have a label, before any split. A gap is filled in, and its row is kept."
    note += _ROUNDED * (not findings.evidence.info.public_data)
    return ReportTable("cohort", "The cohort", note, rows, columns)


def _site_gaps(rows: list[Row]) -> dict[str, dict[str, float | None]]:
    """For each site, the share of gaps in each feature that has any. None is withheld."""
    sizes = {row["site"]: row["count"] for row in rows if row["kind"] == "rows" and row["site"]}
    shares: dict[str, dict[str, float | None]] = {site: {} for site in sizes}
    for row in rows:
        if row["kind"] == "gaps" and row["site"] and sizes[row["site"]]:
            share = row["count"] and row["count"] / sizes[row["site"]]
            shares[row["site"]][row["variable"]] = share
    return shares


def cohort_by_site(findings: Findings) -> ReportTable:
    rows = []
    names = distinct(
        row["variable"] for row in findings.cohort if row["kind"] == "gaps" and row["site"]
    )
    for data, own in grouped(findings.cohort, lambda row: row["data"]).items():
        shares = _site_gaps(own)
        rows += [
            {"data": data, "site": row["site"], "patients": row["count"]}
            | {f"gaps in {name}": shares[row["site"]].get(name, 0) for name in names}
            for row in own
            if row["kind"] == "patients" and row["site"] and row["count"]
        ]
    columns = [
        *_data_column(findings),
        words("Site", "site"),
        count("Patients", "patients"),
        *(number(name, f"gaps in {name}", percent) for name in names),
    ]
    note = "Each site's patients, and its share of gaps in each feature that has any."
    note += _ROUNDED * (not findings.evidence.info.public_data)
    return ReportTable("cohort_by_site", "Patients and gaps at each site", note, rows, columns)


def site_sizes(findings: Findings) -> list[str]:
    """The distribution that stands in for a long list of sites."""
    rows = [row for row in findings.cohort if row["kind"] == "patients" and row["site"]]
    if len(rows) < 4 or len(distinct(row["data"] for row in rows)) > 1:
        return []
    counts = [row["count"] or 0 for row in rows]
    low, middle, high, most = (
        rough(q) if q >= 5 or findings.evidence.info.public_data else "under 5"
        for q in np.quantile(counts, [0.25, 0.5, 0.75, 1], method="nearest")
    )
    return [
        f"The median of the {len(rows):,} sites has {middle} patients, the middle half have {low} "
        f"to {high}, and the largest has {most}."
    ]


def equations(findings: Findings) -> tuple[ReportTable, ReportTable]:
    """That of the featured configuration and, on a benchmark, all of them.

    An equation is a model's weights. To publish more than the one would void its guarantee.
    """
    evidence = findings.evidence
    by_cell = grouped(records(evidence.tables.coefficients), lambda row: row["cell"])
    tables = {
        cell: [
            about(evidence, cell) | {k: v for k, v in row.items() if k != "withheld"}
            for row in by_cell[cell.asked["cell"]]
        ]
        for cell in evidence.cells
        if cell.asked["cell"] in by_cell and (evidence.info.public_data or cell is findings.cell)
    }
    columns = [
        words("Term", "term"),
        words("Compared", "against"),
        number("Coefficient", "coefficient", lambda value: _figures(value, 6)),
        number("Odds ratio", "odds_ratio", _figures),
        Column(
            "95% interval",
            lambda row: (
                MISSING
                if row["low"] is None
                else f"{_figures(row['low'])} to {_figures(row['high'])}"
            ),
        ),
        number("A gap counts as", "gap_value", _figures),
    ]
    cell = findings.cell if findings.cell in tables else next(iter(tables), None)
    rows, note, title = [], "", "Odds ratios and the equation"
    notes = " ".join(distinct(EQUATION_NOTES[each.kind] for each in tables))
    if cell is not None:
        rows = tables[cell]
        note = f"For {evidence.short_label(cell)}, run {rows[0]['run_id']}. "
        note += EQUATION_NOTES[cell.kind]
        title = "The equation" if cell.kind == "number" else title
    every = [row for own in tables.values() for row in own] if len(tables) > 1 else []
    return (
        ReportTable("equation", title, note, rows, columns),
        ReportTable("equations", "Every configuration's equation", notes, every, [*WHO, *columns]),
    )
