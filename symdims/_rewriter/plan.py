"""A plan says what a rewrite wants done. To make one changes nothing; `Editor.commit` carries it out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.condition import Condition
from symdims._algebra.expr import Dim
from symdims._ops import RANDOM

GUARD = "guard"  # Rules of this name keep a runtime from going wrong, and cannot be skipped.
# Two equal nodes of these operators stay two. Runtimes match a quantized operator together with its
# own DequantizeLinear, and an Identity is only there for its name.
NEVER_MERGED = frozenset([*RANDOM, "Dropout", "DequantizeLinear", "Identity"])

END = 2**63 - 1  # A Slice that ends here goes to the end of its axis.

# An operand is a value of the graph, a planned one, or the contents of a new constant.
Operand: TypeAlias = "ir.Value | Planned | Output | NDArray[Any] | ir.TensorProtocol"


@dataclass(frozen=True, eq=False)
class Planned:
    """This node does not exist yet. As an operand, it stands for its first output."""

    op: str  # It includes the domain, as in "com.microsoft.Gelu".
    inputs: tuple[Operand | None, ...]
    attributes: Mapping[str, Any]
    output_count: int
    dims: tuple[Dim, ...] | None  # A PlanBuilder needs these dims of the first output.
    # A clone of a node keeps all of that node's outputs, since the kernel may need them, read or not.
    clone_of: ir.Node | None = None

    @property
    def outputs(self) -> list[Output]:
        """An output that the plan does not use is left out of the node."""
        return [Output(self, position) for position in range(self.output_count)]


@dataclass(frozen=True, eq=False)
class PlannedGraph:
    """This is a subgraph of a planned node.

    It gets `first_nodes`, and the nodes that depend on these or on `inputs`. All others stay outside.
    """

    outputs: Mapping[Planned, ir.TypeAndShape]
    inputs: Sequence[ir.Value] = ()  # These are new values, each with its type.
    first_nodes: Sequence[Planned] = ()


class Input(NamedTuple):
    """This stands for one input of a node of the graph."""

    node: ir.Node
    position: int

    @property
    def value(self) -> ir.Value | None:
        return self.node.inputs[self.position]


class Output(NamedTuple):
    """This stands for one output of a planned node."""

    node: Planned
    position: int


def new(
    op: str, *inputs: Operand | None, outputs: int = 1, dims: Sequence[Dim] | None = None, **attributes: Any
) -> Planned:
    """Plan a node, as in `new("Unsqueeze", x, axes=[0])`. Attributes that are None are left out.

    An attribute that the model's opset takes as an input, such as `axes`, becomes that input.
    """
    stated = {name: value for name, value in attributes.items() if value is not None}
    return Planned(op, inputs, stated, outputs, None if dims is None else tuple(dims))


def ints(numbers: Dim | Sequence[Dim]) -> NDArray[np.int64]:
    """Return the contents of an int64 constant."""
    return np.array(numbers, np.int64)


# From this opset on, these attributes are inputs.
_BECAME_INPUTS = {
    "Slice": (10, ("starts", "ends", "axes", "steps")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
    **dict.fromkeys(["ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin"], (18, ("axes",))),
    **dict.fromkeys(["ReduceProd", "ReduceSumSquare"], (18, ("axes",))),
    "ReduceSum": (13, ("axes",)),
}


def in_form_of_opset(planned: Planned, opset: int) -> tuple[list[Operand | None], dict[str, Any]]:
    """Return the node's inputs and attributes, as this opset takes them."""
    operands = list(planned.inputs)
    attributes = dict(planned.attributes)
    since, names = _BECAME_INPUTS.get(planned.op, (0, ()))
    if opset >= since:
        operands += [ints(attributes.pop(name)) for name in names if name in attributes]
    while operands and operands[-1] is None:
        operands.pop()
    return operands, attributes


@dataclass(frozen=True)
class Plan:
    """Each key of `replacements` is a value, or an `Input` of a node whose outputs stay as they are.

    A new node is inserted at the node of the first key that needs it, or at `anchor` if that comes
    later, so all that it reads must be defined there. Whatever the replacements leave unused is
    removed. None stands for a value that is unused already.
    """

    replacements: Mapping[Any, Operand | None]
    assumptions: tuple[Condition, ...] = ()  # These say that input dims are not 0.
    fused: Planned | None = None  # The report counts this node.
    inlined: ir.Graph | None = None  # The nodes of this subgraph move in front of the anchor.
    growth: int = 0  # The constants of the model grow by so many bytes, or shrink.
    # The editor assumes that a new MatMul or the like rounds in its own way. These two tell it more.
    is_verbatim: bool = False  # The new nodes are copies, on the same operands.
    may_flip_zero: bool = False  # A 0.0 may become -0.0, or the reverse.

    @property
    def anchor(self) -> ir.Node | None:
        """The anchor is the node of the first key. An initializer has none."""
        return node_of(next(iter(self.replacements)))


def node_of(key: Input | ir.Value) -> ir.Node | None:
    """Return the node that a key of a plan's replacements belongs to."""
    if isinstance(key, Input):
        return key.node
    return key.producer()


class Declined(Exception):
    """A rule raises this for a near miss: the pattern is there, but a condition is not proved.

    `reason` is a fixed phrase, so that the report can group misses by it. `unequal` holds the
    dims that would have to be equal.
    """

    def __init__(self, reason: str, *unequal: tuple[Dim, Dim]) -> None:
        super().__init__(reason)
        self.reason = reason
        self.unequal = unequal
