"""Recognize a mean, a variance and its root, however an exporter spells them."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import product
from symdims._ops import RESHAPES
from symdims._ops.layout import constant_axes
from symdims._rewriter.context import RewriteContext, operand, operands, producer
from symdims.fusions._matching import both_orders, clamped, scalar

_MAX_STEPS = 3
_FLOAT32_ROUNDING = 1e-6
_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_MEANS, _SUMS = ("ReduceMean", "GlobalAveragePool"), ("ReduceSum", "ReduceSumSquare")


class Mean(NamedTuple):
    of: ir.Value
    axes: tuple[int, ...]
    power: int = 1  # 2 for the mean of the squares


class Deviation(NamedTuple):
    """`sqrt(mean(of*of) + epsilon)`, where `of` first loses its mean if `centered`."""

    of: ir.Value
    axes: tuple[int, ...]
    epsilon: float
    centered: bool


def inverse_root(context: RewriteContext, value: ir.Value) -> Deviation | None:
    if node := producer(value, "Reciprocal"):
        return root(context, operand(node, 0))
    if (node := producer(value, "Div")) and scalar(context, operand(node, 0), operand(node, 1)) == 1:
        return root(context, operand(node, 1))
    variance = _base(context, value, -0.5)
    return None if variance is None else _deviation(context, variance)


def root(context: RewriteContext, value: ir.Value) -> Deviation | None:
    node = producer(value, "Sqrt")
    variance = operand(node, 0) if node else _base(context, value, 0.5)
    return None if variance is None else _deviation(context, variance)


def _deviation(context: RewriteContext, variance: ir.Value) -> Deviation | None:
    epsilon = 0.0
    for rest, constant in both_orders(producer(variance, "Add")):
        if (number := scalar(context, constant, rest)) is not None and number >= 0:
            variance, epsilon = rest, number
            break
    inner, *bounds = clamped(context, variance)
    variance = inner if bounds == [0, math.inf] else variance  # that only catches the rounding
    difference = producer(variance, "Sub")  # mean(x*x) - mean(x)**2
    squares = mean(context, operand(difference, 0) if difference else variance)
    if squares is None or squares.power != 2:
        return None
    if difference is None:
        x = centered(context, squares.of, squares.axes)
        return Deviation(x or squares.of, squares.axes, epsilon, x is not None)
    base = _squared(context, operand(difference, 1))
    if base is None or not is_mean_of(context, base, squares.of, squares.axes):
        return None
    return Deviation(centered(context, squares.of, squares.axes) or squares.of, squares.axes, epsilon, True)


def _squared(context: RewriteContext, value: ir.Value) -> ir.Value | None:
    square = producer(value, "Mul")
    if square is not None and is_same(context, operand(square, 0), operand(square, 1)):
        return operand(square, 0)
    return _base(context, value, 2)


def _base(context: RewriteContext, value: ir.Value, exponent: float) -> ir.Value | None:
    node = producer(value, "Pow")
    return operand(node, 0) if node and scalar(context, operand(node, 1), operand(node, 0)) == exponent else None


def mean(context: RewriteContext, value: ir.Value, *, keeps_axes: bool = True) -> Mean | None:
    """A mean over constant axes, which have size 1 in `value` or else are gone."""
    reduced, factor = _unscaled(context, narrowed := _before_cast(context, value, ir.DataType.DOUBLE))
    node = producer(reduced, *_MEANS, *_SUMS)
    if node is None or not (dims := context[x := operand(node, 0)].shape):
        return None
    named = range(2, len(dims)) if node.op_type == "GlobalAveragePool" else context.decode(constant_axes, node)
    axes = tuple(sorted({axis % len(dims) for axis in named or ()}))
    count = product(dims[axis] for axis in axes) if node.op_type in _SUMS else 1
    if not axes or not isinstance(count, int) or not math.isclose(factor * count, 1, rel_tol=_FLOAT32_ROUNDING):
        return None
    kept = [1 if axis in axes else dim for axis, dim in enumerate(dims) if keeps_axes or axis not in axes]
    if not context.same_dims(value, kept):
        return None
    x = x if narrowed is value else _before_cast(context, x, ir.DataType.FLOAT)  # jax2onnx sums in float64
    base = x if node.op_type == "ReduceSumSquare" else _squared(context, x)
    return Mean(x, axes) if base is None else Mean(base, axes, 2)


def is_mean_of(
    context: RewriteContext, value: ir.Value, x: ir.Value, axes: tuple[int, ...], *, keeps_axes: bool = True
) -> bool:
    found = mean(context, value, keeps_axes=keeps_axes)
    if found is None or found.axes != axes:
        return False
    base = x if found.power == 1 else _squared(context, x)
    return base is not None and is_same(context, found.of, base)


def _unscaled(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, float]:
    """`value` as the elements of another, in their order, times a constant."""
    factor = 1.0
    for _ in range(_MAX_STEPS):
        if (node := producer(value, "Mul", "Div", *RESHAPES)) is None:
            break
        if node.op_type in RESHAPES:
            value = operand(node, 0)
            continue
        for rest, constant in both_orders(node)[: 2 if node.op_type == "Mul" else 1]:
            if number := scalar(context, constant, rest):
                value, factor = rest, factor * number if node.op_type == "Mul" else factor / number
                break
    return value, factor


def _before_cast(context: RewriteContext, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """`value` before a Cast from `dtype`, between float32 and float64."""
    cast = producer(value, "Cast")
    is_between = cast is not None and context[operand(cast, 0)].dtype is dtype and context[value].dtype in _WIDE_FLOATS
    return operand(cast, 0) if cast is not None and is_between else value


def centered(context: RewriteContext, value: ir.Value, axes: tuple[int, ...]) -> ir.Value | None:
    """`x`, if `value` is `x - mean(x)`."""
    choice = producer(value, "Where")
    node = producer(value if choice is None else choice.inputs[2], "Sub")
    if node is None or not is_mean_of(context, operand(node, 1), operand(node, 0), axes):
        return None
    return operand(node, 0) if choice is None or _zeroes_constant_rows(context, choice, node, axes) else None


def _zeroes_constant_rows(context: RewriteContext, choice: ir.Node, difference: ir.Node, axes: tuple[int, ...]) -> bool:
    """jax2onnx puts an exact 0 where `min(x) == max(x) and mean - mean == 0`: the difference is 0 there anyway."""
    x, average = operands(difference)

    def is_extreme(value: ir.Value, op: str) -> bool:
        node = producer(value, op)
        named = context.decode(constant_axes, node) if node and node.inputs[0] is x else None
        return {axis % context[x].rank for axis in named or ()} == set(axes) and context.same_dims(value, average)

    for alike, finite in both_orders(producer(choice.inputs[0], "And")):
        is_alike = any(is_extreme(a, "ReduceMin") and is_extreme(b, "ReduceMax") for a, b in _compared(alike))
        for gap, zero in _compared(finite) if is_alike else ():
            if (node := producer(gap, "Sub")) and operands(node) == [average, average]:
                return scalar(context, zero, x) == 0 and scalar(context, operand(choice, 1), x) == 0
    return False


def _compared(value: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
    return both_orders(producer(value, "Equal"))


def is_same(context: RewriteContext, a: ir.Value, b: ir.Value) -> bool:
    """Exporters repeat the Cast, or the subtraction of the mean, for each use."""
    a, b = uncast(context, a), uncast(context, b)
    first, second = producer(a, "Sub"), producer(b, "Sub")
    return a is b or (first is not None and second is not None and tuple(first.inputs) == tuple(second.inputs))


def uncast(context: RewriteContext, value: ir.Value) -> ir.Value:
    """`value` before the casts to float32 that lost nothing."""
    while (cast := producer(value, "Cast")) and context[value].dtype == ir.DataType.FLOAT:
        if context[operand(cast, 0)].dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            break
        value = operand(cast, 0)
    return value
