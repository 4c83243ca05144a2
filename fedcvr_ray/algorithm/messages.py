"""What passes between the server and the institutions. Arrays have a row for each run."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.errors import FedCVRError

SUM_UNIT = 2.0**-40
"""Weighted updates are whole multiples of this, so that their sum is the same in any order."""
EXACT_BELOW = 2.0**52
"""The number of such units below which a float64 sum is exact."""
LOSS_UNIT = 2.0**-16


class Request(NamedTuple):
    round_number: int
    weights: Floats
    clips: Doubles
    asked: Integers | None
    """Run `r`'s client `k` is `r * clients + k`, in order. None means everyone."""
    broadcast: Any
    """A strategy that has one is alone in its stack."""


class Counts(NamedTuple):
    """Sums over the clients that answered."""

    clients: Any
    weight: Any
    squared_weight: Any
    updates_clipped: Any
    steps: Any
    seen: Any
    """Rows, or under DP-SGD patients, over all local steps."""
    gradients_clipped: Any
    loss: Any
    """Each client's mean loss times its size, in `LOSS_UNIT`s."""
    loss_weight: Any


class Singles(NamedTuple):
    """Some clients' own messages, which travel only if the strategy reads them."""

    clients: Integers
    updates: Floats | None
    sent: dict[str, Any]


class Reply(NamedTuple):
    """Its sums are of whole numbers, so replies merge exactly."""

    updates: Doubles
    """The sum of each update times its share of the expected weight, in `SUM_UNIT`s."""
    magnitudes: Doubles
    """A bound on every partial sum of `updates`; NaN if an update was not finite."""
    counts: Doubles
    """A column for each field of `Counts`."""
    reweighted: Doubles | float
    """A lone run's `updates` under the weights of its strategy's `reweight`, if it has one."""
    singles: tuple[Singles, ...]

    def merged(self, other: "Reply") -> "Reply":
        return Reply._make(map(operator.add, self, other))


class Failure(NamedTuple):
    """One run's error, sent as a value so that the runs that share the call go on."""

    message: str


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def attempt(
    work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result | Failure:
    try:
        return work(*args, **kwargs)
    except FedCVRError as error:
        return Failure(str(error))
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")
