"""Bound the numbers in a mask or a scale, as far as constants decide them.

`TRANSFERS` says, for each element-wise operator, how the range of its result follows from the
ranges of its operands. `RangeAnalysis` applies it to whole tensors, back to the constants and to
whatever its caller states. A proof about single positions, such as that of `pack`, chooses the
operands' ranges itself and calls `transfer`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._ops import MOVES
from symdims._ops.tensor import INTEGER_RANGES, TRACKED_FLOATS, DataType
from symdims._rewriter.context import GraphFacts, operand, operands, producer

MAX_MASK_ELEMENTS = 1 << 22  # A stored mask is read up to this size.
_MAX_DEPTH = 8
_EXACT_AS_FLOAT = 2**53


class ValueRange(NamedTuple):
    """Some elements all lie between `low` and `high`, both included."""

    low: float
    high: float

    @property
    def number(self) -> float | None:
        """Return the only number in the range, or None if there are several."""
        return self.low if self.low == self.high else None

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.magnitude)


UNBOUNDED = ValueRange(-math.inf, math.inf)
ZERO_TO_ONE = ValueRange(0, 1)


def exactly(number: float) -> ValueRange:
    return ValueRange(number, number)


ZERO = exactly(0)
ONE = exactly(1)


def hull(*ranges: ValueRange) -> ValueRange:
    """Return the smallest range that holds all of these."""
    lows, highs = zip(*ranges)
    return ValueRange(min(lows), max(highs))


def range_of_array(array: NDArray[Any] | None) -> ValueRange | None:
    """Return the range of a constant, or None if it holds no numbers."""
    if array is None or array.size == 0 or array.dtype.kind not in "biuf":
        return None
    low = float(array.min())
    if math.isnan(low):
        return UNBOUNDED
    return ValueRange(low, float(array.max()))


def _monotonic(function: Callable[[float, float], float], result: ValueRange, *others: ValueRange) -> ValueRange:
    """Bound a function that has its extremes where each operand is at an end of its range."""
    for other in others:
        ends = list(itertools.starmap(function, itertools.product(result, other)))
        if any(map(math.isnan, ends)):
            return UNBOUNDED
        result = ValueRange(min(ends), max(ends))
    return result


def _compare(true_signs: Sequence[int], left: ValueRange, right: ValueRange) -> ValueRange:
    """Bound a comparison that is true where the sign of `left - right` is among `true_signs`."""
    answers = []
    if left.low < right.high:
        answers.append(-1 in true_signs)
    if left.low <= right.high and right.low <= left.high:
        answers.append(0 in true_signs)
    if left.high > right.low:
        answers.append(1 in true_signs)
    return ValueRange(min(answers, default=0), max(answers, default=1))


def _where(condition: ValueRange, if_true: ValueRange, if_false: ValueRange) -> ValueRange:
    if condition == ONE:
        return if_true
    if condition == ZERO:
        return if_false
    return hull(if_true, if_false)


# These are the signs of `a - b` for which each comparison is true.
COMPARISONS = {"Less": [-1], "LessOrEqual": [-1, 0], "Equal": [0], "GreaterOrEqual": [0, 1], "Greater": [1]}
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
# Each function gives the exact range, which `transfer` then rounds to the result's type.
TRANSFERS: dict[str, Callable[..., ValueRange]] = {
    **{op_type: partial(_monotonic, function) for op_type, function in ARITHMETIC.items()},
    **{op_type: partial(_compare, signs) for op_type, signs in COMPARISONS.items()},
    "Where": _where,
    "Cast": hull,
    "Not": partial(_monotonic, operator.sub, ONE),
    "Neg": partial(_monotonic, operator.sub, ZERO),
    "Abs": lambda x: ValueRange(max(x.low, -x.high, 0), x.magnitude),
    "IsNaN": lambda x: ZERO_TO_ONE if x.number is None else ZERO,
}


def transfer(op_type: str, dtype: DataType | None, ranges: Sequence[ValueRange]) -> ValueRange | None:
    """Return the range of a result of type `dtype`, or None. No operand may hold a NaN."""
    if op_type == "Where":
        return _where(*ranges)  # It only picks elements, so nothing is rounded.
    if op_type == "Cast" and dtype is DataType.BOOL:
        return _compare([-1, 1], ranges[0], ZERO)
    if op_type == "Div" and (dtype in INTEGER_RANGES or ranges[1].low <= 0 <= ranges[1].high):
        return None
    return _rounded(TRANSFERS[op_type](*ranges), dtype)


def transfer_if_finite(op_type: str, dtype: DataType | None, *ranges: ValueRange) -> ValueRange:
    """Return the range of a result whose operands may hold a NaN unless their ranges are finite."""
    if not hull(*ranges).is_finite:
        return UNBOUNDED
    return transfer(op_type, dtype, ranges) or UNBOUNDED


def _rounded(exact: ValueRange, dtype: DataType | None) -> ValueRange | None:
    """Round a range to `dtype`. Return None where an integer would be truncated or would overflow."""
    if dtype in TRACKED_FLOATS:
        with np.errstate(all="ignore"):
            return ValueRange(*np.array(exact, np.float64).astype(dtype.numpy()).tolist())
    if dtype not in INTEGER_RANGES:
        return None
    if not all(math.isinf(end) or float(end).is_integer() for end in exact):
        return None
    least, most = INTEGER_RANGES[dtype]
    # An int64 without a bound is a size or a position, and these do not overflow.
    if dtype is DataType.INT64 or (least <= exact.low and exact.high <= most):
        return exact
    return None


@dataclass
class RangeAnalysis:
    """Bounds whole tensors. A finite range also proves that the tensor holds no NaN."""

    context: GraphFacts
    # The caller may state the range of some values, and the analysis then looks no further back.
    stated: Callable[[ir.Value], ValueRange | None] = lambda value: None
    max_elements: int = 1 << 16  # A larger constant is not read.

    def range_of(self, value: ir.Value, depth: int = _MAX_DEPTH) -> ValueRange:
        tensor = self.context[value]
        fill = tensor.fill
        if isinstance(fill, int | float) and not math.isnan(fill):
            return exactly(fill)
        known = self.stated(value) or range_of_array(self.context.array(value, self.max_elements))
        if known:
            return known
        node = producer(value, *MOVES, *TRANSFERS) if depth else None
        if node and node.op_type in MOVES:
            return self.range_of(operand(node, 0), depth - 1)
        if node and node.op_type in COMPARISONS and self._is_small_integer(operand(node, 1)):
            return TRANSFERS[node.op_type](*(self.range_of(each, depth - 1) for each in operands(node)))
        if tensor.dtype in INTEGER_RANGES:  # Integers may wrap, and a comparison may see a NaN.
            least, most = INTEGER_RANGES[tensor.dtype]
            return ValueRange(self._first_count(value, least), most)
        if node is None:
            return UNBOUNDED

        ranges = []
        for source in operands(node):
            ranges.append(self.range_of(source, depth - 1))
            # Only a Where is sure to make no NaN of an infinity.
            if node.op_type != "Where" and not ranges[-1].is_finite:
                return UNBOUNDED
        result = transfer(node.op_type, tensor.dtype, ranges) or UNBOUNDED
        if tensor.dtype is DataType.FLOAT16 and result in (ZERO, ONE):
            # ONNX Runtime may keep a float32 between two nodes, which is then not quite neutral.
            return hull(result, transfer(node.op_type, DataType.FLOAT, ranges) or UNBOUNDED)
        return result

    def _is_small_integer(self, value: ir.Value) -> bool:
        """Return whether `value` is one integer, which no rounded end of a range can be mistaken for."""
        tensor = self.context[value]
        return tensor.dtype in INTEGER_RANGES and isinstance(tensor.fill, int) and abs(tensor.fill) < _EXACT_AS_FLOAT

    def _first_count(self, value: ir.Value, default: int) -> int:
        """Return the start of the rising Range that computes `value`, as in the mask `arange(n) >= 0`."""
        node = producer(value, "Range")
        if node is None:
            return default
        start, _, step = (self.context[each].fill for each in operands(node))
        if isinstance(start, int) and isinstance(step, int) and step > 0:
            return start
        return default


def uniform(context: GraphFacts, value: ir.Value) -> float | None:
    """Return the number that every element of `value` is, or None. The sign of a zero is ignored."""
    return RangeAnalysis(context).range_of(value).number


class TwoValuedMask(NamedTuple):
    """A tensor equals `Where(condition, if_true, if_false)`, apart from broadcasting.

    For example, `(1 - keep) * -1e4` is `TwoValuedMask(keep, if_false=-1e4, if_true=0)`.
    """

    condition: ir.Value  # It is boolean, or holds nothing but 0 and 1.
    if_false: float
    if_true: float


def as_two_valued(context: GraphFacts, value: ir.Value, depth: int = _MAX_DEPTH) -> TwoValuedMask | None:
    """Describe `value` by the earliest condition that determines each of its elements."""
    if context[value].shape is None or context[value].dtype is None:
        return None
    node = producer(value, "Not", "And", "Equal", "Add", "Sub", "Mul", "Where", "Cast", "Expand")
    if node and depth:
        mask = _two_valued_result(context, node, depth - 1)
        if mask:
            return mask
    return TwoValuedMask(value, 0, 1) if _is_binary(context, value) else None


def _two_valued_result(context: GraphFacts, node: ir.Node, depth: int) -> TwoValuedMask | None:
    """Evaluate a node whose operands are uniform, but for one that has two values."""
    inputs = operands(node)
    op_type = node.op_type
    if op_type == "Expand":  # It changes no number, like a Cast to the same type.
        op_type, inputs = "Cast", inputs[:1]
    numbers = [uniform(context, each) for each in inputs]
    if numbers.count(None) != 1:
        return None
    inner = as_two_valued(context, inputs[numbers.index(None)], depth)
    if inner is None:
        return None

    dtype = context[node.outputs[0]].dtype
    results = []
    for varying in (inner.if_false, inner.if_true):
        ranges = [exactly(varying if number is None else number) for number in numbers]
        result = transfer(op_type, dtype, ranges)
        if result is None or result.number is None:
            return None
        # Casts and integer arithmetic are followed only for 0 and 1, which every type holds.
        if node.op_type == "Cast" and varying not in (0, 1):
            return None
        if dtype in INTEGER_RANGES and result.low not in (0, 1):
            return None
        results.append(float(result.low))
    return TwoValuedMask(inner.condition, *results)


def _is_binary(context: GraphFacts, value: ir.Value) -> bool:
    """Return True if every element is 0 or 1."""
    for _ in range(_MAX_DEPTH):
        if context[value].dtype is DataType.BOOL or context[value].fill in (0, 1):
            return True
        node = producer(value, *MOVES, "Cast", "Trilu")
        if node is None:
            break
        value = operand(node, 0)
    array = context.array(value, MAX_MASK_ELEMENTS)
    return array is not None and bool(((array == 0) | (array == 1)).all())
