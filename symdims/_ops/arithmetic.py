"""Compute with single elements, as ONNX Runtime does. None stands for an unknown result."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from symdims._algebra.condition import Relation
from symdims._algebra.expr import MAX_SIZE, Dim, Expr, size
from symdims._ops.integers import OPERATIONS, RELATIONS, through_double, truth, wrapped
from symdims._ops.op import Op
from symdims._ops.reals import as_real, compare_reals, compute_real, fixed_ratio, to_integer
from symdims._ops.tensor import INTEGER_RANGES, TRACKED_FLOATS, DataType, Element, Real, is_plain_float


def _exact_power(base: Any, exponent: Any) -> Any:
    """Return NaN unless the power needs no rounding, since libraries round it differently."""
    if not 0 < base < math.inf or not (exponent == 0.5 or exponent in range(-8, 9)):
        return math.nan
    result = np.sqrt(base) if exponent == 0.5 else base**exponent
    numerator, denominator = float(exponent).as_integer_ratio()
    is_exact = math.isfinite(result) and Fraction(float(result)) ** denominator == Fraction(float(base)) ** numerator
    return result if is_exact else math.nan


# Only operations that IEEE 754 defines exactly: anything else may differ from ONNX Runtime in the last bit.
EXACT_ON_FLOATS: dict[str, Callable[..., Any]] = {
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
COMPARISONS = tuple(RELATIONS)


def compute(op: Op, name: str, dtype: DataType | None, *values: Any) -> Element | None:
    """Apply the operator `name` to elements of `dtype`."""
    if dtype in INTEGER_RANGES:
        return _compute_integers(op, name, dtype, *values)
    if name == "Relu":
        return compute(op, "Max", dtype, *values, 0.0)
    if dtype not in TRACKED_FLOATS or name not in EXACT_ON_FLOATS:
        return None
    if dtype is DataType.FLOAT16:  # ONNX Runtime widens it, so only a result that needs no rounding is certain.
        if not all(type(value) is float for value in values):
            return None
        wide = compute(op, name, DataType.FLOAT, *values)
        return cast(op, wide, DataType.FLOAT, dtype) if isinstance(wide, float) else wide
    if all(isinstance(value, int | float) for value in values):  # An exponent may be an integer.
        with np.errstate(all="ignore"):
            number = EXACT_ON_FLOATS[name](*map(dtype.numpy().type, values))
        if name in RELATIONS:
            return int(number)
        return float(number) if is_plain_float(number) else None

    # At least one element came from a size.
    reals = list(filter(None, map(as_real, values)))
    if len(reals) < len(values):
        return None
    if name in RELATIONS:
        return compare_reals(op, name, *reals)
    if name == "Div":
        ratio = fixed_ratio(op, *reals)
        if ratio is not None:
            return compute(op, name, dtype, *map(float, ratio))
    real = compute_real(op, name, *reals)
    if real is not None and size(real.numerator) + size(real.denominator) + len(real.peaks) > MAX_SIZE:
        return None
    return real


def _compute_integers(op: Op, name: str, dtype: DataType | None, *values: Dim) -> Dim | None:
    if name in RELATIONS:
        return truth(op, RELATIONS[name](values[0] - values[1]))
    if name not in OPERATIONS:
        return None
    _, no_limit = INTEGER_RANGES[dtype]
    if name == "Min" and len(values) == 2 and no_limit in values:  # This is how exporters leave out a limit.
        values = values[1:] if values[0] == no_limit else values[:1]
    result = OPERATIONS[name](op, *values)
    if result is None or dtype is DataType.BOOL:
        return result
    if name == "Pow":
        return through_double(op, result, dtype)
    return wrapped(op, result, dtype)


def select(flag: Dim, a: Element, b: Element) -> Element | None:
    """Return `a` where `flag` is 1, and `b` where it is 0."""
    if isinstance(a, int | Expr) and isinstance(b, int | Expr):
        return b + flag * (a - b)
    x, y = as_real(a), as_real(b)
    if x is None or y is None or not x.denominator == y.denominator == 1:
        return None
    return Real(y.numerator + flag * (x.numerator - y.numerator), 1, (*x.peaks, *y.peaks))


def cast(op: Op, value: Element, source: DataType | None, target: DataType | None) -> Element | None:
    """Convert an element, if the result is the same in every runtime."""
    if source == target:
        return value
    if target is DataType.BOOL:
        if isinstance(value, Real):
            is_zero = compare_reals(op, "Equal", value, Real(0, 1, ()))
            return None if is_zero is None else 1 - is_zero
        if isinstance(value, float):
            return int(value != 0)
        return 1 - truth(op, Relation(value, True))
    if target in INTEGER_RANGES:
        if isinstance(value, float):
            low, high = INTEGER_RANGES[target]
            return int(value) if low <= value <= high else None
        if isinstance(value, Real):
            whole = to_integer(op, value)
            return whole if whole is not None and wrapped(op, whole, target) == whole else None
        if source is DataType.UINT64 and isinstance(value, Expr) and not op.assume_fits(value, 2**63 - 1):
            return None
        return wrapped(op, value, target)
    if target not in TRACKED_FLOATS:
        return None
    if isinstance(value, int | float):
        with np.errstate(all="ignore"):
            number = float(np.array(value).astype(target.numpy()))
        if target is DataType.FLOAT16 and number != value:  # ONNX Runtime may skip that rounding.
            return None
        return number if is_plain_float(number) else None
    if target is DataType.FLOAT16:
        return None
    return value if isinstance(value, Real) else Real(value, 1, (value,))
