"""Write a polynomial as a product, as far as shapes need it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from symdims._algebra.expr import REMEMBERED, Dim, Expr, Monomial, all_terms, common_factor, exact_quotient, polynomial


def factors(dim: Dim) -> list[Dim]:
    """Return factors of `dim`: a number, the atoms that all terms share, and parts that have no name in common."""
    return [dim] if isinstance(dim, int) else list(_factors(dim))


@lru_cache(REMEMBERED)
def _factors(dim: Expr) -> Sequence[Dim]:
    leading, coefficient = dim.terms[0]
    number = common_factor(all_terms(dim))
    if coefficient < 0:
        number = -number
    if number != 1:
        return [number, *factors(dim // number)]
    if len(leading) == 1:
        return [dim]
    for candidate in (*[atom.dim for atom in leading], _part_in_first_names(dim)):
        quotient = exact_quotient(dim, candidate)
        if isinstance(quotient, Expr):
            return [*factors(candidate), *factors(quotient)]
    return [dim]


def _part_in_first_names(dim: Expr) -> Dim:
    """Guess the factor that has the names of the first atom: `a + 1` for `a*b + 2*a + b + 2`."""
    leading = dim.terms[0][0]
    names = leading[0].symbols

    def foreign(monomial: Monomial) -> Monomial:
        return tuple(atom for atom in monomial if not atom.symbols <= names)

    own = {}
    for monomial, coefficient in all_terms(dim):
        if foreign(monomial) == foreign(leading):
            own[tuple(atom for atom in monomial if atom.symbols <= names)] = coefficient
    part = polynomial(own)
    return part // common_factor(all_terms(part))
