"""Write formulas as text that Python, `ir.SymbolicDim` and a person all read alike."""

from __future__ import annotations

import re
from typing import NamedTuple, TypeAlias

from symdims._algebra.expr import Atom, Dim, Expr, Kind, all_atoms, all_terms, exact_quotient, size, split
from symdims._algebra.factoring import factors

PLAIN_NAME = re.compile(r"[^\W\d][\w.]*")


def show(dim: Dim) -> str:
    """Write `dim`. A name that stands alone is kept exactly, however oddly it is spelled."""
    if isinstance(dim, int):
        return str(dim)
    if dim.atom and not dim.atom.args:
        return "?" if dim.atom.is_private else dim.atom.name
    return _formula(dim).text


def number_or_text(dim: Dim) -> int | str:
    """Write `dim` as a declared shape or the report holds it."""
    return dim if isinstance(dim, int) else show(dim)


class _Text(NamedTuple):
    """A part of a formula is written as `text`, whose outermost operator has this precedence."""

    text: str
    precedence: int

    def as_operand(self, needed: int) -> str:
        return self.text if self.precedence >= needed else f"({self.text})"


_SUM, _QUOTIENT, _PRODUCT, _UNIT = range(4)
_Summand: TypeAlias = tuple[int, list[_Text]]  # a coefficient and its factors


def _formula(dim: Dim) -> _Text:
    if isinstance(dim, int):
        return _Text(str(dim), _UNIT if dim >= 0 else _SUM)
    monomial, coefficient = dim.terms[0]
    if len(dim.terms) == 1 and len(monomial) == 1:
        atom = monomial[0]
        if coefficient == 1 and (dim.constant == 0 or _absorbs(atom, dim.constant)):
            return _atom(atom, dim.constant)
        if coefficient == -1 and atom.kind is Kind.MIN:  # -Min(past - total, 0) is Max(total - past, 0).
            negated = [_formula(dim.constant - arg).text for arg in atom.args]
            if not any(text.startswith("-") for text in negated):
                return _Text(f"Max({', '.join(negated)})", _UNIT)
    parts = factors(dim)
    formulas = [part for part in parts if isinstance(part, Expr)]
    if len(formulas) > 1 and len(all_terms(dim)) > 1:  # batch*(past + seq) reads better than its two terms.
        number = parts[0] if isinstance(parts[0], int) else 1
        return _sum([(number, list(map(_formula, formulas)))])
    return _sum(_summands(dim))


def _absorbs(atom: Atom, offset: int) -> bool:
    """Tell whether `atom + offset` reads better with the offset inside, as `(n - 1)//2` and `Max(n - 3, 0)` do."""
    if atom.kind is Kind.FLOOR_DIV:
        dividend, divisor = atom.args
        return offset == -1 and isinstance(divisor, int) and isinstance(dividend, Expr) and dividend.constant > 0
    return atom.kind in (Kind.MIN, Kind.MAX)


def _summands(dim: Dim) -> list[_Summand]:
    """Group the terms that read better together, and leave the others as they are."""
    if isinstance(dim, Expr):
        for atom in dim.atoms:
            found = None
            if atom.kind is Kind.FLOOR_DIV:
                found = _remainder(dim, atom)
            elif atom.kind in (Kind.MIN, Kind.MAX):
                found = _shifted_extreme(dim, atom)
            if found is not None:
                summand, rest = found
                return [summand, *_summands(rest)]
    return [(coefficient, list(map(_atom, monomial))) for monomial, coefficient in all_terms(dim)]


def _remainder(dim: Expr, atom: Atom) -> tuple[_Summand, Dim] | None:
    """Separate the terms that are the remainder of the division `atom`, as `n - 4*(n//4)` is `n % 4`."""
    dividend, divisor = atom.args
    factor, _ = split(dim, atom)
    times = exact_quotient(-factor, divisor)
    if not isinstance(times, int):
        return None
    rest = dim - times * (dividend % divisor)
    if size(rest) >= dim.size - atom.size:
        return None
    text = f"{_formula(dividend).as_operand(_UNIT)} % {_formula(divisor).as_operand(_UNIT)}"
    return (times, [_Text(text, _QUOTIENT)]), rest


def _shifted_extreme(dim: Expr, atom: Atom) -> tuple[_Summand, Dim] | None:
    """Separate the multiple of a Min or Max, shifted to shorten the rest: `b*Max(n, 3) - 3*b` is `b*Max(n - 3, 0)`."""
    factor, rest = split(dim, atom)
    if isinstance(factor, int):
        return None
    shifts = []
    for inner in all_atoms(atom.dim):
        shifts += [arg for arg in inner.args if isinstance(arg, int)]
    shift = min([0, *sorted(shifts)], key=lambda shift: size(rest + shift * factor))
    if shift == 0 and len(all_terms(factor)) == 1:
        return None
    sign = -1 if all(coefficient < 0 for _, coefficient in all_terms(factor)) else 1
    return (sign, [_formula(sign * factor), _atom(atom, -shift)]), rest + shift * factor


def _sum(summands: list[_Summand]) -> _Text:
    """Join the summands, with the positive ones first, and among each sign the number last."""
    summands.sort(key=lambda summand: (summand[0] < 0, not summand[1]))
    result = None
    for coefficient, parts in summands:
        if abs(coefficient) != 1 or not parts:
            parts = [_formula(abs(coefficient)), *parts]
        term = parts[0]
        if len(parts) > 1:
            term = _Text("*".join(part.as_operand(_PRODUCT) for part in parts), _PRODUCT)
        if result is not None:
            sign = "-" if coefficient < 0 else "+"
            result = _Text(f"{result.text} {sign} {term.as_operand(_QUOTIENT)}", _SUM)
        elif coefficient < 0:
            result = _Text(f"-{term.as_operand(_PRODUCT)}", _SUM)
        else:
            result = term
    assert result is not None
    return result


def _atom(atom: Atom, offset: int = 0) -> _Text:
    """Write `atom + offset`, with the offset inside the operation."""
    if atom.is_private:
        return _Text("(?)", _UNIT)
    if not atom.args:
        return _Text(atom.name if PLAIN_NAME.fullmatch(atom.name) else f"({atom.name})", _UNIT)
    if atom.kind is Kind.FLOOR_DIV:
        dividend, divisor = atom.args
        above = _formula(dividend + offset * divisor).as_operand(_UNIT)
        return _Text(f"{above}//{_formula(divisor).as_operand(_UNIT)}", _QUOTIENT)
    args = ", ".join(_formula(arg + offset).text for arg in atom.args)
    if atom.kind is Kind.BROADCAST:  # The Min makes it 0 if an operand is.
        return _Text(f"Max({args})*Min({args}, 1)", _PRODUCT)
    return _Text(f"{atom.kind.name.title()}({args})", _UNIT)
