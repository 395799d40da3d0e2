"""The range of the numbers in a mask or a scale, where constants decide it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._inference.ops.layout import MOVES
from symdims._rewriting.site import Site, operand

_MAX_DEPTH = 8
_MAX_ELEMENTS = 1 << 16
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


def uniform(site: Site, value: ir.Value) -> float | None:
    """The one number that fills `value`."""
    low, high = bounds(site, value)
    return low if low == high else None


def bounds(site: Site, value: ir.Value, depth: int = _MAX_DEPTH) -> ValueRange:
    tensor, node = site[value], value.producer()
    if isinstance(tensor.fill, (int, float)):
        return ValueRange(tensor.fill, tensor.fill)
    if tensor.dtype == ir.DataType.BOOL:
        return ValueRange(0, 1)
    if tensor.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return UNBOUNDED
    if (array := site.array(value, _MAX_ELEMENTS)) is not None and array.size:
        return UNBOUNDED if np.isnan(array).any() else ValueRange(float(array.min()), float(array.max()))
    if node is None or node.domain or not depth:
        return UNBOUNDED

    def of_input(index: int) -> ValueRange:
        return bounds(site, operand(node, index), depth - 1)

    if node.op_type in MOVES:
        return of_input(0)
    if node.op_type == "Cast":
        return of_input(0).combined("Mul", ValueRange(1, 1), tensor.dtype)
    if node.op_type == "Where":
        chosen = uniform(site, operand(node, 0))
        return of_input(1).union(of_input(2)) if chosen is None else of_input(1 if chosen else 2)
    if node.op_type in _ARITHMETIC:
        return of_input(0).combined(node.op_type, of_input(1), tensor.dtype)
    return UNBOUNDED
