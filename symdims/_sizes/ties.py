"""Which input dims follow from those that have a size, and which need one of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from symdims._algebra.condition import Condition, Relation
from symdims._algebra.expr import Dim, Expr, split, substitute, symbol, symbols
from symdims._sizes.valid_sizes import names_of


class Ties(NamedTuple):
    equalities: dict[str, Relation]  # by which each dim follows from the given ones, the missing, and those before it
    missing: list[str]

    def sizes(self, given: Mapping[str, Dim]) -> dict[str, Dim]:
        """They are rounded down where an equality has no whole solution."""
        sizes = dict(given)
        for name, equality in self.equalities.items():
            factor, rest = _linear(name, equality.dim)
            sizes[name] = substitute(-rest, sizes) // factor
        return sizes


def ties_of(names: Sequence[str], given: Collection[str], conditions: Sequence[Condition]) -> Ties:
    """Under `total >= past + seq`, `total` is the least that is allowed. If it is given, a part is the most."""
    # An equality that always holds comes before one that is only an alternative or a limit.
    ranked = sorted(conditions, key=lambda each: len(each) > 1 or not each[0].exact)
    floors, ceilings = (
        {name: [Relation(dim, True) for each in ranked for dim in _settling(name, each, side)] for name in names}
        for side in (1, -1)
    )
    ties = Ties({}, [])
    while left := [name for name in names if name not in {*given, *ties.equalities, *ties.missing}]:
        known = set(names).difference(left)
        options = ((name, tie) for each in (floors, ceilings) for name in left for tie in each[name])
        if found := next(((name, tie) for name, tie in options if names_of((tie,)) - {name} <= known), None):
            ties.equalities[found[0]] = found[1]
        else:  # Of `total == past + seq`, ask for the parts.
            ties.missing.append(min(left, key=lambda name: any(_is_sum(name, tie.dim) for tie in floors[name])))
    return ties


def _settling(name: str, condition: Condition, side: int) -> Iterator[Dim]:
    """Formulas that give `name` one size if they are 0: equalities, and limits from below (1) or above (-1)."""
    for dim, exact in condition:
        factor, _ = _linear(name, dim)
        # As an alternative, `total == 1` or `past + seq == 1` only says that it may broadcast.
        compares_dims = isinstance(dim, Expr) and len({coefficient > 0 for _, coefficient in dim.terms}) == 2
        is_limit = factor == side and compares_dims and (side < 0 or _is_sum(name, dim))
        if is_limit or (exact and factor and (compares_dims or len(condition) == 1)):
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
