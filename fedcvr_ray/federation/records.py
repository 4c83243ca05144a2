"""Turns how a run ended into its record."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcvr_ray.algorithm.messages import Failure
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.algorithm.server import Diverged
from fedcvr_ray.arrays import Floats, Table, stacked
from fedcvr_ray.results.record import RunRecord
from fedcvr_ray.settings import NOISE_SETTINGS
from fedcvr_ray.strategies.traits import Use

if TYPE_CHECKING:
    from fedcvr_ray.baselines.run import BaselineResult
    from fedcvr_ray.evaluation.evaluator import Evaluation


@dataclass
class History:
    """What a run's rounds have yielded so far. Each table covers some of them."""

    diagnostics: list[Table] = field(default_factory=list)
    scores: list[Table] = field(default_factory=list)
    seconds: float = 0.0


def failed_record(run: Run, failure: Failure) -> RunRecord:
    return RunRecord(run.run_id, _summary(run) | {"status": "failed", "error": failure.message})


def federated_record(
    run: Run,
    history: History,
    outcome: "Evaluation | Diverged | Failure",
    weights: Floats,
    partition: Table,
) -> RunRecord:
    if isinstance(outcome, Failure):
        return failed_record(run, outcome)
    rounds = stacked(history.diagnostics)
    done = len(rounds.get("train_loss", ()))
    totals = {
        "local_steps_total": int(np.sum(rounds.pop("local_steps", 0))),
        "bytes_sent": int(np.sum(rounds.get("bytes_sent", 0))),
        "rounds_withheld": int(np.sum(rounds.pop("withheld", 0))),
        "train_seconds": history.seconds,
    }
    tables = {}
    if done > 0 and not run.validating:
        counts = {name: rounds[name].astype(np.int64) for name in ("participants", "bytes_sent")}
        spent = {"epsilon": run.guarantee.epsilon_by_round[:done]}
        scores = stacked(history.scores)
        tables["rounds"] = {"round": np.arange(1, done + 1)} | rounds | counts | scores | spent
    if partition:
        tables["partition"] = partition
    return _record(run, outcome, totals, tables, weights)


def baseline_record(run: Run, result: "BaselineResult | Failure", seconds: float) -> RunRecord:
    if isinstance(result, Failure):
        return failed_record(run, result)
    totals = {"local_steps_total": result.local_steps_total, "train_seconds": seconds}
    tables = {"rounds": result.rounds} if result.rounds else {}
    if tables and run.mechanism.by_patient:
        tables["rounds"]["epsilon"] = run.guarantee.epsilon_by_round[: len(result.rounds["round"])]
    diverged = result.diverged_round
    outcome = result.evaluation if diverged is None else Diverged(diverged)
    return _record(run, outcome, totals, tables, result.weights)


def _record(
    run: Run,
    outcome: "Evaluation | Diverged",
    totals: dict[str, Any],
    tables: dict[str, Table],
    weights: Floats | None,
) -> RunRecord:
    if not isinstance(outcome, Diverged) and math.isnan(outcome.summary[run.task.search_metric]):
        outcome = Diverged(run.settings.rounds)  # Finite weights whose risks overflow.
    summary = _summary(run) | totals
    if isinstance(outcome, Diverged):
        summary |= {"status": "diverged", "diverged_round": outcome.round_number}
        return RunRecord(run.run_id, summary, tables)
    summary |= outcome.summary
    if "sites" in outcome.tables:
        summary["test_rows"] = int(outcome.tables["sites"]["rows"].sum())
    if weights is not None:
        summary["weights_sha256"] = hashlib.sha256(weights.tobytes()).hexdigest()
    return RunRecord(
        run.run_id, summary, tables | outcome.tables, None if run.validating else weights
    )


def _summary(run: Run) -> dict[str, Any]:
    """The run's row as far as it is known before any work."""
    settings = run.settings
    values = settings.flat()
    target = next(name for name in NOISE_SETTINGS if values[name] is not None)
    return {
        "run_id": run.run_id,
        **values,
        "threshold": None if settings.threshold == "tuned" else settings.threshold,
        **dict.fromkeys(run.unused),
        "clip": None if settings.clip == "adaptive" else settings.clip,
        "own_settings": ",".join(settings.own()),
        "personal_models": Use.PERSONAL in run.traits.uses,
        "adaptive_clip": settings.clip == "adaptive",
        "status": "ok",
        "error": None,
        "diverged_round": None,
        **run.guarantee.columns(),
        "privacy_target": target,
        **run.task.columns,
        "training_rows": run.layout.training_rows,
        "training_patients": run.layout.training_patients,
        "unlabelled_rows": run.unlabelled[0],
        "unlabelled_patients": run.unlabelled[1],
        "test_rows": None,
        "local_steps_total": None,
        "bytes_sent": None,
        "rounds_withheld": None,
        "weights_sha256": None,
        "train_seconds": None,
    }
