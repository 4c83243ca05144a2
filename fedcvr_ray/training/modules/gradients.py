"""A batch's gradient: plain, or with each row's clipped, which Opacus makes possible."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, softplus

from fedcvr_ray.arrays import Floats
from fedcvr_ray.training.loss_table import look_up
from fedcvr_ray.training.modules.network import Network
from fedcvr_ray.training.objective import Loss, Objective

_BLOCK_FLOATS = 2**23


class Batch(NamedTuple):
    features: Tensor
    labels: Tensor
    positive_weight: Tensor | None = None
    patients: Tensor | None = None
    """Each row's patient, counted from 0 and in order. None if each row is a patient."""
    loss_table: Floats | None = None
    weights: Tensor | None = None
    """A factor on each row's gradient."""

    def part(self, rows: slice) -> "Batch":
        weights = None if self.weights is None else self.weights[rows]
        return self._replace(
            features=self.features[rows], labels=self.labels[rows], weights=weights
        )

    def losses(self, logits: Tensor, objective: Objective, reduction: str) -> Tensor:
        logits, weight = logits.float(), self.positive_weight
        if self.weights is not None:  # The logits keep their values, and their gradients shrink.
            factors = self.weights if logits.ndim == 1 else self.weights[:, None]
            logits = logits.detach() + factors * (logits - logits.detach())
        if objective.loss == Loss.SOFTMAX:
            losses = cross_entropy(logits, self.labels.long(), reduction="none")
            losses = losses if self.loss_table is None else self._tabulated(losses, self.loss_table)
        elif self.loss_table is not None:
            losses = self._tabulated(logits, self.loss_table)
        elif objective.loss == Loss.SQUARED:
            losses = (logits - self.labels).square() / 2
        elif objective.loss == Loss.HAZARDS:
            losses = _hazard_losses(logits, self.labels[:, None], objective.ends)
        else:
            return binary_cross_entropy_with_logits(
                logits, self.labels, reduction=reduction, pos_weight=weight
            )
        return losses.mean() if reduction == "mean" else losses

    def _tabulated(self, arguments: Tensor, table: Floats) -> Tensor:
        found = look_up(table, arguments.detach().numpy(), self.labels.numpy())
        loss, slope = map(torch.from_numpy, found)
        return loss + slope * (arguments - arguments.detach())  # which has that value and slope


def _hazard_losses(logits: Tensor, labels: Tensor, ends: tuple[float, ...]) -> Tensor:
    times = labels.new_tensor([0, *ends])
    events = (labels > times[:-1]) & (labels <= times[1:])
    survived = ((labels.abs() - times[:-1]) / times.diff()).clamp(0, 1)
    return torch.where(events, softplus(-logits), survived * softplus(logits)).sum(1)


def mean_gradient(network: Network, batch: Batch) -> float:
    """Leaves the gradient of the mean loss in `network.gradient`, and returns the summed loss."""
    network.gradient.zero_()
    if not len(batch.labels):
        return 0.0
    loss = batch.losses(network.logits(batch.features), network.objective, "mean")
    loss.backward()
    return loss.item() * len(batch.labels)


class RowGradients:
    """Puts Opacus's hooks on a network, for good."""

    def __init__(self, network: Network) -> None:
        from opacus import GradSampleModule

        for layer in network.module.modules():
            if getattr(layer, "inplace", None) is True:  # hooked outputs cannot be overwritten
                vars(layer)["inplace"] = False
        self.network = network
        self._hooks = GradSampleModule(network.module, loss_reduction="sum", strict=False)
        network.keep_attributes()

    def of(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's loss and flat gradient. Autograd's own sum is left in `network.gradient`."""
        network, rows = self.network, len(batch.labels)
        network.reset()  # so that no state carries one row's values to another's gradient
        network.gradient.zero_()
        logits = network.logits(batch.features)
        if network.objective.ends:
            logits.retain_grad()  # A row's gradient at its logits is also that at the intercepts.
        losses = batch.losses(logits, network.objective, "none")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*backward hook")
            losses.sum().backward()
        parts = []
        for parameter in network.parameters:
            found, vars(parameter)["grad_sample"] = vars(parameter).get("grad_sample"), None
            size = parameter.numel()
            parts.append(
                losses.new_zeros(rows, size) if found is None else found.reshape(rows, size)
            )
        if network.objective.ends:
            parts.append(logits.grad)
        return losses.detach(), torch.cat(parts, dim=1)

    def clipped_sum(self, batch: Batch, clip: float) -> tuple[Tensor, float, int]:
        """The sum of the patients' clipped gradients, their summed loss, and the number clipped."""
        total, loss, clipped = torch.zeros_like(self.network.weights), 0.0, 0
        for losses, gradients in self._of_patients(batch):
            norms = gradients.norm(dim=1)
            clipped += len(norms) - int((norms <= clip).sum())
            if not (finite := norms.isfinite()).all():  # such a patient counts as zero
                losses, gradients, norms = losses[finite], gradients[finite], norms[finite]
            total += (clip / norms).clamp(max=1) @ gradients
            loss += losses.sum().item()
        return total, loss, clipped

    def _of_patients(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """Each patient's mean loss and summed gradient, in blocks that bound the memory."""
        block, patients = max(1, _BLOCK_FLOATS // len(self.network.weights)), batch.patients
        unfinished = None
        for start in range(0, len(batch.labels), block):
            rows = slice(start, start + block)
            losses, gradients = self.of(batch.part(rows))
            if patients is None:
                yield losses, gradients
                continue
            own = patients[rows]
            by_row = torch.column_stack([losses / patients.bincount()[own], gradients])
            sums = by_row.new_zeros(int(own[-1] - own[0]) + 1, by_row.shape[1])
            sums.index_add_(0, own - own[0], by_row)
            if unfinished is not None:
                sums[0] += unfinished
            goes_on = rows.stop < len(patients) and patients[rows.stop] == own[-1]
            sums, unfinished = (sums[:-1], sums[-1]) if goes_on else (sums, None)
            yield sums[:, 0], sums[:, 1:]
