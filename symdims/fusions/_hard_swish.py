"""HardSigmoid and HardSwish, which TensorFlow, JAX and Paddle spell as `relu6(x + 3) / 6`."""

from __future__ import annotations

import math

import onnx_ir as ir

from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, producer, sole_user
from symdims.fusions._matching import both_orders, clamped, next_node, scalar


@on("Mul", "Div", after=["Mul", "Clip", "Min", "Max", "Relu"])
def fuse_hard_swish(site: Site) -> Plan | None:
    """A factor may come before the division."""
    divides = site.node.op_type == "Div"
    tolerance = 1e-3 if site.result.dtype is ir.DataType.FLOAT16 else 2e-5
    for value, constant in both_orders(site.node)[: 1 if divides else 2]:
        number = scalar(site, constant, value)
        if number is None or not math.isclose(number, 6 if divides else 1 / 6, rel_tol=tolerance):
            continue
        for relu6, factor in [(value, None), *both_orders(producer(value, "Mul"))]:
            shifted, *bounds = clamped(site, relu6)
            for x, shift in both_orders(producer(shifted, "Add")):
                if bounds == [0, 6] and scalar(site, shift, x) == 3 and sole_user(value):
                    return _plan(site, x, factor)
    return None


def _plan(site: Site, x: ir.Value, factor: ir.Value | None) -> Plan:
    site.require_float(x)
    result = site.node.outputs[0]
    if factor is None and (product := next_node(result, "Mul")) and (result, x) in both_orders(product):
        result, factor = product.outputs[0], x
    if factor is x and site.allowed("HardSwish"):
        return Plan({result: (fused := new("HardSwish", x))}, fused=fused)
    fused = new("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    return Plan({result: fused if factor is None else new("Mul", factor, fused)}, fused=fused)
