"""The built-in models: logistic regression, and ReLU networks with dropout."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Floats
from fedcvr_ray.errors import InputError, suggestion
from fedcvr_ray.settings import is_built_in_model
from fedcvr_ray.streams import stream
from fedcvr_ray.training.inputs import check_size
from fedcvr_ray.training.objective import BINARY, Objective
from fedcvr_ray.training.plan import LocalPlan, Trainer
from fedcvr_ray.training.program import Program, dense_program

MAX_HIDDEN_LAYERS = 100


def hidden_widths(name: str) -> tuple[int, ...]:
    """The widths of the hidden layers of `logistic` or `mlp-W-W...`."""
    if not is_built_in_model(name):
        raise InputError(
            f"model = {name!r} is not a model.{suggestion(name, ['logistic'])} Use logistic, "
            "mlp-W-W... with widths of 1 or more (such as mlp-64-32), or file.py:Name."
        )
    return tuple(int(width) for width in name.split("-")[1:])


@dataclass(frozen=True)
class DenseModel:
    """The flat vector holds each layer as an (inputs + 1) x outputs matrix, biases last.

    The intercepts of a model of hazards follow them.
    """

    widths: tuple[int, ...]
    """The features, each hidden layer's units, and the objective's width."""
    init: str = "xavier"
    objective: Objective = BINARY
    trains_in_torch = False
    note = None

    def __post_init__(self) -> None:
        check_size(self.size)
        if len(self.widths) - 2 > MAX_HIDDEN_LAYERS:
            raise InputError(
                f"model has {len(self.widths) - 2} hidden layers. Use at most {MAX_HIDDEN_LAYERS}."
            )

    @cached_property
    def size(self) -> int:
        return self._program().size

    def _program(self, dropout: float = 0.0) -> Program:
        return dense_program(self.widths, dropout, self.objective)

    @property
    def trainable(self) -> int:
        return self.size

    @property
    def digest(self) -> str:
        return "-".join(map(str, self.widths))

    @property
    def row_flops(self) -> float:
        # Three products for each layer, but the first passes no gradient back.
        return 6.0 * self.size - 2.0 * (self.widths[0] + 1) * self.widths[1]

    def layers(self, weights: Floats) -> list[Floats]:
        """Each layer's matrix, as a view of the flat vector."""
        shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(self.widths)]
        parts = np.split(weights, np.cumsum([rows * columns for rows, columns in shapes]))[:-1]
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def prepared_for(self, _seed: int) -> "DenseModel":
        return self

    def initial_weights(self, seed: int) -> Floats:
        weights = np.zeros(self.size, np.float32)
        weights[self.size - len(self.objective.ends) :] = self.objective.first_intercepts()
        if self.init == "torch":
            _initialise_as_torch(self.layers(weights), seed)
            return weights
        if self.init == "zeros":
            return weights
        generator = stream(seed, "initial weights")
        for layer in self.layers(weights):
            bound = np.sqrt(6 / sum(layer[:-1].shape))
            layer[:-1] = generator.uniform(-bound, bound, layer[:-1].shape)
        if self.init == "prevalence":  # The opening round then sets the last bias.
            self.layers(weights)[-1][:] = 0
        return weights

    def state_dict(self, weights: Floats) -> dict[str, NDArray[Any]]:
        """All but any `intercepts` loads into `nn.Sequential(Linear, ReLU, Dropout, ...)`."""
        state = {}
        for number, layer in enumerate(self.layers(weights)):
            state[f"{3 * number}.weight"] = layer[:-1].T.copy()
            state[f"{3 * number}.bias"] = layer[-1].copy()
        if intervals := len(self.objective.ends):
            state["intercepts"] = weights[-intervals:].copy()
        return state

    def logits(self, weights: Floats, features: Floats) -> Floats:
        from fedcvr_ray.training.kernel.scoring import logits

        return logits(self._program(), weights, features)

    def trainer(self, plan: LocalPlan, *others: LocalPlan) -> Trainer:
        from fedcvr_ray.training.kernel.trainer import KernelTrainer

        return KernelTrainer(self._program(plan.dropout), plan, *others)


def _initialise_as_torch(layers: list[Floats], seed: int) -> None:
    import torch

    from fedcvr_ray.training.torch_state import isolated

    with isolated(seed):
        for layer in layers:
            linear = torch.nn.Linear(len(layer) - 1, layer.shape[1], dtype=torch.float32)
            layer[:-1], layer[-1] = linear.weight.detach().numpy().T, linear.bias.detach().numpy()
