"""How well a model predicts a number, in the label's own units."""

import numpy as np

from fedcvr_ray.arrays import Floats, Table, stacked
from fedcvr_ray.evaluation.grouped import GroupedEvaluator, Groups, curve
from fedcvr_ray.evaluation.metrics import ratio

_ROUNDING = 1e-20
"""A variance below this is that of equal numbers."""


class NumberGroups(Groups):
    def metrics(self, logits: Floats) -> Table:
        error = self.means(np.square(logits - self.labels, dtype=np.float64))
        variance = self.means(self.centred(self.labels) ** 2)
        return {"mse": error * self.label.scale**2, "r2": 1 - ratio(error, _or_zero(variance))}

    def details(self, logits: Floats) -> Table:
        predicted, label = self.centred(logits), self.label
        return {
            "calibration_slope": ratio(
                self.means(predicted * self.labels), _or_zero(self.means(predicted**2))
            ),
            "mean_residual": self.means(self.labels - logits) * label.scale,
        }

    def parts(self) -> dict[str, np.ndarray]:
        """If nearly all have one value, the figures rest on the few who have another."""
        return {"unusual": self.labels != np.median(self.labels)}

    def tables(self, logits: Floats) -> dict[str, Table]:
        """The residuals' mean and mean square, for each tenth of the predictions."""
        (bins, index), label = self.tenths(logits), self.label
        residuals = (bins.labels - logits[index]).astype(np.float64) * label.scale
        predicted = label.centre + label.scale * bins.means(logits[index])
        curves = [
            curve(name, predicted, bins.means(residuals**power), bins.counts())
            for name, power in (("residual", 1), ("squared_residual", 2))
        ]
        return {"curves": stacked(curves)}


def _or_zero(variance: np.ndarray) -> np.ndarray:
    return np.where(variance > _ROUNDING, variance, 0)


class NumberEvaluator(GroupedEvaluator):
    kind = NumberGroups
