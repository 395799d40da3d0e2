"""Tables of cos and sin with a column for each lane: prove that a pair has one angle, and keep one column for it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from symdims._ops import ELEMENTWISE, KEEP_ORDER
from symdims._ops.layout import permutation
from symdims._ops.slicing import cuts
from symdims._rewriter.context import RewriteContext, operand, operands, producer
from symdims._rewriter.plan import Operand, new
from symdims._rewriter.plan_builder import added_ones
from symdims.fusions._lanes import axis_from_back, trace, unpaired

_MAX_TABLE_NODES = 64
_MAX_TABLE_ELEMENTS = 1 << 24
_MAX_DEPTH = 6
_MAX_PARTS = 4


def has_equal_pairs(context: RewriteContext, table: ir.Value, interleaved: bool) -> bool:
    """Whether both lanes of each pair are proved to hold the same number."""
    pending, budget = [table], _MAX_TABLE_NODES
    while pending:
        value, budget = pending.pop(), budget - 1
        if (dims := context[value].shape) is None or budget < 0:
            return False
        if not dims or dims[-1] == 1:
            continue
        lanes = trace(context, value)
        if lanes is not None and np.array_equal(*unpaired(lanes.picks, interleaved)):
            continue
        if (inputs := _lanewise_inputs(context, value, interleaved)) is not None:
            pending += inputs
            continue
        array = context.array(value, _MAX_TABLE_ELEMENTS)
        if array is None or not np.array_equal(*unpaired(array, interleaved)):
            return False
    return True


def _lanewise_inputs(context: RewriteContext, value: ir.Value, interleaved: bool) -> list[ir.Value] | None:
    """The inputs of the node that computes `value`, if it treats all lanes alike and keeps each pair together."""
    if node := producer(value, *ELEMENTWISE):
        return operands(node)
    if node := producer(value, "Concat"):
        keeps_pairs = interleaved and all(_has_even_width(context, part) for part in operands(node))
        return operands(node) if keeps_pairs or axis_from_back(context, node) not in (-1, None) else None
    node = producer(value, *KEEP_ORDER, "Expand", "Transpose", "Slice", "Gather", "GatherND")
    dims = None if node is None else context[operand(node, 0)].shape
    if node is None or not dims or dims[-1] != context[value].dims[-1]:
        return None
    return None if _touches_last_axis(context, node, len(dims)) else [operand(node, 0)]


def _touches_last_axis(context: RewriteContext, node: ir.Node, rank: int) -> bool:
    if node.op_type == "Transpose":
        return (context.decode(permutation, node) or [-1])[-1] != rank - 1
    if node.op_type == "Slice":
        return (made := context.decode(cuts, node)) is None or any(cut.axis == rank - 1 for cut in made)
    if node.op_type == "Gather":
        return axis_from_back(context, node) == -1
    if node.op_type == "GatherND":
        indices = context[operand(node, 1)].shape
        return not indices or not context.table.at_least(
            rank - 1, indices[-1] + node.attributes.get_int("batch_dims", 0)
        )
    return False


def _has_even_width(context: RewriteContext, value: ir.Value) -> bool:
    dims = context[value].shape
    return dims is not None and bool(dims) and dims[-1] % 2 == 0


def halved(context: RewriteContext, table: ir.Value, width: int, interleaved: bool) -> Operand:
    """One column for each pair of a table that has equal pairs."""
    end, step = (width, 2) if interleaved else (width // 2, 1)
    undoubled = _undoubled(context, table, interleaved, _MAX_DEPTH)
    return new("Slice", table, starts=[0], ends=[end], axes=[-1], steps=[step]) if undoubled is None else undoubled


def _undoubled(context: RewriteContext, value: ir.Value, interleaved: bool, depth: int) -> Operand | None:
    """What `value` would be if its lanes had never been repeated, which spares both that and the Slice."""
    if (dims := context[value].shape) is None:
        return None
    if not dims or dims[-1] == 1:
        return value
    if (single := _repeated(context, value, interleaved)) is not None:
        return single
    node = producer(value, *ELEMENTWISE, "Concat", "Unsqueeze", "Transpose", "Gather")
    inputs = _lanewise_inputs(context, value, interleaved)
    if not depth or node is None or node.graph is not context.node.graph or inputs is None or len(inputs) > _MAX_PARTS:
        return None
    halves = []
    for each in inputs:
        if (half := _undoubled(context, each, interleaved, depth - 1)) is None:
            return None
        halves.append(half)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return new(node.op_type, *halves, *node.inputs[len(halves) :], **attributes)


def _repeated(context: RewriteContext, value: ir.Value, interleaved: bool) -> Operand | None:
    """The earlier value whose lanes `value` holds twice each, with as many axes."""
    lanes, earlier = trace(context, value), value
    if lanes is None or not np.array_equal(*(halves := unpaired(lanes.picks, interleaved))):
        return None
    for _ in range(_MAX_DEPTH):
        if earlier is lanes.source or (node := earlier.producer()) is None or not node.inputs:
            break
        if lanes.picking(halves[0]).matches(trace(context, earlier := operand(node, 0))):
            own, leading = context.dims(earlier)[:-1], context.dims(value)[:-1]
            if axes := added_ones(context.table, own, leading):
                return new("Unsqueeze", earlier, axes=axes)
            if context.same_dims(own, leading):
                return earlier
    return None
