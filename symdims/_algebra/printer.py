"""Formulas as text that Python, `ir.SymbolicDim` and a person all read alike."""

from __future__ import annotations

import re
from typing import TypeAlias

from symdims._algebra.expr import Atom, Dim, Expr, Kind, all_atoms, all_terms, exact_quotient, size, split
from symdims._algebra.factoring import factors

PLAIN_NAME = re.compile(r"[^\W\d][\w.]*")


def show(dim: Dim) -> str:
    if isinstance(dim, int):
        return str(dim)
    if dim.atom and not dim.atom.args:
        return dim.atom.name
    return _formula(dim)[0]


# Each function below also tells how tightly its text binds.
_SUM, _QUOTIENT, _PRODUCT, _UNIT = range(4)
_Summand: TypeAlias = tuple[int, list[tuple[str, int]]]  # a coefficient and its factors


def _formula(dim: Dim) -> tuple[str, int]:
    if isinstance(dim, int):
        return str(dim), _UNIT if dim >= 0 else _SUM
    (first, *others), coefficient = dim.terms[0]
    if len(dim.terms) == 1 and not others and coefficient == 1 and (not dim.constant or _absorbs(first, dim.constant)):
        return _atom(first, dim.constant)
    if len(dim.terms) == 1 and not others and coefficient == -1 and first.kind is Kind.MIN:
        turned = [_formula(dim.constant - arg)[0] for arg in first.args]
        if not any(text.startswith("-") for text in turned):  # `Max(total - past, 0)`
            return f"Max({', '.join(turned)})", _UNIT
    parts = factors(dim)
    if sum(isinstance(part, Expr) for part in parts) > 1 and len(all_terms(dim)) > 1:
        number = parts.pop(0) if isinstance(parts[0], int) else 1
        assert isinstance(number, int)
        return _sum([(number, [_formula(part) for part in parts])])
    return _sum(_summands(dim))


def _absorbs(atom: Atom, offset: int) -> bool:
    """Whether `atom + offset` reads better with the offset inside, as `(n - 1)//2` and `Max(n - 3, 0)` do."""
    if atom.kind is Kind.FLOOR_DIV:
        dividend, divisor = atom.args
        return offset == -1 and isinstance(divisor, int) and isinstance(dividend, Expr) and dividend.constant > 0
    return atom.kind in (Kind.MIN, Kind.MAX)


def _summands(dim: Dim) -> list[_Summand]:
    if isinstance(dim, Expr):
        for atom in dim.atoms:
            group = _remainder if atom.kind is Kind.FLOOR_DIV else _shifted_extreme
            if atom.args and (found := group(dim, atom)):
                summand, rest = found
                return [summand, *_summands(rest)]
    return [(c, [_atom(atom) for atom in m]) for m, c in all_terms(dim)]


def _remainder(dim: Expr, atom: Atom) -> tuple[_Summand, Dim] | None:
    """The terms that are the remainder of the division `atom`, and the others."""
    dividend, divisor = atom.args
    times = exact_quotient(-split(dim, atom)[0], divisor)
    if not isinstance(times, int) or size(rest := dim - times * (dividend % divisor)) >= dim.size - atom.size:
        return None
    text = f"{_operand(_formula(dividend), _UNIT)} % {_operand(_formula(divisor), _UNIT)}"
    return (times, [(text, _QUOTIENT)]), rest


def _shifted_extreme(dim: Expr, atom: Atom) -> tuple[_Summand, Dim] | None:
    """The terms that are a multiple of `atom`, moved so that one of its limits is 0, and the others."""
    factor, rest = split(dim, atom)
    if isinstance(factor, int) or atom.kind is Kind.BROADCAST:
        return None
    limits = [arg for inner in all_atoms(atom.dim) for arg in inner.args if isinstance(arg, int)]
    limit = min([0, *sorted(limits)], key=lambda limit: size(rest + limit * factor))
    if not limit and len(all_terms(factor)) == 1:
        return None
    sign = -1 if all(c < 0 for _, c in all_terms(factor)) else 1
    return (sign, [_formula(sign * factor), _atom(atom, -limit)]), rest + limit * factor


def _sum(summands: list[_Summand]) -> tuple[str, int]:
    summands.sort(key=lambda summand: (summand[0] < 0, not summand[1]))
    text, binding = "", _SUM
    for coefficient, parts in summands:
        if abs(coefficient) != 1 or not parts:
            parts = [(str(abs(coefficient)), _UNIT), *parts]
        if len(parts) > 1:
            parts = [("*".join(_operand(part, _PRODUCT) for part in parts), _PRODUCT)]
        if text:
            text, binding = f"{text} {'-' if coefficient < 0 else '+'} {_operand(parts[0], _QUOTIENT)}", _SUM
        elif coefficient < 0:
            text = f"-{_operand(parts[0], _PRODUCT)}"
        else:
            text, binding = parts[0]
    return text, binding


def _atom(atom: Atom, offset: int = 0) -> tuple[str, int]:
    if not atom.args:
        return atom.name if PLAIN_NAME.fullmatch(atom.name) else f"({atom.name})", _UNIT
    if atom.kind is Kind.FLOOR_DIV:
        dividend, divisor = atom.args
        above = _operand(_formula(dividend + offset * divisor), _UNIT)
        return f"{above}//{_operand(_formula(divisor), _UNIT)}", _QUOTIENT
    args = ", ".join(_formula(arg + offset)[0] for arg in atom.args)
    if atom.kind is Kind.BROADCAST:
        return f"Max({args})*Min({args}, 1)", _PRODUCT
    return f"{atom.kind.name.title()}({args})", _UNIT


def _operand(part: tuple[str, int], needed: int) -> str:
    return part[0] if part[1] >= needed else f"({part[0]})"
