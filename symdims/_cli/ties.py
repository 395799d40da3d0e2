"""Which dims need a range, and which follow from those."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from symdims._algebra.condition import Condition, Relation
from symdims._algebra.expr import Dim, Expr, split, symbol, symbols
from symdims._errors import SymdimsError
from symdims._inference.valid_sizes import names_of


def ties_of(names: Sequence[str], given: set[str], conditions: Sequence[Condition]) -> dict[str, Relation]:
    """For each dim that is not given, the equality by which it follows from those before it."""
    # An equality that always holds comes before one that is only an alternative or a limit.
    ranked = sorted(conditions, key=lambda each: len(each) > 1 or not each[0].exact)
    options = {name: [Relation(dim, True) for each in ranked for dim in _settling(name, each)] for name in names}
    ties: dict[str, Relation] = {}
    missing: list[str] = []
    while left := [name for name in names if name not in {*given, *ties, *missing}]:
        known = {*given, *ties, *missing}
        ready = ((name, tie) for name in left for tie in options[name] if names_of((tie,)) - {name} <= known)
        if found := next(ready, None):
            ties[found[0]] = found[1]
        else:  # Of `total == past + seq`, ask for the parts.
            missing.append(min(left, key=lambda name: any(_is_sum(name, tie.dim) for tie in options[name])))
    if missing:
        flags = " ".join(f"--range {shlex.quote(f'{name}=LEAST:USUAL:MOST')}" for name in missing)
        raise SymdimsError(f"every free dim needs a range: add {flags}")
    return ties


def _settling(name: str, condition: Condition) -> Iterator[Dim]:
    """Formulas that give `name` one size if they are 0. `total >= past + seq` gives it the least that it allows."""
    for dim, exact in condition:
        factor, _ = _linear(name, dim)
        # As an alternative, `total == 1` or `past + seq == 1` only says that it may broadcast.
        compares_dims = isinstance(dim, Expr) and len({coefficient > 0 for _, coefficient in dim.terms}) == 2
        is_floor = factor == 1 and compares_dims and _is_sum(name, dim)
        if is_floor or (exact and factor and (compares_dims or len(condition) == 1)):
            yield dim


def _linear(name: str, dim: Dim) -> tuple[int, Dim]:
    """`dim` as `factor*name + rest`. The factor is 0 if `name` is not in it, or not in that way."""
    (atom,) = symbol(name).symbols
    factor, rest = split(dim, atom) if isinstance(dim, Expr) else (0, dim)
    return (factor, rest) if isinstance(factor, int) and atom not in symbols(rest) else (0, dim)


def _is_sum(name: str, dim: Dim) -> bool:
    """Whether `name` stands alone on its side of `dim == 0`."""
    factor, rest = _linear(name, dim)
    return isinstance(rest, int) or all(factor * coefficient < 0 for _, coefficient in rest.terms)
