"""The model of a run, behind one interface. Importing this loads neither numba nor torch."""

from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from fedcvr_ray.arrays import Floats
from fedcvr_ray.training.dense import DenseModel, hidden_widths
from fedcvr_ray.training.objective import BINARY, Objective
from fedcvr_ray.training.plan import LocalPlan, LocalResults, PrivateSteps, Trainer

if TYPE_CHECKING:
    from fedcvr_ray.settings import Settings
    from fedcvr_ray.usercode.definition import UserCode

__all__ = ["LocalPlan", "LocalResults", "Model", "PrivateSteps", "Trainer", "build_model"]


class Model(Protocol):
    """A predictor whose state is one flat vector. Small and picklable."""

    @property
    def size(self) -> int:
        """The length of the flat vector."""

    @property
    def trainable(self) -> int:
        """How many leading entries are parameters. The rest are buffers, which are averaged."""

    @property
    def digest(self) -> str:
        """What stands for the model in a run's id."""

    @property
    def row_flops(self) -> float:
        """The cost of training on one row once, for estimates of time."""

    @property
    def trains_in_torch(self) -> bool:
        """Whether it takes the torch trainer, and not the kernel."""

    @property
    def note(self) -> str | None:
        """What the user should be told about it, once."""

    def prepared_for(self, seed: int, /) -> "Model":
        """The same model, holding whatever workers would need torch for to start from this seed."""

    def initial_weights(self, seed: int) -> Floats: ...

    def logits(self, weights: Floats, features: Floats) -> Floats:
        """By row of `weights`, by output if there are several, and by row. There is no dropout."""

    def state_dict(self, weights: Floats) -> dict[str, NDArray[Any]]:
        """The weights under torch's names and in its layout."""

    def trainer(self, plan: LocalPlan, *others: LocalPlan) -> Trainer:
        """`others` are the further runs of a stack. They differ only in their rates and seeds."""


def build_model(
    settings: "Settings",
    features: int,
    code: "UserCode | None" = None,
    by_patient: bool = False,
    objective: Objective = BINARY,
) -> Model:
    """The built-in model that the settings name, or the user's module in `code`.

    `by_patient` says that the run's mechanism needs each patient's gradient.
    """
    if code is None:
        return DenseModel(
            (features, *hidden_widths(settings.model), objective.width), settings.init, objective
        )
    from fedcvr_ray.training.user_model import UserModel

    mechanism = None if settings.clip is None else settings.mechanism
    code = code.with_arguments(settings.model_settings)
    return UserModel.inspect(code, features, mechanism, by_patient, objective)
