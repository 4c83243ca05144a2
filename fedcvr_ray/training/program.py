"""A model as the list of row-wise operations that the kernel runs. Plain data, without numba."""

from collections import Counter
from enum import IntEnum, auto
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from fedcvr_ray.training.objective import BINARY, Objective


class Kind(IntEnum):
    """What an operation does with each row of its sources."""

    INPUT = auto()
    LINEAR = auto()
    NORM = auto()
    ACTIVATION = auto()
    SUM = auto()
    CONCATENATION = auto()
    HEAD = auto()
    """A linear layer with one output, which is added to the logit."""
    OUTPUT = auto()
    """Adds a source of one column to the logit."""
    OUTPUTS = auto()
    """Takes a source's columns as the logits of several classes."""
    INTERCEPTS = auto()
    """The intercepts of a model of hazards, which its loss adds to the logit."""


class Function(IntEnum):
    """What an activation applies to each number."""

    IDENTITY = auto()
    LEAKY_RELU = auto()
    ELU = auto()
    GELU = auto()
    GELU_TANH = auto()
    SILU = auto()
    SIGMOID = auto()
    TANH = auto()
    SOFTPLUS = auto()


class Operation(NamedTuple):
    kind: Kind
    width: int
    """The number of columns in its result."""
    sources: tuple[int, ...] = ()
    """The earlier operations whose results it reads."""
    weight: int | None = None
    bias: int | None = None
    """Where each of the two starts in the flat vector."""
    function: Function = Function.IDENTITY
    constant: float = 0.0
    """LeakyReLU's slope, ELU's alpha, softplus's beta or LayerNorm's epsilon."""
    threshold: float = 0.0
    """Softplus is linear above it."""
    rectified: bool = False
    """Whether ReLU follows a linear layer or a LayerNorm."""
    dropout: float = 0.0
    """The rate of the dropout that follows an activation, or the ReLU of `rectified`."""
    feeds_bias: bool = True
    """Whether its result ends in the constant 1 that a linear layer's biases multiply."""


class Program(NamedTuple):
    """The input comes first. The heads and outputs come last, and the logit is their sum."""

    operations: tuple[Operation, ...]
    size: int
    """The length of the flat vector."""
    torch_layout: bool = False
    """Whether the flat vector holds a linear layer's weights as outputs x inputs."""
    objective: Objective = BINARY

    @property
    def features(self) -> int:
        return self.operations[0].width


@lru_cache(maxsize=64)
def dense_program(
    widths: tuple[int, ...], dropout: float = 0.0, objective: Objective = BINARY
) -> Program:
    """A ReLU network whose flat vector holds each layer as an (inputs + 1) x outputs matrix."""
    operations, size = [Operation(Kind.INPUT, widths[0])], 0
    for source, (inputs, outputs) in enumerate(pairwise(widths)):
        layer = Operation(Kind.HEAD, outputs, (source,), size, size + inputs * outputs)
        if source + 2 < len(widths):
            layer = layer._replace(kind=Kind.LINEAR, rectified=True, dropout=dropout)
        elif outputs > 1:
            layer = layer._replace(kind=Kind.LINEAR)
        operations.append(layer)
        size += (inputs + 1) * outputs
    if widths[-1] > 1:
        operations.append(Operation(Kind.OUTPUTS, widths[-1], (len(operations) - 1,)))
    return _program(operations, size + len(objective.ends), False, objective)


def _program(
    operations: list[Operation], size: int, torch_layout: bool, objective: Objective
) -> Program:
    """Any intercepts end the flat vector."""
    if intervals := len(objective.ends):
        operations = [*operations, Operation(Kind.INTERCEPTS, intervals, weight=size - intervals)]
    return Program(tuple(operations), size, torch_layout, objective)


def assemble(listed: list[Operation], logits: int, size: int, objective: Objective) -> Program:
    """The program for a torch module's operations, of which number `logits` gives its output."""
    operations = dict(enumerate(listed))
    readers = Counter([logits])
    for number in reversed(range(1, len(listed))):
        if readers[number]:
            readers.update(listed[number].sources)
        else:
            del operations[number]
    _fuse(operations, readers)
    if objective.width > 1:
        heads = [Operation(Kind.OUTPUTS, objective.width, (logits,))]
    else:
        heads = _take_heads(operations, readers, logits)
    body: list[Operation] = []
    numbers: dict[int, int] = {}

    def renumbered(operation: Operation) -> Operation:
        sources = tuple(numbers[source] for source in operation.sources)
        if operation.kind in (Kind.LINEAR, Kind.HEAD) and operation.bias is None:
            # It reads a copy without the constant 1, which would count in its gradient's norm.
            body.append(
                Operation(Kind.ACTIVATION, body[sources[0]].width, sources, feeds_bias=False)
            )
            sources = (len(body) - 1,)
        return operation._replace(sources=sources)

    for number, operation in operations.items():
        body.append(renumbered(operation))
        numbers[number] = len(body) - 1
    heads = [renumbered(head) for head in heads]
    return _program([*body, *heads], size, True, objective)


def _fuse(operations: dict[int, Operation], readers: Counter[int]) -> None:
    """Merges a ReLU or a dropout with the operation before it, if nothing else reads that one."""
    for number, operation in list(operations.items()):
        if operation.kind != Kind.ACTIVATION or readers[operation.sources[0]] > 1:
            continue
        source = operations[operation.sources[0]]
        is_relu = operation.function == Function.LEAKY_RELU and not operation.constant
        activated = source.rectified or source.kind == Kind.ACTIVATION
        if is_relu and source.kind in (Kind.LINEAR, Kind.NORM):
            operations[number] = source._replace(rectified=True)
        elif operation.dropout and activated and not source.dropout:
            operations[number] = source._replace(dropout=operation.dropout)
        else:
            continue
        del operations[operation.sources[0]]


def _take_heads(
    operations: dict[int, Operation], readers: Counter[int], logits: int
) -> list[Operation]:
    """Removes the sums and linear layers that end the module, and returns the logit's terms."""
    heads, terms = [], [logits]
    for number in terms:
        term = operations[number]
        # A head's weights and bias are one stretch of the flat vector.
        is_head = term.kind == Kind.LINEAR and not term.rectified
        is_head = is_head and term.bias in (None, (term.weight or 0) + _inputs(operations, term))
        if readers[number] == 1 and term.kind == Kind.SUM:
            terms += operations.pop(number).sources
        elif readers[number] == 1 and is_head:
            heads.append(operations.pop(number)._replace(kind=Kind.HEAD))
        else:
            heads.append(Operation(Kind.OUTPUT, 1, (number,)))
    return heads


def _inputs(operations: dict[int, Operation], layer: Operation) -> int:
    return operations[layer.sources[0]].width
