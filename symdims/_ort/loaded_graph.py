"""This module shows a graph as ONNX Runtime's fusions see it, without the nodes that do nothing."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graph.walks import given_inputs, op_name
from symdims._inference.result import Inference
from symdims._ops import KEEP_ORDER
from symdims._ops.elementwise import NEUTRAL
from symdims._ops.tensor import Tensor
from symdims._rewriter.context import operand
from symdims._rewriter.plan import Input

# The runtime drops these where they do nothing, alone or in pairs. Several fusions also reach across a Cast.
_DROPPED = frozenset([*KEEP_ORDER, "Transpose", "Expand", "Slice", "Dropout", "Cast", "CastLike"])
_MAX_FOLDED_NODES = 64


@dataclass(frozen=True)
class FaultMatch:
    """A fusion would go wrong at this place.

    The fusion needs `edge`, so `optimize` cuts it. `infer` can only keep back what sets the fusion off:
    it gives the two sides of each pair in `apart` different dim names, and declares no rank that
    onnx does not know for the values in `needs_ranks`.
    """

    edge: Input
    apart: tuple[tuple[ir.Value, ir.Value], ...] = ()
    needs_ranks: tuple[ir.Value, ...] = ()


class LoadedGraph:
    """Answers the questions of one attempt to match, and notes which shapes the answers rest on."""

    def __init__(self, inferred: Inference) -> None:
        self.inferred = inferred
        self.needs_ranks: list[ir.Value] = []  # the runtime only sees the pattern if it knows their ranks
        self.needs_sizes: list[ir.Value] = []  # the same for their static sizes

    def __getitem__(self, value: ir.Value) -> Tensor:
        return self.inferred[value]

    def rank(self, value: ir.Value) -> int | None:
        dims = self[value].shape
        return None if dims is None else len(dims)

    def stand_ins(self, value: ir.Value) -> list[ir.Value]:
        """Return `value`, and then each earlier value that may take its place at load."""
        chain = [value]
        while True:
            earlier = self._passed_on(chain[-1])
            if earlier is None:
                return chain
            chain.append(earlier)

    def producer(self, value: ir.Value | None, *ops: str, reshaped: bool = False) -> ir.Node | None:
        """Return the node that may compute `value` at load, if it is one of these operators.

        With `reshaped`, the nodes in between may also change the shape.
        """
        if value is None:
            return None
        between: list[ir.Node] = []
        for each in self.stand_ins(value):
            node = each.producer()
            if node is None:
                break
            if op_name(node) in ops and (reshaped or self._may_have_same_shape(each, value)):
                for dropped in between:
                    self._note_dropped(dropped)
                return node
            between.append(node)
        return None

    def same_tensors(self, value: ir.Value, through: tuple[str, ...] = ("Identity",)) -> list[ir.Value]:
        """Return `value`, and the earlier values that only these operators separate from it."""
        chain = [value]
        node = value.producer()
        while node is not None and op_name(node) in through:
            chain.append(operand(node, 0))
            node = chain[-1].producer()
        return chain

    def origin(self, value: ir.Value) -> ir.Value:
        """Return the earliest value that differs from `value` at most in its element type."""
        return self.same_tensors(value, ("Identity", "Cast"))[-1]

    def is_constant(self, value: ir.Value) -> bool:
        """Return whether the runtime can fold `value`, if it knows every static shape that we know."""
        pending, seen = [value], {value}
        measured: list[ir.Value] = []
        while pending and len(seen) <= _MAX_FOLDED_NODES:
            each = pending.pop()
            if self.inferred.stored(each) is not None:
                continue
            node = each.producer()
            if node is None:
                return False
            inputs = [x for x in given_inputs(node) if x not in seen]
            if op_name(node) == "Shape" and all(self[x].static is not None for x in inputs):
                measured += inputs
                continue
            seen.update(inputs)
            pending += inputs
        if pending:
            return False
        self.needs_sizes += measured
        return True

    def is_one(self, value: ir.Value) -> bool:
        """Return whether `value` is a constant whose only element is 1."""
        tensor = self[value]
        return tensor.fill == 1 and tensor.static is not None and tensor.size == 1 and self.is_constant(value)

    def are_equal(self, node: ir.Node, first: tuple[Dim, ...], second: tuple[Dim, ...]) -> bool:
        """Return whether the dims are proved equal in the graph of `node`."""
        table = self.inferred.table(node.graph)
        return len(first) == len(second) and all(map(table.equal, first, second))

    def _note_dropped(self, node: ir.Node) -> None:
        """Note what tells the runtime that `node` does nothing."""
        inputs = given_inputs(node)
        constants = [value for value in inputs if self.is_constant(value)]
        if constants and node.op_type in NEUTRAL:
            self.needs_ranks += inputs
        elif constants and node.op_type in ("Expand", "Reshape"):
            self.needs_ranks.append(inputs[0])
            self.needs_sizes.append(inputs[0])

    def _may_have_same_shape(self, earlier: ir.Value, value: ir.Value) -> bool:
        node, first, second = value.producer(), self[earlier].shape, self[value].shape
        return node is None or first is None or second is None or self.are_equal(node, first, second)

    def _passed_on(self, value: ir.Value) -> ir.Value | None:
        """Return the input that the producer of `value` may pass on unchanged."""
        node = value.producer()
        if node is None or not node.inputs or value is not node.outputs[0]:
            return None
        op = op_name(node)
        if op in _DROPPED:
            return node.inputs[0]
        if op not in NEUTRAL or len(node.inputs) != 2:
            return None
        first, second = node.inputs
        if second is not None and self[second].fill == NEUTRAL[op]:
            return first
        if first is not None and self[first].fill == NEUTRAL[op] and op not in ("Sub", "Div", "Pow"):
            return second
        return None
