"""A relation compares a formula with 0, and a condition holds if any of its relations does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from symdims._algebra.expr import (
    Atom,
    Dim,
    Expr,
    Kind,
    common_factor,
    lone_atoms,
    polynomial,
    substitute,
    symbols,
)
from symdims._algebra.printer import show


class Relation(NamedTuple):
    """A relation says that `dim == 0` if it is `exact`, and that `dim >= 0` otherwise."""

    dim: Dim
    exact: bool

    def reduced(self, is_positive: Callable[[Expr], bool] = lambda _: False) -> Relation:
        """Return the same statement with the smallest coefficients, and without operations that it does not need."""
        dim = self.dim
        if isinstance(dim, int):
            return self
        common = common_factor(dim.terms)
        if self.exact and dim.constant % common:  # 2*n == 1 is false.
            return Relation(1, True)
        if self.exact and dim.terms[0][1] < 0:
            common = -common
        dim = dim // common
        assert isinstance(dim, Expr)
        for atom, sign in lone_atoms(dim):
            if abs(sign) == 1:
                plainer = _unwrapped(atom, sign, dim - sign * atom.dim, self.exact, is_positive)
                if plainer is not None:
                    return plainer.reduced(is_positive)
        return Relation(dim, self.exact)

    def __str__(self) -> str:
        """Write the relation as a person would, with the negative terms on the right."""
        dim = self.dim
        operator = "==" if self.exact else ">="
        if isinstance(dim, int):
            return f"{dim} {operator} 0"
        if self.exact:
            shorter = min(show(dim), show(-dim), key=len)
            if " % " in shorter:
                return f"{shorter} == 0"
        left = polynomial({monomial: factor for monomial, factor in dim.terms if factor > 0})
        if isinstance(left, int):  # 64 - seq >= 0 is seq <= 64.
            return f"{show(dim.constant - dim)} {operator.replace('>', '<')} {dim.constant}"
        right = left - dim
        if self.exact and isinstance(right, Expr) and right.atom and not left.atom:
            left, right = right, left
        return f"{show(left)} {operator} {show(right)}"


def _unwrapped(atom: Atom, sign: int, rest: Dim, exact: bool, is_positive: Callable[[Expr], bool]) -> Relation | None:
    """Rewrite a relation on `sign*atom + rest` as one on the operands of `atom`, if a single one says the same."""
    if atom.kind is Kind.BROADCAST:
        return None
    if atom.kind is Kind.FLOOR_DIV:
        dividend, divisor = atom.args
        if exact or not isinstance(rest, int) or not isinstance(divisor, int):
            return None
        if sign > 0:  # n//4 >= 2 is n >= 8.
            return Relation(dividend + divisor * rest, False)
        return Relation(divisor * (rest + 1) - 1 - dividend, False)  # n//4 <= 2 is n <= 11.

    cases = [sign * arg + rest for arg in atom.args]
    is_minimum = (atom.kind is Kind.MIN) == (sign > 0)
    if not exact:
        # A number that is not negative cannot make a Min negative, and a negative one cannot save a Max.
        deciding = [case for case in cases if isinstance(case, Expr) or (case >= 0) != is_minimum]
        return Relation(deciding[0], False) if len(deciding) == 1 else None
    possible = []
    for case in cases:
        if not is_minimum:
            case = -case
        if not (case > 0 if isinstance(case, int) else is_positive(case)):
            possible.append(case)
    return _least_is_zero(possible)


def _least_is_zero(cases: list[Dim]) -> Relation | None:
    """Write `Min(cases) == 0` as one relation, if that is possible."""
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
    """Rewrite "a and b broadcast to a" as `b == a or b == 1`. Any other relation stays as it is."""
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
    """Tell whether `condition` holds at these sizes, or return None if they do not determine it."""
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
