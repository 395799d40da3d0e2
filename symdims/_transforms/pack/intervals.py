"""Interval arithmetic for the element-wise operators that masks are built from."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from symdims._ops.tensor import INTEGER_RANGES, TRACKED_FLOATS, DataType


class ElementRange(NamedTuple):
    """Some elements all lie between `low` and `high`, both included."""

    low: float
    high: float

    @property
    def is_point(self) -> bool:
        return self.low == self.high


ANY = ElementRange(-math.inf, math.inf)
ZERO = ElementRange(0, 0)
ONE = ElementRange(1, 1)
ZERO_TO_ONE = ElementRange(0, 1)

ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sum": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "And": min,
    "Min": min,
    "Or": max,
    "Max": max,
}
# The signs of `a - b` for which each comparison is true.
COMPARISONS = {
    "Less": (-1,),
    "LessOrEqual": (-1, 0),
    "Equal": (0,),
    "GreaterOrEqual": (0, 1),
    "Greater": (1,),
}
ELEMENTWISE = (*ARITHMETIC, *COMPARISONS, "Where", "Cast", "Not", "Neg", "Abs", "IsNaN")


def hull(ranges: Sequence[ElementRange]) -> ElementRange:
    """Return the smallest range that holds all of these."""
    return ElementRange(min(each.low for each in ranges), max(each.high for each in ranges))


def compare(op_type: str, difference: ElementRange) -> ElementRange:
    """Return the range of a comparison of `a` with `b`, given that of `a - b`."""
    signs = []
    if difference.low < 0:
        signs.append(-1)
    if difference.low <= 0 <= difference.high:
        signs.append(0)
    if difference.high > 0:
        signs.append(1)
    answers = [sign in COMPARISONS[op_type] for sign in signs]
    return ElementRange(min(answers), max(answers))


def evaluate(op_type: str, dtype: DataType | None, operands: Sequence[ElementRange]) -> ElementRange | None:
    """Return the range of an `ELEMENTWISE` operator's result of type `dtype`, or None if it is unknown."""
    first = operands[0]
    if op_type == "Where":
        return _where(*operands)
    if op_type in COMPARISONS:
        return compare(op_type, _arithmetic("Sub", operands))
    if op_type == "Not":
        return ElementRange(1 - first.high, 1 - first.low)
    if op_type == "IsNaN":
        return ZERO if first.is_point else ZERO_TO_ONE
    if op_type == "Cast" and dtype is DataType.BOOL:
        is_never_zero = first.low > 0 or first.high < 0
        return ElementRange(is_never_zero, first != ZERO)
    if op_type == "Cast":
        return _in_type(first, dtype)
    if op_type == "Neg":
        return _in_type(ElementRange(-first.high, -first.low), dtype)
    if op_type == "Abs":
        low = max(first.low, -first.high, 0)
        return _in_type(ElementRange(low, max(-first.low, first.high)), dtype)
    if op_type == "Mul" and ZERO in operands:
        return ZERO
    if op_type == "Div":
        divisor = operands[1]
        if dtype in INTEGER_RANGES or divisor.low <= 0 <= divisor.high:
            return None
    return _in_type(_arithmetic(op_type, operands), dtype)


def _where(condition: ElementRange, if_true: ElementRange, if_false: ElementRange) -> ElementRange:
    possible = []
    if condition.high != 0:
        possible.append(if_true)
    if condition.low != 1:
        possible.append(if_false)
    return hull(possible)


def _arithmetic(op_type: str, operands: Sequence[ElementRange]) -> ElementRange:
    result = operands[0]
    for other in operands[1:]:
        ends = [ARITHMETIC[op_type](a, b) for a, b in itertools.product(result, other)]
        if any(map(math.isnan, ends)):
            return ANY
        result = ElementRange(min(ends), max(ends))
    return result


def _in_type(exact: ElementRange, dtype: DataType | None) -> ElementRange | None:
    """Round a range to `dtype`. Return None where an integer would be truncated or would overflow."""
    if dtype in TRACKED_FLOATS:
        with np.errstate(all="ignore"):
            rounded = np.array(exact, np.float64).astype(dtype.numpy())
        return ElementRange(*rounded.tolist())
    if dtype not in INTEGER_RANGES:
        return None
    if not all(math.isinf(end) or float(end).is_integer() for end in exact):
        return None
    least, most = INTEGER_RANGES[dtype]
    # An int64 without a bound is a size or a position, and these do not overflow.
    if dtype is DataType.INT64 or (least <= exact.low and exact.high <= most):
        return exact
    return None
