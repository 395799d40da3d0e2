"""A Softmax that is spelled out, as JAX does: `e = Exp(x - ReduceMax(x))`, then `e / ReduceSum(e)`."""

from __future__ import annotations

import math

import onnx_ir as ir

from symdims._inference.ops.layout import constant_axes
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, operand, operands, producer
from symdims._rewriting.target import KERNEL_FLOATS
from symdims._rewriting.views import View, broadcast_layout, composed, dense, joined, traced
from symdims.fusions._attention.bounds import uniform
from symdims.fusions._matching import both_orders

_ANY_AXIS_OPSET = 13


@on("Div")
def respell_softmax(site: Site) -> Plan | None:
    powers, total = operands(site.node)
    exp = producer(powers, "Exp")
    shift = None if exp is None else producer(exp.inputs[0], "Sub")
    if shift is None or site.result.dtype not in KERNEL_FLOATS:
        return None
    x, peak = operands(shift)
    if not site.same_dims(x, site.node.outputs[0]) or (axis := _reduced_axis(site, "ReduceMax", peak, x)) is None:
        return None
    if axis != _reduced_axis(site, "ReduceSum", total, powers):
        return None
    is_expressible = site.opset >= _ANY_AXIS_OPSET or axis == site.result.rank - 1
    return site.replace(new("Softmax", x, axis=axis) if is_expressible else None)


def _reduced_axis(site: Site, op: str, statistic: ir.Value, x: ir.Value) -> int | None:
    """The axis of `x`, if `statistic` gives each element the `op` of its own row, in whatever layout that is taken."""
    if site[statistic].shape is None or site[x].shape is None:
        return None
    dims, own = site.dims(x), site.dims(statistic)
    if 0 in dims or len(own) > len(dims) or site.unproved_broadcast(own, dims):
        return None
    *_, found = traced(site, View(statistic, broadcast_layout(own, dims)))
    if (floor := producer(found.source, "Max")) is not None and len(floor.inputs) == 2 and op == "ReduceMax":
        for lowest, rest in both_orders(floor):
            if uniform(site, lowest) == -math.inf and site.same_dims(rest, floor.outputs[0]):
                *_, found = traced(site, View(rest, found.axes))
                break
    if (node := producer(found.source, op)) is None or len(axes := site.decode(constant_axes, node) or ()) != 1:
        return None
    rows = next((each for each in traced(site, View(x, dense(dims))) if each.source is operand(node, 0)), None)
    if rows is None or not (stored := site.dims(rows.source)):
        return None
    axis = axes[0] % len(stored)
    expected = composed(rows.axes, broadcast_layout((*stored[:axis], 1, *stored[axis + 1 :]), stored))
    if expected != tuple(joined([each]) for each in found.axes):
        return None
    return max((i for i, each in enumerate(rows.axes) if each == dense(stored)[axis]), default=None)
