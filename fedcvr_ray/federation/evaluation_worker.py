"""The worker that holds the test rows. It scores weights, and makes the baselines' runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedcvr_ray.algorithm.messages import Failure, attempt
from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import Floats, Table
from fedcvr_ray.datasets.sites import Dataset, Site
from fedcvr_ray.evaluation.evaluator import Evaluation, Evaluator
from fedcvr_ray.federation.client_scores import conclude_by_client

if TYPE_CHECKING:
    from fedcvr_ray.baselines.run import BaselineResult


class EvaluationWorker:
    def open(self, runs: Sequence[Run], description: Dataset, *sites: Site) -> None:
        """Replaces the runs that it serves. Each site comes from the object store."""
        self.dataset = replace(description, sites=sites)
        self.runs = {run.run_id: run for run in runs}
        self.evaluators: dict[str, Evaluator] = {}

    def score(self, histories: Mapping[str, Floats]) -> dict[str, Table | Failure]:
        """Returns the metrics of each row of weights, for each run."""

        def scored(run_id: str) -> Table:
            return self._evaluator(run_id).score(histories[run_id])

        return {run_id: attempt(scored, run_id) for run_id in histories}

    def conclude(self, finals: Mapping[str, Floats]) -> dict[str, Evaluation | Failure]:
        """Evaluates each run's final weights.

        With personal models, they are a row for each client and then the server's.
        """

        def concluded(run_id: str) -> Evaluation:
            run, evaluator = self.runs[run_id], self._evaluator(run_id)
            del self.evaluators[run_id]
            *own, weights = np.atleast_2d(finals[run_id])
            personal = dict(zip(run.layout.sites, own, strict=False))
            if run.settings.finetune_epochs:
                from fedcvr_ray.baselines.networks import fine_tuned

                personal = fine_tuned(run, evaluator, weights)
            if run.settings.score_clients or len(own) > len(run.layout.sites):
                return conclude_by_client(run, evaluator, weights, {} if own else personal, own)
            return evaluator.conclude(weights, personal)

        return {run_id: attempt(concluded, run_id) for run_id in finals}

    def baseline(self, run_id: str) -> "BaselineResult | Failure":
        from fedcvr_ray.baselines.run import run_baseline

        return attempt(run_baseline, self.dataset, self.runs[run_id])

    def _evaluator(self, run_id: str) -> Evaluator:
        if run_id not in self.evaluators:
            run = self.runs[run_id]
            self.evaluators[run_id] = run.task.evaluator(
                self.dataset, run.settings, run.model, run.validating
            )
        return self.evaluators[run_id]
