"""Arithmetic on single elements, as ONNX Runtime does it. None stands for an unknown result."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from symdims.algebra.condition import Relation
from symdims.algebra.expr import MAX_SIZE, Dim, Expr, all_terms, ceil_div, indicator, size
from symdims.inference.rules import Op
from symdims.inference.tensor import INTEGER_RANGES, TRACKED_FLOATS, DataType, Element, Real, is_plain_float

FLOAT32_EXACT = 2**24  # every integer up to here is a float32
_MODEST_FACTOR = 2**24
_DOUBLE_EXACT = 2**53
_SMALL_POWERS = (0, 1, 2, 3)
_SHORT_FRACTION = 2**12  # a constant with a longer numerator, such as 0.7, makes products inexact


def wrapped(op: Op, value: Dim, dtype: DataType | None) -> Dim | None:
    """`value` as an integer of `dtype` holds it."""
    low, high = INTEGER_RANGES[dtype]
    if isinstance(value, int):
        return (value - low) % (high - low + 1) + low
    if dtype is DataType.INT64 and is_modest(value):
        return value
    least, most = op.table.bounds(value)
    if low <= least and most <= high:
        return value
    if high >= 2**31 - 1:
        reduced = value - value.constant + (value.constant - low) % (high - low + 1) + low
        if (low < 0 or op.table.at_least(reduced, 0)) and op.fits(reduced, min(high, 2**63 - 1)):
            return reduced
    return (value - low) % (high - low + 1) + low if high < 2**32 else None


def is_modest(value: Dim, limit: int = 2**62) -> bool:
    """Sizes are far below the limit of int64, so only a huge number in the formula can make it overflow."""
    return all(abs(c) <= _MODEST_FACTOR if monomial else abs(c) < limit for monomial, c in all_terms(value))


def through_double(op: Op, value: Dim, dtype: DataType | None) -> Dim | None:
    """`value`, unless a kernel that works in double would round it, or saturate where others wrap."""
    return value if is_modest(value, _DOUBLE_EXACT // 2) and wrapped(op, value, dtype) == value else None


def truncated_div(op: Op, a: Dim, b: Dim) -> Dim | None:
    """Division that rounds toward zero."""
    if b == 0:
        return None
    if not op.table.at_least(b, 0):
        return truncated_div(op, -a, -b) if op.table.at_least(0, b) else None
    return op.max(a, 0) // b - op.max(-a, 0) // b


def truth(op: Op, relation: Relation) -> Dim:
    """1 where `relation` holds, else 0."""
    if (verdict := op.table.decide(relation)) is not None:
        return int(verdict)
    dim = relation.dim
    return 1 - op.min(op.max(dim, -dim), 1) if relation.exact else indicator(dim)


def _integer_mod(op: Op, a: Dim, b: Dim) -> Dim | None:
    if b == 0 or any(isinstance(value, int) and abs(value) > _DOUBLE_EXACT for value in (a, b)):  # fmod uses double
        return None
    quotient = truncated_div(op, a, b) if op.attr("fmod", 0) else a // b
    return None if quotient is None else a - b * quotient


def _integer_pow(op: Op, base: Dim, exponent: Any) -> Dim | None:
    return math.prod([base] * int(exponent)) if exponent in _SMALL_POWERS else None


def _bitwise_and(op: Op, a: Dim, b: Dim) -> Dim | None:
    """With a mask of the low bits, or of all the others."""
    if isinstance(a, int):
        a, b = b, a
    if not isinstance(b, int):
        return None
    if isinstance(a, int):
        return a & b
    if b >= 0:
        return a % (b + 1) if (b + 1).bit_count() == 1 else None
    return a - a % -b if b.bit_count() == 1 else None


def _bit_shift(op: Op, a: Dim, bits: Dim) -> Dim | None:
    if not isinstance(bits, int) or not 0 <= bits < 8:  # a longer shift may pass the width of the dtype
        return None
    return a // (1 << bits) if op.attr("direction") == "RIGHT" else a * (1 << bits)


def _exact_power(base: Any, exponent: Any) -> Any:
    """NaN unless the power needs no rounding, since libraries round it differently."""
    if not 0 < base < math.inf or not (exponent == 0.5 or exponent in range(-8, 9)):
        return math.nan
    result = np.sqrt(base) if exponent == 0.5 else base**exponent
    numerator, denominator = float(exponent).as_integer_ratio()
    is_exact = math.isfinite(result) and Fraction(float(result)) ** denominator == Fraction(float(base)) ** numerator
    return result if is_exact else math.nan


_INTEGER: dict[str, Callable[..., Dim | None]] = {
    "Add": lambda op, a, b: a + b,
    "Sub": lambda op, a, b: a - b,
    "Mul": lambda op, a, b: a * b,
    "Div": truncated_div,
    "Mod": _integer_mod,
    "Pow": _integer_pow,
    "BitwiseAnd": _bitwise_and,
    "BitShift": _bit_shift,
    "Neg": lambda op, a: -a,
    "Abs": lambda op, a: op.max(a, -a),
    "Sign": lambda op, a: op.min(op.max(a, -1), 1),
    "Relu": lambda op, a: op.max(a, 0),
    "Min": lambda op, *values: op.min(*values),
    "Max": lambda op, *values: op.max(*values),
    "Not": lambda op, a: 1 - a,
    "And": lambda op, a, b: op.min(a, b),
    "Or": lambda op, a, b: op.max(a, b),
    "Xor": lambda op, a, b: op.max(a - b, b - a),
}
_RELATIONS: dict[str, Callable[[Dim], Relation]] = {
    "Equal": lambda difference: Relation(difference, True),
    "GreaterOrEqual": lambda difference: Relation(difference, False),
    "Greater": lambda difference: Relation(difference - 1, False),
    "LessOrEqual": lambda difference: Relation(-difference, False),
    "Less": lambda difference: Relation(-difference - 1, False),
}
# Only operations that IEEE 754 defines exactly: anything else may differ from ONNX Runtime in the last bit.
_FLOAT: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": _exact_power,
    "Sqrt": np.sqrt,
    "Neg": operator.neg,
    "Abs": abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Min": lambda *values: min(values),
    "Max": lambda *values: max(values),
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
COMPARISONS = tuple(_RELATIONS)


def compute(op: Op, name: str, dtype: DataType | None, *values: Any) -> Element | None:
    """The operator `name` applied to elements of `dtype`."""
    if dtype in INTEGER_RANGES:
        if name in _RELATIONS:
            return truth(op, _RELATIONS[name](values[0] - values[1]))
        if name == "Min" and len(values) == 2 and INTEGER_RANGES[dtype][1] in values:  # how exporters say "no limit"
            values = (values[values[0] == INTEGER_RANGES[dtype][1]],)
        result = _INTEGER[name](op, *values) if name in _INTEGER else None
        if result is None or dtype is DataType.BOOL:
            return result
        return (through_double if name == "Pow" else wrapped)(op, result, dtype)
    if name == "Relu":
        name, values = "Max", (*values, 0.0)
    if dtype not in (DataType.FLOAT, DataType.DOUBLE) or name not in _FLOAT:  # ONNX Runtime widens float16
        return None
    if all(isinstance(value, int | float) for value in values):  # an exponent may be an integer
        with np.errstate(all="ignore"):
            number = _FLOAT[name](*map(dtype.numpy().type, values))
        return int(number) if name in _RELATIONS else float(number) if is_plain_float(number) else None
    reals = [real for value in values if (real := as_real(value))]
    if len(reals) < len(values):
        return None
    if name in _RELATIONS:
        return _compare_reals(op, name, *reals)
    real = _compute_real(op, name, *reals)
    return real if real is None or size(real.numerator) + size(real.denominator) + len(real.peaks) <= MAX_SIZE else None


def as_real(value: Element) -> Real | None:
    if isinstance(value, Real):
        return value
    if not isinstance(value, float) or not math.isfinite(value):
        return None
    numerator, denominator = value.as_integer_ratio()
    if max(abs(numerator), denominator) > FLOAT32_EXACT or (denominator > 1 and abs(numerator) > _SHORT_FRACTION):
        return None
    return Real(numerator, denominator, ())


def _compute_real(op: Op, name: str, a: Real, *others: Real) -> Real | None:
    """Unless it is `rounded`, a Real has a power of two as its denominator, and so is exact."""
    peaks = tuple(dict.fromkeys(peak for real in (a, *others) for peak in real.peaks))
    if name in ("Floor", "Ceil"):
        return Real((operator.floordiv if name == "Floor" else ceil_div)(a.numerator, a.denominator), 1, peaks)
    if name == "Neg":
        return a._replace(numerator=-a.numerator)
    if name == "Abs":
        return a._replace(numerator=op.max(a.numerator, -a.numerator))
    if name == "Round":
        return _nearest(a)
    if len(others) != 1:
        return None
    (b,) = others
    if a.rounded or b.rounded:
        return _beside_whole(op, name, a, b, peaks)
    if name == "Pow":
        return _compute_real(op, "Mul", a, a) if b[:2] == (2, 1) else None
    assert isinstance(a.denominator, int) and isinstance(b.denominator, int)
    denominator = math.lcm(a.denominator, b.denominator)
    x, y = a.numerator * (denominator // a.denominator), b.numerator * (denominator // b.denominator)
    if name == "Div":
        if isinstance(y, int) and y < 0:
            x, y = -x, -y
        if not op.table.at_least(y, 1):
            return None
        return Real(x, y, (*peaks, x), rounded=not (isinstance(y, int) and y.bit_count() == 1))
    if name == "Mul":
        numerator, denominator = a.numerator * b.numerator, a.denominator * b.denominator
    elif name in ("Add", "Sub", "Min", "Max") and (result := _INTEGER[name](op, x, y)) is not None:
        numerator = result
    else:
        return None
    return Real(numerator, denominator, (*peaks, numerator)) if denominator <= FLOAT32_EXACT else None


def _nearest(a: Real) -> Real | None:
    """A tie goes to the even number. Telling a tie from a near miss takes one more bit."""
    x, y = a.numerator, a.denominator
    if not isinstance(y, int):
        return None
    peaks = tuple(2 * peak for peak in a.peaks) if a.rounded else a.peaks
    return Real((x + y // 2 if y % 2 else x + y // 2 - 1 + x // y % 2) // y, 1, peaks)


def _beside_whole(op: Op, name: str, a: Real, b: Real, peaks: tuple[Dim, ...]) -> Real | None:
    """A rounded quotient and a whole number. A sum rounds again, which two spare bits keep from reaching an integer."""
    quotient, whole = (a, b) if a.rounded else (b, a)
    if name not in ("Add", "Sub", "Min", "Max") or whole.rounded or whole.denominator != 1:
        return None
    x, y = (real.numerator * (1 if real.rounded else quotient.denominator) for real in (a, b))
    numerator = _INTEGER[name](op, x, y)
    assert numerator is not None
    peaks = (*peaks, numerator)
    if name in ("Add", "Sub"):
        peaks = tuple(4 * peak for peak in peaks)
    return Real(numerator, quotient.denominator, peaks, rounded=True)


def _compare_reals(op: Op, name: str, a: Real, b: Real) -> Dim | None:
    difference = _compute_real(op, "Sub", a, b)
    if difference is None or not all(op.fits(peak, FLOAT32_EXACT) for peak in (*a.peaks, *b.peaks)):
        return None
    return truth(op, _RELATIONS[name](difference.numerator))


def select(flag: Dim, a: Element, b: Element) -> Element | None:
    """`a` where `flag` is 1, and `b` where it is 0."""
    if isinstance(a, int | Expr) and isinstance(b, int | Expr):
        return b + flag * (a - b)
    x, y = as_real(a), as_real(b)
    if x is None or y is None or not x.denominator == y.denominator == 1:
        return None
    return Real(y.numerator + flag * (x.numerator - y.numerator), 1, (*x.peaks, *y.peaks))


def cast(op: Op, value: Element, source: DataType | None, target: DataType | None) -> Element | None:
    if source == target:
        return value
    if target is DataType.BOOL:
        if isinstance(value, Real):
            is_zero = _compare_reals(op, "Equal", value, Real(0, 1, ()))
            return None if is_zero is None else 1 - is_zero
        return int(value != 0) if isinstance(value, float) else 1 - truth(op, Relation(value, True))
    if target in INTEGER_RANGES:
        if isinstance(value, float):
            low, high = INTEGER_RANGES[target]
            return int(value) if low <= value <= high else None
        if isinstance(value, Real):
            whole = to_integer(op, value)
            return whole if whole is not None and wrapped(op, whole, target) == whole else None
        if source is DataType.UINT64 and isinstance(value, Expr) and not op.fits(value, 2**63 - 1):
            return None
        return wrapped(op, value, target)
    if target not in TRACKED_FLOATS:
        return None
    if isinstance(value, int | float):
        with np.errstate(all="ignore"):
            number = float(np.array(value).astype(target.numpy()))
        return number if is_plain_float(number) and (target is not DataType.FLOAT16 or number == value) else None
    if target is DataType.FLOAT16:
        return None
    return value if isinstance(value, Real) else Real(value, 1, (value,))


def to_integer(op: Op, value: Real) -> Dim | None:
    """`value` rounded toward zero. This is where it matters that the sizes behind it fit a float32."""
    if all(op.fits(peak, FLOAT32_EXACT) for peak in value.peaks):
        return truncated_div(op, value.numerator, value.denominator)
    return None
