"""This module finds valid sizes near a wish, and moves them until a statement about inner dims holds."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from symdims._algebra.condition import Condition, Relation, at_least, evaluate
from symdims._algebra.expr import Dim, Kind, all_atoms, symbol, symbols
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._sizes.inner_lengths import SEVERAL, InnerLength, InnerLengths
from symdims._sizes.solver import Sizes, Solver, names_in, size_at
from symdims._sizes.valid_sizes import BINDING, conditions_of, only_on, without_empty
from symdims._sizes.wishes import FALLBACKS, TYPICAL, DimKind, DimKinds, Fallback, Tying, Wishes, free_names

Region: TypeAlias = tuple[Relation, ...]  # The sizes at which all of these hold.

# A boundary beyond these sizes is the limit of a number type, or a Slice's "to the end".
_LADDER = (*range(1, 17), *(2**power for power in range(5, 23)))
_STEP_ASIDE = 32  # A size that the model needs rounded then stays on its side of a boundary.
_GROWTH_FACTORS = (1.1, 1.2, 1.35, 1.5, 1.75, 2, 2.5, 3)
_MAX_COINCIDENCES = 24
_MAX_MOVED = 3
_MAX_COMBINATIONS = 2000
_MAX_SOLVED = 6
_MAX_OPTIONAL_GROWTH = 4  # What is wanted and not needed may multiply the sizes' product by this.


class Candidate(NamedTuple):
    sizes: Sizes
    fallback: Fallback


class SizeSearch:
    """All sizes that it returns satisfy `assumed`. It is bounded, so it may miss sizes that exist."""

    def __init__(self, shapes: Inference, assumed: Sequence[Condition]) -> None:
        self.lengths = InnerLengths(shapes)
        self.kinds = DimKinds(shapes)
        self.names = list(self.kinds.of)
        self.demanded = only_on(self.names, conditions_of(shapes.facts, {Basis.DEMANDED}))
        self._assumed = assumed
        self._require([*assumed, *self.demanded])

    def ignore_demands(self) -> None:
        """Call this if no sizes satisfy the nodes. ONNX Runtime then says what is wrong, if anything."""
        self._require(self._assumed)

    def candidates(self, wishes: Wishes) -> Iterator[Candidate]:
        """Yield valid sizes, those nearest to the wishes first, and the smallest ones last."""
        return self._candidates(wishes, self._solver.solve)

    def typical(self, wishes: Wishes = TYPICAL, fixed: Mapping[str, int] | None = None) -> Iterator[Candidate]:
        """Yield the sizes of everyday use, and then what to try if the model rejects those.

        They are grown until each node that computes has real work. The batch and `fixed` stay as
        they are, and so does a single token after a cache.
        """
        given = {name: size for name, size in (fixed or {}).items() if name in self.names}
        masks = [name for name in self.kinds.named(DimKind.TOTAL) if name not in given]
        lengths = [each for each in self.lengths.nodes if each.wanted >= SEVERAL]
        for candidate in self._candidates(wishes, lambda wished: self._nearest(wished | given, masks)):
            held = {*given, *self.kinds.named(DimKind.BATCH)}
            for name, size in candidate.sizes.items():
                if size <= 1:
                    held.add(name)
            yield self._lengthened(candidate, lengths, held, lambda _: True)

    def thorough(self, start: Candidate, more: Iterable[InnerLength], fits: Callable[[Sizes], bool]) -> Candidate:
        """Grow `start` until every inner axis has the length that it wants, and different ones differ."""
        lengths = list(dict.fromkeys([*self.lengths.nodes, *more]))
        found = self._lengthened(start, [each for each in lengths if each.needed], (), fits)
        limit = _MAX_OPTIONAL_GROWTH * _product(found.sizes)

        def is_modest(sizes: Sizes) -> bool:
            return _product(sizes) <= limit and fits(sizes)

        found = self._lengthened(found, lengths, (), is_modest)
        return self._told_apart(found, lengths, is_modest)

    def reach(
        self, start: Candidate, region: Region, *, grow: bool = False, held: Collection[str] = ()
    ) -> Sizes | None:
        """Return the least sizes in `region` that were found by moving a few dims, none of them to 0."""
        dims = []
        for relation in region:
            dims += [relation.dim, *differences(relation.dim)]
        options: dict[str, list[int]] = {}
        for name in self._levers(dims):
            if name not in held:
                crossings = {1}
                for dim in dims:
                    crossings |= self._crossings(start, dim, name)
                options[name] = sorted(size for size in crossings if not grow or size > start.sizes[name])
        wishes: list[Sizes] = []
        for count in range(1, _MAX_MOVED + 1):
            for names in itertools.combinations(options, count):
                combinations = itertools.product(*(options[name] for name in names))
                for moved in itertools.islice(combinations, _MAX_COMBINATIONS - len(wishes)):
                    wishes.append(self._moved(start, dict(zip(names, moved))))
        wishes.sort(key=_product)
        in_region = filter(partial(holds, region), wishes)
        hopeful = list(itertools.islice(in_region, _MAX_SOLVED))
        for wished in hopeful:
            sizes = self._solver.solve(wished)
            if sizes is not None and holds(region, sizes):
                return sizes
        if not hopeful:
            return None
        # The solver has moved the dims back for the sake of others. So those must move instead.
        conditions = list(self._nonempty_conditions)
        for relation in region:
            conditions.append((relation,))
        return Solver(self.names, conditions).solve(hopeful[0])

    def empty(self, start: Candidate, name: str) -> Iterator[Sizes]:
        """Yield sizes at which `name` is 0: alone, and then with the others of its kind."""
        for group in ([name], self.kinds.named(self.kinds.of[name])):
            sizes = self._empty_solver.solve(self._moved(start, dict.fromkeys(group, 0)))
            if sizes is not None and sizes[name] == 0:
                yield sizes

    def _require(self, conditions: Sequence[Condition]) -> None:
        """Under `t >= 20001 or n == 0`, only the runs that are meant to be empty may take `n == 0`."""
        may_be_empty = self.kinds.named(DimKind.CACHE)
        filled = [symbol(name) for name in self.names if name not in may_be_empty]
        self._nonempty_conditions = [without_empty(each, filled) for each in conditions]
        self._solver = self._empty_solver = Solver(self.names, conditions)
        if self._nonempty_conditions != conditions:
            self._solver = Solver(self.names, self._nonempty_conditions)

    def _candidates(self, wishes: Wishes, solve: Callable[[Sizes], Sizes | None]) -> Iterator[Candidate]:
        solved: dict[tuple[int, ...], Sizes | None] = {}
        seen = set()
        for fallback in FALLBACKS:
            wished = self.kinds.wished(wishes, fallback)
            key = tuple(wished.values())
            if key not in solved:
                solved[key] = solve(wished)
            sizes = solved[key]
            if sizes is not None and (*sizes.values(), fallback.integers) not in seen:
                seen.add((*sizes.values(), fallback.integers))
                yield Candidate(sizes, fallback)
        sizes = solve(dict.fromkeys(self.names, 1))
        if sizes is not None and (*sizes.values(), None) not in seen:
            yield Candidate(sizes, Fallback())

    def _nearest(self, wished: Sizes, masks: Sequence[str]) -> Sizes | None:
        """Return valid sizes near the wished ones, or None.

        A size that a limit has moved comes as near to its wish as it can, and the masks follow.
        """
        sizes = self._solver.solve(wished)
        if sizes is None:
            sizes = self._solver.solve({name: min(size, 1) for name, size in wished.items()})
        if sizes is None:
            return None
        sizes = {name: size for name, size in sizes.items() if name not in masks}
        for name in sizes:
            if sizes[name] < wished[name]:
                rest = self._solver.given({other: sizes[other] for other in sizes if other != name})
                if rest is not None:
                    sizes[name] = rest.nearest(name, wished[name], -1) or sizes[name]
        if masks:
            total = sum(sizes[name] for name in self.kinds.parts_of_total())
            rest = self._solver.given(sizes)
            followers = None if rest is None else rest.solve(dict.fromkeys(masks, total))
            if followers is None:
                return None
            sizes |= followers
        return {name: sizes[name] for name in self.names}

    def _lengthened(
        self, start: Candidate, lengths: Sequence[InnerLength], held: Collection[str], fits: Callable[[Sizes], bool]
    ) -> Candidate:
        """Axes of one dim come first, so that both sides of an image grow before its area is looked at."""
        for dim, wanted, _ in sorted(lengths, key=lambda each: (len(each.dim.symbols), -each.wanted)):
            region = (at_least(dim, wanted),)
            if holds(region, start.sizes):
                continue
            sizes = self.reach(start, region, grow=True, held=held)
            if sizes is None or any(sizes[name] != start.sizes[name] for name in held):
                continue
            if _shortfalls(lengths, sizes) < _shortfalls(lengths, start.sizes) and fits(sizes):
                start = start._replace(sizes=sizes)
        return start

    def _told_apart(self, start: Candidate, lengths: Sequence[InnerLength], fits: Callable[[Sizes], bool]) -> Candidate:
        """Grow sizes so that fewer dims coincide.

        Two axes that are equal by chance hide a node that takes one for the other.
        """

        def flaws(sizes: Sizes) -> tuple[int, int]:
            return _shortfalls(lengths, sizes), len(self._coincidences(sizes))

        batches = self.kinds.named(DimKind.BATCH)
        for a, b in self._coincidences(start.sizes)[:_MAX_COINCIDENCES]:
            if size_at(a - b, start.sizes) != 0:
                continue
            moves = itertools.product(_GROWTH_FACTORS, self._levers([a, b]))
            for factor, name in moves:
                wished = self._moved(start, {name: math.ceil(factor * start.sizes[name])})
                if name in batches or size_at(a - b, wished) == 0:
                    continue
                sizes = self._solver.solve(wished)
                if sizes is not None and flaws(sizes) < flaws(start.sizes) and fits(sizes):
                    start = start._replace(sizes=sizes)
                    break
        return start

    def _coincidences(self, sizes: Sizes) -> list[tuple[Dim, Dim]]:
        """Two formulas of the same dims, such as `seq` and `Min(seq, 512)`, are taken to be one length."""
        dims = set(itertools.chain.from_iterable(self.lengths.pairs))
        values = {dim: size_at(dim, sizes) for dim in dims}
        return [(a, b) for a, b in self.lengths.pairs if values[a] == values[b] and symbols(a) != symbols(b)]

    def _levers(self, dims: Iterable[Dim]) -> list[str]:
        """Return the names that move `dims`. A mask's length moves with the cache and the new tokens."""
        names: set[str] = set()
        for dim in dims:
            names |= names_in(dim)
        masks = self.kinds.named(DimKind.TOTAL)
        if not names.isdisjoint(masks):
            names.update(self.kinds.parts_of_total())
        return [name for name in self.names if name in names and name not in masks]

    def _moved(self, start: Candidate, moves: Sizes) -> Sizes:
        sizes = dict(start.sizes)
        if start.fallback.tying is not Tying.NONE:  # The model may need the equal dims to stay so.
            for name, size in moves.items():
                for other, old in start.sizes.items():
                    if old == start.sizes[name]:
                        sizes[other] = size
        sizes |= moves
        growth = sum(sizes[name] - start.sizes[name] for name in self.kinds.parts_of_total())
        for name in self.kinds.named(DimKind.TOTAL):
            sizes[name] = max(start.sizes[name] + growth, 0)
        return sizes | moves

    def _crossings(self, start: Candidate, dim: Dim, name: str) -> set[int]:
        """Return the sizes of `name` around those at which `dim` changes its sign."""

        def sign(size: int) -> int:
            value = size_at(dim, self._moved(start, {name: size})) or 0
            return (value > 0) - (value < 0)

        rungs = set(_LADDER)
        for atom in all_atoms(dim):
            if atom.kind is Kind.FLOOR_DIV and isinstance(atom.args[1], int) and 0 < atom.args[1] < _LADDER[-1]:
                rungs.add(atom.args[1])
        signs = {rung: sign(rung) for rung in sorted(rungs)}
        found = set()
        for low, high in itertools.pairwise(signs):
            if signs[low] != signs[high]:
                edge = bisect.bisect(range(high), False, low, key=lambda size: sign(size) != signs[low])
                found |= {edge - _STEP_ASIDE, edge - 1, edge, edge + 1, edge + _STEP_ASIDE, 2 * edge}
        return {size for size in found if size > 0}


def typical_sizes(shapes: Inference) -> Sizes:
    """Return the sizes of everyday use. The result is empty if no valid sizes were found."""
    assumed = only_on(free_names(shapes), conditions_of(shapes.facts, BINDING - {Basis.DEMANDED}))
    for candidate in SizeSearch(shapes, assumed).typical():
        return candidate.sizes
    return {}


def holds(region: Region, sizes: Mapping[str, int]) -> bool:
    return all(evaluate((relation,), sizes) for relation in region)


def differences(dim: Dim) -> Iterator[Dim]:
    """Yield the formulas whose signs decide which operand each Min and Max in `dim` takes."""
    for atom in dict.fromkeys(all_atoms(dim)):
        if atom.kind in (Kind.MIN, Kind.MAX):
            for a, b in itertools.combinations(atom.args, 2):
                yield a - b
        elif atom.kind is Kind.BROADCAST:
            for arg in atom.args:
                yield arg - 1


def _shortfalls(lengths: Iterable[InnerLength], sizes: Sizes) -> int:
    return sum((size_at(each.dim, sizes) or 0) < each.wanted for each in lengths)


def _product(sizes: Sizes) -> int:
    return math.prod(max(size, 1) for size in sizes.values())
