"""Two element-wise nodes in a row that each have a constant operand become one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._graph.quantized_groups import is_dequantized
from symdims._ops.tensor import TRACKED_FLOATS, DataType
from symdims._rewriter.context import RewriteContext, on, operand
from symdims._rewriter.matching import clip_bounds, match_with_scalar, operand_orders, private_producer
from symdims._rewriter.plan import Plan, new
from symdims._simplify.evaluation import Array
from symdims._simplify.folding import freed_bytes
from symdims._simplify.matching import stored_as

_CLAMPS = ("Clip", "Max", "Min", "Relu")
_MAX_FACTOR = 2.0**24  # A larger or smaller factor may be there to overflow or to underflow.
_MAX_FACTOR_ELEMENTS = 2**16
_BOUND_INPUTS_OPSET = 11
_DOUBLE_CLIP_OPSET = 12  # ONNX Runtime has no kernel before.


@on("Mul", "Div", after=["Mul", "Div"])
def merge_factors(context: RewriteContext) -> Plan | None:
    """Rewrite `x / a * b -> x * (b/a)`, and likewise for any Mul and Div by constants."""
    node = context.node
    dtype = context.result.dtype
    # The editor takes a Mul for exact, but two roundings become one here.
    if dtype is None or dtype not in TRACKED_FLOATS or context.keeps_last_bit(node):
        return None
    outer = _factor(context, node)
    if outer is None:
        return None
    scaled, second = outer
    earlier = private_producer(scaled, "Mul", "Div")
    if earlier is None:
        return None
    inner = _factor(context, earlier)
    if inner is None:
        return None
    x, first = inner
    # A row times a column would make a large constant.
    if is_dequantized(x) or not _one_covers_the_other(first, second):
        return None
    factor = stored_as(first * second, dtype)
    if factor is None:
        return None
    constants = filter(None, (*earlier.inputs, *node.inputs))
    growth = factor.nbytes - freed_bytes(context, {earlier, node}, constants)
    return Plan({node.outputs[0]: new("Mul", x, factor)}, growth=growth)


def _factor(context: RewriteContext, node: ir.Node) -> tuple[ir.Value, Array] | None:
    """Return what a Mul or a Div scales, and by which constant it multiplies that."""
    for x, constant in operand_orders(node):
        if context.stored(constant) is None:
            continue
        numbers = context.array(constant, _MAX_FACTOR_ELEMENTS)
        if numbers is None:
            continue
        factor = numbers.astype(float)
        if not ((abs(factor) >= 1 / _MAX_FACTOR) & (abs(factor) <= _MAX_FACTOR)).all():
            return None
        if node.op_type == "Div":
            return x, 1 / factor
        return x, factor
    return None


def _one_covers_the_other(a: Array, b: Array) -> bool:
    """Return whether one of the arrays broadcasts to the other, apart from leading axes of size 1."""
    pairs = list(zip(reversed(np.shape(a)), reversed(np.shape(b))))
    if not all(1 in pair or pair[0] == pair[1] for pair in pairs):
        return False
    return math.prod(np.broadcast_shapes(np.shape(a), np.shape(b))) <= max(np.size(a), np.size(b))


class _Clamp(NamedTuple):
    """This stands for `Min(Max(source, low), high)`."""

    source: ir.Value
    low: float
    high: float

    def of(self, number: float) -> float:
        return min(max(number, self.low), self.high)


@on(*_CLAMPS, after=_CLAMPS)
def merge_clamps(context: RewriteContext) -> Plan | None:
    """Rewrite `Min(Relu(x), 6) -> Clip(x, 0, 6)`, and likewise for any two of Relu, Min, Max and Clip."""
    dtype = context.result.dtype
    if dtype is None or dtype not in TRACKED_FLOATS:
        return None
    if dtype is DataType.DOUBLE and context.opset < _DOUBLE_CLIP_OPSET:
        return None
    # A Clip without a bound stops at the largest number, which for an attribute is a float32.
    bound_type = DataType.FLOAT if context.opset < _BOUND_INPUTS_OPSET else dtype
    largest = float(np.finfo(bound_type.numpy()).max)
    second = _clamp(context, context.node, largest)
    if second is None:
        return None
    earlier = private_producer(second.source, *_CLAMPS)
    first = earlier and _clamp(context, earlier, largest)
    if not first or is_dequantized(first.source):
        return None
    low = second.of(first.of(-math.inf))
    high = second.of(first.of(math.inf))
    if context.opset < _BOUND_INPUTS_OPSET:
        clip = new("Clip", first.source, min=low, max=high)
    else:
        clip = new("Clip", first.source, np.array(low, dtype.numpy()), np.array(high, dtype.numpy()))
    return Plan({context.node.outputs[0]: clip}, may_flip_zero=True)


def _clamp(context: RewriteContext, node: ir.Node, largest: float) -> _Clamp | None:
    """Describe a Relu, or a Min, Max or Clip whose bounds are single numbers."""
    if node.op_type == "Relu":
        return _Clamp(operand(node, 0), 0.0, math.inf)
    if node.op_type == "Clip":
        bounds = clip_bounds(context, node, largest)
        return bounds and _Clamp(operand(node, 0), *bounds)
    for x, number in match_with_scalar(context, node.outputs[0], node.op_type):
        if math.isnan(number):
            continue
        if node.op_type == "Max":
            return _Clamp(x, number, math.inf)
        return _Clamp(x, -math.inf, number)
    return None


RULES = [merge_factors, merge_clamps]
