"""HardSigmoid and HardSwish, which TensorFlow, JAX and Paddle spell as `relu6(x + 3) / 6`."""

from __future__ import annotations

import math

import onnx_ir as ir

from symdims._rewriter.context import RewriteContext, on, producer, sole_user
from symdims._rewriter.plan import Plan, new
from symdims.fusions._matching import both_orders, clamped, next_node, scalar


@on("Mul", "Div", after=["Mul", "Clip", "Min", "Max", "Relu"])
def fuse_hard_swish(context: RewriteContext) -> Plan | None:
    """A factor may come before the division."""
    divides = context.node.op_type == "Div"
    tolerance = 1e-3 if context.result.dtype is ir.DataType.FLOAT16 else 2e-5
    for value, constant in both_orders(context.node)[: 1 if divides else 2]:
        number = scalar(context, constant, value)
        if number is None or not math.isclose(number, 6 if divides else 1 / 6, rel_tol=tolerance):
            continue
        for relu6, factor in [(value, None), *both_orders(producer(value, "Mul"))]:
            shifted, *bounds = clamped(context, relu6)
            for x, shift in both_orders(producer(shifted, "Add")):
                if bounds == [0, 6] and scalar(context, shift, x) == 3 and sole_user(value):
                    return _plan(context, x, factor)
    return None


def _plan(context: RewriteContext, x: ir.Value, factor: ir.Value | None) -> Plan:
    context.require_float(x)
    result = context.node.outputs[0]
    if factor is None and (product := next_node(result, "Mul")) and (result, x) in both_orders(product):
        result, factor = product.outputs[0], x
    if factor is x and context.allowed("HardSwish"):
        return Plan({result: (fused := new("HardSwish", x))}, fused=fused)
    fused = new("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    return Plan({result: fused if factor is None else new("Mul", factor, fused)}, fused=fused)
