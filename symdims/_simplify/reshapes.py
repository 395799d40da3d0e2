"""Drop reshapes, merge their chains, and give them constant targets."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops import RESHAPES
from symdims._ops.tensor import TRACKED_FLOATS
from symdims._rewriter.context import RewriteContext, on, operand
from symdims._rewriter.plan import Input, Operand, Plan, Planned, ints, new
from symdims._rewriter.plan_builder import added_ones, constant_target
from symdims._simplify.matching import MAX_CHAIN, RESHAPES_AT_TIMES, keeps_order, same_count
from symdims._simplify.sizes import holds_sizes


@on(*RESHAPES, *RESHAPES_AT_TIMES)
def merge_reshapes(context: RewriteContext) -> Plan | None:
    """Go straight from the earliest value that has the same elements in the same order."""
    node, result = context.node, context.result
    if result.shape is None or not keeps_order(context, node):
        return None
    sources = [operand(node, 0)]
    while len(sources) < MAX_CHAIN and (inner := sources[-1].producer()) is not None and keeps_order(context, inner):
        sources.append(operand(inner, 0))
    for source in reversed(sources):
        if context.same_dims(source, result.shape):
            return context.replace(source)
    if holds_sizes(result):  # these have a form of their own
        return None
    is_computed = node.op_type in ("Reshape", "Expand") and context[operand(node, 1)].ints is None
    for source in reversed(sources if is_computed else sources[1:]):
        if (reshaped := reshaped_by_constants(context, source, result.shape)) is not None:
            return _become(context, reshaped)
    is_chain = node.op_type == "Reshape" and len(sources) > 1
    return context.replace(_reshaped_by_same_target(context, sources[-1])) if is_chain else None


def _become(context: RewriteContext, reshaped: Planned) -> Plan | None:
    """A Reshape that only needs another target stays, which takes half as long as a new one."""
    node, (source, *rest) = context.node, reshaped.inputs
    is_alike = reshaped.op == node.op_type == "Reshape" and not node.attributes.get_int("allowzero")
    return Plan({Input(node, 1): rest[0]}) if is_alike and source is node.inputs[0] else context.replace(reshaped)


def reshaped_by_constants(context: RewriteContext, source: ir.Value, dims: Sequence[Dim]) -> Planned | None:
    return _by_constants(context, source, context[source].shape, dims)


def with_dims(context: RewriteContext, x: Operand, before: Sequence[Dim], dims: Sequence[Dim]) -> Operand | None:
    """`x`, whose dims are `before`, with as many elements under `dims`, if that needs no computed target."""
    return x if context.same_dims(tuple(before), tuple(dims)) else _by_constants(context, x, before, dims)


def _by_constants(
    context: RewriteContext, source: Operand, before: Sequence[Dim] | None, dims: Sequence[Dim]
) -> Planned | None:
    if before is not None:
        if axes := added_ones(context.table, before, dims):
            return new("Unsqueeze", source, axes=axes)
        if axes := added_ones(context.table, dims, before):
            return new("Squeeze", source, axes=axes)
    if (target := constant_target(context.table, before or (), dims)) is not None:
        return new("Reshape", source, ints(target))
    if before is not None and len(dims) == 2 and (context.opset >= 9 or context.result.dtype in TRACKED_FLOATS):
        for axis in range(1, len(before)):
            if same_count(context, before[:axis], dims[:1]) and same_count(context, before[axis:], dims[1:]):
                return new("Flatten", source, axis=axis)
    return None


def _reshaped_by_same_target(context: RewriteContext, source: ir.Value) -> Planned | None:
    """A target that copies no dim of its input suits any input."""
    node, target = context.node, operand(context.node, 1)
    entries = context[target].symbolic_ints
    if entries is None:
        return None
    if all(context.table.differ(entry, 0) for entry in entries):
        return new("Reshape", source, target)
    if context.opset >= 14 and context.same_dims(entries, node.outputs[0]):
        return new("Reshape", source, target, allowzero=1)
    return None


RULES = [merge_reshapes]
