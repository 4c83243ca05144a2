"""The opening round, which estimates how common each outcome is, for intercepts to start from.

It is one plain step, from zero weights, of a logistic model on inputs that the task makes from each
row's label. Each patient's term is within the opening round's clip, and is clipped and noised like
any other.

Under DP-SGD the mean is over the whole roster, and a patient with no label adds zero. The task must
therefore count the patients who have a label, within the same clip.
"""

from dataclasses import replace

import numpy as np

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import ClientRows, Doubles, Floats
from fedcvr_ray.privacy.mechanisms.base import Private
from fedcvr_ray.strategies.base import Strategy
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.traits import Traits
from fedcvr_ray.training.dense import DenseModel
from fedcvr_ray.training.model import LocalPlan

COUNTING_INPUT = 0.3
"""The size of an input that counts. It makes a prevalence 4% noisier."""


def opening_run(run: Run) -> Run:
    assert run.opening is not None
    inputs, _ = run.task.opening_rows(np.zeros(1, np.float32), 0.0)
    return replace(
        run,
        settings=replace(run.settings, rounds=0, average_last=0.0, measure_snr=False, attack=None),
        model=DenseModel((inputs.shape[1], 1), "prevalence"),
        strategy=StrategyChoice("the opening round", Strategy),
        traits=Traits(),
        plan=LocalPlan("sgd", lr=1.0, local_epochs=None, local_steps=1, batch_size=2**31),
        mechanism=run.opening,
        opening=None,
    )


def opening_rows(run: Run, rows: ClientRows) -> ClientRows:
    """The same clients with nothing but their labels."""
    from fedcvr_ray.privacy.clipping import input_weights  # A driver need not load numba.

    features, labels = run.task.opening_rows(rows.labels, _counting_input(run))
    rows = replace(rows, features=features, labels=labels, weights=None)
    # Under DP-SGD a patient's visits are summed, so they are weighted to make a mean.
    units = rows if run.mechanism.by_patient else replace(rows, visits=None)
    return replace(rows, weights=input_weights(units, 1.0))


def first_intercepts(run: Run, weights: Floats) -> Doubles:
    """The end of the model's first weights, from those that the opening round ended with."""
    opening, noise = run.opening, 0.0
    if isinstance(opening, Private):
        noise = opening.sigma * opening.unit_clip * opening.noise_factor(run.layout.sizes)
    step = weights.astype(np.float64)
    return run.task.first_intercepts(step, noise, _counting_input(run), run.settings)


def _counting_input(run: Run) -> float:
    """Whether anyone lacks a label is itself protected, unless the data are a benchmark."""
    known_complete = run.settings.benchmark_data and not any(run.unlabelled)
    return COUNTING_INPUT if run.mechanism.by_patient and not known_complete else 0.0
