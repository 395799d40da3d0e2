"""Write a polynomial as a product, as far as shapes need it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from symdims._algebra.expr import REMEMBERED, Dim, Expr, all_terms, exact_quotient, polynomial


def factors(dim: Dim) -> list[Dim]:
    """Factors of `dim`: a number, shared atoms, then parts that have no name in common."""
    return [dim] if isinstance(dim, int) else list(_factors(dim))


@lru_cache(REMEMBERED)
def _factors(dim: Expr) -> Sequence[Dim]:
    terms = all_terms(dim)
    number = math.gcd(*(c for _, c in terms)) * (1 if terms[0][1] > 0 else -1)
    if number != 1:
        return [number, *factors(dim // number)]
    if dim.atom or len(terms[0][0]) == 1:
        return [dim]
    candidates: list[Dim] = [atom.dim for atom in terms[0][0]]
    names = terms[0][0][0].symbols
    others = tuple(atom for atom in terms[0][0] if not atom.symbols <= names)
    own = {
        tuple(atom for atom in m if atom.symbols <= names): c
        for m, c in terms
        if tuple(atom for atom in m if not atom.symbols <= names) == others
    }
    common = math.gcd(*own.values())
    candidates.append(polynomial(own, own.pop((), 0)) // common)
    for candidate in candidates:
        if isinstance(quotient := exact_quotient(dim, candidate), Expr):
            return [*factors(candidate), *factors(quotient)]
    return [dim]
