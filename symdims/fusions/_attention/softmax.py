"""Fuse a Softmax that is spelled out, as JAX does.

The pattern is:

    powers = Exp(x - ReduceMax(x))          the maximum may be `Max(-inf, ReduceMax(x))`
    y      = powers / ReduceSum(powers)
"""

from __future__ import annotations

import math

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ort.targets import KERNEL_FLOATS
from symdims._rewriter.context import RewriteContext, on, operands, producer
from symdims._rewriter.matching import match_binary, reduced_axes, reduced_dims
from symdims._rewriter.plan import Plan, new
from symdims._rewriter.value_ranges import uniform
from symdims._rewriter.views import Layout, View, broadcast_layout, composed, dense, joined, traced


@on("Div")
def respell_softmax(context: RewriteContext) -> Plan | None:
    powers, total = operands(context.node)
    exp = producer(powers, "Exp")
    sub = exp and producer(exp.inputs[0], "Sub")
    if sub is None or context.result.dtype not in KERNEL_FLOATS:
        return None
    x, peak = operands(sub)
    if not context.same_dims(x, context.result.shape):
        return None
    axis = _reduced_axis(context, "ReduceMax", peak, x)
    if axis is None or axis != _reduced_axis(context, "ReduceSum", total, powers):
        return None
    if context.opset < 13 and axis != context.result.rank - 1:
        return None  # An older Softmax also runs over all axes that follow its own.
    return context.replace(new("Softmax", x, axis=axis))


def _reduced_axis(context: RewriteContext, op_type: str, statistic: ir.Value, x: ir.Value) -> int | None:
    """If `statistic` gives each element of `x` the reduction of its own row, return the axis of the rows.

    The reduction may read `x` in another layout, and its result may be rearranged.
    """
    if context[statistic].shape is None or context[x].shape is None:
        return None
    dims = context.dims(x)
    statistic_dims = context.dims(statistic)
    if 0 in dims or len(statistic_dims) > len(dims) or context.unproved_broadcast(statistic_dims, dims):
        return None
    *_, reduced = traced(context, View(statistic, broadcast_layout(statistic_dims, dims)))
    if op_type == "ReduceMax":
        for lowest, rest in match_binary(reduced.source, "Max"):
            if uniform(context, lowest) == -math.inf and context.same_dims(rest, reduced.source):
                *_, reduced = traced(context, View(rest, reduced.axes))
                break
    node = producer(reduced.source, op_type)
    if node is None:
        return None
    axes = reduced_axes(context, node)
    for rows in traced(context, View(x, dense(dims))):
        if rows.source is node.inputs[0] and len(axes) == 1:
            return _axis_of_rows(context.dims(rows.source), axes[0], rows.axes, reduced.axes)
    return None


def _axis_of_rows(stored: tuple[Dim, ...], axis: int, x_axes: Layout, statistic_axes: Layout) -> int | None:
    """A tensor of dims `stored` is reduced over `axis`. Return where its view `x_axes` has that axis.

    Return None unless `statistic_axes` view the result so that it lines up with that view.
    """
    kept = reduced_dims(stored, [axis], keepdims=True)
    if composed(x_axes, broadcast_layout(kept, stored)) != tuple(joined([each]) for each in statistic_axes):
        return None
    return max((index for index, each in enumerate(x_axes) if each == dense(stored)[axis]), default=None)
