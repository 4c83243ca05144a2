"""An instance of a user's module, tied to a flat vector."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcvr_ray.arrays import Floats
from fedcvr_ray.errors import InputError
from fedcvr_ray.training.inputs import check_shape, check_size
from fedcvr_ray.training.objective import Objective
from fedcvr_ray.training.torch_state import isolated, reseed
from fedcvr_ray.usercode.definition import UserCode, takes_features, takes_outputs
from fedcvr_ray.usercode.fingerprint import fingerprint

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_SCORED_ROWS = 2048
_LARGEST_SHARED = 2.0**24  # beyond it a value is a marker, such as a mask's -inf, not a statistic


class Network:
    """The trainable parameters are views of `weights`, and their gradients of `gradient`.

    The objective's intercepts follow them. With `shares_state`, the flat vector ends in the
    module's other saved floats.
    """

    def __init__(
        self,
        code: UserCode,
        features: int,
        objective: Objective,
        shares_state: bool,
        seed: int = 0,
        double: bool = False,
    ) -> None:
        self.code, self.features, self.objective = code, features, objective
        with isolated(seed), code.user_errors():
            self.module = _build(code, features, objective)
            if double:
                self.module.double()
            self.parameters = [each for each in self.module.parameters() if each.requires_grad]
            self._tie_parameters()
            # The module's other tensors go by name, because `forward` may replace them.
            self._built = {
                name: tensor.detach().clone()
                for name, tensor in self._tensors().items()
                if not tensor.requires_grad
            }
        saved = self.module.state_dict() if shares_state else {}
        self._shared = [
            name
            for name, tensor in self._built.items()
            if name in saved
            and tensor.is_floating_point()
            and (tensor.abs() < _LARGEST_SHARED).all()
        ]
        self.trainable = len(self.weights)
        self.size = self.trainable + sum(self._built[name].numel() for name in self._shared)
        self._norms = [each for each in self.module.modules() if isinstance(each, _BATCH_NORMS)]
        self.keep_attributes()

    def _tie_parameters(self) -> None:
        sizes = [each.numel() for each in self.parameters]
        if not sum(sizes):
            raise InputError(f"{self.code.label} has no parameters to train. Give it some.")
        first = torch.tensor(self.objective.first_intercepts(), dtype=self.parameters[0].dtype)
        self._intercepts = nn.Parameter(first)
        tied, sizes = [*self.parameters, self._intercepts], [*sizes, len(first)]
        self.weights = torch.cat([each.detach().reshape(-1) for each in tied])
        self.gradient = torch.zeros_like(self.weights)
        views = zip(self.weights.split(sizes), self.gradient.split(sizes), strict=True)
        for parameter, (values, gradient) in zip(tied, views, strict=True):
            parameter.data = values.view(parameter.shape)
            parameter.grad = gradient.view(parameter.shape)

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters()) | dict(self.module.named_buffers())

    def keep_attributes(self) -> None:
        """Make the layers' present attributes those that `reset` returns to."""
        self.module.train()
        self._attributes = [(vars(each), dict(vars(each))) for each in self.module.modules()]

    def reset(self) -> None:
        """Forget all but the trainable parameters, and go into training mode."""
        for attributes, kept in self._attributes:
            attributes.clear()
            attributes.update(kept)
        tensors = self._tensors() if self._built else {}
        for name, built in self._built.items():
            tensors[name].data = built.clone()

    def changed_state(self) -> list[str]:
        """The buffers and frozen parameters that differ from what the module was built with."""
        built = {name: tensor.numpy().tobytes() for name, tensor in self._built.items()}
        trained = set(map(id, self.parameters))
        return [
            name
            for name, tensor in self._tensors().items()
            if id(tensor) not in trained and tensor.detach().numpy().tobytes() != built.get(name)
        ]

    def digest(self) -> str:
        """A hash of the module as it was built, which may depend on more than its source."""
        layers = [
            (
                name,
                type(layer).__name__,
                [each for each in vars(layer).items() if _is_plain(each[1])],
            )
            for name, layer in self.module.named_modules()
        ]
        return fingerprint([layers, self._tensors()])

    def describe(self, layer: nn.Module) -> str:
        """A layer as messages name it."""
        name = next((name for name, each in self.module.named_modules() if each is layer), None)
        if name == "":
            return "its forward"
        return f"its layer {name} ({type(layer).__name__})" if name else type(layer).__name__

    def load(self, weights: Floats) -> None:
        check_shape("weights", weights, self.size)
        self.reset()
        self.weights.numpy()[:] = weights[: self.trainable]
        tensors, start = self._tensors() if self._shared else {}, self.trainable
        for name in self._shared:
            values = tensors[name].numpy()
            values[...] = weights[start : start + values.size].reshape(values.shape)
            start += values.size
            if name.endswith("running_var"):  # rounding in the mean can take it just below zero
                np.maximum(values, 0, out=values)

    def flatten(self) -> Floats:
        tensors = self._tensors() if self._shared else {}
        shared = [tensors[name].detach().reshape(-1) for name in self._shared]
        return torch.cat([self.weights, *shared]).numpy()

    def state_dict(self, weights: Floats) -> dict[str, NDArray[Any]]:
        with isolated(), self.code.user_errors():
            self.load(weights)
            state = {name: each.numpy().copy() for name, each in self.module.state_dict().items()}
        if self.objective.ends:
            state["intercepts"] = self._intercepts.detach().numpy().copy()
        return state

    def logits(self, features: Tensor) -> Tensor:
        """The module's outputs, with any intercepts added."""
        outputs = self.outputs(features)
        return outputs[:, None] + self._intercepts if self.objective.ends else outputs

    def outputs(self, features: Tensor) -> Tensor:
        """One number for each row, or a row for each, in the mode that the module is in."""
        rows, width = len(features), self.objective.width
        # One row has no variance, so it is normalised by the running statistics.
        resting = [norm for norm in self._norms if norm.training] if rows == 1 else []
        for norm in resting:
            norm.eval()
        output = self.module(features)
        for norm in resting:
            norm.train()
        is_tensor = isinstance(output, Tensor)
        shapes = [(rows, width), *([(rows,), ()] if width == 1 else [(width,)])]
        if not is_tensor or output.numel() != rows * width or output.shape not in shapes:
            found = f"shape {list(output.shape)}" if is_tensor else f"a {type(output).__name__}"
            wanted = f"one logit a row: a tensor of shape [{rows}] or [{rows}, 1]."
            if width > 1:
                wanted = (
                    f"a logit for each class: a tensor of shape [{rows}, {width}]. A constructor "
                    "with a parameter named `outputs` is given their number."
                )
            raise InputError(f"{self.code.label} returns {found} for {rows} rows. Return {wanted}")
        return output.reshape(rows, width) if width > 1 else output.reshape(rows)

    def score(self, weights: Floats, features: Floats) -> Floats:
        """See `Model.logits`."""
        check_shape("features", features, len(features), self.features)
        several = len(self.objective.ends) or self.objective.width * (self.objective.width > 1)
        result = np.empty((len(weights), *[several] * bool(several), len(features)), np.float32)
        with isolated(), torch.no_grad(), self.code.user_errors():
            for own, logits in zip(weights, result, strict=True):
                self.load(own)
                self.module.eval()
                reseed(0)
                for start in range(0, len(features), _SCORED_ROWS):
                    block = slice(start, start + _SCORED_ROWS)
                    rows = torch.tensor(features[block].copy(), dtype=self.weights.dtype)
                    logits[..., block] = self.logits(rows).numpy().T
        return result


def _is_plain(value: Any) -> bool:
    """Whether an attribute is data of the module's own, such as a width or a mask."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.generic | np.ndarray | Tensor)


def _build(code: UserCode, features: int, objective: Objective) -> nn.Module:
    factory = code.load()
    arguments = {"outputs": objective.width} if takes_outputs(factory) else {}
    module = factory(features, **arguments) if takes_features(factory) else factory(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{code.label} gives a {type(module).__name__}, but a model must be a torch.nn.Module."
        )
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        module.eval()(torch.zeros(2, features))
    if hasattr(module, "intercepts") and objective.ends:
        raise InputError(
            f"{code.label} has a part named intercepts, as the intervals' own are. Rename it."
        )
    check_size(sum(each.numel() for each in [*module.parameters(), *module.buffers()]))
    return module.cpu().float()
