"""Typed calls to workers, which live in this process or, through `distributed`, in Ray actors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from fedcvr_ray.datasets.sites import Dataset

Worker = TypeVar("Worker")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class LazyClass:
    """Stands in for a worker's class, so that a driver need not import the training code.

    Calling it imports the class and makes an instance. Its methods have only their names.
    """

    module: str
    name: str

    def __call__(self) -> Any:
        return getattr(import_module(self.module), self.name)()

    def __getattr__(self, method: str) -> SimpleNamespace:
        if method.startswith("_"):  # pickle looks for its hooks under such names.
            raise AttributeError(method)
        return SimpleNamespace(__name__=method)


class Future(Protocol[Result]):
    def result(self) -> Result:
        """Waits for the call to end, and returns what it returned."""


class WorkerPool(Protocol):
    """The place where workers live. Calls to one worker run in the order of their submission."""

    cores: int

    def start(self, classes: Mapping[str, Callable[[], object]]) -> None:
        """Makes sure that workers of these names and classes exist."""

    def submit(self, worker: str, method: str, args: tuple[Any, ...]) -> Future[Any]:
        """Begins a call. Use `WorkerHandle.submit`, whose types are checked."""

    def first_done(self, futures: Sequence[Any]) -> Any:
        """Waits until one of this pool's futures has its result, and returns that future."""


@dataclass(frozen=True)
class WorkerHandle(Generic[Worker]):
    pool: WorkerPool
    name: str

    def submit(
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        """Begins a call, as in `handle.submit(Institution.train, requests)`."""
        assert not kwargs, "Workers take their arguments by position."
        return self.pool.submit(self.name, method.__name__, args)


def gather(pool: WorkerPool, calls: Iterable[Future[Result]]) -> list[Result]:
    """Returns the results in order. A generator is asked for a call only when a core is free."""
    futures, running = [], []
    for future in calls:
        futures.append(future)
        running.append(future)
        if len(running) == pool.cores:
            running.remove(pool.first_done(running))
    return [future.result() for future in futures]


@dataclass(frozen=True)
class DataHandle:
    """A data set without its rows, and each site or a reference to it in Ray's object store.

    A reference that is passed last in a call reaches the worker as the site itself.
    """

    description: Dataset
    sites: dict[str, Any]

    @classmethod
    def of(cls, dataset: Dataset, share: Callable[[Any], Any] = lambda site: site) -> "DataHandle":
        return cls(replace(dataset, sites=()), {site.name: share(site) for site in dataset.sites})


@dataclass(eq=False)
class _Finished:
    value: Any

    def result(self) -> Any:
        return self.value


class InProcessPool:
    """Workers are plain objects, and a call ends before `submit` returns."""

    cores = 1

    def start(self, classes: Mapping[str, Callable[[], object]]) -> None:
        self.workers = {name: create() for name, create in classes.items()}

    def submit(self, worker: str, method: str, args: tuple[Any, ...]) -> _Finished:
        return _Finished(getattr(self.workers[worker], method)(*args))

    def first_done(self, futures: Sequence[_Finished]) -> _Finished:
        return futures[0]
