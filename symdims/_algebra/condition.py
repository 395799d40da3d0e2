"""Statements about formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from symdims._algebra.expr import Atom, Dim, Expr, Kind, all_terms, lone_atoms, polynomial, substitute, symbols
from symdims._algebra.printer import show


class Relation(NamedTuple):
    """`dim == 0` if `exact`, else `dim >= 0`."""

    dim: Dim
    exact: bool

    def reduced(self, is_positive: Callable[[Expr], bool] = lambda _: False) -> Relation:
        """The same statement with the smallest coefficients, and without an operation that it can do without."""
        dim = self.dim
        if isinstance(dim, int):
            return self
        common = math.gcd(*(c for _, c in dim.terms))
        if self.exact and dim.constant % common:
            return Relation(1, True)
        dim = dim // (-common if self.exact and dim.terms[0][1] < 0 else common)
        assert isinstance(dim, Expr)
        for atom, sign in lone_atoms(dim):
            if abs(sign) == 1 and (plainer := _unwrapped(atom, sign, dim - sign * atom.dim, self.exact, is_positive)):
                return plainer.reduced(is_positive)
        return Relation(dim, self.exact)

    def __str__(self) -> str:
        dim = self.dim
        if isinstance(dim, int):
            return f"{dim} {'==' if self.exact else '>='} 0"
        if self.exact and " % " in (text := min(show(dim), show(-dim), key=len)):
            return f"{text} == 0"
        left = polynomial({m: c for m, c in all_terms(dim) if c > 0 and m})
        if isinstance(left, int):
            return f"{show(dim.constant - dim)} {'==' if self.exact else '<='} {dim.constant}"
        right = left - dim
        if self.exact and isinstance(right, Expr) and right.atom and not left.atom:
            left, right = right, left
        return f"{show(left)} {'==' if self.exact else '>='} {show(right)}"


def _unwrapped(atom: Atom, sign: int, rest: Dim, exact: bool, is_positive: Callable[[Expr], bool]) -> Relation | None:
    """A relation on `sign*atom + rest` as one on the operands of `atom`, if a single one says the same."""
    if atom.kind is Kind.FLOOR_DIV:
        dividend, divisor = atom.args
        if exact or not isinstance(rest, int) or not isinstance(divisor, int):
            return None
        return Relation(sign * dividend + divisor * rest + (0 if sign > 0 else divisor - 1), False)
    if atom.kind is Kind.BROADCAST:
        return None
    cases = [sign * arg + rest for arg in atom.args]
    is_minimum = (atom.kind is Kind.MIN) == (sign > 0)
    if exact:
        cases = cases if is_minimum else [-case for case in cases]
        return _least_is_zero(
            [case for case in cases if (case <= 0 if isinstance(case, int) else not is_positive(case))]
        )
    deciding = [case for case in cases if isinstance(case, Expr) or (case >= 0) != is_minimum]
    return Relation(deciding[0], False) if len(deciding) == 1 else None


def _least_is_zero(cases: list[Dim]) -> Relation | None:
    match cases:
        case [only]:
            return Relation(only, True)
        case [0, other] | [other, 0]:
            return Relation(other, False)
        case [one, other] if one == -other:
            return Relation(one, True)
    return None


Condition: TypeAlias = tuple[Relation, ...]  # true when any of its relations is


def equals(a: Dim, b: Dim) -> Relation:
    return Relation(a - b, True)


def at_least(a: Dim, b: Dim) -> Relation:
    return Relation(a - b, False)


def without_broadcast(relation: Relation) -> Condition:
    """That two sizes broadcast to one of them says that the other is equal to it, or 1."""
    if relation.exact and isinstance(relation.dim, Expr):
        for atom, sign in lone_atoms(relation.dim):
            result = atom.dim - sign * relation.dim
            if atom.kind is Kind.BROADCAST and abs(sign) == 1 and len(atom.args) == 2 and result in atom.args:
                other = sum(atom.args) - result
                return equals(other, result), equals(other, 1)
    return (relation,)


def condition_symbols(condition: Condition) -> frozenset[Atom]:
    return frozenset().union(*(symbols(relation.dim) for relation in condition))


def show_condition(condition: Condition) -> str:
    return " or ".join(map(str, condition))


def evaluate(condition: Condition, sizes: Mapping[str, int]) -> bool | None:
    """Whether `condition` holds at these sizes; None if they do not settle it."""
    verdict: bool | None = False
    for dim, exact in condition:
        try:
            value = substitute(dim, sizes)
        except ZeroDivisionError:
            verdict = None
            continue
        if isinstance(value, Expr):
            verdict = None
        elif value == 0 or (value > 0 and not exact):
            return True
    return verdict
