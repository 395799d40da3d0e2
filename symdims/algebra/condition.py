"""Statements about formulas."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from symdims.algebra.expr import Atom, Dim, Expr, all_terms, polynomial, substitute, symbols
from symdims.algebra.printer import show


class Relation(NamedTuple):
    """`dim == 0` if `exact`, else `dim >= 0`."""

    dim: Dim
    exact: bool

    def reduced(self) -> Relation:
        """The same statement with the smallest coefficients."""
        dim = self.dim
        if isinstance(dim, int):
            return self
        common = math.gcd(*(c for _, c in dim.terms))
        if not self.exact:
            return Relation(dim // common, False)
        if dim.constant % common:
            return Relation(1, True)
        return Relation(dim // (common if dim.terms[0][1] > 0 else -common), True)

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


Condition: TypeAlias = tuple[Relation, ...]  # true when any of its relations is


def equals(a: Dim, b: Dim) -> Relation:
    return Relation(a - b, True)


def at_least(a: Dim, b: Dim) -> Relation:
    return Relation(a - b, False)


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
