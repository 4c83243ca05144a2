"""A strategy as the round calls it: every hook is there, and every answer is checked."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats
from fedcvr_ray.errors import InputError
from fedcvr_ray.strategies.base import HOOKS, Replies, Strategy, overridden
from fedcvr_ray.strategies.clients import Clients
from fedcvr_ray.strategies.state import Leaves, leaves, read_only, rebuilt
from fedcvr_ray.usercode.fingerprint import fingerprint


class CheckedStrategy:
    """See `Strategy` for the hooks. Here the clients' state is a flat list of arrays."""

    def __init__(
        self,
        instance: Any,
        label: str,
        user_errors: Callable[[], AbstractContextManager[None]],
        rule: Callable[[Floats], Doubles] | None = None,
    ) -> None:
        """`rule` takes the place of the mean, as if the strategy had it for its `aggregate`."""
        self.instance, self.label, self._user_errors = instance, label, user_errors
        self.hooks = overridden(instance)
        self._calls = {
            name: getattr(instance, name)
            if name in self.hooks
            else partial(getattr(Strategy, name), instance)
            for name in HOOKS
        }
        if rule is not None:
            self.hooks |= {"aggregate"}
            self._calls["aggregate"] = lambda updates, _: rule(updates)
        self._one_client: Any = None

    def fingerprint(self) -> str:
        """It changes if a hook keeps something on `self`."""
        return fingerprint(self.instance)

    def call(self, hook: str, *args: Any, **kwargs: Any) -> Any:
        with self._user_errors():
            return self._calls[hook](*args, **kwargs)

    def init(self, weights: Doubles) -> Any:
        return self.call("init", weights)

    def client_init(self, weights: Floats, count: int) -> Leaves:
        """The first state of so many clients."""
        self._one_client = self.call("client_init", weights.copy())
        first = leaves(self._one_client)
        if any(leaf.dtype.kind not in "biuf" for leaf in first):
            raise self._wrong("client_init", "arrays and numbers, or tuples and dicts of them")
        return [np.repeat(leaf[None], count, axis=0) for leaf in first]

    def broadcast(self, state: Any) -> Any:
        return self.call("broadcast", state) if "broadcast" in self.hooks else None

    def client_step(self, clients: Clients, weights: Floats, state: Leaves) -> Floats:
        """Returns updates that the caller may change, and moves `state` on in place."""
        answer = self.call("client_step", clients, read_only(weights), self._as_given(state))
        shape = len(clients), len(weights)
        if not _is_pair(answer, shape):
            raise self._wrong(
                "client_step", f"(updates, state), where updates has shape {shape}", answer
            )
        # The mechanism works in place, so updates that are a view of the state are copied.
        updates = np.require(answer[0], np.float32, ["C", "W", "O"])
        if any(updates is leaf for leaf in state):
            updates = updates.copy()
        self._keep("client_step", answer[1], state)
        return updates

    def client_finish(self, clients: Clients, updates: Floats, state: Leaves) -> None:
        if "client_finish" in self.hooks:
            # The hook may work in place, so it gets a copy if the updates are still to travel.
            own = updates.copy() if "aggregate" in self.hooks else updates
            answer = self.call("client_finish", clients, own, self._as_given(state))
            self._keep("client_finish", answer, state)

    def aggregate(self, updates: Floats, weights: Doubles, sent: Mapping[str, Any]) -> Doubles:
        named = {name: values for name, values in sent.items() if self._takes(name)}
        answer = self.call("aggregate", updates, weights, **named)
        if _shape(answer) != updates.shape[1:]:
            raise self._wrong("aggregate", f"one update, of shape {updates.shape[1:]}", answer)
        return np.asarray(answer, np.float64)

    def reweight(self, weights: Doubles, steps: Any) -> Doubles:
        answer = self.call("reweight", read_only(weights), read_only(steps))
        if _shape(answer) != weights.shape:
            raise self._wrong("reweight", "one weight for each client", answer)
        return np.array(answer, np.float64)

    def receive(self, replies: Replies, state: Any) -> Any:
        return self.call("receive", replies, state)

    def step(self, update: Doubles, state: Any) -> tuple[Doubles, Any]:
        answer = self.call("step", update, state)
        if not _is_pair(answer, update.shape):
            raise self._wrong(
                "step", "(step, state), where step is an array as long as the update", answer
            )
        return answer[0], answer[1]

    def personal(self, weights: Floats, state: Leaves, count: int, done: int) -> Floats:
        """The models of so many clients, after `done` rounds."""
        answer = self.call("personal", read_only(weights), self._as_given(state))
        if _shape(answer) != (count, len(weights)):
            raise self._wrong("personal", f"weights of shape {count, len(weights)}", answer)
        return np.array(answer, np.float32)

    def _takes(self, name: str) -> bool:
        parameters = inspect.signature(self._calls["aggregate"]).parameters
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def _as_given(self, state: Leaves) -> Any:
        return rebuilt(self._one_client, state)

    def _keep(self, hook: str, returned: Any, state: Leaves) -> None:
        new = leaves(returned)
        if len(new) != len(state) or not all(
            ours.shape == theirs.shape and np.can_cast(theirs.dtype, ours.dtype, "same_kind")
            for ours, theirs in zip(state, new, strict=True)
        ):
            wanted, got = (
                [f"{leaf.dtype}{list(leaf.shape)}" for leaf in each] or None
                for each in (state, new)
            )
            raise InputError(
                f"{self.label}: {hook}() returned the clients' state as {got}, but client_init() "
                f"made it {wanted}. Return the same kinds and shapes, with a row for each client."
            )
        # Parts of the state may have changed places, so none is written before all are read.
        if len(new) > 1:
            new = [
                leaf if leaf is old else leaf.copy() for leaf, old in zip(new, state, strict=True)
            ]
        for ours, theirs in zip(state, new, strict=True):
            if theirs is not ours:
                ours[...] = theirs

    def _wrong(self, hook: str, wanted: str, answer: Any = None) -> InputError:
        first = answer[0] if isinstance(answer, tuple) and answer else answer
        got = f" It gave an array of shape {first.shape}." if isinstance(first, np.ndarray) else ""
        code = getattr(self._calls[hook], "__code__", None)
        line = f", line {code.co_firstlineno}" if code else ""
        return InputError(f"{self.label}{line}: {hook}() must return {wanted}.{got}")


def _shape(answer: Any) -> tuple[int, ...] | None:
    return None if isinstance(answer, tuple) else np.shape(answer)


def _is_pair(answer: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(answer, tuple) and len(answer) == 2 and _shape(answer[0]) == shape
