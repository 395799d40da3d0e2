"""What a rewrite wants done, as a value. Making a plan changes nothing; `Editor.commit` carries one out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.condition import Condition
from symdims._algebra.expr import Dim

# A value of the graph, a planned one, or the contents of a new constant.
Operand: TypeAlias = "ir.Value | Planned | Output | NDArray[Any] | ir.TensorProtocol"


@dataclass(frozen=True, eq=False)
class Planned:
    """A node that does not exist yet. As an operand, it stands for its first output."""

    op: str  # with its domain, as in "com.microsoft.Gelu"
    inputs: tuple[Operand | None, ...]
    attributes: Mapping[str, Any]
    output_count: int
    dims: tuple[Dim, ...] | None  # of the first output, where a draft goes on from it
    restates: ir.Node | None = None  # the same node on other operands, whose outputs the kernel may need, read or not

    @property
    def outputs(self) -> list[Output]:
        """Those that a plan does not mention are left out of the node."""
        return [Output(self, position) for position in range(self.output_count)]


class Input(NamedTuple):
    """One input of a node of the graph."""

    node: ir.Node
    position: int


class Output(NamedTuple):
    node: Planned
    position: int


def new(
    op: str, *inputs: Operand | None, outputs: int = 1, dims: Sequence[Dim] | None = None, **attributes: Any
) -> Planned:
    """Attributes that are None are left out. One that later opsets take as an input, such as `axes`, becomes that."""
    stated = {name: value for name, value in attributes.items() if value is not None}
    return Planned(op, inputs, stated, outputs, None if dims is None else tuple(dims))


def ints(numbers: Dim | Sequence[Dim]) -> NDArray[np.int64]:
    return np.array(numbers, np.int64)


# The opset from which these attributes are inputs.
_BECAME_INPUTS = {
    "Slice": (10, ("starts", "ends", "axes", "steps")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
    "ReduceMax": (18, ("axes",)),
}


def in_form_of_opset(planned: Planned, opset: int) -> tuple[list[Operand | None], dict[str, Any]]:
    operands, attributes = list(planned.inputs), dict(planned.attributes)
    since, names = _BECAME_INPUTS.get(planned.op, (0, ()))
    if opset >= since:
        operands += [ints(attributes.pop(name)) for name in names if name in attributes]
    while operands and operands[-1] is None:
        operands.pop()
    return operands, attributes


@dataclass(frozen=True)
class Plan:
    """Each key of `replacements` is a value, or an `Input` of a node whose outputs stay as they are.

    New nodes go before the node of the first key that needs them, and never before that of the very first, so all that
    they read must be defined there. Whatever the replacements leave unused is removed; None stands for a value that is
    unused already.
    """

    replacements: Mapping[Any, Operand | None]
    assumptions: tuple[Condition, ...] = ()  # that input dims are not empty
    fused: Planned | None = None  # the node that the report counts
    inlined: ir.Graph | None = None  # a subgraph whose nodes move out of that node
    growth: int = 0  # the bytes of constants that it adds to the model, less those that it frees
    # The editor takes a new node such as a MatMul to round in its own way. These two tell it what it cannot see.
    is_verbatim: bool = False  # the new nodes are copies, on the same operands
    may_flip_zero: bool = False  # a 0.0 may become -0.0, or the reverse

    @property
    def anchor(self) -> ir.Node | None:
        """The node of the first key. An initializer has none."""
        first: Input | ir.Value = next(iter(self.replacements))
        return first.node if isinstance(first, Input) else first.producer()


class Declined(Exception):
    """A near miss: the pattern is there, but a condition is not proved.

    `reason` is a fixed phrase, so that misses group by it. `unequal` holds the dims that would have to be equal.
    """

    def __init__(self, reason: str, *unequal: tuple[Dim, Dim]) -> None:
        super().__init__(reason)
        self.reason, self.unequal = reason, unequal
