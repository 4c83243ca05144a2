"""Lists a user's module as a `Program`, by tracing it with torch.fx."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partialmethod
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx, nn

from fedcvr_ray.training.modules.network import Network
from fedcvr_ray.training.program import Function, Kind, Operation, Program, assemble
from fedcvr_ray.training.torch_state import generator_states

_RESHAPES = {"view", "reshape", "squeeze", "unsqueeze", "flatten", "ravel", "contiguous", "float"}
_ALIASES = {"concat": "cat", "concatenate": "cat", "hstack": "column_stack"}


class Unsupported(Exception):
    """The kernel cannot run the module. The message is a clause that says why."""


def list_operations(network: Network, rows: Tensor) -> Program:
    """Tracing leaves stand-ins for tensors in the module, so `network` is of no further use."""
    network.weights *= 1000  # so that a forward which bounds its weights would change them
    training, scoring = _trace(network, True), _trace(network, False)
    if _Lister(network, training, drops=False).list(rows) != _Lister(network, scoring).list(rows):
        raise Unsupported("its eval mode does more than turn dropout off")
    program = _Lister(network, training).list(rows)
    uses = Counter(at for each in program.operations for at in (each.weight, each.bias))
    names = {id(each): name for name, each in network.module.named_parameters()}
    for parameter, start in _flat_starts(network).items():
        if uses[start] != 1:
            how = "used more than once" if uses[start] else "not used"
            raise Unsupported(f"its parameter {names[parameter]} is {how}")
    if network.size > network.trainable:
        raise Unsupported("it has buffers or frozen parameters")
    return program


def _flat_starts(network: Network) -> dict[int, int]:
    """Where each parameter, by its id, starts in the flat vector."""
    starts = accumulate((each.numel() for each in network.parameters), initial=0)
    return dict(zip(map(id, network.parameters), starts, strict=False))


class _Tracer(fx.Tracer):
    """Goes into torch's own layers too, so that a layer and its function are listed alike."""

    def __init__(self) -> None:
        super().__init__()
        self.inside: list[nn.Module] = []

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.inside.append(m)
        result = forward(*args, **kwargs)
        self.inside.pop()
        return result

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["layer"] = self.inside[-1] if self.inside else None
        return node


def _trace(network: Network, training: bool) -> tuple[nn.Module, fx.Graph]:
    """What Python does while the module is traced would happen only once, so it must be nothing."""
    # Inside another module, this one is called as usual, with its hooks and default arguments.
    root, tracer = nn.Sequential(network.module).train(training), _Tracer()
    state, draws = network.digest(), generator_states()
    try:
        graph = tracer.trace(root)
    except Exception as error:
        place = network.describe(tracer.inside[-1] if tracer.inside else network.module)
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise Unsupported(f"torch.fx cannot trace {place} ({cause})") from None
    if generator_states() != draws:
        raise Unsupported("its forward draws random numbers, other than by dropout")
    replaced = any(isinstance(each, fx.Proxy) for each in network.module.buffers())
    if replaced or network.digest() != state:
        raise Unsupported("its forward changes its own attributes or weights")
    return root, graph


class _Lister(fx.Interpreter):
    """Runs a traced module on some rows, which gives each tensor's shape, and lists what it does.

    A method `on_name` takes the arguments of torch's `name`, and returns the operation's number.
    """

    def __init__(
        self, network: Network, traced: tuple[nn.Module, fx.Graph], drops: bool = True
    ) -> None:
        super().__init__(traced[0], garbage_collect_values=False, graph=traced[1])
        self.extra_traceback = False
        self._network, self._drops, self._starts = network, drops, _flat_starts(network)
        self._operations: list[Operation] = []
        self._numbers: dict[fx.Node, int] = {}

    def list(self, rows: Tensor) -> Program:
        self._rows = len(rows)
        try:
            with torch.no_grad():
                self.run(rows.clone())
        except (TypeError, ValueError, RuntimeError, LookupError, AttributeError) as error:
            # The module itself ran on these rows, so the torch trainer can still take it.
            raise Unsupported(f"its trace fails at `{self._name}` ({error})") from None
        logits = self._numbers[next(iter(reversed(self.graph.nodes)))]
        return assemble(self._operations, logits, self._network.trainable, self._network.objective)

    def run_node(self, n: fx.Node) -> Any:
        self._node = n
        self._result = result = super().run_node(n)
        if n.op == "placeholder":
            self._numbers[n] = self._append(Kind.INPUT)
        elif n.op == "output":
            self._numbers[n] = self._number(n.args[0])
        elif n.op != "get_attr" and not isinstance(result, int | torch.Size):
            self._numbers[n] = number = self._translate(n)
            changed = next(iter(n.all_input_nodes))
            in_place = self._name.endswith("_") or n.kwargs.get("inplace")
            if in_place and changed in self._numbers:
                old = self._numbers[changed]
                self._numbers |= {each: number for each, at in self._numbers.items() if at == old}
        return result

    @property
    def _name(self) -> str:
        return str(getattr(self._node.target, "__name__", self._node.target))

    def _translate(self, node: fx.Node) -> int:
        name = "reshape" if self._name in _RESHAPES else self._name.removesuffix("_")
        method: Any = getattr(self, f"on_{_ALIASES.get(name, name)}", None)
        self._require(method is not None and isinstance(self._result, Tensor))
        try:
            inspect.signature(method).bind(*node.args, **node.kwargs)
        except TypeError:
            self._require(False)
        return int(method(*node.args, **node.kwargs))

    def _require(self, condition: bool, fault: str = "which the kernel does not have") -> None:
        if not condition:
            place = self._network.describe(self._node.meta["layer"] or self._network.module)
            raise Unsupported(f"{place} uses `{self._name}`, {fault}")

    def _number(self, source: Any) -> int:
        self._require(source in self._numbers, "on something that does not come from the rows")
        return self._numbers[source]

    def _width(self, tensor: Tensor) -> int:
        by_row = tensor.ndim in (1, 2) and len(tensor) == self._rows
        self._require(by_row and tensor.is_floating_point(), "on other than a vector for each row")
        return tensor.numel() // self._rows

    def _append(self, kind: Kind, *sources: int, **fields: Any) -> int:
        plain = not any(isinstance(value, fx.Node) for value in fields.values())
        self._require(plain, "with a setting that is computed")
        fields.setdefault("width", self._width(self._result))
        self._operations.append(Operation(kind, sources=sources, **fields))
        return len(self._operations) - 1

    def _weighted(self, kind: Kind, source: Any, weight: Any, bias: Any, **fields: Any) -> int:
        number = self._number(source)
        self._require(self.env[source].ndim == self._result.ndim == 2, "across the rows")
        self._require(weight is not None or bias is None, "with biases but no weights")
        for name, node in (("weight", weight), ("bias", bias)):
            if node is not None:
                fields[name] = self._starts.get(id(self.env[node]))
                self._require(fields[name] is not None, "with weights that are frozen or computed")
        self._require(bias is None or self.env[bias].shape == self._result.shape[1:])
        return self._append(kind, number, **fields)

    def on_linear(self, input: Any, weight: Any, bias: Any = None) -> int:
        return self._weighted(Kind.LINEAR, input, weight, bias)

    def on_layer_norm(
        self, input: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> int:
        self._require(isinstance(shape, Sequence) and len(shape) == 1, "across the rows")
        return self._weighted(Kind.NORM, input, weight, bias, constant=eps)

    def _activate(self, function: Function, input: Any, **fields: Any) -> int:
        fields.pop("inplace", None)
        self._require(fields.keys() <= {"constant", "threshold", "dropout"})
        return self._append(Kind.ACTIVATION, self._number(input), function=function, **fields)

    on_relu = partialmethod(_activate, Function.LEAKY_RELU)
    on_silu = partialmethod(_activate, Function.SILU)
    on_sigmoid = partialmethod(_activate, Function.SIGMOID)
    on_tanh = partialmethod(_activate, Function.TANH)

    def on_leaky_relu(self, input: Any, negative_slope: float = 0.01, inplace: bool = False) -> int:
        return self._activate(Function.LEAKY_RELU, input, constant=negative_slope, inplace=inplace)

    def on_elu(self, input: Any, alpha: float = 1.0, inplace: bool = False) -> int:
        return self._activate(Function.ELU, input, constant=alpha, inplace=inplace)

    def on_gelu(self, input: Any, approximate: str = "none") -> int:
        return self._activate(Function.GELU if approximate == "none" else Function.GELU_TANH, input)

    def on_softplus(self, input: Any, beta: float = 1.0, threshold: float = 20.0) -> int:
        return self._activate(Function.SOFTPLUS, input, constant=beta, threshold=threshold)

    def on_dropout(
        self, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> int:
        self._require(p != 1, "at a rate of 1")
        if not (p and training and self._drops):
            return self._number(input)
        return self._activate(Function.IDENTITY, input, dropout=p, inplace=inplace)

    def on_add(self, input: Any, other: Any) -> int:
        if other == 0 or input == 0:  # Python's `sum` starts from 0.
            return self._number(input or other)
        sources = self._number(input), self._number(other)
        self._require(self.env[input].shape == self.env[other].shape, "on tensors of two shapes")
        return self._append(Kind.SUM, *sources)

    def on_cat(self, tensors: Any, dim: int = 0, axis: int = 0) -> int:
        self._require((dim or axis) in (1, -1), "across the rows")
        return self.on_column_stack(tensors)

    def on_column_stack(self, tensors: Any) -> int:
        self._require(isinstance(tensors, Sequence))
        joined, *others = map(self._number, tensors)
        for other in others:
            width = self._operations[joined].width + self._operations[other].width
            joined = self._append(Kind.CONCATENATION, joined, other, width=width)
        return joined

    def on_reshape(self, input: Any, *_shape: Any, **_keywords: Any) -> int:
        number = self._number(input)
        self._require(self._width(self._result) == self._operations[number].width)
        return number

    def on_getitem(self, input: Any, index: Any) -> int:
        parts = index if isinstance(index, tuple) else [index]
        self._require(all(part in (slice(None), ..., None, 0, -1) for part in parts))
        return self.on_reshape(input)
