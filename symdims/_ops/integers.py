"""Compute with integer formulas, truncating and wrapping as ONNX Runtime does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from symdims._algebra.condition import Relation
from symdims._algebra.expr import Dim, Expr, all_terms, indicator
from symdims._ops.op import Op
from symdims._ops.tensor import INTEGER_RANGES, DataType

_MODEST_FACTOR = 2**24
_DOUBLE_EXACT = 2**53
_MAX_COMPARED = 4
_SMALL_POWERS = (0, 1, 2, 3)


def wrapped(op: Op, value: Dim, dtype: DataType | None) -> Dim | None:
    """Return `value` as an integer of `dtype` holds it, which may take the assumption that it fits."""
    low, high = INTEGER_RANGES[dtype]

    def wrap(number: Dim) -> Dim:
        return (number - low) % (high - low + 1) + low

    if isinstance(value, int):
        return wrap(value)
    if dtype is DataType.INT64 and is_modest(value):
        return value
    least, most = op.table.bounds(value)
    if low <= least and most <= high:
        return value
    if high >= 2**31 - 1:
        reduced = value - value.constant + wrap(value.constant)
        if (low < 0 or op.table.at_least(reduced, 0)) and op.assume_fits(reduced, min(high, 2**63 - 1)):
            return reduced
    return wrap(value) if high < 2**32 else None


def is_modest(value: Dim, limit: int = 2**62) -> bool:
    """Tell whether `value` cannot overflow. Sizes are far below int64, so only a huge coefficient could."""
    return all(abs(c) <= _MODEST_FACTOR if monomial else abs(c) < limit for monomial, c in all_terms(value))


def through_double(op: Op, value: Dim, dtype: DataType | None) -> Dim | None:
    """Return `value`, unless a kernel that works in double would round it, or saturate where others wrap."""
    return value if is_modest(value, _DOUBLE_EXACT // 2) and wrapped(op, value, dtype) == value else None


def truncated_div(op: Op, a: Dim, b: Dim) -> Dim | None:
    """Divide and round toward zero. The result is None if the sign of the divisor is not known."""
    if b == 0:
        return None
    if not op.table.at_least(b, 0):
        return truncated_div(op, -a, -b) if op.table.at_least(0, b) else None
    return op.max(a, 0) // b - op.max(-a, 0) // b


def truth(op: Op, relation: Relation) -> Dim:
    """Return a formula that is 1 where `relation` holds, and 0 elsewhere."""
    op.note_test(relation)
    verdict = op.table.decide(relation)
    if verdict is not None:
        return int(verdict)
    dim = relation.dim
    if relation.exact:
        return 1 - op.min(op.max(dim, -dim), 1)
    return indicator(dim)


def _product(op: Op, a: Dim, b: Dim) -> Dim:
    """Multiply. A flag that is 0 only where the other factor is, as in `n * (n != 0)`, drops out."""
    if isinstance(a, Expr) and isinstance(b, Expr) and a.symbols == b.symbols:
        for flag, other in ((a, b), (b, a)):
            low, high = op.table.bounds(flag)
            if (low, high) in ((0, 1), (-1, 0)) and op.implies(flag, 0, other):
                return other * int(low + high)
    return a * b


def _integer_mod(op: Op, a: Dim, b: Dim) -> Dim | None:
    if b == 0 or any(isinstance(value, int) and abs(value) > _DOUBLE_EXACT for value in (a, b)):  # fmod uses double
        return None
    quotient = truncated_div(op, a, b) if op.attr("fmod", 0) else a // b
    return None if quotient is None else a - b * quotient


def _integer_pow(op: Op, base: Dim, exponent: Any) -> Dim | None:
    return math.prod([base] * int(exponent)) if exponent in _SMALL_POWERS else None


def _bitwise_and(op: Op, a: Dim, b: Dim) -> Dim | None:
    """Apply a mask of the low bits, or of all the others. Any other mask gives None."""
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


def _extreme(op: Op, pick: Callable[..., Dim], *values: Dim) -> Dim:
    """Take a Min or Max, and note its comparisons, since `Max(n, 1)` is a way to handle `n == 0`."""
    for a, b in itertools.permutations(values[:_MAX_COMPARED], 2):
        op.note_test(Relation(a - b, False))
    return pick(*values)


OPERATIONS: dict[str, Callable[..., Dim | None]] = {
    "Add": lambda op, a, b: a + b,
    "Sub": lambda op, a, b: a - b,
    "Mul": _product,
    "Div": truncated_div,
    "Mod": _integer_mod,
    "Pow": _integer_pow,
    "BitwiseAnd": _bitwise_and,
    "BitShift": _bit_shift,
    "Neg": lambda op, a: -a,
    "Abs": lambda op, a: op.max(a, -a),
    "Sign": lambda op, a: _extreme(op, op.min, op.max(a, -1), 1),
    "Relu": lambda op, a: op.max(a, 0),
    "Min": lambda op, *values: _extreme(op, op.min, *values),
    "Max": lambda op, *values: _extreme(op, op.max, *values),
    "Not": lambda op, a: 1 - a,
    "And": lambda op, a, b: op.min(a, b),
    "Or": lambda op, a, b: op.max(a, b),
    "Xor": lambda op, a, b: op.max(a - b, b - a),
}
RELATIONS: dict[str, Callable[[Dim], Relation]] = {
    "Equal": lambda difference: Relation(difference, True),
    "GreaterOrEqual": lambda difference: Relation(difference, False),
    "Greater": lambda difference: Relation(difference - 1, False),
    "LessOrEqual": lambda difference: Relation(-difference, False),
    "Less": lambda difference: Relation(-difference - 1, False),
}
