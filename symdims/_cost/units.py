"""This module writes amounts as people read them: rounded, and cut to their leading terms."""

from __future__ import annotations

from collections import Counter, defaultdict
from fractions import Fraction
from functools import lru_cache

from symdims._algebra.expr import REMEMBERED, Atom, Dim, Kind, all_terms
from symdims._algebra.printer import PLAIN_NAME

TYPICAL_SIZE = 128  # Each dim has this size where terms or nodes are ranked.
_MAX_TERMS = 4
_LEAST_SHARE = Fraction(1, 100)
_PREFIXES = ("", *"kMGTPE")

Powers = tuple[tuple[str, int], ...]  # batch*seq^2 is (("batch", 1), ("seq", 2)).
Growth = dict[Powers, Fraction]  # This polynomial approximates a formula at large sizes.


def in_units(count: float | Fraction, unit: str = "") -> str:
    """Round to three digits, as in `10.6M`, or with a unit `46.1 kB`."""
    count = float(f"{float(min(count, 10**300)):.3g}")
    power = 0
    while count >= 1000 and power < len(_PREFIXES) - 1:
        count /= 1000
        power += 1
    space = " " if unit else ""
    return f"{count:.3g}{space}{_PREFIXES[power]}{unit}"


def in_bytes(count: float | Fraction) -> str:
    return in_units(count, "B")


def leading_terms(amount: Dim, unit: str = "") -> str:
    """Write the terms that matter, as in `10.6M * batch*seq + 4.61k * batch*seq^2`."""
    growth = {powers: factor for powers, factor in _growth(amount).items() if factor > 0}
    least = _LEAST_SHARE * _value(growth)
    texts = []
    for term in sorted(growth.items(), key=_term_value, reverse=True):
        powers, factor = term
        is_outgrown = any(Counter(dict(powers)) < Counter(dict(other)) for other in growth)
        if is_outgrown and _term_value(term) < least:
            continue
        text = in_units(factor, unit)
        if powers:
            text += " * " + "*".join(map(_power_text, powers))
        texts.append(text)
    return " + ".join(texts[:_MAX_TERMS]) or in_units(0, unit)


def typical(amount: Dim) -> Fraction:
    """Estimate `amount` with the typical size for each of its dims."""
    return _value(_growth(amount))


def _power_text(power: tuple[str, int]) -> str:
    text, exponent = power
    if not PLAIN_NAME.fullmatch(text):
        text = f"({text})"
    if exponent != 1:
        text += f"^{exponent}"
    return text


def _degree(powers: Powers) -> int:
    return sum(dict(powers).values())


def _term_value(term: tuple[Powers, Fraction]) -> Fraction:
    powers, factor = term
    return factor * Fraction(TYPICAL_SIZE) ** _degree(powers)


def _value(growth: Growth) -> Fraction:
    return sum(map(_term_value, growth.items()), Fraction())


def _growth(dim: Dim) -> Growth:
    result: Growth = defaultdict(Fraction)
    for monomial, coefficient in all_terms(dim):
        term: Growth = {(): Fraction(coefficient)}
        for atom in monomial:
            term = _times(term, _atom_growth(atom))
        for powers, factor in term.items():
            result[powers] += factor
    return result


@lru_cache(REMEMBERED)
def _atom_growth(atom: Atom) -> Growth:
    if not atom.args:
        return {((atom.name, 1),): Fraction(1)}
    args = list(map(_growth, atom.args))
    if atom.kind is Kind.FLOOR_DIV:
        return _quotient(*args)
    if atom.kind is Kind.MIN:
        return min(args, key=_value)
    chosen = max(args, key=_value)
    if atom.kind is Kind.MAX:  # A term of a higher degree takes over at large sizes.
        for other in args:
            degree = max(map(_degree, chosen), default=0)
            chosen = chosen | {powers: factor for powers, factor in other.items() if _degree(powers) > degree}
    return chosen


def _quotient(dividend: Growth, divisor: Growth) -> Growth:
    """Divide by the divisor's largest term. A constant in the dividend only serves to round."""
    powers, factor = max(divisor.items(), key=lambda term: abs(_term_value(term)), default=((), Fraction()))
    inverse = {tuple((name, -power) for name, power in powers): 1 / (factor or Fraction(1))}
    varying = dict(dividend)
    varying.pop((), None)
    return _times(varying or dividend, inverse)


def _times(a: Growth, b: Growth) -> Growth:
    result: Growth = defaultdict(Fraction)
    for left, x in a.items():
        for right, y in b.items():
            powers = Counter(dict(left))
            powers.update(dict(right))
            result[tuple(sorted(pair for pair in powers.items() if pair[1]))] += x * y
    return result
