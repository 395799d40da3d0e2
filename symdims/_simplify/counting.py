"""These rewrites find that positions which count up have equal differences.

transformers looks for several sequences in one row with `CumSum(diff(positions) != 1)`, even where
the positions are a Range. All of that is 0, and the causal mask is left.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, symbols
from symdims._inference.table import EquivalenceTable
from symdims._ops.slicing import cuts
from symdims._ops.tensor import DataType
from symdims._rewriter.context import GraphFacts, RewriteContext, on, operand, operands, producer
from symdims._rewriter.matching import axis_of
from symdims._rewriter.plan import Plan, ints, new
from symdims._rewriter.plan_builder import EXPAND_OPSET, PlanBuilder

_MAX_DEPTH = 8


class _Counter(NamedTuple):
    """Each row of a tensor holds `first + step*i` at the position `i` of its last axis."""

    first: Dim
    step: Dim


@on("Sub", after=["Slice"])
def subtract_counters(context: RewriteContext) -> Plan | None:
    """Rewrite `(a + step*i) - (b + step*i) -> a - b`, expanded to the same shape."""
    shape = context.result.shape
    if not shape or context.result.dtype is not DataType.INT64 or context.opset < EXPAND_OPSET:
        return None
    if context.result.elements is not None:
        return None
    for assumes in (False, True):  # `x[:1]` has one position only if `x` has any.
        builder = PlanBuilder(context, operands(context.node))
        if assumes and not builder.assume_nonempty(*(atom.dim for atom in symbols(shape[-1]))):
            return None
        difference = _counter(context, builder.table, context.node.outputs[0], _MAX_DEPTH)
        if difference is not None and difference.step == 0 and isinstance(difference.first, int):
            dims = builder.vector([builder.table.simplify(dim) for dim in shape])
            return Plan({context.node.outputs[0]: new("Expand", ints(difference.first), dims)}, builder.assumptions)
    return None


@on("CumSum")
def drop_sum_of_zeros(context: RewriteContext) -> Plan | None:
    """Rewrite `CumSum(zeros) -> zeros`, for integers."""
    x = operand(context.node, 0)
    if context[x].dtype is DataType.INT64 and context[x].fill == 0:
        return context.replace(x)
    return None


def _counter(facts: GraphFacts, table: EquivalenceTable, value: ir.Value, depth: int) -> _Counter | None:
    """Return the first element and the step, if `value` is proved to count along its last axis."""
    tensor = facts[value]
    if isinstance(tensor.fill, int):
        return _Counter(tensor.fill, 0)
    if tensor.ramp:
        return _Counter(*tensor.ramp)
    node = producer(value, "Unsqueeze", "Reshape", "Expand", "Tile", "Slice", "Add", "Sub", "Concat")
    if node is None or not depth or not tensor.shape:
        return None
    sources = operands(node) if node.op_type in ("Add", "Sub", "Concat") else [operand(node, 0)]
    counters = []
    lengths = []
    for source in sources:
        counter = _counter(facts, table, source, depth - 1)
        dims = facts[source].shape
        if counter is None or dims is None:
            return None
        counters.append(counter)
        lengths.append(table.simplify(dims[-1]) if dims else 1)

    if node.op_type == "Slice":
        return _sliced(facts, node, counters[0])
    if node.op_type == "Concat":
        is_along_rows = axis_of(node) in (-1, tensor.rank - 1)
        return _joined(counters, lengths) if is_along_rows else None
    for counter, length in zip(counters, lengths):
        if counter.step != 0 and not table.equal(length, tensor.dims[-1]):
            return None
    if node.op_type not in ("Add", "Sub"):
        return counters[0]
    sign = 1 if node.op_type == "Add" else -1
    return _Counter(counters[0].first + sign * counters[1].first, counters[0].step + sign * counters[1].step)


def _sliced(facts: GraphFacts, node: ir.Node, counter: _Counter) -> _Counter | None:
    made = facts.decode(cuts, node) or []
    if len(made) != 1:
        return None
    axis, start, _, step = made[0]
    if axis != facts[node.outputs[0]].rank - 1 or step != 1 or not isinstance(start, int) or start < 0:
        return None
    return _Counter(counter.first + counter.step * start, counter.step)


def _joined(counters: list[_Counter], lengths: list[Dim]) -> _Counter | None:
    """One position stands before a counter, and holds the number that comes before its first."""
    if len(counters) != 2 or lengths[0] != 1 or counters[0].first + counters[1].step != counters[1].first:
        return None
    return _Counter(counters[0].first, counters[1].step)


RULES = [subtract_counters, drop_sum_of_zeros]
