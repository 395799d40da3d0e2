"""Sizes on their way through float and back, followed as exact fractions."""

from __future__ import annotations

import math
import operator

from symdims._algebra.expr import Dim, ceil_div
from symdims._inference.ops.integers import OPERATIONS, RELATIONS, truncated_div, truth
from symdims._inference.rules import Op
from symdims._inference.tensor import Element, Real

FLOAT32_EXACT = 2**24  # every integer up to here is a float32
_SHORT_FRACTION = 2**12  # a constant with a longer numerator, such as 0.7, makes products inexact


def as_real(value: Element) -> Real | None:
    if isinstance(value, Real):
        return value
    if not isinstance(value, float) or not math.isfinite(value):
        return None
    numerator, denominator = value.as_integer_ratio()
    if max(abs(numerator), denominator) > FLOAT32_EXACT or (denominator > 1 and abs(numerator) > _SHORT_FRACTION):
        return None
    return Real(numerator, denominator, ())


def compute_real(op: Op, name: str, a: Real, *others: Real) -> Real | None:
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
        return compute_real(op, "Mul", a, a) if b[:2] == (2, 1) else None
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
    elif name in ("Add", "Sub", "Min", "Max") and (result := OPERATIONS[name](op, x, y)) is not None:
        numerator = result
    else:
        return None
    return Real(numerator, denominator, (*peaks, numerator)) if denominator <= FLOAT32_EXACT else None


def fixed_ratio(op: Op, a: Real, b: Real) -> tuple[int, int] | None:
    """Two numbers with the same quotient, as 2 and 1 for `2*height` and `height`. A divisor of 0 would give NaN."""
    if a.rounded or b.rounded or isinstance(b.numerator, int):
        return None
    x, y = (op.table.simplify(p.numerator * q.denominator) for p, q in ((a, b), (b, a)))
    if isinstance(x, int) or isinstance(y, int):
        return None
    ratio = x.terms[0][1], y.terms[0][1]
    if max(map(abs, ratio)) > FLOAT32_EXACT or x * ratio[1] != y * ratio[0] or not op.assume_nonempty(y):
        return None
    return ratio if all(op.assume_fits(peak, FLOAT32_EXACT) for peak in (*a.peaks, *b.peaks)) else None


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
    numerator = OPERATIONS[name](op, x, y)
    assert numerator is not None
    peaks = (*peaks, numerator)
    if name in ("Add", "Sub"):
        peaks = tuple(4 * peak for peak in peaks)
    return Real(numerator, quotient.denominator, peaks, rounded=True)


def compare_reals(op: Op, name: str, a: Real, b: Real) -> Dim | None:
    difference = compute_real(op, "Sub", a, b)
    if difference is None or not all(op.assume_fits(peak, FLOAT32_EXACT) for peak in (*a.peaks, *b.peaks)):
        return None
    return truth(op, RELATIONS[name](difference.numerator))


def to_integer(op: Op, value: Real) -> Dim | None:
    """`value` rounded toward zero. This is where it matters that the sizes behind it fit a float32."""
    if all(op.assume_fits(peak, FLOAT32_EXACT) for peak in value.peaks):
        return truncated_div(op, value.numerator, value.denominator)
    return None
