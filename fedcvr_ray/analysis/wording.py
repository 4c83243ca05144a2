"""How numbers, settings and metrics are written, so that text, tables and figures agree."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fedcvr_ray.measures import CALIBRATION
from fedcvr_ray.rounding import up_to_decimals, up_to_figures

MISSING = "–"
METRIC_NAMES = {
    "auc": "pooled AUC",
    "within_auc": "within-site AUC",
    "site_auc": "mean site AUC",
    "worst_site_auc": "worst site AUC",
    "auprc": "AUPRC",
    "f1": "F1",
    "precision": "precision",
    "recall": "recall",
    "accuracy": "accuracy",
    "site_accuracy": "mean site accuracy",
    "brier": "Brier score",
    "log_loss": "log loss",
    "c_index": "concordance",
    "mse": "mean squared error",
    "r2": "R²",
    "mean_residual": "mean residual",
    "observed_risk": "observed risk",
    "mean_risk": "mean predicted risk",
    "calibration_slope": "calibration slope",
    "observed_expected": "observed/expected",
    "rounds_to_95": "rounds to 95%",
    "late_stability": "late-round deviation",
}
_STRATEGY_NAMES = {
    name.lower(): name
    for name in (
        "FedAvg", "FedAvgM", "FedProx", "SCAFFOLD", "FedAdam", "FedYogi", "FedAdagrad", "FedCVR",
        "FedNova", "FedDyn", "qFedAvg", "MR-MTL", "Ditto",
    )
}  # fmt: skip
_DECIMALS = {"rounds_to_95": 1, "late_stability": 4} | dict.fromkeys(CALIBRATION, 2)
_SYMBOLS = {"sigma": "σ", "epsilon": "ε", "epsilon_patient": "patient ε", "alpha": "α"}
_DIRECTORIES = re.compile(
    r"""(?<![\w.])(?:[A-Za-z]:|~|\.\.?)?[\\/]+(?:[^\s\\/'":,]+(?: [^\s\\/'":,]+){0,3}[\\/]+)+"""
)


def fixed(value: float | None, digits: int = 3, sign: str = "") -> str:
    return MISSING if value is None else f"{value:{sign}z.{digits}f}".replace("-", "−")


def decimals_for(size: float) -> int:
    """Those that give four figures. A figure in the label's own unit may be of any size."""
    return max(0, 3 - math.floor(math.log10(abs(size) or 1)))


def score(value: float | None, metric: str = "auc", sign: str = "") -> str:
    """A metric's value, with as many decimals as suit it."""
    if value and metric in ("mse", "mean_residual"):
        return fixed(value, decimals_for(value), sign)
    return fixed(value, _DECIMALS.get(metric, 3), sign)


def score_and_spread(mean: float | None, deviation: float | None, metric: str = "auc") -> str:
    spread = "" if deviation is None else f" ± {score(deviation, metric)}"
    return score(mean, metric) + spread


def defined_in(defined: int, runs: int) -> str:
    """What follows a mean that lacks some of its runs."""
    return f" ({defined:,} of {runs:,})" if 0 < defined < runs else ""


def plain(value: Any) -> str:
    """A setting's value or a count."""
    if value is None:
        return MISSING
    if isinstance(value, bool | str):
        return str(value)
    return f"{value:,.0f}" if float(value).is_integer() else f"{value:.6g}"


def rough(value: float | None) -> str:
    """A measured quantity, to three figures or the nearest whole number."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{100 * share:z.3g}%".replace("-", "−")


def sizes(fewest: float, most: float) -> str:
    """A band of site sizes."""
    return f"{fewest:,.0f} to {most:,.0f}" if fewest > 1 else f"under {most + 1:,.0f}"


def rounded_up(epsilon: float) -> float:
    """To three figures or a whole number, and never down."""
    return up_to_decimals(epsilon, 0) if epsilon >= 100 else up_to_figures(epsilon, 3)


def budget(epsilon: float | None) -> str:
    if epsilon is None:
        return MISSING
    return "∞" if math.isinf(epsilon) else rough(rounded_up(epsilon))


def probability(p: float | None) -> str:
    return "< 0.0001" if p is not None and p < 1e-4 else fixed(p, 4)


def span(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def budgets(epsilons: list[float]) -> str:
    return span(budget(min(epsilons)), budget(max(epsilons)))


def scores(values: Iterable[float | None], metric: str = "auc", sign: str = "") -> str:
    known = [value for value in values if value is not None]
    return span(score(min(known), metric, sign), score(max(known), metric, sign))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(words: Iterable[str], most: int = 6, joiner: str = "and") -> str:
    """Such as "a, b and c", without repeats, and cut short after `most`."""
    unique = list(dict.fromkeys(words))
    if len(unique) > most:
        unique[most - 1 :] = [f"{len(unique) - most + 1} more"]
    *others, last = unique
    return f"{', '.join(others)} {joiner} {last}" if others else last


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def strategy_name(strategy: str) -> str:
    return _STRATEGY_NAMES.get(strategy, strategy)


def unit_name(privacy_unit: str) -> str:
    """A record is all of one patient's rows."""
    return "patient" if privacy_unit == "record" else privacy_unit


def symbol(name: str) -> str:
    return _SYMBOLS.get(name, name)


def level(name: str, value: Any) -> str:
    """One setting with its value, as a phrase. `noise` is a pair of setting and value."""
    if name == "noise":
        return "no noise" if value[1] == 0 else level(*value)
    if name == "clients":
        return counted(int(value), "client")
    if name == "site_count":
        return counted(int(value), "site")
    if name == "row_share":
        return f"{percent(value)} of patients"
    if name in ("arm", "strategy", "test", "rows", "attack"):
        return str(value)
    if name in ("attackers", "stragglers", "client_dropout"):
        return f"{percent(value) if value else 'no'} {name.replace('_', ' ')}"
    if name in ("mechanism", "partition"):
        return f"{value} {name}"
    return f"{symbol(name)} = {plain(value)}"


def levels(values: Mapping[str, Any]) -> str:
    unsaid: dict[str, Any] = {"row_share": 1}
    unsaid |= {"test": "all sites train"} if values.get("site_count") else {}
    reliable = {"stragglers": 0, "client_dropout": 0}
    if any(value is not None for name, value in values.items() if reliable.get(name) != value):
        unsaid |= reliable
    return ", ".join(
        level(name, value)
        for name, value in values.items()
        if value is not None and (name, value) not in unsaid.items()
    )


def without_paths(message: str) -> str:
    """An error message without the directories, which describe the user's machine."""
    return _DIRECTORIES.sub("", message)
