"""Amounts as people read them: rounded, and cut to their leading terms."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from itertools import islice

from symdims._algebra.expr import REMEMBERED, Atom, Dim, Kind, all_terms
from symdims._algebra.printer import PLAIN_NAME

TYPICAL_SIZE = 128  # of each dim, where terms or nodes have to be ranked
_MAX_TERMS, _LEAST_SHARE = 4, Fraction(1, 100)
_PREFIXES = ("", *"kMGTPE")

Powers = tuple[tuple[str, int], ...]
Growth = dict[Powers, Fraction]


def in_units(count: float | Fraction, unit: str = "") -> str:
    """Three digits, as in `10.6M`, or with a unit `46.1 kB`."""
    count, power = float(f"{float(min(count, 10**300)):.3g}"), 0
    while count >= 1000 and power < len(_PREFIXES) - 1:
        count, power = count / 1000, power + 1
    return f"{count:.3g}{' ' * bool(unit)}{_PREFIXES[power]}{unit}"


def in_bytes(count: float | Fraction) -> str:
    return in_units(count, "B")


def leading_terms(amount: Dim, unit: str = "") -> str:
    """As in `10.6M * batch*seq + 4.61k * batch*seq^2`. Rounding inside the formula is left out."""
    growth = {powers: factor for powers, factor in _growth(amount).items() if factor > 0}
    least = _LEAST_SHARE * _value(growth)

    def leads(powers: Powers) -> bool:
        is_outgrown = any(Counter(dict(powers)) < Counter(dict(other)) for other in growth)
        return not is_outgrown or _value({powers: growth[powers]}) >= least

    ranked = filter(leads, sorted(growth, key=lambda powers: -_value({powers: growth[powers]})))
    terms = [" * ".join(filter(None, [in_units(growth[p], unit), _product(p)])) for p in islice(ranked, _MAX_TERMS)]
    return " + ".join(terms) or in_units(0, unit)


def typical(amount: Dim) -> Fraction:
    return _value(_growth(amount))


def _product(powers: Powers) -> str:
    parts = ((name if PLAIN_NAME.fullmatch(name) else f"({name})", power) for name, power in powers)
    return "*".join(name if power == 1 else f"{name}^{power}" for name, power in parts)


def _degree(powers: Powers) -> int:
    return sum(power for _, power in powers)


def _value(growth: Growth) -> Fraction:
    size = Fraction(TYPICAL_SIZE)
    return sum((factor * size ** _degree(powers) for powers, factor in growth.items()), Fraction())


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
    args = [_growth(arg) for arg in atom.args]
    if atom.kind is not Kind.FLOOR_DIV:
        pick: Callable[..., Growth] = min if atom.kind is Kind.MIN else max
        chosen = pick(args, key=_value)
        for other in args if atom.kind is Kind.MAX else ():  # a term of a higher degree takes over at large sizes
            degree = max(map(_degree, chosen), default=0)
            chosen = chosen | {powers: factor for powers, factor in other.items() if _degree(powers) > degree}
        return chosen
    powers, factor = max(args[1].items(), key=lambda term: abs(_value(dict([term]))), default=((), Fraction()))
    inverse = {tuple((name, -power) for name, power in powers): 1 / (factor or Fraction(1))}
    return _times({powers: factor for powers, factor in args[0].items() if powers} or args[0], inverse)


def _times(a: Growth, b: Growth) -> Growth:
    result: Growth = defaultdict(Fraction)
    for left, x in a.items():
        for right, y in b.items():
            powers = Counter(dict(left))
            powers.update(dict(right))
            result[tuple(sorted(pair for pair in powers.items() if pair[1]))] += x * y
    return result
