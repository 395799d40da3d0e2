"""Let a linear bias that is cut from the end of its table, as MPT's ALiBi is, count from the start."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr
from symdims._ops.slicing import TO_THE_END, cuts
from symdims._rewriter.context import GraphFacts, RewriteContext, on, operand
from symdims._rewriter.plan import Plan, ints, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._rewriter.value_ranges import MAX_MASK_ELEMENTS

_ROUNDING = 1e-6  # Relative to the table's largest element.
_HIDING_FILL = -1e8  # No score makes up for this, with or without the bias.


@on("Slice")
def count_bias_from_the_start(context: RewriteContext) -> Plan | None:
    """Rewrite `Softmax(scores + table[-n:]) -> Softmax(scores + (table - table[0])[:n])`.

    If the table rises evenly, the two differ by one number in each row, which a Softmax ignores.
    """
    made = context.decode(cuts) or []
    table = context.array(operand(context.node, 0), MAX_MASK_ELEMENTS)
    if len(made) != 1 or table is None or table.dtype.kind != "f" or table.size == 0:
        return None
    axis, start, end, step = made[0]
    if axis != table.ndim - 1 or not isinstance(start, Expr) or end not in TO_THE_END or step != 1:
        return None
    count = -start if context.table.at_least(0, start) else table.shape[-1] - start
    from_start = table - table[..., :1]
    even = np.linspace(0, from_start[..., -1], table.shape[-1], axis=-1)
    magnitude = np.abs(table).max()
    is_even = np.abs(from_start - even).max() <= _ROUNDING * magnitude
    if not is_even or magnitude > -_HIDING_FILL / 8 or not context.table.at_least(count, 1):
        return None
    if not _only_shifts_scores(context, context.node.outputs[0], count):
        return None
    return context.replace(new("Slice", from_start, ints([0]), PlanBuilder(context).vector([count]), ints([axis])))


def _only_shifts_scores(facts: GraphFacts, value: ir.Value, keys: Dim) -> bool:
    """Return whether all that reads `value` adds to it or masks it, up to a Softmax over its last axis."""
    if value.is_graph_output():
        return False
    for node, index in value.uses():
        kind = facts.kind(node)
        result = node.outputs[0]
        shape = facts[result].shape
        if not shape or not facts.table.equal(shape[-1], keys):
            return False
        if kind == "Softmax" and node.attributes.get_int("axis", -1) in (-1, len(shape) - 1):
            continue
        if kind == "Where" and index > 0:
            fill = facts[operand(node, 3 - index)].fill
            if not isinstance(fill, float) or fill > _HIDING_FILL:
                return False
        elif kind != "Add":
            return False
        if not _only_shifts_scores(facts, result, keys):
            return False
    return True
