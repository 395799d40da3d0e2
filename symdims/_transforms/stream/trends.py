"""Answer questions about a formula of the streamed dim for all lengths at once.

Strides, pads and delays give formulas that end up periodic: from some length on, `period` more
positions always add the same amount. To evaluate such a formula up to there is to know all of it.
"""

from __future__ import annotations

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from symdims._algebra.expr import Atom, Dim, Expr, Kind, all_terms, map_atoms, maximum, minimum, rebuild

_LONGEST = 2**22  # No formula is evaluated for more lengths than this.


class Trend(NamedTuple):
    """For each `n >= start`, `f(n + period)` is `f(n) + rate*period`."""

    rate: Fraction
    start: int = 1
    period: int = 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        """These lengths reach from 1 to the end of the first period."""
        return np.arange(1, self.start + self.period + 1)


def largest(formula: Dim, dim: Expr) -> int | None:
    """Return the largest value of `formula` for any `dim >= 1`, or None if no bound is proved."""
    trend = _trend(formula, dim)
    if trend is None or trend.rate > 0:
        return None
    return int(_evaluate(formula, trend.lengths).max())


def is_at_most(formula: Dim, limit: Dim, dim: Expr) -> bool:
    """Return whether `formula <= limit` is proved for any `dim >= 1`."""
    excess = largest(formula - limit, dim)
    return excess is not None and excess <= 0


def least_from_here(formula: Dim, dim: Expr) -> Dim | None:
    """Return a formula that never falls, and that `formula` is not below at this or any later length."""
    trend = _trend(formula, dim)
    if trend is None or trend.rate < 0:
        return None
    values = _evaluate(formula, trend.lengths)
    if (np.diff(values) >= 0).all():
        return formula
    line = dim * trend.rate.numerator // trend.rate.denominator
    excess = largest(line - formula, dim)
    return None if excess is None else line - excess


def plain_count(count: Dim, dim: Expr) -> Dim:
    """Return a short formula that equals `Max(count, 0)` in the long run, and never exceeds it.

    Each layer would otherwise nest the formula of its final positions one Min or Max deeper.
    """
    count = maximum(count, 0)
    trend = _trend(count, dim)
    if trend is None:
        return count
    steady = _steady(count, dim)
    own = _trend(steady, dim)
    assert own is not None
    lengths = _joint([trend, own], trend.rate).lengths
    values = _evaluate(steady, lengths)
    if (np.diff(values) < 0).any():
        return count
    too_early = lengths[values > _evaluate(count, lengths)]
    if too_early.size:  # Nothing is given out up to the last of these lengths.
        wait = int(too_early[-1])
        slope = int(values.max()) + math.ceil(trend.rate)
        return maximum(minimum(steady, slope * (dim - wait)), 0)
    if _evaluate(steady, np.arange(2)).min() < 0:
        return maximum(steady, 0)
    return steady


def _steady(formula: Dim, dim: Expr) -> Dim:
    """Replace each Min and Max by the operand that it equals in the long run, if there is one."""

    def replace(atom: Atom) -> Dim:
        if not atom.args:
            return atom.dim
        trend = _trend(atom.dim, dim)
        if trend is not None and atom.kind is not Kind.FLOOR_DIV:
            lengths = trend.lengths[trend.start - 1 :]
            for arg in atom.args:
                if np.array_equal(_evaluate(arg, lengths), _evaluate(atom.dim, lengths)):
                    return _steady(arg, dim)
        return rebuild(atom.kind, [_steady(arg, dim) for arg in atom.args])

    return map_atoms(formula, replace)


@lru_cache(4096)
def _trend(formula: Dim, dim: Expr) -> Trend | None:
    """Return None for a formula that has a product, or a name other than `dim`."""
    rate = Fraction(0)
    parts = []
    for atoms, coefficient in all_terms(formula):
        if not atoms:
            continue
        part = _trend_of_atom(atoms[0], dim) if len(atoms) == 1 else None
        if part is None:
            return None
        rate += coefficient * part.rate
        parts.append(part)
    trend = _joint(parts, rate)
    return trend if trend.start + trend.period <= _LONGEST else None


def _trend_of_atom(atom: Atom, dim: Expr) -> Trend | None:
    if not atom.args:
        return Trend(Fraction(1)) if atom.dim == dim else None
    parts = [part for arg in atom.args if (part := _trend(arg, dim))]
    if len(parts) < len(atom.args) or atom.kind is Kind.BROADCAST:
        return None
    if atom.kind is Kind.FLOOR_DIV:
        divisor = atom.args[1]
        if not isinstance(divisor, int):
            return None
        rate, start, period = parts[0]
        return Trend(rate / divisor, start, period * (rate * period / divisor).denominator)

    # The operands with the extreme rate win, once they have made up for the others' lead.
    rates = [part.rate for part in parts]
    trend = _joint(parts, min(rates) if atom.kind is Kind.MIN else max(rates))
    if trend.start + trend.period > _LONGEST:
        return None
    lengths = trend.lengths[trend.start - 1 :]
    winner = atom.args[rates.index(trend.rate)]
    periods = 0
    for arg, rate in zip(atom.args, rates):
        if rate != trend.rate:
            lead = int(np.abs(_evaluate(arg - winner, lengths)).max())
            periods = max(periods, math.ceil(lead / abs(rate - trend.rate) / trend.period))
    return trend._replace(start=trend.start + periods * trend.period)


def _joint(parts: list[Trend], rate: Fraction) -> Trend:
    start = max((part.start for part in parts), default=1)
    return Trend(rate, start, math.lcm(*(part.period for part in parts)))


def _evaluate(formula: Dim, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Evaluate a formula that has a trend at each of these lengths."""
    operations = {Kind.FLOOR_DIV: np.floor_divide, Kind.MIN: np.minimum, Kind.MAX: np.maximum}
    values = np.zeros_like(lengths)
    for atoms, coefficient in all_terms(formula):
        if not atoms:
            values += coefficient
        elif not atoms[0].args:
            values += coefficient * lengths
        else:
            operands = [_evaluate(arg, lengths) for arg in atoms[0].args]
            values += coefficient * operations[atoms[0].kind].reduce(operands)
    return values
