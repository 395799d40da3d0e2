"""A Softmax that is spelled out, as JAX does: `e = Exp(x - ReduceMax(x))`, then `e / ReduceSum(e)`."""

from __future__ import annotations

import math

import onnx_ir as ir

from symdims._ops.layout import constant_axes
from symdims._ort.targets import KERNEL_FLOATS
from symdims._rewriter.context import RewriteContext, on, operand, operands, producer
from symdims._rewriter.plan import Plan, new
from symdims._rewriter.views import View, broadcast_layout, composed, dense, joined, traced
from symdims.fusions._attention.bounds import uniform
from symdims.fusions._matching import both_orders

_ANY_AXIS_OPSET = 13


@on("Div")
def respell_softmax(context: RewriteContext) -> Plan | None:
    powers, total = operands(context.node)
    exp = producer(powers, "Exp")
    shift = None if exp is None else producer(exp.inputs[0], "Sub")
    if shift is None or context.result.dtype not in KERNEL_FLOATS:
        return None
    x, peak = operands(shift)
    if (
        not context.same_dims(x, context.node.outputs[0])
        or (axis := _reduced_axis(context, "ReduceMax", peak, x)) is None
    ):
        return None
    if axis != _reduced_axis(context, "ReduceSum", total, powers):
        return None
    is_expressible = context.opset >= _ANY_AXIS_OPSET or axis == context.result.rank - 1
    return context.replace(new("Softmax", x, axis=axis) if is_expressible else None)


def _reduced_axis(context: RewriteContext, op: str, statistic: ir.Value, x: ir.Value) -> int | None:
    """The axis of `x`, if `statistic` gives each element the `op` of its own row, in whatever layout that is taken."""
    if context[statistic].shape is None or context[x].shape is None:
        return None
    dims, own = context.dims(x), context.dims(statistic)
    if 0 in dims or len(own) > len(dims) or context.unproved_broadcast(own, dims):
        return None
    *_, found = traced(context, View(statistic, broadcast_layout(own, dims)))
    if (floor := producer(found.source, "Max")) is not None and len(floor.inputs) == 2 and op == "ReduceMax":
        for lowest, rest in both_orders(floor):
            if uniform(context, lowest) == -math.inf and context.same_dims(rest, floor.outputs[0]):
                *_, found = traced(context, View(rest, found.axes))
                break
    if (node := producer(found.source, op)) is None or len(axes := context.decode(constant_axes, node) or ()) != 1:
        return None
    rows = next((each for each in traced(context, View(x, dense(dims))) if each.source is operand(node, 0)), None)
    if rows is None or not (stored := context.dims(rows.source)):
        return None
    axis = axes[0] % len(stored)
    expected = composed(rows.axes, broadcast_layout((*stored[:axis], 1, *stored[axis + 1 :]), stored))
    if expected != tuple(joined([each]) for each in found.axes):
        return None
    return max((i for i, each in enumerate(rows.axes) if each == dense(stored)[axis]), default=None)
