"""The tables that compare configurations."""

from fedcvr_ray.analysis.evidence.cells import CellResults, distinct
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.standings import Standing
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.statistics import summary_row
from fedcvr_ray.analysis.tables.columns import (
    EPSILONS,
    SOME_RUNS,
    WHO,
    interval,
    marked_name,
    mean_and_deviation,
    metric_header,
    number,
    words,
)
from fedcvr_ray.analysis.tables.table_files import Column, ReportTable
from fedcvr_ray.analysis.wording import (
    METRIC_NAMES,
    budget,
    counted,
    fixed,
    levels,
    plain,
    probability,
    rough,
    score,
)
from fedcvr_ray.measures import CALIBRATION, KIND_METRICS
from fedcvr_ray.settings import DECLARED, NOISE_SETTINGS

_SPREAD = f"Mean ± standard deviation over replicates. {SOME_RUNS}"
_NOT_A_CHANGE = (*NOISE_SETTINGS, "delta", "seed", "split_seed", "holdout")


def best(evidence: Evidence, settings: list[Standing]) -> ReportTable:
    rows = []
    for standing in settings:
        if standing.tests:
            first, second = standing.ranked[:2]
            rows.append(
                {
                    "setting": standing.setting,
                    "first": marked_name(first),
                    "first_mean": evidence.mean(first),
                    "first_epsilon_patient": first.worst("epsilon_patient"),
                    "second": marked_name(second),
                    "second_mean": evidence.mean(second),
                    "second_epsilon_patient": second.worst("epsilon_patient"),
                    "difference": standing.tests[0].difference.mean,
                    "p_bonferroni": standing.tests[0].corrected(standing.family),
                    "verdict": standing.verdict,
                    "equal_epsilon": standing.equal_epsilon,
                }
            )

    def epsilons(row: Row) -> str:
        both = (budget(row[f"{place}_epsilon_patient"]) for place in ("first", "second"))
        return " vs ".join(distinct(both))

    columns = [
        words("Setting", "setting"),
        words("Best mean", "first"),
        number(metric_header(evidence.metric), "first_mean"),
        words("Next", "second"),
        number(metric_header(evidence.metric), "second_mean"),
        number("Difference", "difference"),
        number("p (Bonferroni)", "p_bonferroni", probability),
        _VERDICT,
        Column("Patient ε", epsilons),
    ]
    note = (
        "The best mean is a winner only if it is beyond noise against every rival that finished. "
        f"The correction counts {counted(settings[0].family, 'pair')}: all that could have led."
    )
    return ReportTable("best", "The best mean in each setting", note, rows, columns)


def summaries(evidence: Evidence) -> list[Row]:
    return [{"_cell": cell} | summary_row(evidence, cell) for cell in evidence.cells]


def performance(evidence: Evidence, rows: list[Row]) -> ReportTable:
    # Runs from before `within_auc` have only the unweighted mean of the sites' AUCs.
    within = "within_auc" if "within_auc" in evidence.tables.runs else "site_auc"
    at_threshold = ("f1", "precision", "recall", "accuracy")
    others = evidence.measured(
        [evidence.metric, *_of_other_kinds(evidence), "auc", within, *CALIBRATION, *at_threshold]
    )
    columns = [
        *WHO,
        Column("Runs", _finished),
        EPSILONS[1],
        mean_and_deviation(evidence.metric),
        interval(f"{evidence.metric}_low", f"{evidence.metric}_high"),
        *map(mean_and_deviation, others[1:]),
    ]
    note = f"{_SPREAD} The CSV holds every metric, each with its interval."
    return ReportTable("performance", "Global performance", note, rows, columns)


def ablation(evidence: Evidence, rows: list[Row]) -> ReportTable:
    """Named arms with what sets each apart. Without arms, only how the runs converged."""
    metrics = [*evidence.measured([evidence.metric, "f1"]), "rounds_to_95", "late_stability"]
    rows = [_only(row, metrics) for row in rows if not row["_cell"].is_baseline]
    for row in rows:
        row["changes"] = _changes(evidence, row["_cell"])
    columns = [
        *WHO,
        words("Differs from the first in", "changes"),
        *map(mean_and_deviation, metrics),
        EPSILONS[1],
    ]
    note = (
        f"{_SPREAD} Rounds to 95% is the first round at which the {METRIC_NAMES[evidence.metric]} "
        "has 95% of its final gain over chance; it needs a run that learns, and a metric whose "
        "chance level is known. Late-round deviation is that metric's standard deviation over "
        "the last fifth of the rounds."
    )
    if len(distinct(cell.arm for cell in evidence.federated)) > 1:
        return ReportTable("ablation", "Ablation", note, rows, columns)
    return ReportTable("convergence", "Speed and stability", note, rows, columns)


def sensitivity(evidence: Evidence, rows: list[Row]) -> ReportTable:
    """The configurations whose noise is swept, and their strategies without noise.

    Where the noise differs only between arms, all of them.
    """
    cells = [cell for cell in evidence.federated if cell.value("noise")]
    swept = {cell for line in evidence.lines(cells, ["noise"]) if len(line) > 1 for cell in line}
    strategies = {cell.strategy for cell in swept}
    quiet = {cell for cell in cells if cell.strategy in strategies and not cell.value("noise")[1]}
    shown = swept | quiet or set(cells)
    rows = [row for row in rows if row["_cell"] in shown]
    metrics = evidence.measured(
        [evidence.metric, *_of_other_kinds(evidence), "auc", "f1", "recall"]
    )
    rows = [_only(row, metrics) | {"sigma": row["_cell"].worst("sigma")} for row in rows]
    columns = [*WHO, number("σ", "sigma", rough), *EPSILONS, *map(mean_and_deviation, metrics)]
    note = f"{_SPREAD} σ and ε are the largest that any replicate had."
    return ReportTable("sensitivity", "Sensitivity to noise", note, rows, columns)


def significance(rows: list[Row]) -> ReportTable:
    def measure(row: Row) -> str:
        return METRIC_NAMES[row["metric"]] + (f" at {row['site']}" if row["site"] else "")

    columns = [
        words("A", "a"),
        words("B", "b"),
        words("Setting", "setting"),
        Column("Metric", measure, numeric=False),
        Column("Pairs", lambda row: counted(row["pairs"], row["unit"])),
        Column("A − B", lambda row: score(row["difference"], row["metric"], "+")),
        interval("low", "high"),
        number("d", "effect_size", lambda d: fixed(d, 2)),
        number("t", "t", lambda t: fixed(t, 2)),
        number("p", "p", probability),
        number("p (Bonferroni)", "p_bonferroni", probability),
        _VERDICT,
    ]
    note = (
        "Two-sided paired t-tests, with the Nadeau-Bengio correction where splits or folds share "
        f"rows, and Bonferroni's over {counted(len(rows), 'test')}. The intervals are not "
        "widened for the number of tests, so one may exclude zero while the verdict, which goes by "
        "the corrected p, is “within noise”. d is the mean difference over its standard deviation."
    )
    return ReportTable("significance", "Paired tests", note, rows, columns)


_VERDICT = Column(
    "Verdict",
    lambda row: row["verdict"] + ("" if row["equal_epsilon"] else ", unequal ε"),
    numeric=False,
)


def _of_other_kinds(evidence: Evidence) -> list[str]:
    return [name for kind in evidence.kinds if kind != "binary" for name in KIND_METRICS[kind]]


def _finished(row: Row) -> str:
    total = len(row["_cell"].runs)
    return plain(total) if row["ok"] == total else f"{row['ok']:,} of {total:,}"


def _only(row: Row, metrics: list[str]) -> Row:
    """A summary row without the other metrics."""
    return {
        key: value
        for key, value in row.items()
        if (measure := key.rpartition("_")[0]) in metrics or measure not in METRIC_NAMES
    }


def _changes(evidence: Evidence, cell: CellResults) -> str:
    first = evidence.federated[0]
    if cell.arm == first.arm:
        return ""
    searched = {
        n.strip() for c in (cell, first) for n in (c.typical.get("searched") or "").split(",")
    }
    changed = {
        name: value
        for name in DECLARED
        if name not in (*_NOT_A_CHANGE, *searched, *evidence.info.axes)
        and (value := cell.typical.get(name)) != first.typical.get(name)
        and len({run.get(name) for run in cell.ok}) == 1
    }
    if cell.strategy != first.strategy:  # These come with the strategy.
        changed = {k: v for k, v in changed.items() if k not in ("beta1", "beta2", "tau")}
    if cell.noise != first.noise and first.typical.get("clip") is None:
        changed.pop("clip", None)  # It comes with the noise.
    if cell.noise != first.noise and len({each.noise for each in evidence.arms[cell.arm]}) == 1:
        changed["noise"] = cell.noise
    return levels(changed | {"test": cell.test if cell.test != first.test else None})
