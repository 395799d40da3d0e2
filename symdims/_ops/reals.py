"""Follow sizes on their way through float and back, as exact fractions."""

from __future__ import annotations

import math
from itertools import chain

from symdims._algebra.expr import Dim, ceil_div
from symdims._ops.integers import OPERATIONS, RELATIONS, truncated_div, truth
from symdims._ops.op import Op
from symdims._ops.tensor import Element, Real

FLOAT32_EXACT = 2**24  # every integer up to here is a float32
_SHORT_FRACTION = 2**12  # a constant with a longer numerator, such as 0.7, makes products inexact


def as_real(value: Element) -> Real | None:
    """Return a float constant as a fraction, if computing with it is exact."""
    if isinstance(value, Real):
        return value
    if not isinstance(value, float) or not math.isfinite(value):
        return None
    numerator, denominator = value.as_integer_ratio()
    if max(abs(numerator), denominator) > FLOAT32_EXACT or (denominator > 1 and abs(numerator) > _SHORT_FRACTION):
        return None
    return Real(numerator, denominator, ())


def peaks_of(*reals: Real) -> tuple[Dim, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(real.peaks for real in reals)))


def assume_exact(op: Op, *reals: Real) -> bool:
    """Prove or assume that each number on the way to `reals` fits the mantissa of a float32."""
    return all(op.assume_fits(peak, FLOAT32_EXACT) for peak in peaks_of(*reals))


def compute_real(op: Op, name: str, a: Real, *others: Real) -> Real | None:
    """Apply the operator `name`. Unless a Real is `rounded`, its denominator is a power of two, so it is exact."""
    peaks = peaks_of(a, *others)
    if name == "Floor":
        return Real(a.numerator // a.denominator, 1, peaks)
    if name == "Ceil":
        return Real(ceil_div(a.numerator, a.denominator), 1, peaks)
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
    numerator: Dim | None = None
    if name == "Mul":
        numerator, denominator = a.numerator * b.numerator, a.denominator * b.denominator
    elif name in ("Add", "Sub", "Min", "Max"):
        numerator = OPERATIONS[name](op, x, y)
    if numerator is None or denominator > FLOAT32_EXACT:
        return None
    return Real(numerator, denominator, (*peaks, numerator))


def fixed_ratio(op: Op, a: Real, b: Real) -> tuple[int, int] | None:
    """Find two numbers with the same quotient, as 2 and 1 for `2*height` and `height`. The divisor must not be 0."""
    if a.rounded or b.rounded or isinstance(b.numerator, int):
        return None
    x = op.table.simplify(a.numerator * b.denominator)
    y = op.table.simplify(b.numerator * a.denominator)
    if isinstance(x, int) or isinstance(y, int):
        return None
    ratio = x.terms[0][1], y.terms[0][1]
    if max(map(abs, ratio)) > FLOAT32_EXACT or x * ratio[1] != y * ratio[0] or not op.assume_nonempty(y):
        return None
    return ratio if assume_exact(op, a, b) else None


def _nearest(a: Real) -> Real | None:
    """Round to the nearest integer, and a tie to the even one. Telling a tie from a near miss takes one more bit."""
    x, y = a.numerator, a.denominator
    if not isinstance(y, int):
        return None
    peaks = tuple(2 * peak for peak in a.peaks) if a.rounded else a.peaks
    half: Dim = y // 2
    if y % 2 == 0:  # A tie is possible, and rounds up only from an odd number.
        half += x // y % 2 - 1
    return Real((x + half) // y, 1, peaks)


def _beside_whole(op: Op, name: str, a: Real, b: Real, peaks: tuple[Dim, ...]) -> Real | None:
    """Combine a rounded quotient and a whole number. Two spare bits keep a sum from rounding to an integer."""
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
    """Return a formula that is 1 where the comparison `name` holds, and 0 elsewhere."""
    difference = compute_real(op, "Sub", a, b)
    if difference is None or not assume_exact(op, a, b):
        return None
    return truth(op, RELATIONS[name](difference.numerator))


def to_integer(op: Op, value: Real) -> Dim | None:
    """Round `value` toward zero. This is where it matters that the sizes behind it fit a float32."""
    if assume_exact(op, value):
        return truncated_div(op, value.numerator, value.denominator)
    return None
