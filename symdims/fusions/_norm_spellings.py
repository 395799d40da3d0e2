"""Recognize `x / sqrt(mean(x*x) + epsilon)`, with `x` centered or not, however an exporter spells it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import product
from symdims._inference.ops.layout import constant_axes
from symdims._rewriting.site import Site, operand, producer
from symdims.fusions._matching import both_orders, scalar

_MAX_STEPS = 3
_FLOAT32_ROUNDING = 1e-6


class Normalized(NamedTuple):
    x: ir.Value  # has the element type of `result`
    narrow: ir.Value  # `x` before it was cast to float32
    result: ir.Value
    axes: tuple[int, ...]
    epsilon: float
    centered: bool
    scale: ir.Value | None = None
    shift: ir.Value | None = None


class Mean(NamedTuple):
    of: ir.Value
    axes: tuple[int, ...]


class Deviation(NamedTuple):
    """`sqrt(mean(of*of) + epsilon)`."""

    of: ir.Value
    axes: tuple[int, ...]
    epsilon: float


def recognize(site: Site) -> Normalized | None:
    """The normalization whose result the site's node computes."""
    node = site.node
    if node.op_type == "Add":
        return _distributed(site)
    for value, deviation, scale in _quotients(site, node):
        if _is_same(site, value, deviation.of):
            centered = _centered(site, value, deviation.axes)
            x = centered or value
            narrow, is_centered = _uncast(site, x), centered is not None
            return Normalized(x, narrow, node.outputs[0], deviation.axes, deviation.epsilon, is_centered, scale)
    return None


def _distributed(site: Site) -> Normalized | None:
    """TensorFlow's `x*k + (shift - mean*k)`, where `k` is the scale over the deviation."""
    for scaled, offset in both_orders(site.node):
        if (difference := producer(offset, "Sub")) is None:
            continue
        for x, factor in both_orders(producer(scaled, "Mul")):
            subtracted = both_orders(producer(difference.inputs[1], "Mul"))
            means = [_mean(site, mean) for mean, other in subtracted if other is factor]
            for deviation, scale in _factors(site, factor):
                if Mean(x, deviation.axes) in means and _centered(site, deviation.of, deviation.axes) is x:
                    result, shift = site.node.outputs[0], operand(difference, 0)
                    return Normalized(x, x, result, deviation.axes, deviation.epsilon, True, scale, shift)
    return None


def _quotients(site: Site, node: ir.Node) -> Iterator[tuple[ir.Value, Deviation, ir.Value | None]]:
    """Each way to read `node` as a value over a deviation, times a scale or not."""
    readings: list[tuple[ir.Value, Deviation, ir.Value | None]] = []
    if node.op_type == "Mul":
        readings = [(value, *reading) for value, factor in both_orders(node) for reading in _factors(site, factor)]
    elif deviation := _root(site, operand(node, 1)):
        readings = [(operand(node, 0), deviation, None)]
    for numerator, deviation, scale in readings:
        yield numerator, deviation, scale
        if scale is None:
            yield from ((value, deviation, weight) for value, weight in both_orders(producer(numerator, "Mul")))


def _factors(site: Site, value: ir.Value) -> Iterator[tuple[Deviation, ir.Value | None]]:
    """Each way to read `value` as a scale, or 1, over a deviation."""
    if deviation := _inverse_root(site, value):
        yield deviation, None
    for inverse, scale in both_orders(producer(value, "Mul")):
        if deviation := _inverse_root(site, inverse):
            yield deviation, scale


def _inverse_root(site: Site, value: ir.Value) -> Deviation | None:
    if node := producer(value, "Reciprocal"):
        return _root(site, operand(node, 0))
    if (node := producer(value, "Div")) and scalar(site, operand(node, 0), operand(node, 1)) == 1:
        return _root(site, operand(node, 1))
    variance = _base(site, value, -0.5)
    return None if variance is None else _deviation(site, variance)


def _root(site: Site, value: ir.Value) -> Deviation | None:
    node = producer(value, "Sqrt")
    variance = operand(node, 0) if node else _base(site, value, 0.5)
    return None if variance is None else _deviation(site, variance)


def _deviation(site: Site, variance: ir.Value) -> Deviation | None:
    epsilon = 0.0
    for rest, constant in both_orders(producer(variance, "Add")):
        if (number := scalar(site, constant, rest)) is not None and number >= 0:
            variance, epsilon = rest, number
            break
    if (mean := _mean(site, variance)) is None:
        return None
    square = producer(mean.of, "Mul")
    if square is not None and _is_same(site, operand(square, 0), operand(square, 1)):
        return Deviation(operand(square, 0), mean.axes, epsilon)
    base = _base(site, mean.of, 2)
    return None if base is None else Deviation(base, mean.axes, epsilon)


def _base(site: Site, value: ir.Value, exponent: float) -> ir.Value | None:
    node = producer(value, "Pow")
    return operand(node, 0) if node and scalar(site, operand(node, 1), operand(node, 0)) == exponent else None


def _mean(site: Site, value: ir.Value) -> Mean | None:
    """A mean over constant axes that have size 1 in `value`."""
    reduced, factor = _unscaled(site, value)
    node = producer(reduced, "ReduceMean", "ReduceSum", "GlobalAveragePool")
    if node is None or not (dims := site[operand(node, 0)].shape):
        return None
    named = range(2, len(dims)) if node.op_type == "GlobalAveragePool" else site.decode(constant_axes, node)
    axes = tuple(sorted({axis % len(dims) for axis in named or ()}))
    count = product(dims[axis] for axis in axes) if node.op_type == "ReduceSum" else 1
    if not axes or not isinstance(count, int) or not math.isclose(factor * count, 1, rel_tol=_FLOAT32_ROUNDING):
        return None
    kept = [1 if axis in axes else dim for axis, dim in enumerate(dims)]
    return Mean(operand(node, 0), axes) if site.same_dims(value, kept) else None


def _unscaled(site: Site, value: ir.Value) -> tuple[ir.Value, float]:
    """`value` as the elements of another, in their order, times a constant."""
    factor = 1.0
    for _ in range(_MAX_STEPS):
        if (node := producer(value, "Mul", "Div", "Reshape", "Unsqueeze")) is None:
            break
        if node.op_type in ("Reshape", "Unsqueeze"):
            value = operand(node, 0)
            continue
        for rest, constant in both_orders(node)[: 2 if node.op_type == "Mul" else 1]:
            if number := scalar(site, constant, rest):
                value, factor = rest, factor * number if node.op_type == "Mul" else factor / number
                break
    return value, factor


def _centered(site: Site, value: ir.Value, axes: tuple[int, ...]) -> ir.Value | None:
    """`x`, if `value` is `x - mean(x)`."""
    node = producer(value, "Sub")
    if node is None or (mean := _mean(site, operand(node, 1))) is None:
        return None
    x = operand(node, 0)
    return x if mean.axes == axes and _uncast(site, mean.of) is _uncast(site, x) else None


def _is_same(site: Site, a: ir.Value, b: ir.Value) -> bool:
    """Exporters repeat the Cast, or the subtraction of the mean, for each use."""
    a, b = _uncast(site, a), _uncast(site, b)
    first, second = producer(a, "Sub"), producer(b, "Sub")
    return a is b or (first is not None and second is not None and tuple(first.inputs) == tuple(second.inputs))


def _uncast(site: Site, value: ir.Value) -> ir.Value:
    """`value` before the casts to float32 that lost nothing."""
    while (cast := producer(value, "Cast")) and site[value].dtype == ir.DataType.FLOAT:
        if site[operand(cast, 0)].dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            break
        value = operand(cast, 0)
    return value
