"""A rule looks at one node, and may ask these questions about the graph around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim
from symdims._errors import SymdimsError
from symdims._graph.walks import op_name
from symdims._inference.result import Inference
from symdims._ops.axis_maps import AxisMap
from symdims._ops.registry import kind
from symdims._ops.tensor import Tensor
from symdims._ort.targets import KERNEL_FLOATS
from symdims._rewriter.budget import OverBudget
from symdims._rewriter.constants import Storage, read
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.plan import Declined, Input, Operand, Plan

Answer = TypeVar("Answer")
Shaped: TypeAlias = "ir.Value | tuple[Dim, ...] | list[Dim] | None"

_NUMBERS = frozenset([int, float])
# `isinstance(x, ir.Value)` is slow to say no, because that class has a protocol.
_SHAPES = (tuple, list)


class GraphFacts:
    """This read-only view tells what is proved in one graph, by default the main graph.

    It stays up to date while the editor commits plans. No method changes the model, the
    equivalence table or the assumptions. `facts[value]` is what is known of a tensor.
    """

    def __init__(self, editor: Editor, graph: ir.Graph | None = None) -> None:
        self._editor = editor
        self._tensors = editor.tensors
        self.model = editor.model
        self.inferred: Inference = editor.inferred
        self.opset = editor.opset
        self.target = editor.options.target
        self.scope = self.inferred.scope(graph)
        self.table = self.scope.table
        self.stored = self.inferred.stored

    def at(self, node: ir.Node) -> RewriteContext:
        """Return the context in which a rule looks at `node`."""
        return RewriteContext(self._editor, node)

    @property
    def options(self) -> Options:
        return self._editor.options

    @property
    def positions(self) -> Mapping[ir.Node, tuple[float, ...]]:
        """Each node that may run has a key here, and the keys sort in the order of execution."""
        return self._editor.positions

    @property
    def outer(self) -> Mapping[ir.Graph, ir.Graph | None]:
        """This maps each subgraph that may run to the graph around it."""
        return self._editor.outer

    @property
    def edits(self) -> int:
        """This count grows whenever the model changes."""
        return self._editor.edits

    @property
    def storage(self) -> Storage:
        return self._editor.storage

    @property
    def memo(self) -> dict[Hashable, Any]:
        """A rule may cache its own findings here, under its own key, until the round ends."""
        return self._editor.memo

    def __getitem__(self, value: ir.Value) -> Tensor:
        return self._tensors[value]

    def kind(self, node: ir.Node) -> str | None:
        """Return the node's operator, or None if it has a form that the rules do not know."""
        return self._editor.kind(node)

    def in_order(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Return `nodes` in the order of execution."""
        return sorted(nodes, key=self.positions.__getitem__)

    def is_frozen(self, node: ir.Node) -> bool:
        """Return whether `node` must stay, because ONNX Runtime must learn no more of its shape."""
        return not self._editor.frozen.isdisjoint(node.outputs)

    def keeps_last_bit(self, node: ir.Node) -> bool:
        """Return whether a later node, such as a Floor, needs the node's results bit for bit."""
        return not self._editor.sensitive.keep_last_bit.isdisjoint(node.outputs)

    def objection(self, plan: Plan) -> str | None:
        """Return the reason why the editor would refuse `plan`, if there is one."""
        return self._editor.objection(plan)

    def dims(self, value: ir.Value) -> tuple[Dim, ...]:
        """Return the dims of `value` in their simplest form. The rank must be known."""
        return tuple(map(self.table.simplify, self[value].dims))

    def allowed(self, *ops: str) -> str | None:
        """Return the first of these fused operators that the target takes at the model's opset."""
        for op in ops:
            if self.opset in self.target.operators.get(op, ()):
                return op
        return None

    def decode(self, decoder: Callable[..., Answer], node: ir.Node) -> Answer | None:
        """Return what `decoder` reads from the node's attributes and operands, if they are known."""
        return self.inferred.decode(decoder, node)

    def axes(self, node: ir.Node) -> AxisMap | None:
        """Return the node's axis map, if it has one."""
        if self._editor.kind(node):
            return self.inferred.axis_map(node)
        return None

    def array(self, value: ir.Value, limit: float) -> NDArray[Any] | None:
        """Return the contents of `value`, if they are known and have at most `limit` elements."""
        tensor = self._tensors[value]
        stored = None
        if tensor.elements is None or not _NUMBERS.issuperset(map(type, tensor.elements)):
            stored = self.stored(value)
            if stored is None:
                return None
        shape = tensor.static
        if tensor.dtype is None or shape is None or math.prod(shape) > limit:
            return None
        if stored is not None:
            return read(stored)
        return np.array(tensor.elements, tensor.dtype.numpy()).reshape(shape)

    def same_dims(self, first: Shaped, second: Shaped) -> bool:
        """Return whether two shapes, or those of two values, are known and proved equal."""
        if first is not None and not isinstance(first, _SHAPES):
            first = self._tensors[first].shape
        if second is not None and not isinstance(second, _SHAPES):
            second = self._tensors[second].shape
        if first is None or second is None or len(first) != len(second):
            return False
        return first == second or all(map(self.table.equal, first, second))

    def unproved_broadcast(self, dims: Sequence[Dim], target: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
        """Return the dims that are neither 1 nor proved equal, each with its counterpart."""
        pairs = zip(reversed(dims), reversed(target))
        return [pair for pair in pairs if pair[0] != 1 and not self.table.equal(*pair)]

    def require_budget(self, growth: int) -> None:
        """Raise OverBudget unless the constants may grow by so many bytes. That ends the rule."""
        if not self._editor.budget.allows(growth):
            raise OverBudget

    def require_float(self, value: ir.Value) -> None:
        """The fused kernels compute in float32, which would cost a float64 model its accuracy."""
        if self[value].dtype not in KERNEL_FLOATS:
            raise Declined("the element type is not float32 or float16")

    def require_dims(self, value: ir.Value) -> tuple[Dim, ...]:
        """Return the dims of `value`, or decline if its rank is unknown."""
        dims = self[value].shape
        if dims is None:
            raise Declined("the rank is unknown")
        return dims

    def require_equal(self, reason: str, *pairs: tuple[Dim, Dim]) -> None:
        """Decline for this reason, unless the dims of each pair are proved equal."""
        unequal = [pair for pair in pairs if not self.table.equal(*pair)]
        if unequal:
            raise Declined(reason, *unequal)


class RewriteContext(GraphFacts):
    """A rule gets the node that it looks at, with the facts of that node's graph."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        GraphFacts.__init__(self, editor, node.graph)
        self.node = node

    @property
    def result(self) -> Tensor:
        """This is what is known of the node's first output."""
        return self._tensors[self.node.outputs[0]]

    def decode(self, decoder: Callable[..., Answer], node: ir.Node | None = None) -> Answer | None:
        return self.inferred.decode(decoder, node or self.node)

    def axes(self, node: ir.Node | None = None) -> AxisMap | None:
        return super().axes(node or self.node)

    def replace(self, result: Operand | None) -> Plan | None:
        """Return the plan that replaces the node's first output by `result`, if there is one."""
        if result is None:
            return None
        return Plan({self.node.outputs[0]: result})

    def replace_input(self, index: int, value: Operand) -> Plan:
        """Return the plan that gives the node another input."""
        return Plan({Input(self.node, index): value})


Rewrite: TypeAlias = Callable[[RewriteContext], Plan | None]


class Rule(NamedTuple):
    """A rule is a rewrite, with the operators on which it is tried. `on` makes one."""

    anchors: frozenset[str | None]
    after: frozenset[str]
    apply: Rewrite


def on(*anchors: str | None, after: Iterable[str] = ()) -> Callable[[Rewrite], Rule]:
    """Make a rule for these operators, or for all if none is given. A rule set must list it.

    `after` only saves time: the rule is tried only if one of those operators computes an input.
    """
    return lambda apply: Rule(frozenset(anchors), frozenset(after), apply)


def producer(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """Return the node that computes `value`, if it is one of these operators in a known form."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return None
    # This is the hottest line of the rules, so it spares standard nodes the call.
    op = op_name(node) if node.domain else node.op_type
    if op in ops and kind(node):
        return node
    return None


def input_of(value: ir.Value | None, *ops: str) -> ir.Value | None:
    """Return `x` if `value` is `Op(x, ...)` for one of these operators."""
    node = producer(value, *ops)
    if node is None:
        return None
    return operand(node, 0)


def sole_user(value: ir.Value) -> ir.Node | None:
    """Return the only node that reads `value`, if it is in the same graph and `value` is no output."""
    users = value.consumers()
    if len(users) == 1 and users[0].graph is value.graph and not value.is_graph_output():
        return users[0]
    return None


def operands(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of an operator that has no optional ones."""
    inputs = node.inputs
    if None in inputs:
        operand(node, inputs.index(None))  # This raises the error.
    return cast("list[ir.Value]", [*inputs])


def operand(node: ir.Node, index: int) -> ir.Value:
    """Return an input that the operator requires."""
    inputs = node.inputs
    if index >= len(inputs) or (value := inputs[index]) is None:
        name = node.name or node.outputs[0].name
        raise SymdimsError(f"{node.op_type} {name!r} lacks input {index}, which it needs")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    """Return an input of `node`, or None if it is left out."""
    inputs = node.inputs
    if index < len(inputs):
        return inputs[index]
    return None
