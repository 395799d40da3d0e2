"""Find sizes that satisfy conditions and lie near those wished for."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeAlias

from symdims._algebra.condition import Condition, Relation, condition_symbols, evaluate
from symdims._algebra.domain import scan
from symdims._algebra.expr import Dim, Expr, substitute, symbol, symbols
from symdims._inference.table import EquivalenceTable, Learned, Source

Sizes: TypeAlias = dict[str, int]

_MAX_DISTANCE = 2048
_MAX_SQUARE = 1100
_MAX_TURNING_POINT = 2**24
_NEAREST = 12
_MAX_STEPS = 3000
_MAX_DEAD_ENDS = 512
_MAX_DOUBLINGS = 52
_ROUND_STEPS = (2, 4, 8, 14, 16, 32, 64, 128)


class Solver:
    """A bounded depth-first search, one name at a time."""

    def __init__(self, names: Sequence[str], conditions: Sequence[Condition]) -> None:
        self._table = EquivalenceTable()
        for name in names:
            self._table.register(symbol(name), Source.INPUT)
        self._is_hopeless = Learned.FALSE in [self._table.learn(condition) for condition in conditions]
        self._names, self._conditions = names, conditions
        self._squares = cache(self._find_squares)
        self._formulas = {name: self._table.simplify(symbol(name)) for name in names}
        self._order = sorted(names, key=lambda name: self._formulas[name] != symbol(name))  # Free names come first.
        self._own: dict[str, list[Condition]] = {name: [] for name in names}
        self._joint: dict[str, list[Condition]] = {name: [] for name in names}  # Under the name that is chosen last.
        self._alternatives: dict[str, dict[Relation, None]] = {name: {} for name in names}
        self._rivals = {name: {atom.name for atom in symbols(self._formulas[name])} for name in names}
        for condition in dict.fromkeys(conditions):
            involved = [atom.name for atom in condition_symbols(condition)]
            if len(involved) == 1:
                self._own[involved[0]].append(condition)
            elif involved:
                last = max(involved, key=self._order.index)
                self._joint[last].append(condition)
                self._rivals[last].update(involved)
                for relation in condition:
                    if len(symbols(relation.dim)) == 1:
                        (atom,) = symbols(relation.dim)
                        self._alternatives[atom.name][relation] = None

    def given(self, sizes: Mapping[str, int]) -> Solver | None:
        """A solver for the other names. None if `sizes` break a condition whatever those are."""
        if not _hold(self._conditions, sizes):
            return None
        undecided = [each for each in self._conditions if evaluate(each, sizes) is None]
        try:
            left = [tuple(Relation(substitute(dim, sizes), exact) for dim, exact in each) for each in undecided]
        except ZeroDivisionError:
            return None
        rest = Solver([name for name in self._names if name not in sizes], left)
        return None if rest._is_hopeless else rest

    def nearest(self, name: str, start: int, step: int) -> int | None:
        """The first size from `start` on, going down (-1) or up (1), for which the other names have sizes too."""
        low, high = self._table.bounds(self._formulas[name])
        low = max(low, 0)
        start = int(min(start, high) if step < 0 else max(start, low))

        def first_from(start: int, tries: int = 1) -> int | None:
            allowed = itertools.takewhile(lambda size: low <= size <= high, scan(self._own[name], start, step))
            return next(filter(works, itertools.islice(allowed, tries)), None)

        def works(size: int) -> bool:
            return (rest := self.given({name: size})) is not None and rest.solve_small() is not None

        if (size := first_from(start, _MAX_DEAD_ENDS)) is not None:
            return size
        named = (root for root in _roots(self._own[name]) if (root - start) * step > 0)
        far = [*map(first_from, named), _beyond_limit(first_from, start, step)]
        return min((size for size in far if size is not None), key=lambda size: abs(size - start), default=None)

    def solve_small(self) -> Sizes | None:
        """A name is 0 only if nothing else is found."""
        attempts = (self.solve(dict.fromkeys(self._names, wish)) for wish in (1, 0))
        return next((sizes for sizes in attempts if sizes is not None), None)

    def solve(self, wishes: Mapping[str, int]) -> Sizes | None:
        sizes: Sizes = {}
        choices: list[Iterator[int]] = []
        blamed: set[str] = set()  # The names whose choice may have led to a dead end.
        for _ in range(_MAX_STEPS + len(self._order)):
            if len(sizes) == len(self._order):
                return {name: sizes[name] for name in self._names}
            name = self._order[len(sizes)]
            if len(choices) == len(sizes):
                choices.append(self._candidates(name, wishes, dict(sizes)))
            size = next(choices[-1], None)
            if size is None:
                blamed |= self._rivals[name]
                if blamed.isdisjoint(sizes):
                    break
                while sizes.popitem()[0] not in blamed:
                    pass
                del choices[len(sizes) + 1 :]
            elif _hold(self._joint[name], {**sizes, name: size}):
                sizes[name] = size
        return None

    def _candidates(self, name: str, wishes: Mapping[str, int], chosen: Sizes) -> Iterator[int]:
        formula = self._formulas[name]
        if all(atom.name in chosen for atom in symbols(formula)):
            size = size_at(formula, chosen)
            if size is not None and size >= 0 and _hold(self._own[name], {name: size}):
                yield size
            return
        wish = wishes[name]
        low, high = self._table.bounds(symbol(name))
        if wish > high:  # Large, but not the bound itself, where a slice of a table is the whole table.
            wish = int(max(high - 1 - wish % max((high - low) // 2, 1), low))
        elif wish < low:
            wish = int(min(low + wish * (wish > 1), high))

        def allowed(size: int) -> bool:
            return max(low, min(wish, 1)) <= size <= high and _hold(self._own[name], {name: size})

        outward = (wish + sign * distance for distance in range(1, _MAX_DISTANCE) for sign in (1, -1))
        nearest = list(itertools.islice(filter(allowed, itertools.chain([wish], outward)), _NEAREST))
        nearest = nearest or list(itertools.islice(filter(allowed, scan(self._own[name], wish, 1)), 1))
        nearest += filter(allowed, self._turning_points(name, wish))
        if high < math.inf and allowed(int(high)):
            nearest.append(int(high))
        # Sizes that are equal by chance would hide a dim that is mistaken for another.
        taken = {size for other, size in chosen.items() if wishes[other] != wishes[name]}
        nearest.sort(key=lambda size: (2 * size < wish, size in taken))  # A far smaller one may only broadcast.
        rounded = [step * (wish // step + 1) for step in _ROUND_STEPS]
        further = filter(allowed, [*chosen.values(), *rounded, *_related(chosen), 1])
        yield from dict.fromkeys([*nearest, *further])
        yield from filter(allowed, self._squares(name))

    def _turning_points(self, name: str, wish: int) -> Iterator[int]:
        """Yield the least size above `wish` for each alternative on `name` alone, as in `t >= 20001 or n == 1`."""
        for relation in self._alternatives[name]:
            if relation.exact:
                yield from (root for root in _roots([(relation,)]) if root > wish)
            elif not evaluate((relation,), {name: wish}):
                sizes = range(wish, wish + _MAX_TURNING_POINT)
                position = bisect.bisect(sizes, False, key=lambda size: bool(evaluate((relation,), {name: size})))
                yield from sizes[position : position + 1]

    def _find_squares(self, name: str) -> list[int]:
        """Sizes that satisfy a joint condition if all of its names take them, as in `(h//14)*(w//14) == 1369`."""
        joint = (condition for conditions in self._joint.values() for condition in conditions)
        for condition in joint:
            names = [atom.name for atom in condition_symbols(condition)]
            if name in names and any(relation.exact for relation in condition):
                sizes = {size for size in range(1, _MAX_SQUARE) if evaluate(condition, dict.fromkeys(names, size))}
                if starts := sorted(size for size in sizes if size - 1 not in sizes and size > 1):
                    return starts[:_NEAREST][::-1]  # The least may only hold because a dim of 1 broadcasts.
        return []


def _beyond_limit(first_from: Callable[[int], int | None], start: int, step: int) -> int | None:
    """Of a limit that is far away, and that the table does not see: leap over it, then bisect."""
    leaps = ((start + 1) << power if step > 0 else start >> power for power in range(1, _MAX_DOUBLINGS))
    if (good := next((leap for leap in leaps if first_from(leap) is not None), None)) is None:
        return None
    while abs(good - start) > 1:
        middle = (good + start) // 2
        good, start = (middle, start) if first_from(middle) is not None else (good, middle)
    return first_from(good)


def _roots(conditions: Sequence[Condition]) -> set[int]:
    """The sizes that conditions on one name spell out, as in `n == 16000 or n == 160000`."""
    lines = (dim for condition in conditions for dim, _ in condition if isinstance(dim, Expr) and dim.size == 1)
    return {-dim.constant // dim.terms[0][1] for dim in lines}


def size_at(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    try:
        size = substitute(dim, sizes)
    except ZeroDivisionError:
        return None
    return size if isinstance(size, int) else None


def _hold(conditions: Sequence[Condition], sizes: Mapping[str, int]) -> bool:
    return all(evaluate(condition, sizes) is not False for condition in conditions)


def _related(chosen: Sizes) -> Iterator[int]:
    for a, b in itertools.combinations(list(chosen.values())[-4:], 2):
        yield from (a + b, a * b)
