"""Several fusions build their patterns from these small matchers.

A matcher that takes None finds nothing in it, so that calls can be chained.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._ops.registry import kind
from symdims._rewriter.context import RewriteContext, input_of, operand, optional_operand, producer, sole_user

ValuePair = tuple[ir.Value, ir.Value]


def both_orders(node: ir.Node | None) -> list[ValuePair]:
    """Return the two operands of a commutative node, in both orders."""
    if node is None:
        return []
    a, b = operand(node, 0), operand(node, 1)
    return [(a, b), (b, a)]


def match_binary(value: ir.Value | None, op: str) -> list[ValuePair]:
    """Return each `(a, b)` for which `value` is `op(a, b)`. A commutative operator gives two."""
    node = producer(value, op)
    if node is None or len(node.inputs) != 2:
        return []
    if op in ("Sub", "Div", "Pow"):
        return both_orders(node)[:1]
    return both_orders(node)


def match_with_scalar(context: RewriteContext, value: ir.Value | None, op: str) -> Iterator[tuple[ir.Value, float]]:
    """Yield each `(x, number)` for which `value` is `op(x, number)`."""
    for x, constant in match_binary(value, op):
        number = scalar(context, constant, x)
        if number is not None:
            yield x, number


def match_with_number(context: RewriteContext, value: ir.Value | None, op: str, number: float) -> ir.Value | None:
    """Return `x` if `value` is `op(x, number)`."""
    for x, found in match_with_scalar(context, value, op):
        if found == number:
            return x
    return None


def next_node(value: ir.Value, *ops: str) -> ir.Node | None:
    """Return the only consumer of `value`, if it is one of these operators."""
    user = sole_user(value)
    return user if kind(user) in ops else None


def scalar(context: RewriteContext, value: ir.Value, beside: ir.Value) -> float | None:
    """Return the number in a one-element constant that adds no axis when broadcast with `beside`."""
    array = context.array(value, 1)
    if array is None or not array.size or array.ndim > len(context[beside].shape or ()):
        return None
    return float(array.item())


def without_bias(context: RewriteContext, value: ir.Value) -> ValuePair | None:
    """Match `x + bias`, where `x` has the shape of the sum and `bias` is a vector along its last axis."""
    dims = context[value].shape
    for x, bias in match_binary(value, "Add"):
        if dims and context.same_dims(bias, dims[-1:]) and context.same_dims(x, dims):
            return x, bias
    return None


def match_relu(context: RewriteContext, value: ir.Value, ceiling: float = math.inf) -> ir.Value | None:
    """Return `x` if `value` is `min(max(x, 0), ceiling)`, written with Clip, Min, Max or Relu."""
    clip = producer(value, "Clip")
    if clip:
        low = _clip_bound(context, clip, 1, "min", -math.inf)
        high = _clip_bound(context, clip, 2, "max", math.inf)
        return operand(clip, 0) if low == 0 and high == ceiling else None
    relu = match_with_number(context, value, "Min", ceiling)
    if relu is None and ceiling == math.inf:
        relu = value
    return input_of(relu, "Relu") or match_with_number(context, relu, "Max", 0)


def _clip_bound(context: RewriteContext, clip: ir.Node, index: int, name: str, default: float) -> float | None:
    """Return a bound of a Clip, which is an attribute before opset 11 and an input from then on."""
    bound = optional_operand(clip, index)
    if bound is None:
        return clip.attributes.get_float(name, default)
    return scalar(context, bound, operand(clip, 0))


def numpy_dtype(context: RewriteContext, value: ir.Value) -> np.dtype[Any]:
    """Return the element type of `value`, which must be known, for a new constant."""
    dtype = context[value].dtype
    assert dtype is not None
    return dtype.numpy()
