"""Recognize `x / sqrt(mean(x*x) + epsilon)`, with `x` centered or not, however an exporter spells it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import product
from symdims._graph.walks import is_used
from symdims._ops import RESHAPES
from symdims._rewriter.context import RewriteContext, operand, producer
from symdims.fusions._matching import both_orders, next_node
from symdims.fusions._statistics import Deviation, centered, inverse_root, is_mean_of, is_same, mean, root, uncast

DEFAULT_EPSILON = 1e-5
CHANNEL_NORMS = ("BatchNormalization", "InstanceNormalization")
LAST_BUT_ONE = ("Div", "Mul", "Pow", "Reciprocal", "Sqrt")  # step of each spelling that is arithmetic


class Normalized(NamedTuple):
    x: ir.Value  # has the element type of `result`
    narrow: ir.Value  # `x` before it was cast to float32
    result: ir.Value
    axes: tuple[int, ...]
    epsilon: float
    centered: bool
    scale: ir.Value | None = None
    shift: ir.Value | None = None


def recognize(context: RewriteContext) -> Normalized | None:
    """The normalization whose result the site's node computes."""
    node = context.node
    if node.op_type in CHANNEL_NORMS:
        return _rows_as_channels(context)
    if node.op_type == "Add":
        return _distributed(context)
    for value, deviation, scale in _quotients(context, node):
        x = centered(context, value, deviation.axes) if deviation.centered else value
        if x is not None and is_same(context, x, deviation.of):
            axes, epsilon = deviation.axes, deviation.epsilon
            return Normalized(x, uncast(context, x), node.outputs[0], axes, epsilon, deviation.centered, scale)
    return None


def _distributed(context: RewriteContext) -> Normalized | None:
    """TensorFlow's `x*k + (shift - mean*k)`, where `k` is the scale over the deviation."""
    for scaled, offset in both_orders(context.node):
        for x, factor in both_orders(producer(scaled, "Mul")):
            for average, shift in _offsets(offset, factor):
                for (of, axes, epsilon, is_centered), scale in _factors(context, factor):
                    if is_centered and of is x and is_mean_of(context, average, x, axes):
                        return Normalized(x, x, context.node.outputs[0], axes, epsilon, True, scale, shift)
    return None


def _offsets(value: ir.Value, factor: ir.Value) -> Iterator[tuple[ir.Value, ir.Value | None]]:
    """Each way to read `value` as `shift - mean*factor`. Keras 3 writes `-mean*factor + shift`, if it has a shift."""

    def cofactors(term: ir.Value) -> list[ir.Value]:
        return [each for each, other in both_orders(producer(term, "Mul")) if other is factor]

    if difference := producer(value, "Sub"):
        yield from ((average, operand(difference, 0)) for average in cofactors(operand(difference, 1)))
    for term, shift in [(value, None), *both_orders(producer(value, "Add"))]:
        yield from ((operand(node, 0), shift) for each in cofactors(term) if (node := producer(each, "Neg")))


def _rows_as_channels(context: RewriteContext) -> Normalized | None:
    """tf.keras makes a channel of each row, normalizes the channels with neither scale nor shift, and reshapes back."""
    node, channels = context.node, operand(context.node, 0)
    before, after, dims = producer(channels, *RESHAPES), next_node(node.outputs[0], *RESHAPES), context[channels].shape
    if before is None or after is None or dims is None or len(dims) < 3 or any(map(is_used, node.outputs[1:])):
        return None
    x, result = operand(before, 0), after.outputs[0]
    if not context.same_dims(x, result) or context.dims(x)[-1:] != (product(dims[2:]),):
        return None
    if context[operand(node, 1)].fill != 1 or context[operand(node, 2)].fill != 0:
        return None
    if node.op_type == "BatchNormalization" and not (dims[0] == 1 and _has_own_statistics(context, len(dims))):
        return None
    return Normalized(x, x, result, (context[x].rank - 1,), node.attributes.get_float("epsilon", DEFAULT_EPSILON), True)


def _has_own_statistics(context: RewriteContext, rank: int) -> bool:
    """Whether the site's BatchNormalization is given the mean and the variance of its input."""
    x, axes = operand(context.node, 0), (0, *range(2, rank))
    squares = mean(context, operand(context.node, 4), keeps_axes=False)
    if squares is None or (squares.axes, squares.power) != (axes, 2) or centered(context, squares.of, axes) is not x:
        return False
    return is_mean_of(context, operand(context.node, 3), x, axes, keeps_axes=False)


def _quotients(context: RewriteContext, node: ir.Node) -> Iterator[tuple[ir.Value, Deviation, ir.Value | None]]:
    """Each way to read `node` as a value over a deviation, times a scale or not."""
    readings: list[tuple[ir.Value, Deviation, ir.Value | None]] = []
    if node.op_type == "Mul":
        readings = [(value, *reading) for value, factor in both_orders(node) for reading in _factors(context, factor)]
    elif deviation := root(context, operand(node, 1)):
        readings = [(operand(node, 0), deviation, None)]
    for numerator, deviation, scale in readings:
        yield numerator, deviation, scale
        if scale is None:
            yield from ((value, deviation, weight) for value, weight in both_orders(producer(numerator, "Mul")))


def _factors(context: RewriteContext, value: ir.Value) -> Iterator[tuple[Deviation, ir.Value | None]]:
    """Each way to read `value` as a scale, or 1, over a deviation."""
    if deviation := inverse_root(context, value):
        yield deviation, None
    for inverse, scale in both_orders(producer(value, "Mul")):
        if deviation := inverse_root(context, inverse):
            yield deviation, scale
