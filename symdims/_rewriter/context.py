"""The node that a rule looks at, and the questions that it may ask about the nodes around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim
from symdims._errors import SymdimsError
from symdims._graph.walks import op_name
from symdims._ops.axis_maps import AxisMap
from symdims._ops.registry import kind
from symdims._ops.tensor import Tensor
from symdims._ort.targets import KERNEL_FLOATS
from symdims._rewriter.constants import read
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import Declined, Input, Operand, Plan

Answer = TypeVar("Answer")
Shaped: TypeAlias = "ir.Value | tuple[Dim, ...] | list[Dim] | None"

_NUMBERS = frozenset([int, float])
_SHAPES = (tuple, list)  # to find that something is no `ir.Value` takes long, since that class has a protocol


class RewriteContext:
    """One node, with what is proved in its graph. No method changes the model, the table or the assumptions."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor, self.node, self.opset, self.target = editor, node, editor.opset, editor.options.target
        self.scope = editor.inferred.scope(node.graph)
        self.table, self.stored, self._tensors = self.scope.table, editor.inferred.stored, editor.tensors

    def __getitem__(self, value: ir.Value) -> Tensor:
        return self._tensors[value]

    @property
    def result(self) -> Tensor:
        return self._tensors[self.node.outputs[0]]

    def dims(self, value: ir.Value) -> tuple[Dim, ...]:
        """In their simplest form. The rank must be known."""
        return tuple(map(self.table.simplify, self[value].dims))

    def replace(self, result: Operand | None) -> Plan | None:
        """The plan that puts `result`, if there is one, in the place of the node's first output."""
        return None if result is None else Plan({self.node.outputs[0]: result})

    def replace_input(self, index: int, value: Operand) -> Plan:
        return Plan({Input(self.node, index): value})

    def allowed(self, *ops: str) -> str | None:
        """The first of these fused operators that the target takes at the model's opset."""
        return next((op for op in ops if self.opset in self.target.operators.get(op, ())), None)

    def decode(self, decoder: Callable[..., Answer], node: ir.Node | None = None) -> Answer | None:
        return self.editor.inferred.decode(decoder, node or self.node)

    def axes(self, node: ir.Node | None = None) -> AxisMap | None:
        node = self.node if node is None else node
        return self.editor.inferred.axis_map(node) if self.editor.kinds[node] else None

    def array(self, value: ir.Value, limit: float) -> NDArray[Any] | None:
        """The contents of `value`, if they are stored or computed by inference, and at most `limit` elements."""
        tensor = self._tensors[value]
        is_known = tensor.elements is not None and _NUMBERS.issuperset(map(type, tensor.elements))
        stored = None if is_known else self.stored(value)
        if not is_known and stored is None:
            return None
        if tensor.dtype is None or (static := tensor.static) is None or math.prod(static) > limit:
            return None
        return np.array(tensor.elements, tensor.dtype.numpy()).reshape(static) if stored is None else read(stored)

    def same_dims(self, first: Shaped, second: Shaped) -> bool:
        """Whether two shapes, or those of two values, are known and proved equal."""
        a = first if first is None or isinstance(first, _SHAPES) else self._tensors[first].shape
        b = second if second is None or isinstance(second, _SHAPES) else self._tensors[second].shape
        return a is not None and b is not None and (a == b or (len(a) == len(b) and all(map(self.table.equal, a, b))))

    def unproved_broadcast(self, dims: Sequence[Dim], target: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
        """The dims that are neither 1 nor proved equal to their counterpart."""
        return [pair for pair in zip(reversed(dims), reversed(target)) if pair[0] != 1 and not self.table.equal(*pair)]

    def require_float(self, value: ir.Value) -> None:
        """The fused kernels compute in float32, which would cost a float64 model its accuracy."""
        if self[value].dtype not in KERNEL_FLOATS:
            raise Declined("the element type is not float32 or float16")

    def require_dims(self, value: ir.Value) -> tuple[Dim, ...]:
        if (dims := self[value].shape) is None:
            raise Declined("the rank is unknown")
        return dims

    def require_equal(self, reason: str, *pairs: tuple[Dim, Dim]) -> None:
        if unequal := [pair for pair in pairs if not self.table.equal(*pair)]:
            raise Declined(reason, *unequal)


Rewrite: TypeAlias = Callable[[RewriteContext], Plan | None]


class Rule(NamedTuple):
    anchors: frozenset[str | None]
    after: frozenset[str]
    apply: Rewrite


def on(*anchors: str | None, after: Iterable[str] = ()) -> Callable[[Rewrite], Rule]:
    """Make a rule for these operators, or for all if none is given. It takes effect where a rule set lists it.

    `after` only saves time: the rule finds nothing unless one of these standard operators computes an input.
    """
    return lambda apply: Rule(frozenset(anchors), frozenset(after), apply)


def producer(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that computes `value`, if it is one of these operators."""
    if value is None or (node := value.producer()) is None:
        return None
    return node if (op_name(node) if node.domain else node.op_type) in ops and kind(node) else None


def sole_user(value: ir.Value) -> ir.Node | None:
    """The only node that reads `value`, if it is in the same graph and `value` is no output."""
    users = value.consumers()
    return users[0] if len(users) == 1 and users[0].graph is value.graph and not value.is_graph_output() else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs of an operator that has no optional ones."""
    inputs = node.inputs
    return (
        [operand(node, index) for index in range(len(inputs))] if None in inputs else cast("list[ir.Value]", [*inputs])
    )


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    inputs = node.inputs
    if index >= len(inputs) or (value := inputs[index]) is None:
        raise SymdimsError(f"{node.op_type} {node.name or node.outputs[0].name!r} lacks input {index}, which it needs")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    inputs = node.inputs
    return inputs[index] if index < len(inputs) else None
