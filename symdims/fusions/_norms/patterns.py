"""These matchers recognize a normalization, however an exporter writes it.

They build on each other: a mean, then a variance, then a deviation, then the normalization.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import product
from symdims._graph.walks import is_used
from symdims._ops import RESHAPES
from symdims._rewriter.context import RewriteContext, input_of, operand, producer
from symdims._rewriter.matching import (
    match_binary,
    match_with_scalar,
    next_node,
    operand_orders,
    reduced_axes,
    reduced_dims,
    scalar,
)
from symdims.fusions._matching import match_relu, match_with_number

DEFAULT_EPSILON = 1e-5
CHANNEL_NORMS = ("BatchNormalization", "InstanceNormalization")
_SUMS = ("ReduceSum", "ReduceSumSquare")
_MAX_SCALING_NODES = 3
_FLOAT32_ROUNDING = 1e-6
_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE

ReducedAxes = tuple[int, ...]  # These are sorted, and none is negative.


class Mean(NamedTuple):
    """This stands for `mean(x ** power)` over `axes`, where the power is 1 or 2."""

    x: ir.Value
    axes: ReducedAxes
    power: int


class Deviation(NamedTuple):
    """This stands for `sqrt(mean(x*x) + epsilon)`. If `centered`, the mean is first subtracted from `x`."""

    x: ir.Value
    axes: ReducedAxes
    epsilon: float
    centered: bool


@dataclass
class Normalization:
    """This stands for `result = (x - mean(x)) / deviation * scale + shift`.

    An RMS norm is not `centered`: it subtracts no mean.
    """

    x: ir.Value  # This has the element type of `result`.
    before_cast: ir.Value  # This is `x` before it was cast to float32, or else `x` itself.
    result: ir.Value
    axes: ReducedAxes
    epsilon: float
    centered: bool
    scale: ir.Value | None = None
    shift: ir.Value | None = None


def match_normalization(context: RewriteContext) -> Normalization | None:
    """Return the normalization whose result the context's node computes."""
    node = context.node
    if node.op_type in CHANNEL_NORMS:
        return _match_channel_norm(context)
    if node.op_type == "Add":
        return _match_multiplied_out(context)
    result = node.outputs[0]
    for numerator, deviation, scale in _match_quotients(context, result):
        source, axes, epsilon, centered = deviation
        x = _match_centered(context, numerator, axes) if centered else numerator
        if x and _is_same_value(context, x, source):
            return Normalization(x, _before_upcasts(context, x), result, axes, epsilon, centered, scale)
    return None


def _match_quotients(context: RewriteContext, value: ir.Value) -> Iterator[tuple[ir.Value, Deviation, ir.Value | None]]:
    """Yield each way to read `value` as `numerator / deviation * scale`. The scale is optional."""
    quotients = []
    for numerator, factor in match_binary(value, "Mul"):
        for inverted, scale in _match_factors(context, factor):
            quotients.append((numerator, inverted, scale))
    for numerator, denominator in match_binary(value, "Div"):
        deviation = _match_deviation(context, denominator)
        if deviation:
            quotients.append((numerator, deviation, None))
    for numerator, deviation, scale in quotients:
        yield numerator, deviation, scale
        if scale is None:  # The scale may be applied before the division.
            for unscaled, weight in match_binary(numerator, "Mul"):
                yield unscaled, deviation, weight


def _match_factors(context: RewriteContext, value: ir.Value) -> Iterator[tuple[Deviation, ir.Value | None]]:
    """Yield each way to read `value` as `1 / deviation * scale`. The scale is optional."""
    for inverse, scale in [(value, None), *match_binary(value, "Mul")]:
        deviation = _match_inverse_deviation(context, inverse)
        if deviation:
            yield deviation, scale


def _match_multiplied_out(context: RewriteContext) -> Normalization | None:
    """Match TensorFlow's `x*factor + (shift - mean(x)*factor)`, where `factor = scale / deviation`."""
    result = context.node.outputs[0]
    for scaled, offset in operand_orders(context.node):
        for x, factor in match_binary(scaled, "Mul"):
            for mean, shift in _match_offsets(offset, factor):
                for (source, axes, epsilon, centered), scale in _match_factors(context, factor):
                    if centered and source is x and _is_mean_of(context, mean, x, axes):
                        return Normalization(x, x, result, axes, epsilon, True, scale, shift)
    return None


def _match_offsets(value: ir.Value, factor: ir.Value) -> Iterator[tuple[ir.Value, ir.Value | None]]:
    """Yield each `(mean, shift)` for which `value` is `shift - mean*factor`."""
    for minuend, term in match_binary(value, "Sub"):
        for mean, other in match_binary(term, "Mul"):
            if other is factor:
                yield mean, minuend
    # Keras 3 writes `-mean*factor + shift`, or `-mean*factor` if it has no shift.
    for term, shift in [(value, None), *match_binary(value, "Add")]:
        for negated, other in match_binary(term, "Mul"):
            positive = input_of(negated, "Neg")
            if positive and other is factor:
                yield positive, shift


def _match_channel_norm(context: RewriteContext) -> Normalization | None:
    """Match the layer norm of tf.keras, which makes a channel of each row of `x`.

    Reshape(BatchNormalization or InstanceNormalization(Reshape(x), scale=1, bias=0))
    """
    node = context.node
    channels = operand(node, 0)
    x = input_of(channels, *RESHAPES)
    reshape_back = next_node(node.outputs[0], *RESHAPES)
    dims = context[channels].shape or ()
    if not x or not reshape_back or len(dims) < 3 or any(map(is_used, node.outputs[1:])):
        return None
    result = reshape_back.outputs[0]
    if not context.same_dims(x, result) or context.dims(x)[-1:] != (product(dims[2:]),):
        return None
    if context[operand(node, 1)].fill != 1 or context[operand(node, 2)].fill != 0:
        return None
    if node.op_type == "BatchNormalization":
        if dims[0] != 1 or not _uses_input_statistics(context, channels):
            return None
    epsilon = node.attributes.get_float("epsilon", DEFAULT_EPSILON)
    return Normalization(x, x, result, (context[x].rank - 1,), epsilon, centered=True)


def _uses_input_statistics(context: RewriteContext, x: ir.Value) -> bool:
    """Return True if the BatchNormalization is given the mean and the variance of its input `x`."""
    axes = (0, *range(2, context[x].rank))
    variance = _match_mean(context, operand(context.node, 4), keepdims=False)
    if variance is None or variance.axes != axes or variance.power != 2:
        return False
    if _match_centered(context, variance.x, axes) is not x:
        return False
    return _is_mean_of(context, operand(context.node, 3), x, axes, keepdims=False)


def _match_inverse_deviation(context: RewriteContext, value: ir.Value) -> Deviation | None:
    """Match `Reciprocal(deviation)`, `1 / deviation` or `(variance + epsilon) ** -0.5`."""
    deviation = input_of(value, "Reciprocal")
    for numerator, denominator in match_binary(value, "Div"):
        if scalar(context, numerator, denominator) == 1:
            deviation = denominator
    if deviation:
        return _match_deviation(context, deviation)
    return _match_variance(context, match_with_number(context, value, "Pow", -0.5))


def _match_deviation(context: RewriteContext, value: ir.Value) -> Deviation | None:
    """Match `Sqrt(variance + epsilon)` or `(variance + epsilon) ** 0.5`."""
    variance = input_of(value, "Sqrt") or match_with_number(context, value, "Pow", 0.5)
    return _match_variance(context, variance)


def _match_variance(context: RewriteContext, variance: ir.Value | None) -> Deviation | None:
    """Match one of these, plus an optional epsilon, and describe its square root.

    mean(x**2)        mean((x - mean(x))**2)        mean(x**2) - mean(x)**2
    """
    if variance is None:
        return None
    epsilon = 0.0
    for rest, number in match_with_scalar(context, variance, "Add"):
        if number >= 0:
            variance, epsilon = rest, number
            break
    # A variance is negative only through rounding, so a clamp at 0 can be ignored.
    variance = match_relu(context, variance) or variance
    difference = producer(variance, "Sub")
    squares = _match_mean(context, input_of(variance, "Sub") or variance)
    if squares is None or squares.power != 2:
        return None
    x, axes, _ = squares
    if difference:
        mean = _match_square(context, operand(difference, 1))
        if mean is None or not _is_mean_of(context, mean, x, axes):
            return None
    uncentered = _match_centered(context, x, axes)
    return Deviation(uncentered or x, axes, epsilon, centered=bool(difference or uncentered))


def _match_square(context: RewriteContext, value: ir.Value) -> ir.Value | None:
    """Return `x` if `value` is `x * x` or `x ** 2`."""
    mul = producer(value, "Mul")
    if mul and _is_same_value(context, operand(mul, 0), operand(mul, 1)):
        return operand(mul, 0)
    return match_with_number(context, value, "Pow", 2)


def _match_mean(context: RewriteContext, value: ir.Value, keepdims: bool = True) -> Mean | None:
    """Match a mean over constant axes, which may be written as a sum divided by the count."""
    in_double = _before_cast(context, value, _DOUBLE)  # jax2onnx sums in float64.
    reduced, factor = _before_scaling(context, in_double or value)
    node = producer(reduced, "ReduceMean", "GlobalAveragePool", *_SUMS)
    if node is None:
        return None
    x = operand(node, 0)
    dims = context[x].shape
    if not dims:
        return None
    axes = reduced_axes(context, node)
    count = product(dims[axis] for axis in axes) if node.op_type in _SUMS else 1
    if not axes or not isinstance(count, int):
        return None
    if not math.isclose(factor * count, 1, rel_tol=_FLOAT32_ROUNDING):
        return None

    # A Reshape may follow the reduction, so the shape decides, and not the `keepdims` attribute.
    if not context.same_dims(value, reduced_dims(dims, axes, keepdims)):
        return None

    if in_double:
        x = _before_cast(context, x, _FLOAT) or x
    if node.op_type == "ReduceSumSquare":
        return Mean(x, axes, 2)
    base = _match_square(context, x)
    if base:
        return Mean(base, axes, 2)
    return Mean(x, axes, 1)


def _is_mean_of(
    context: RewriteContext, value: ir.Value, x: ir.Value, axes: ReducedAxes, keepdims: bool = True
) -> bool:
    mean = _match_mean(context, value, keepdims)
    if mean is None or mean.axes != axes:
        return False
    base = x if mean.power == 1 else _match_square(context, x)
    return base is not None and _is_same_value(context, mean.x, base)


def _before_scaling(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, float]:
    """Return `(x, factor)` such that `value` is `x * factor`, possibly reshaped."""
    factor = 1.0
    for _ in range(_MAX_SCALING_NODES):
        node = producer(value, "Mul", "Div", *RESHAPES)
        if node is None:
            break
        if node.op_type in RESHAPES:
            value = operand(node, 0)
            continue
        for rest, number in match_with_scalar(context, value, node.op_type):
            if number != 0:
                value = rest
                factor *= number if node.op_type == "Mul" else 1 / number
                break
    return value, factor


def _before_cast(context: RewriteContext, value: ir.Value, dtype: ir.DataType) -> ir.Value | None:
    """Return `x` if it has type `dtype`, and `value` is a Cast of it to float32 or float64."""
    x = input_of(value, "Cast")
    if x and context[x].dtype is dtype and context[value].dtype in (_FLOAT, _DOUBLE):
        return x
    return None


def _match_centered(context: RewriteContext, value: ir.Value, axes: ReducedAxes) -> ir.Value | None:
    """Return `x` if `value` is `x - mean(x)`."""
    where = producer(value, "Where")
    difference = where.inputs[2] if where else value
    for x, mean in match_binary(difference, "Sub"):
        if _is_mean_of(context, mean, x, axes):
            if where is None or _zeroes_constant_rows(context, where, x, mean, axes):
                return x
    return None


def _zeroes_constant_rows(
    context: RewriteContext, where: ir.Node, x: ir.Value, mean: ir.Value, axes: ReducedAxes
) -> bool:
    """Return True for this guard of jax2onnx, which gives 0 only where `x - mean` is 0 anyway.

    Where(min(x) == max(x) and mean - mean == 0, 0, x - mean)
    """

    def is_reduction(value: ir.Value, op: str) -> bool:
        node = producer(value, op)
        if node is None or node.inputs[0] is not x:
            return False
        return reduced_axes(context, node) == axes and context.same_dims(value, mean)

    for is_constant, is_finite in match_binary(where.inputs[0], "And"):
        for low, high in match_binary(is_constant, "Equal"):
            if is_reduction(low, "ReduceMin") and is_reduction(high, "ReduceMax"):
                for difference, zero in match_binary(is_finite, "Equal"):
                    if (mean, mean) in match_binary(difference, "Sub"):
                        return scalar(context, zero, x) == 0 and scalar(context, operand(where, 1), x) == 0
    return False


def _is_same_value(context: RewriteContext, a: ir.Value, b: ir.Value) -> bool:
    """Return True if `a` and `b` are equal. Exporters repeat a Cast or `x - mean` for each use."""
    a = _before_upcasts(context, a)
    b = _before_upcasts(context, b)
    subtraction = match_binary(a, "Sub")
    return a is b or (bool(subtraction) and subtraction == match_binary(b, "Sub"))


def _before_upcasts(context: RewriteContext, value: ir.Value) -> ir.Value:
    """Return `value` as it was before any lossless Casts to float32."""
    while context[value].dtype is _FLOAT:
        x = input_of(value, "Cast")
        if x is None or context[x].dtype not in (_FLOAT, ir.DataType.FLOAT16):
            break
        value = x
    return value
