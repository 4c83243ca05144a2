"""The opening round, which estimates the prevalence so that the intercept can start there.

It is one plain step, from a risk of one half, of a model with one input and an intercept. The
intercept's mean update is the prevalence less one half, clipped and noised like any other.

Under DP-SGD the mean is over the whole roster, and a patient with no label adds zero. The one input
therefore counts the patients who have a label, within the same clip.
"""

import math
from dataclasses import replace

import numpy as np

from fedcvr_ray.algorithm.run import Run
from fedcvr_ray.arrays import ClientRows, Floats
from fedcvr_ray.privacy.mechanisms.base import Private
from fedcvr_ray.strategies.base import Strategy
from fedcvr_ray.strategies.choice import StrategyChoice
from fedcvr_ray.strategies.traits import Traits
from fedcvr_ray.training.dense import DenseModel
from fedcvr_ray.training.model import LocalPlan

COUNTING_INPUT = 0.3
"""The size of the input that counts. It makes the prevalence 4% noisier."""


def opening_run(run: Run) -> Run:
    assert run.opening is not None
    return replace(
        run,
        settings=replace(run.settings, rounds=0, average_last=0.0, measure_snr=False, attack=None),
        model=DenseModel((1, 1), "prevalence"),
        strategy=StrategyChoice("the opening round", Strategy),
        traits=Traits(),
        plan=LocalPlan("sgd", lr=1.0, local_epochs=None, local_steps=1, batch_size=2**31),
        mechanism=run.opening,
        opening=None,
    )


def opening_rows(run: Run, rows: ClientRows) -> ClientRows:
    """The same clients with nothing but their labels."""
    from fedcvr_ray.privacy.clipping import input_weights  # A driver need not load numba.

    # The input has the residual's sign, so its gradient is the same for every labelled row.
    features = (_counting_input(run) * (2 * rows.labels[:, None] - 1)).astype(np.float32)
    rows = replace(rows, features=features, weights=None)
    # Under DP-SGD a patient's visits are summed, so they are weighted to make a mean.
    return replace(rows, weights=input_weights(rows, 1.0)) if run.mechanism.by_patient else rows


def mean_label(run: Run, weights: Floats) -> float:
    """The estimate, from the weights that the opening round ended with."""
    size, opening = _counting_input(run), run.opening
    counted, shift = weights.astype(float) * math.hypot(size, 1)
    if size and isinstance(opening, Private):
        noise = opening.sigma * opening.unit_clip * opening.noise_factor(run.layout.sizes)
        # Most files have all their labels, so only a shortfall beyond the noise is believed.
        labelled = (counted + 2 * noise) / (size / 2)
        shift /= min(max(labelled, 0.05), 1)
    return 0.5 + float(shift)


def _counting_input(run: Run) -> float:
    """Whether anyone lacks a label is itself protected, unless the data are a benchmark."""
    known_complete = run.settings.benchmark_data and not any(run.unlabelled)
    return COUNTING_INPUT if run.mechanism.by_patient and not known_complete else 0.0
