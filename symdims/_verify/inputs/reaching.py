"""Find sizes on a given side of an edge, by moving a few dims of a run that worked."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from symdims._algebra.condition import evaluate
from symdims._algebra.expr import Dim, Kind, all_atoms, symbols
from symdims._inference.solving import Solver
from symdims._verify.inputs.edges import Side, differences
from symdims._verify.inputs.roles import Axis
from symdims._verify.inputs.space import Sizes, size_at

# Edges beyond these sizes are the limits of a number type, or a Slice's "to the end".
_LADDER = (*range(1, 17), *(2**power for power in range(5, 23)))
_STEP_ASIDE = 32  # Far enough for a size that the model needs rounded to stay on its side.
_MAX_MOVED = 3
_MAX_COMBINATIONS = 2000
_MAX_SOLVED = 6


def holds(side: Side, sizes: Mapping[str, int]) -> bool:
    return all(evaluate((relation,), sizes) for relation in side)


class Reach:
    def __init__(self, solver: Solver, kinds: Mapping[str, Axis], base: Sizes, *, tied: bool) -> None:
        """If `tied`, the original may need the dims that are equal in `base` to stay so."""
        self._solver, self._kinds, self._base, self._tied = solver, kinds, base, tied
        self._crossings = cache(self._find_crossings)

    def side(self, side: Side) -> Sizes | None:
        """The least sizes that were found. No dim is made 0."""
        dims = [dim for relation in side for dim in (relation.dim, *differences(relation.dim))]
        names = self._levers({name.name for dim in dims for name in symbols(dim)})
        moves: list[Sizes] = []
        for count in range(1, _MAX_MOVED + 1):
            for moved in itertools.combinations(names, count):
                options = [sorted({1}.union(*(self._crossings(dim, name) for dim in dims))) for name in moved]
                room = _MAX_COMBINATIONS - len(moves)
                moves += (dict(zip(moved, sizes)) for sizes in itertools.islice(itertools.product(*options), room))
        wishes = sorted(map(self._moved, moves), key=lambda sizes: math.prod(max(n, 1) for n in sizes.values()))
        hopeful = itertools.islice((each for each in wishes if holds(side, each)), _MAX_SOLVED)
        return next((sizes for each in hopeful if (sizes := self._solver.solve(each)) and holds(side, sizes)), None)

    def empty(self, name: str) -> Iterator[Sizes]:
        """Sizes at which `name` is 0: alone, and then with the others of its kind."""
        kin = [other for other, kind in self._kinds.items() if kind is self._kinds[name]]
        for group in ([name], kin):
            sizes = self._solver.solve(self._moved(dict.fromkeys(group, 0)))
            if sizes is not None and sizes[name] == 0:
                yield sizes

    def _levers(self, names: set[str]) -> Sequence[str]:
        """A mask's length is moved through those of the cache and the new tokens."""
        if any(self._kinds[name] is Axis.TOTAL for name in names):
            names = names | set(self._parts_of_total())
        return [name for name in self._kinds if name in names and self._kinds[name] is not Axis.TOTAL]

    def _parts_of_total(self) -> list[str]:
        firsts = {kind: name for name, kind in reversed(list(self._kinds.items()))}
        return [firsts[kind] for kind in (Axis.CACHE, Axis.LENGTH) if kind in firsts]

    def _moved(self, moves: Sizes) -> Sizes:
        sizes = dict(self._base)
        for name, size in moves.items():
            sizes |= {other: size for other, old in self._base.items() if self._tied and old == self._base[name]}
        growth = sum(moves.get(name, sizes[name]) - self._base[name] for name in self._parts_of_total())
        totals = (name for name, kind in self._kinds.items() if kind is Axis.TOTAL)
        return sizes | {name: max(self._base[name] + growth, 0) for name in totals} | moves

    def _find_crossings(self, dim: Dim, name: str) -> set[int]:
        """The sizes of `name` around those at which `dim` changes its sign."""

        def sign(size: int) -> int:
            value = size_at(dim, self._moved({name: size})) or 0
            return (value > 0) - (value < 0)

        divisors = [atom.args[1] for atom in all_atoms(dim) if atom.kind is Kind.FLOOR_DIV]
        rungs = sorted({*_LADDER, *(n for n in divisors if isinstance(n, int) and 0 < n < _LADDER[-1])})
        found = set()
        for (low, before), (high, after) in itertools.pairwise(zip(rungs, map(sign, rungs))):
            if before != after:
                edge = bisect.bisect(range(high), False, low, key=lambda size: sign(size) != before)
                found |= {edge - _STEP_ASIDE, edge - 1, edge, edge + 1, edge + _STEP_ASIDE, 2 * edge}
        return {size for size in found if size > 0}
