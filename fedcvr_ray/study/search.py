"""Chooses a replicate's settings from how its candidates did on validation rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedcvr_ray.measures import LOWER_IS_BETTER
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.settings import Settings
from fedcvr_ray.study.cells import Replicate


class Choice(NamedTuple):
    settings: Settings
    searched: list[str]
    on_edge: list[str]
    candidates: list[dict[str, Any]]


def needs_validation(replicate: Replicate) -> bool:
    return bool(replicate.searched) or replicate.candidates[0].threshold == "tuned"


def choose(replicate: Replicate, records: Sequence[RunRecord]) -> Choice:
    """The best candidate. Of equals, and if none has a score, the one nearest the grid's middle."""
    metric = replicate.candidates[0].search_metric
    scores = [_score(record, metric) for record in records]
    sign, middle = -1 if metric in LOWER_IS_BETTER else 1, (len(scores) - 1) / 2

    def merit(position: int) -> tuple[float, float]:
        score = scores[position]
        return -math.inf if score is None else sign * score, -abs(position - middle)

    best = max(range(len(scores)), key=merit)
    points = [settings.flat() for settings in replicate.candidates]
    on_edge = [
        name
        for name in replicate.searched
        if _is_extreme(points[best][name], [point[name] for point in points])
    ]
    rows = [
        {"candidate": record.run_id}
        | {name: points[position][name] for name in replicate.searched}
        | {"score": scores[position], "chosen": position == best}
        for position, record in enumerate(records)
    ]
    settings, searched = replicate.candidates[best], list(replicate.searched)
    if settings.threshold == "tuned":
        settings = replace(settings, threshold=records[best].summary["threshold"] or 0.5)
        searched.append("threshold")
    return Choice(settings, searched, on_edge, rows)


def _score(record: RunRecord, metric: str) -> float | None:
    score = record.summary[metric]
    return None if score is None or math.isnan(score) else float(score)


def _is_extreme(value: Any, grid: Sequence[Any]) -> bool:
    numbers = [each for each in grid if isinstance(each, (int, float))]
    return value in numbers and value in (min(numbers), max(numbers))
