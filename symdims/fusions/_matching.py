"""Small questions that several fusions ask about the nodes around them."""

from __future__ import annotations

import math

import onnx_ir as ir

from symdims._ops.registry import kind
from symdims._rewriter.context import RewriteContext, operand, optional_operand, producer, sole_user


def both_orders(node: ir.Node | None) -> list[tuple[ir.Value, ir.Value]]:
    """The operands of a commutative node, both ways round; nothing if there is no node."""
    return [] if node is None else [(operand(node, index), operand(node, 1 - index)) for index in (0, 1)]


def next_node(value: ir.Value, *ops: str) -> ir.Node | None:
    """The only reader of `value`, if it is one of these operators."""
    user = sole_user(value)
    return user if kind(user) in ops else None


def scalar(context: RewriteContext, value: ir.Value, beside: ir.Value) -> float | None:
    """The number in a one-element constant that adds no axis when it is broadcast with `beside`."""
    array, rank = context.array(value, 1), len(context[beside].shape or ())
    return float(array.item()) if array is not None and array.size and array.ndim <= rank else None


def without_bias(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """`value` as a tensor of its own shape plus a vector along its last axis."""
    if dims := context[value].shape:
        for rest, bias in both_orders(producer(value, "Add")):
            if context.same_dims(bias, dims[-1:]) and context.same_dims(rest, dims):
                return rest, bias
    return None


def clamped(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, float, float]:
    """`value` as another one between two numbers, which may be infinite: a Clip, or a Min of a Max or a Relu."""
    if (clip := producer(value, "Clip")) is not None:
        x, bounds = operand(clip, 0), []
        for index, (name, unbounded) in enumerate([("min", -math.inf), ("max", math.inf)], 1):
            given = optional_operand(clip, index)
            bounds.append(clip.attributes.get_float(name, unbounded) if given is None else scalar(context, given, x))
        low, high = bounds
        return (value, -math.inf, math.inf) if low is None or high is None else (x, low, high)
    value, high = _limited(context, value, "Min") or (value, math.inf)
    if (relu := producer(value, "Relu")) is not None:
        return operand(relu, 0), 0, high
    return *(_limited(context, value, "Max") or (value, -math.inf)), high


def _limited(context: RewriteContext, value: ir.Value, op: str) -> tuple[ir.Value, float] | None:
    node = producer(value, op)
    orders = both_orders(node) if node is not None and len(node.inputs) == 2 else []
    return next(((x, number) for x, limit in orders if (number := scalar(context, limit, x)) is not None), None)
