"""What passes between the server and the institutions.

A server makes a `Request` and reads a `Reply`. Those of a stack of runs travel together, as arrays
with a row for each run.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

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
    clients: Integers
    clip: float
    broadcast: Any


class StackRequest(NamedTuple):
    round_number: int
    weights: Floats
    clips: Doubles
    asked: Integers | None
    """Run `r`'s client `k` is `r * clients + k`, in order. None means everyone."""
    broadcast: Any
    """The first run's. A strategy that broadcasts is never stacked with another."""

    @classmethod
    def of(cls, requests: Sequence[Request], clients: int) -> "StackRequest":
        numbers, weights, cohorts, clips, broadcasts = zip(*requests, strict=True)
        sizes, asked = list(map(len, cohorts)), None
        if sum(sizes) < len(sizes) * clients:
            asked = np.concatenate(cohorts) + np.repeat(np.arange(len(sizes)) * clients, sizes)
        return cls(numbers[0], np.array(weights), np.array(clips), asked, broadcasts[0])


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
    update: Doubles
    """The sum of each update times its share of the expected weight, in `SUM_UNIT`s."""
    magnitude: float
    """A bound on every partial sum of `update`; NaN if an update was not finite."""
    counts: Counts
    reweighted: Doubles | float
    """As `update`, under the weights of the strategy's `reweight`, if it has one."""
    singles: tuple[Singles, ...]


class StackReply(NamedTuple):
    """The sums are of whole numbers, so replies merge exactly."""

    updates: Doubles
    magnitudes: Doubles
    counts: Doubles
    reweighted: Doubles | float
    singles: tuple[Singles, ...]
    """These two are the first run's, like `StackRequest.broadcast`."""

    def merged(self, other: "StackReply") -> "StackReply":
        return StackReply._make(map(operator.add, self, other))

    def of_each_run(self) -> Iterator[Reply]:
        rows = zip(self.updates, self.magnitudes.tolist(), self.counts.tolist(), strict=True)
        for update, magnitude, counts in rows:
            yield Reply(update, magnitude, Counts._make(counts), self.reweighted, self.singles)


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
