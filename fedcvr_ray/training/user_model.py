"""A user's torch module as a `Model`. One that runs on the kernel needs no torch on workers."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Floats
from fedcvr_ray.training.objective import BINARY, Objective
from fedcvr_ray.training.plan import LocalPlan, Trainer
from fedcvr_ray.training.program import Program
from fedcvr_ray.usercode.definition import UserCode, UserCodeError

if TYPE_CHECKING:
    from fedcvr_ray.training.modules.network import Network


@dataclass(frozen=True)
class UserModel:
    """The flat vector holds the trainable parameters, then buffers and frozen parameters."""

    code: UserCode
    features: int
    trainable: int
    size: int
    """Equals `trainable` under a privacy mechanism, whose noise must not reach the constants."""
    built: str
    """A hash of the module's layers and first weights."""
    program: Program | None
    """What the kernel runs. Without it, the module takes the torch trainer."""
    obstacle: str = ""
    """Why the kernel cannot run it."""
    first_weights: dict[int, Floats] = field(default_factory=dict, compare=False, repr=False)
    """By seed."""
    objective: Objective = BINARY

    @property
    def digest(self) -> str:
        # The two trainers draw different dropout masks.
        return self.code.digest + self.built + ("" if self.program is None else "kernel")

    @property
    def trains_in_torch(self) -> bool:
        return self.program is None

    @property
    def note(self) -> str:
        if self.program is not None:
            return f"{self.code.label} runs on the compiled kernel, which agreed with torch on it."
        return (
            f"{self.code.label} runs on the torch trainer, many times slower than on the compiled "
            f"kernel, because {self.obstacle}. docs/extending.md lists what the kernel runs."
        )

    @classmethod
    def inspect(
        cls,
        code: UserCode,
        features: int,
        mechanism: str | None,
        by_patient: bool,
        objective: Objective,
    ) -> "UserModel":
        """Tries the module out, and refuses one that this mechanism cannot train correctly."""
        from fedcvr_ray.training.modules.inspection import inspect_module

        findings = inspect_module(code, features, mechanism, by_patient, objective)
        return cls(code, features, *findings, objective=objective)

    @property
    def row_flops(self) -> float:
        return 6.0 * self.trainable

    def prepared_for(self, seed: int) -> "UserModel":
        if self.program is None:
            return self
        return replace(self, first_weights={seed: self.initial_weights(seed)})

    def initial_weights(self, seed: int) -> Floats:
        if seed in self.first_weights:
            return self.first_weights[seed].copy()
        if self.size == self.trainable:
            return self.network(seed).flatten()
        weights = self.network().flatten()
        # Constants may lie outside the vector, so they are the same for every seed.
        weights[: self.trainable] = self.network(seed).flatten()[: self.trainable]
        return weights

    def logits(self, weights: Floats, features: Floats) -> Floats:
        if self.program is None:
            return _scorer(self).score(weights, features)
        from fedcvr_ray.training.kernel.scoring import logits

        return logits(self.program, weights, features)

    def state_dict(self, weights: Floats) -> dict[str, NDArray[Any]]:
        return self.network().state_dict(weights)

    def trainer(self, plan: LocalPlan, *others: LocalPlan) -> Trainer:
        if self.program is not None:
            from fedcvr_ray.training.kernel.trainer import KernelTrainer

            return KernelTrainer(self.program, plan, *others)
        from fedcvr_ray.training.modules.trainer import TorchTrainer

        return TorchTrainer(self.network, plan)

    def network(self, seed: int = 0, double: bool = False) -> "Network":
        """A new instance of the module."""
        from fedcvr_ray.training.modules.network import Network

        shares_state = self.size > self.trainable
        return Network(self.code, self.features, self.objective, shares_state, seed, double)


@lru_cache(maxsize=4)
def _scorer(model: UserModel) -> "Network":
    """torch's rounding depends on a row's place in its batch. Computing in float64 hides that."""
    network = model.network(double=True)
    try:
        network.score(network.flatten()[None], np.zeros((2, model.features), np.float32))
    except UserCodeError:  # the module names float32 itself
        return model.network()
    return network
