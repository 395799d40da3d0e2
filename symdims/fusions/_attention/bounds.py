"""The range of the numbers in a mask or a scale, where constants decide it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._ops import MOVES
from symdims._ops.registry import kind
from symdims._ops.tensor import INTEGER_RANGES
from symdims._rewriter.context import RewriteContext, operand, operands, producer
from symdims.fusions._matching import both_orders

ABSORBING = -1e30  # adding a score to this float32 leaves it as it is
_MAX_DEPTH = 8
_MAX_ELEMENTS, MAX_MASK_ELEMENTS = 1 << 16, 1 << 22
_LOWEST = -1e38  # it still absorbs when multiplied by the least `1 - x`
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}


class ValueRange(NamedTuple):
    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        """Also rules out NaN."""
        return math.isfinite(self.low) and math.isfinite(self.high)

    def union(self, other: ValueRange) -> ValueRange:
        return ValueRange(min(self.low, other.low), max(self.high, other.high))

    def combined(self, op_type: str, other: ValueRange, dtype: ir.DataType) -> ValueRange:
        """After arithmetic in `dtype`, which may overflow."""
        if not (self.is_finite and other.is_finite):
            return UNBOUNDED
        with np.errstate(all="ignore"):
            ends = _ARITHMETIC[op_type].outer(np.array(self, dtype.numpy()), np.array(other, dtype.numpy()))
        return ValueRange(float(ends.min()), float(ends.max()))


UNBOUNDED = ValueRange(-math.inf, math.inf)


def uniform(context: RewriteContext, value: ir.Value) -> float | None:
    """The one number that fills `value`."""
    low, high = bounds(context, value)
    return low if low == high else None


def bounds(context: RewriteContext, value: ir.Value, depth: int = _MAX_DEPTH) -> ValueRange:
    tensor, node = context[value], value.producer()
    if isinstance(tensor.fill, (int, float)):
        return ValueRange(tensor.fill, tensor.fill)
    if tensor.dtype in INTEGER_RANGES:
        return ValueRange(*INTEGER_RANGES[tensor.dtype])
    if tensor.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return UNBOUNDED
    if (array := context.array(value, _MAX_ELEMENTS)) is not None and array.size:
        return UNBOUNDED if np.isnan(array).any() else ValueRange(float(array.min()), float(array.max()))
    if node is None or node.domain or not kind(node) or not depth:
        return UNBOUNDED

    def of_input(index: int) -> ValueRange:
        return bounds(context, operand(node, index), depth - 1)

    if node.op_type in MOVES:
        return of_input(0)
    if node.op_type in ("Sigmoid", "Tanh"):
        return ValueRange(-1, 1)
    if node.op_type == "Cast":
        return of_input(0).combined("Mul", ValueRange(1, 1), tensor.dtype)
    if node.op_type == "Where":
        chosen = uniform(context, operand(node, 0))
        return of_input(1).union(of_input(2)) if chosen is None else of_input(1 if chosen else 2)
    if node.op_type in _ARITHMETIC:
        return of_input(0).combined(node.op_type, of_input(1), tensor.dtype)
    return UNBOUNDED


def largest_shown(context: RewriteContext, value: ir.Value, depth: int = 2 * _MAX_DEPTH) -> float:
    """A bound on the size of those elements of a mask through which a score shows, because they do not absorb it."""
    low, high = bounds(context, value)
    if high <= ABSORBING or low > ABSORBING:
        return 0 if high <= ABSORBING else max(-low, high)
    if (array := context.array(value, MAX_MASK_ELEMENTS)) is not None:
        magnitudes = np.abs(array)
        return float(magnitudes[magnitudes < -ABSORBING].max(initial=0))
    node = producer(value, *MOVES, "Cast", "Trilu", "Where", "Add", "Concat", "Mul", "ScatterND")
    if node is None or not depth:
        return math.inf
    parts = operands(node)
    if node.op_type == "Mul":  # `(1 - mask) * lowest`, or a mask that is switched off in places
        for factor, other in both_orders(node):
            if _is_coarse(context, other) and (
                (uniform(context, factor) or 0) < _LOWEST or bounds(context, other) == (0, 1)
            ):
                return largest_shown(context, factor, depth - 1)
        return math.inf
    if node.op_type == "Where":
        kept = _kept_only_if_zero(context, parts[0])
        parts = [part for position, part in enumerate(parts) if position and (position, part) != kept]
    elif node.op_type not in ("Add", "Concat"):
        parts = parts[::2] if node.op_type == "ScatterND" else parts[:1]
    sizes = [largest_shown(context, part, (depth - 1) // (1 + (len(parts) > 2))) for part in dict.fromkeys(parts)]
    return sum(sizes) if node.op_type == "Add" else max(sizes)


def _kept_only_if_zero(context: RewriteContext, condition: ir.Value) -> tuple[int, ir.Value] | None:
    """The input of a Where that shows only its zeros, as in `x.masked_fill(x != 0, -100)`, with its position."""
    if test := producer(condition, "Cast"):
        return 2, operand(test, 0)
    return next(((1, x) for x, zero in both_orders(producer(condition, "Equal")) if uniform(context, zero) == 0), None)


def _is_coarse(context: RewriteContext, value: ir.Value) -> bool:
    """Whether no element is tiny without being 0."""
    while node := producer(value, *MOVES, "Cast"):
        if context[value := operand(node, 0)].dtype in INTEGER_RANGES:
            return True
    return (node := producer(value, "Sub")) is not None and uniform(context, operand(node, 0)) == 1
