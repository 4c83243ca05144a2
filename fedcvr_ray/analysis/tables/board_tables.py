"""The tables behind a steering board's answers: gains, sizes, decisions and held-out sites."""

import numpy as np

from fedcvr_ray.analysis.evidence.cells import grouped
from fedcvr_ray.analysis.evidence.featured import outcome
from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.tables.columns import WHO, about, count, interval, number, words
from fedcvr_ray.analysis.tables.table_files import Column, ReportTable
from fedcvr_ray.analysis.wording import (
    METRIC_NAMES,
    MISSING,
    capital,
    decimals_for,
    fixed,
    level,
    percent,
    plain,
    score,
    sizes,
)
from fedcvr_ray.results.disclosure import ROUNDED_TO

_OVER_PATIENTS = (
    "A gain is the loss of the site's own regularised linear model less that of the shared model. "
    "Each patient's difference is averaged over the splits that tested them, and intervals are "
    "over patients. “Shifted” is the gain once each site has moved the shared intercept to fit its "
    "own training rows. A site too small to have both training and test rows is left out."
)


def _gain_table(
    findings: Findings, name: str, title: str, rows: list[Row], *first: Column
) -> ReportTable:
    def text(row: Row, key: str, sign: str = "") -> str:
        return fixed(row[key], decimals_for(row["loss_alone"] or 0.1), sign)

    def four(header: str, key: str, sign: str = "") -> Column:
        return Column(header, lambda row: text(row, key, sign))

    def ends(prefix: str) -> Column:
        return Column(
            "95% interval",
            lambda row: (
                MISSING
                if row[f"{prefix}low"] is None
                else f"{text(row, f'{prefix}low')} to {text(row, f'{prefix}high')}"
            ),
        )

    loss = capital(" or ".join(dict.fromkeys(row["loss"] for row in rows)))
    columns = [
        *first,
        count("Patients", "size"),
        four(f"{loss} alone", "loss_alone"),
        four("Gain", "gain", "+"),
        ends(""),
        Column("Verdict", outcome, numeric=False),
        four("Shifted", "adjusted_gain", "+"),
        ends("adjusted_"),
    ]
    note = _OVER_PATIENTS
    if any(row["_cell"].typical.get("site_count") for row in rows):
        note += " A smaller federation's row covers the sites that any of its replicates drew."
    if not findings.evidence.info.public_data:
        note += f" Patients are rounded to {ROUNDED_TO}, and rows that rest on few are left out."
    rows = [{key: row[key] for key in row if key != "withheld"} for row in rows]
    return ReportTable(name, title, note, rows, columns)


def gains(findings: Findings) -> ReportTable:
    """The featured configuration comes first. Smaller federations have only their total."""
    evidence, rows = findings.evidence, []
    for joining in sorted(
        findings.joinings.values(),
        key=lambda each: (each is not findings.joining, each.cell.is_drawn),
    ):
        bands = (
            joining.bands
            if len(joining.bands) > 1
            and (joining.cell in evidence.full_size or joining.cell.is_baseline)
            else []
        )
        rows += [about(evidence, joining.cell) | row for row in (*bands, joining.total)]

    def band(row: Row) -> str:
        return "all" if row["scope"] == "all" else sizes(row["band_from"], row["band_to"])

    first = [*WHO, Column("Site size", band, numeric=False), count("Sites", "sites")]
    return _gain_table(findings, "gains", "The gain from joining, by size", rows, *first)


def site_gains(findings: Findings) -> ReportTable:
    joining, evidence = findings.joining, findings.evidence
    rows = [about(evidence, joining.cell) | row for row in joining.sites] if joining else []
    rows.sort(key=lambda row: -row["size"])
    return _gain_table(
        findings, "site_gains", "Each site's gain", rows, *WHO, words("Site", "site")
    )


def how_many(findings: Findings) -> ReportTable:
    evidence = findings.evidence
    rows = [
        about(evidence, cell)
        | {"line": ladder.label, "size": level(ladder.axis, cell.value(ladder.axis))}
        | {"training_rows": cell.estimate("training_rows").mean, "mean": evidence.mean(cell)}
        | {"loss": loss.mean, "low": loss.low, "high": loss.high}
        | {"enough": cell in ladder.sufficient if ladder.can_tell else None}
        for ladder in findings.ladders
        for cell, loss in zip(ladder.cells, ladder.losses, strict=True)
    ]
    columns = [
        words("Configuration", "line"),
        words("Size", "size"),
        number("Training rows", "training_rows", lambda rows: plain(rows and round(rows))),
        number(capital(METRIC_NAMES[evidence.metric]), "mean"),
        number("Loss", "loss"),
        interval("low", "high"),
        number("Enough", "enough", {True: "yes", False: "not shown", None: MISSING}.__getitem__),
    ]
    note = (
        "The loss is the paired difference from the pooled model of all rows. Going down from the "
        f"largest, sizes are enough until the interval's upper end passes {plain(evidence.margin)}."
    )
    return ReportTable("how_many", "Smaller federations", note, rows, columns)


def net_benefit(evidence: Evidence) -> ReportTable:
    frame = evidence.tables.net_benefit
    if len(frame):
        frame = frame[["run_id", "threshold", "net_benefit", "treat_all"]]
    starts = {cell: about(evidence, cell) for cell in evidence.cells}
    rows = [
        starts[cell] | row for cell, row in evidence.details(frame, ["threshold"], evidence.cells)
    ]
    columns = [
        *WHO,
        number("Threshold", "threshold", percent),
        number("Net benefit", "net_benefit"),
        number("Treat all", "treat_all"),
    ]
    return ReportTable("net_benefit", "Decision curves", "Means over replicates.", rows, columns)


def travel(findings: Findings) -> ReportTable:
    rows = [
        about(findings.evidence, cell)
        | {"unit": each.unit, "metric": metric, "estimates": len(each.places), "of": each.total}
        | {"mean": summary.mean.value, "low": summary.mean.low, "high": summary.mean.high}
        | {"new_low": summary.new.low, "new_high": summary.new.high, "tau2": summary.tau2}
        for cell, own in findings.travels.items()
        for each in own
        for metric, summary in (("auc", each.auc), ("observed_expected", each.observed_expected))
    ]
    columns = [
        *WHO,
        words("For each", "unit"),
        Column("Estimates", lambda row: f"{row['estimates']:,} of {row['of']:,}"),
        Column(
            "Measure", lambda row: "AUC" if row["metric"] == "auc" else "Observed/expected", False
        ),
        Column("Mean", lambda row: score(row["mean"], row["metric"])),
        interval("low", "high"),
        Column("95% prediction interval", interval("new_low", "new_high").text),
        number("τ²", "tau2"),
    ]
    note = (
        "Random effects (Paule and Mandel) on the logit of the AUC, with DeLong's errors, and on "
        "the log of observed/expected; τ² is on those scales. The errors take a patient's rows "
        "together. An estimate needs five patients of each class, and a size at which ten are "
        "expected."
    )
    return ReportTable("travel", "Summary of the held-out sites", note, rows, columns)


def site_spread(evidence: Evidence, by_site: ReportTable) -> ReportTable:
    """The quantiles of a table that has too many sites to read."""
    names = {"auc": "AUC", "observed_expected": "Observed/expected", "calibration_slope": "Slope"}
    own_kinds = (
        evidence.measured(["c_index", "r2", "accuracy"]) if evidence.kinds != ["binary"] else []
    )
    names = {name: capital(METRIC_NAMES[name]) for name in own_kinds} | names
    rows = []
    for cell, own in grouped(by_site.rows, lambda row: row["_cell"]).items():
        row = about(evidence, cell) | {"sites": len(own)}
        for name in names:
            known = [each[name] for each in own if each.get(name) is not None]
            quantiles = np.quantile(known, [0.1, 0.5, 0.9]).tolist() if known else [None] * 3
            row |= dict(
                zip((f"{name}_p10", f"{name}_median", f"{name}_p90"), quantiles, strict=True)
            )
        rows.append(row)

    def spread(name: str) -> Column:
        def text(row: Row) -> str:
            low, middle, high = (score(row[f"{name}_{q}"], name) for q in ("p10", "median", "p90"))
            return middle if middle == MISSING else f"{middle} ({low} to {high})"

        return Column(names[name], text)

    note = (
        "The median over sites, with the 10th and 90th percentiles. Much of the spread is the "
        "noise of small sites. The files below list the sites."
    )
    if not evidence.info.public_data:
        total = evidence.tables.sites.site.nunique()
        note += f" Of the {total:,} sites, those with a small count in any replicate are left out."
    columns = [*WHO, count("Sites", "sites"), *map(spread, names)]
    return ReportTable(f"{by_site.name}_spread", by_site.title, note, rows, columns)
