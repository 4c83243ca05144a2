"""A user's torch module as a `Model`. Unpickling one, or asking its size, does not import torch."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedcvr_ray.arrays import Floats
from fedcvr_ray.training.plan import LocalPlan, Trainer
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

    @property
    def digest(self) -> str:
        return self.code.digest + self.built

    @classmethod
    def inspect(
        cls, code: UserCode, features: int, mechanism: str | None, by_patient: bool
    ) -> "UserModel":
        """Tries the module out, and refuses one that this mechanism cannot train correctly."""
        from fedcvr_ray.training.modules.inspection import inspect_module

        return cls(code, features, *inspect_module(code, features, mechanism, by_patient))

    @property
    def row_flops(self) -> float:
        return 6.0 * self.trainable

    def initial_weights(self, seed: int) -> Floats:
        weights = self.network().flatten()
        # Constants may lie outside the vector, so they are the same for every seed.
        weights[: self.trainable] = self.network(seed).flatten()[: self.trainable]
        return weights

    def logits(self, weights: Floats, features: Floats) -> Floats:
        return _scorer(self).score(weights, features)

    def state_dict(self, weights: Floats) -> dict[str, NDArray[Any]]:
        return self.network().state_dict(weights)

    def trainer(self, plan: LocalPlan) -> Trainer:
        from fedcvr_ray.training.modules.trainer import TorchTrainer

        return TorchTrainer(self.network, plan)

    def network(self, seed: int = 0, double: bool = False) -> "Network":
        """A new instance of the module."""
        from fedcvr_ray.training.modules.network import Network

        return Network(self.code, self.features, self.size > self.trainable, seed, double)


@lru_cache(maxsize=4)
def _scorer(model: UserModel) -> "Network":
    """torch's rounding depends on a row's place in its batch. Computing in float64 hides that."""
    network = model.network(double=True)
    try:
        network.score(network.flatten()[None], np.zeros((2, model.features), np.float32))
    except UserCodeError:  # the module names float32 itself
        return model.network()
    return network
