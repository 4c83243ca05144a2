"""The sentences of the opening answer that describe the results and test nothing."""

import math
from collections.abc import Sequence

from fedcvr_ray.analysis.evidence.cells import CellResults, by_factors, distinct, grouped
from fedcvr_ray.analysis.evidence.inference import Row
from fedcvr_ray.analysis.evidence.standings import ranked
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.guarantees import WEAK_EPSILON, guarantee
from fedcvr_ray.analysis.wording import (
    METRIC_NAMES,
    budgets,
    capital,
    counted,
    levels,
    listed,
    plain,
    rough,
    score,
    scores,
    span,
    symbol,
)
from fedcvr_ray.measures import CALIBRATION
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.recipes import BUILT_IN
from fedcvr_ray.study.defaults import BY_MECHANISM

_APART = ("sites", "test", "rows")
FEW_CELLS = 5


def by_guarantee(evidence: Evidence) -> list[str]:
    """The leading metric, by strength of guarantee."""
    metric = METRIC_NAMES[evidence.metric]
    cells = [
        cell for cell in evidence.full_size or evidence.cells if evidence.mean(cell) is not None
    ]
    if not cells:
        shareable = "" if evidence.info.public_data else " that rests on enough people to share"
        return [f"No run gave a {metric}{shareable}."]
    if len(evidence.cells) == 1:
        result = cells[0].estimate(evidence.metric)
        spread = "from one run"
        if result.n > 1:
            interval = f"95% interval {score(result.low)} to {score(result.high)}"
            spread = f"{interval} over {counted(result.n, result.unit)}"
        scored = f"{cells[0].name} scores {score(result.mean)} on {metric}"
        return [f"{scored} ({spread}; {guarantee(cells[0])})."]
    if len(cells) <= FEW_CELLS:
        shared = distinct(map(guarantee, cells))
        parts = [
            f"{cell.label} {_means(evidence, [cell])}" + f" ({guarantee(cell)})" * (len(shared) > 1)
            for cell in cells
        ]
        return [f"{capital(metric)}{f' ({shared[0]})' * (len(shared) == 1)}: {'; '.join(parts)}."]

    def strength(cell: CellResults) -> str:
        epsilon = cell.worst("epsilon_patient") or math.inf
        return "none" if math.isinf(epsilon) else "weak" if epsilon > WEAK_EPSILON else "strong"

    mechanisms = distinct(cell.typical["mechanism"] for cell in cells)

    def scope(cell: CellResults) -> str:
        mechanism = cell.typical["mechanism"] if len(mechanisms) > 1 else None
        return levels({"mechanism": mechanism} | {name: cell.value(name) for name in _APART})

    sentences = []
    for kind, group in grouped(cells, scope).items():
        parts = []
        for name, some in sorted(grouped(group, strength).items()):
            means = _means(evidence, some)
            if name == "none":
                parts.append(f"{means} with no per-patient guarantee")
                continue
            epsilons = budgets([cell.worst("epsilon_patient") or 0 for cell in some])
            remark = ", which is too large to promise much" if name == "weak" else ""
            parts.append(f"{means} at patient ε = {epsilons}{remark}")
        where = f" ({kind})" if kind else ""
        sentences.append(f"{capital(metric)}{where} averages {'; '.join(parts)}.")
    return sentences[:4]


def within_sites_and_calibration(evidence: Evidence) -> list[str]:
    """Pooled AUC can be high for a model that knows only the site, or that halves every risk."""

    def ranges(metrics: Sequence[str]) -> str:
        cells = evidence.full_size or evidence.cells
        means = {name: distinct(cell.estimate(name).mean for cell in cells) for name in metrics}
        return "; ".join(
            f"{METRIC_NAMES[name]} {scores(found, name)}" for name, found in means.items() if found
        )

    within = ranges(["within_auc"] if evidence.metric != "within_auc" else [])
    calibration = ranges(CALIBRATION)
    sentences = [f"{capital(within)}, which gives no credit for knowing the site."] * bool(within)
    right = "predictions" if "number" in evidence.kinds else "risks"
    return sentences + [f"{capital(calibration)}. Right {right} give 1."] * bool(calibration)


def undefined(evidence: Evidence) -> list[str]:
    finished = [run for run in evidence.runs if run["status"] == "ok"]
    lacking = sum(run.get(evidence.metric) is None for run in finished)
    if not 0 < lacking < len(finished):
        return []
    cause = "undefined" if evidence.info.public_data else "undefined or withheld"
    return [
        f"{capital(METRIC_NAMES[evidence.metric])} is {cause} in {lacking:,} of "
        f"{counted(len(finished), 'finished run')}, which its means and tests leave out."
    ]


def withheld(evidence: Evidence) -> list[str]:
    """Of the leading metric, where no mean at all can be shown."""
    lacking = sum(bool(cell.ok) and evidence.mean(cell) is None for cell in evidence.cells)
    if evidence.info.public_data or not lacking:
        return []
    return [
        f"{capital(METRIC_NAMES[evidence.metric])} is withheld or undefined for {lacking:,} of "
        f"{counted(len(evidence.cells), 'configuration')}: no figure may rest on one to four "
        "people. If the rows are public, set benchmark_data = true."
    ]


def unlabelled(evidence: Evidence) -> list[str]:
    # A run of format 1 states neither column, and had a label in every row.
    stated = (run for run in evidence.runs if run.get("benchmark_data") is not None)
    counts = {run.get("unlabelled_rows", 0) for run in stated} - {0}
    if not counts:
        return []
    shown = listed(
        "withheld" if n is None else plain(n) for n in sorted(counts, key=lambda n: n or 0)
    )
    return [f"Rows with no label, which were neither trained nor tested on: {shown}."]


def references(evidence: Evidence) -> list[str]:
    scored = [cell for cell in evidence.baselines if evidence.mean(cell) is not None]
    if not evidence.federated or not scored:
        return []
    parts = [
        f"{name} {_means(evidence, cells)}"
        for name, cells in grouped(ranked(scored, evidence.metric), lambda cell: cell.name).items()
    ]
    return [f"For reference, with no federation and no guarantee: {'; '.join(parts[:6])}."]


def lost_runs(evidence: Evidence) -> list[str]:
    lost = grouped(
        (run for run in evidence.runs if run["status"] != "ok"), lambda run: run["status"]
    )
    if not lost:
        return []
    counts = listed(f"{plain(len(runs))} {status}" for status, runs in lost.items())
    return [
        f"Of {counted(len(evidence.runs), 'run')}, {counts}. A mean that lacks such runs is "
        "marked † and decides no comparison."
    ]


def tuning(evidence: Evidence) -> list[str]:
    runs = [run for cell in evidence.federated for run in cell.runs]
    tuned = [run for run in runs if run.get("searched")]
    rivals = len({cell.name for cell in evidence.federated}) > 1
    sentences = _fixed_rates(evidence) if rivals else []
    if not tuned:
        return sentences

    def names(some: list[Row], column: str) -> str:
        return listed(name.strip() for run in some for name in run[column].split(","))

    scope = "every run" if len(tuned) == len(runs) else f"{len(tuned):,} of {len(runs):,} runs"
    sentences.append(f"Validation rows chose {names(tuned, 'searched')} for {scope}.")
    if edge := [run for run in tuned if run.get("search_edge")]:
        affected = [
            cell.name for cell in evidence.federated if any(r.get("search_edge") for r in cell.runs)
        ]
        sentences.append(
            f"In {len(edge):,} of them the best {names(edge, 'search_edge')} lay on the edge of "
            f"the grid{_edges(edge)}, so a wider grid might do better ({listed(affected, 4)})."
        )
    return sentences


def _edges(runs: list[Row]) -> str:
    """The winning values, which tell which way to widen."""
    won = {(name, run.get(name)) for run in runs for name in run["search_edge"].split(",")}
    known = sorted((name, value) for name, value in won if value is not None)
    values = [f"{name} = {plain(value)}" for name, value in known]
    return f", at {listed(values, 4, 'or')}" if values else ""


def _fixed_rates(evidence: Evidence) -> list[str]:
    """Where the server rates came from, in the cells that searched no rate."""
    cells = evidence.federated

    def at_default(cell: CellResults) -> bool:
        default = StrategyChoice(cell.strategy, BUILT_IN[cell.strategy]).defaults["server_lr"]
        return cell.typical["server_lr"] in (None, default)

    fixed = [cell for cell in cells if "_lr" not in (cell.typical.get("searched") or "")]
    # A mechanism with defaults of its own has a rule for the rate, which was tuned.
    no_rule = [
        c for c in fixed if c.strategy in BUILT_IN and not BY_MECHANISM[c.typical["mechanism"]]
    ]
    # One rate that is not the default shows that somebody chose them.
    if no_rule and all(map(at_default, no_rule)):
        untuned = [evidence.method_name(cell) for cell in no_rule]
        some = " under the local mechanism" * any(
            BY_MECHANISM[cell.typical["mechanism"]] != {} for cell in fixed
        )
        return [
            f"The server rate was not tuned for {listed(untuned)}{some}, so a difference may "
            "reflect the defaults."
        ]
    which = "The" if len(fixed) == len(cells) else "Some"
    return [f"{which} server rates were chosen beforehand, by rule or in the study."] * bool(fixed)


def trends(evidence: Evidence) -> list[str]:
    """What a swept number does, from its least to its greatest value, all else being equal."""
    sentences = []
    scored = [
        cell for cell in evidence.federated if cell.complete and evidence.mean(cell) is not None
    ]
    for axis in [name for name in evidence.numeric_axes if name != "clients"][:2]:
        placed = [cell for cell in scored if cell.value(axis) is not None]
        changes: dict[str, list[float | None]] = {}
        for line in evidence.lines(placed, [axis]):
            first, last = (end(line, key=by_factors([axis])) for end in (min, max))
            if first is not last:
                step = f"from {plain(first.value(axis))} to {plain(last.value(axis))}"
                step += f" ({first.rows})" if "rows" in evidence.factors else ""
                changes.setdefault(step, []).append(
                    (evidence.mean(last) or 0) - (evidence.mean(first) or 0)
                )
        sentences += [
            f"Raising {symbol(axis)} {step} changes the mean by {scores(found, sign='+')}."
            for step, found in list(changes.items())[:2]
        ]
    return sentences


def denoising(evidence: Evidence) -> list[str]:
    # With beta1 = 0 the first moment is the raw update.
    smoothed = [
        c for c in evidence.federated if c.typical["measure_snr"] and c.typical["beta1"] != 0
    ]
    medians = [evidence.late_snr(cell) for cell in smoothed]
    ratios = [
        (each["moment_snr"] / each["update_snr"], each["tracking_snr"] / each["update_snr"])
        for each in medians
        if all(each.values())
    ]
    if not ratios:
        return []
    ideal, lagging = (
        span(rough(min(each)), rough(max(each))) for each in zip(*ratios, strict=True)
    )
    return [
        f"Late in training, the first moment's signal-to-noise ratio is {ideal} times the raw "
        f"update's, or {lagging} times when its lag counts as noise. These ratios lie outside "
        "the privacy guarantee."
    ]


def _means(evidence: Evidence, cells: list[CellResults]) -> str:
    return scores(map(evidence.mean, cells)) + "†" * any(not cell.complete for cell in cells)
