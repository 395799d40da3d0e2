"""Describe the values that one name may take, and give exact answers about formulas of that name alone.

Built from sums, division by numbers, Min and Max, such a formula is linear plus periodic beyond some point.
Evaluating it up to that point and through one period therefore determines it for every size.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from symdims._algebra.condition import Condition
from symdims._algebra.expr import (
    REMEMBERED,
    Atom,
    Dim,
    Expr,
    Kind,
    all_atoms,
    all_terms,
    common_factor,
    terms_and_constant,
)

_MAX_POINTS = 1 << 14
_MAX_SCANNED = 1 << 21
_MAX_NUMBER = 1 << 24  # with the limit above, int64 arithmetic cannot overflow


@dataclass(frozen=True)
class Domain:
    """A domain holds the integers from `low` to `high` that `pattern` allows.

    Entry `n` of `pattern` is 1 if the integer `n` is allowed. The last `period` entries repeat for ever, so the even
    numbers have the pattern 1, 0 and the period 2.
    """

    low: float = 0
    high: float = math.inf
    pattern: bytes = b"\1"
    period: int = 1

    @property
    def start(self) -> int:
        """The pattern repeats from this integer on."""
        return len(self.pattern) - self.period

    @property
    def has_gaps(self) -> bool:
        return 0 in self.pattern

    @property
    def residues(self) -> list[int]:
        """These remainders by `period` are allowed from `start` on."""
        return sorted(n % self.period for n in range(self.start, len(self.pattern)) if self.pattern[n])

    def members(self, end: int) -> NDArray[np.int64]:
        """Return the members below `end`."""
        points = np.arange(int(self.low), int(min(end, self.high + 1)), dtype=np.int64)
        return points[self._allows(points)] if self.has_gaps else points

    @lru_cache(REMEMBERED)  # noqa: B019 (a domain is a small value)
    def extremes(self, dim: Dim) -> tuple[float, float] | None:
        """Return the least and the greatest value of `dim`, or None if they are out of reach."""
        growth = _growth(dim)
        span = growth and self._span(growth.start, growth.period)
        if growth is None or span is None:
            return None
        end = sum(span)
        values = _values(dim, self.members(end))
        if not values.size:
            return None
        low, high = int(values.min()), int(values.max())
        if end > self.high or not growth.slope:
            return low, high
        # Beyond the points that were evaluated, the slope only moves one of the bounds.
        if self.high == math.inf:
            return (low, math.inf) if growth.slope > 0 else (-math.inf, high)
        far = growth.slope * int(self.high)
        if growth.slope > 0:
            return low, max(high, math.floor(far + growth.high))
        return min(low, math.ceil(far + growth.low)), high

    @lru_cache(REMEMBERED)  # noqa: B019
    def restricted(self, condition: Condition) -> Domain | None:
        """Keep the members at which `condition` holds, or return None if that is out of reach.

        An empty result has `low > high`.
        """
        start, period = 0, 1
        for relation in condition:
            growth = _growth(relation.dim)
            if growth is None:
                return None
            start = max(start, growth.start)
            period = math.lcm(period, growth.period)
            if growth.slope:  # From some point on, the slope decides the sign.
                start = max(start, max(abs(growth.low), abs(growth.high)) // abs(growth.slope) + 1)
        span = self._span(start, period)
        if span is None:
            return None
        start, period = span
        points = np.arange(start + period, dtype=np.int64)
        before = self._allows(points) & (points >= self.low)
        allowed = before & _holds(condition, points)
        members = np.flatnonzero(allowed & (points <= self.high))
        if not members.size:
            return Domain(1, 0)
        low, high = int(members[0]), self.high
        if not allowed[start:].any() or start + period > high:
            high = int(members[-1])
        new_gaps = before & ~allowed & (points >= min(low, start)) & (points <= high)
        if not new_gaps.any():
            return replace(self, low=low, high=high)
        return _shortest(allowed, period, low, high)

    @lru_cache(REMEMBERED)  # noqa: B019
    def in_blocks(self, atom: Atom) -> Dim | None:
        """Write `atom` as a multiple of a block count such as `(n + 31)//32`, if the gaps of the domain make it one."""
        residues, period = self.residues, self.period
        ends_of_blocks = [residue for residue in residues if (residue + 1) % period not in residues]
        growth = _growth(atom.dim)
        span = growth and self._span(growth.start, growth.period)
        if not ends_of_blocks or growth is None or span is None:
            return None
        step = growth.slope * period
        if step.denominator != 1:
            return None
        (name,) = atom.symbols
        multiple = int(step) * ((name.dim + period - 1 - ends_of_blocks[0]) // period)
        offsets = np.unique(_values(atom.dim - multiple, self.members(sum(span))))
        return multiple + int(offsets[0]) if len(offsets) == 1 else None

    @lru_cache(REMEMBERED)  # noqa: B019
    def as_quotient(self, dim: Expr) -> Dim | None:
        """Write `dim` as a multiple of a single division, if it is one: `n - (n + 1)//2` is `n//2`."""
        growth = _growth(dim)
        if growth is None or not growth.slope:
            return None
        common = common_factor(dim.terms)
        slope = growth.slope / common
        (name,) = dim.symbols
        line, divisor = slope.numerator * name.dim, slope.denominator
        # It is one division if it strays from its line by less than the divisor.
        error = divisor * (dim // common) - line
        extremes = self.extremes(error) if isinstance(error, Expr) else None
        if extremes is None or extremes[1] - extremes[0] >= divisor:
            return None
        return common * ((line + int(extremes[1])) // divisor) + dim.constant % common

    def _allows(self, points: NDArray[np.int64]) -> NDArray[np.bool_]:
        indices = np.where(points < self.start, points, self.start + (points - self.start) % self.period)
        return np.frombuffer(self.pattern, np.bool_)[indices]

    def _span(self, start: int, period: int) -> tuple[int, int] | None:
        """Return from where and with which period both this domain and a formula repeat, if that is within reach."""
        if self.low < 0:
            return None
        start, period = max(start, self.start, int(self.low)), math.lcm(period, self.period)
        return (start, period) if start + period <= _MAX_POINTS else None


def scan(conditions: Sequence[Condition], start: int, step: int) -> Iterator[int]:
    """Yield the sizes from `start` on at which conditions on one name hold, through at least one period."""
    period = 1
    for dim, _ in itertools.chain(*conditions):
        for atom in all_atoms(dim):
            if atom.kind is Kind.FLOOR_DIV and isinstance(atom.args[1], int):
                period = math.lcm(period, atom.args[1])
    left = min(max(period, _MAX_POINTS), _MAX_SCANNED)
    count = 4  # The chunks grow, since the first few sizes usually suffice.
    while left > 0 and start >= 0:
        stop = max(start + step * min(count, left), -1)
        points = np.array(range(start, stop, step), object)  # Python's integers cannot overflow.
        for condition in conditions:
            with contextlib.suppress(ZeroDivisionError):  # then the caller's own test decides
                points = points[_holds(condition, points)]
        yield from points
        start += step * count
        left -= count
        count *= 8


def _holds(condition: Condition, points: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Evaluate a condition on one name at each of `points`."""
    holds = np.zeros(len(points), np.bool_)
    for dim, exact in condition:
        values = _values(dim, points)
        holds |= values == 0 if exact else values >= 0
    return holds


def _shortest(allowed: NDArray[np.bool_], period: int, low: int, high: float) -> Domain:
    """Build the domain with the shortest pattern that allows the same integers from `low` on."""
    start = len(allowed) - period
    cycle = allowed[start:]
    period = next(p for p in range(1, period + 1) if period % p == 0 and np.array_equal(cycle, np.roll(cycle, p)))
    repeated = cycle[(np.arange(start + period) - start) % period]
    exceptions = np.flatnonzero(allowed[low:start] != repeated[low:start])
    start = low + int(exceptions[-1]) + 1 if exceptions.size else 0
    return Domain(low, high, np.concatenate([allowed[:start], repeated[start : start + period]]).tobytes(), period)


class _Growth(NamedTuple):
    """From `start` on, `f(n) - slope*n` repeats with `period` and lies between `low` and `high`."""

    slope: Fraction
    low: Fraction
    high: Fraction
    period: int = 1
    start: int = 0


@lru_cache(REMEMBERED)
def _growth(dim: Dim) -> _Growth | None:
    """Describe a formula of one name as linear plus periodic, or return None if it is not, or its numbers are huge."""
    terms, constant = terms_and_constant(dim)
    slope, low, high, period, start = _Growth(Fraction(0), Fraction(constant), Fraction(constant))
    for monomial, coefficient in terms:
        part = reduce(_product_growth, map(_atom_growth, monomial))
        if part is None or abs(coefficient) > _MAX_NUMBER:
            return None
        ends = (coefficient * part.low, coefficient * part.high)
        slope += coefficient * part.slope
        low += min(ends)
        high += max(ends)
        period = math.lcm(period, part.period)
        start = max(start, part.start)
    if max(abs(slope), -low, high) > _MAX_NUMBER or start > _MAX_NUMBER:
        return None
    return _Growth(slope, low, high, period, start)


def _product_growth(a: _Growth | None, b: _Growth | None) -> _Growth | None:
    """Multiply two formulas. The product is linear only if one is a constant, or neither grows."""
    if a is None or b is None:
        return None
    if a.slope:
        a, b = b, a
    if a.slope or (b.slope and a.low != a.high):
        return None
    ends = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    return _Growth(a.low * b.slope, min(ends), max(ends), math.lcm(a.period, b.period), max(a.start, b.start))


@lru_cache(REMEMBERED)
def _atom_growth(atom: Atom) -> _Growth | None:
    if not atom.args:
        return _Growth(Fraction(1), Fraction(0), Fraction(0))
    parts = list(filter(None, map(_growth, atom.args)))
    if len(parts) < len(atom.args):
        return None
    if atom.kind is Kind.FLOOR_DIV:
        inner, divisor = parts[0], atom.args[1]
        if not isinstance(divisor, int):
            return None
        slope = inner.slope / divisor
        period = math.lcm(inner.period, slope.denominator)
        return _Growth(slope, (inner.low - divisor + 1) / divisor, inner.high / divisor, period, inner.start)
    start = max(part.start for part in parts)
    if atom.kind is Kind.BROADCAST:  # a maximum, once no operand can be 0
        if any(part.slope <= 0 and (part.slope or part.low < 1) for part in parts):
            return None
        start = max(start, *((1 - part.low) // part.slope + 1 for part in parts if part.slope))
    # The operands with the winning slope decide, from the point on where the others can no longer catch up.
    pick = min if atom.kind is Kind.MIN else max
    slope = pick(part.slope for part in parts)
    winners = [part for part in parts if part.slope == slope]
    low, high = pick(part.low for part in winners), pick(part.high for part in winners)
    for part in parts:
        if part.slope != slope:
            start = max(start, max(abs(high - part.low), abs(part.high - low)) // abs(part.slope - slope) + 1)
    return _Growth(slope, low, high, math.lcm(*(part.period for part in winners)), start)


def _values(dim: Dim, points: NDArray[np.int64]) -> NDArray[np.int64]:
    """Evaluate a formula of one name at each of `points`."""
    values = np.zeros_like(points)
    for monomial, coefficient in all_terms(dim):
        values += coefficient * math.prod(_atom_values(atom, points) for atom in monomial)
    return values


def _atom_values(atom: Atom, points: NDArray[np.int64]) -> NDArray[np.int64]:
    if not atom.args:
        return points
    args = [_values(arg, points) for arg in atom.args]
    if atom.kind is Kind.FLOOR_DIV:
        return args[0] // args[1]
    if atom.kind is Kind.BROADCAST:
        return reduce(np.maximum, args) * np.minimum(reduce(np.minimum, args), 1)
    return reduce(np.minimum if atom.kind is Kind.MIN else np.maximum, args)
