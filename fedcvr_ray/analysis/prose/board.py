"""The answers that open the report, in words for a steering board."""

from typing import NamedTuple

from fedcvr_ray.analysis.evidence.standings import Standing
from fedcvr_ray.analysis.evidence.study import Evidence


class Answer(NamedTuple):
    question: str
    verdict: str
    grounds: str = ""


def plain_answers(_evidence: Evidence, _settings: list[Standing]) -> list[Answer]:
    return []
