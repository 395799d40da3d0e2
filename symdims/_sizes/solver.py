"""This module finds sizes that satisfy conditions and lie near those wished for."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeAlias

from symdims._algebra.condition import Condition, Relation, condition_symbols, evaluate
from symdims._algebra.domain import scan
from symdims._algebra.expr import Dim, Expr, substitute, symbol, symbols
from symdims._inference.table import EquivalenceTable, LearnOutcome, SymbolSource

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
    """Chooses one name's size at a time, depth first. The search is bounded, so it may miss sizes."""

    def __init__(self, names: Sequence[str], conditions: Sequence[Condition]) -> None:
        self._names = names
        self._conditions = conditions
        self._table = input_table(names)
        self._is_hopeless = LearnOutcome.FALSE in list(map(self._table.learn, conditions))
        self._squares = cache(self._find_squares)
        self._formulas = {name: self._table.simplify(symbol(name)) for name in names}
        # A name that is a formula of others is chosen after them.
        self._order = sorted(names, key=lambda name: self._formulas[name] != symbol(name))

        # A condition on several names is filed under the one that is chosen last.
        self._own: dict[str, list[Condition]] = defaultdict(list)
        self._joint: dict[str, list[Condition]] = {name: [] for name in names}
        # These parts of joint conditions mention one name only.
        self._alternatives: dict[str, dict[Relation, None]] = defaultdict(dict)
        # If a name is left without a size, the choice for one of its rivals is to blame.
        self._rivals = {name: names_in(self._formulas[name]) for name in names}
        for condition in dict.fromkeys(conditions):
            involved = names_of(condition)
            if len(involved) == 1:
                self._own[involved.pop()].append(condition)
            elif involved:
                last = max(involved, key=self._order.index)
                self._joint[last].append(condition)
                self._rivals[last].update(involved)
                for relation in condition:
                    mentioned = names_in(relation.dim)
                    if len(mentioned) == 1:
                        self._alternatives[mentioned.pop()][relation] = None

    def given(self, sizes: Mapping[str, int]) -> Solver | None:
        """Return a solver for the other names, or None if `sizes` break a condition anyway."""
        if not _hold(self._conditions, sizes):
            return None
        try:
            left = [substituted(each, sizes) for each in self._conditions if evaluate(each, sizes) is None]
        except ZeroDivisionError:
            return None
        rest = Solver([name for name in self._names if name not in sizes], left)
        return None if rest._is_hopeless else rest

    def nearest(self, name: str, start: int, step: int) -> int | None:
        """Go down (-1) or up (1) from `start` to a size for which the other names have sizes too."""
        low, high = self._table.bounds(self._formulas[name])
        low = max(low, 0)
        start = int(min(start, high) if step < 0 else max(start, low))

        def first_from(start: int, tries: int = 1) -> int | None:
            """Return the first of `tries` sizes from `start` on that leaves the other names a solution."""
            for size in itertools.islice(scan(self._own[name], start, step), tries):
                if not low <= size <= high:
                    break
                rest = self.given({name: size})
                if rest is not None and rest.solve_small() is not None:
                    return size
            return None

        near = first_from(start, _MAX_DEAD_ENDS)
        if near is not None:
            return near
        far = [first_from(root) for root in _roots(self._own[name]) if (root - start) * step > 0]
        far.append(_beyond_limit(first_from, start, step))
        return min((size for size in far if size is not None), key=lambda size: abs(size - start), default=None)

    def solve_small(self) -> Sizes | None:
        """Find sizes near 1. A name is 0 only if nothing else is found."""
        sizes = self.solve(dict.fromkeys(self._names, 1))
        if sizes is None:
            return self.solve(dict.fromkeys(self._names, 0))
        return sizes

    def solve(self, wishes: Mapping[str, int]) -> Sizes | None:
        """Find a size for each name, as near to its wish as the conditions allow."""
        sizes: Sizes = {}
        choices: list[Iterator[int]] = []  # Each name that was reached has sizes left to try.
        blamed: set[str] = set()
        for _ in range(_MAX_STEPS + len(self._order)):
            if len(sizes) == len(self._order):
                return {name: sizes[name] for name in self._names}
            name = self._order[len(sizes)]
            if len(choices) == len(sizes):
                choices.append(self._candidates(name, wishes, dict(sizes)))
            size = next(choices[-1], None)
            if size is None:
                # Go back to the latest name whose choice may have led to this dead end.
                blamed |= self._rivals[name]
                if blamed.isdisjoint(sizes):
                    break
                undone = None
                while undone not in blamed:
                    undone, _ = sizes.popitem()
                del choices[len(sizes) + 1 :]
            elif _hold(self._joint[name], {**sizes, name: size}):
                sizes[name] = size
        return None

    def _candidates(self, name: str, wishes: Mapping[str, int], chosen: Sizes) -> Iterator[int]:
        """Yield sizes that meet the conditions on `name` alone, best first."""
        formula = self._formulas[name]
        if names_in(formula) <= chosen.keys():
            size = size_at(formula, chosen)
            if size is not None and size >= 0 and _hold(self._own[name], {name: size}):
                yield size
            return
        wish = wishes[name]
        low, high = self._table.bounds(symbol(name))
        if wish > high:  # Avoid the bound itself, where a slice of a table is the whole table.
            upper_half = max((high - low) // 2, 1)
            wish = int(max(high - 1 - wish % upper_half, low))
        elif wish < low:
            wish = int(min(low + wish, high) if wish > 1 else low)

        def allowed(size: int) -> bool:
            return max(low, min(wish, 1)) <= size <= high and _hold(self._own[name], {name: size})

        nearest = list(itertools.islice(filter(allowed, _outward(wish)), _NEAREST))
        if not nearest:
            nearest += itertools.islice(filter(allowed, scan(self._own[name], wish, 1)), 1)
        nearest += filter(allowed, self._turning_points(name, wish))
        if high < math.inf and allowed(int(high)):
            nearest.append(int(high))
        # Sizes that are equal by chance would hide a dim that is mistaken for another.
        # A size far below the wish may only be valid because it broadcasts.
        taken = {size for other, size in chosen.items() if wishes[other] != wishes[name]}
        nearest.sort(key=lambda size: (2 * size < wish, size in taken))

        # A joint condition may need a size that is equal to another, round, a sum or a product.
        further = list(chosen.values())
        for step in _ROUND_STEPS:
            further.append(step * (wish // step + 1))
        for a, b in itertools.combinations(list(chosen.values())[-4:], 2):
            further += [a + b, a * b]
        yield from dict.fromkeys([*nearest, *filter(allowed, [*further, 1])])
        yield from filter(allowed, self._squares(name))

    def _turning_points(self, name: str, wish: int) -> Iterator[int]:
        """Yield the least size above `wish` for each alternative, as in `t >= 20001 or n == 1`."""
        for relation in self._alternatives[name]:
            if relation.exact:
                for root in _roots([(relation,)]):
                    if root > wish:
                        yield root
            elif not evaluate((relation,), {name: wish}):
                sizes = range(wish, wish + _MAX_TURNING_POINT)
                position = bisect.bisect(sizes, False, key=lambda size: bool(evaluate((relation,), {name: size})))
                yield from sizes[position : position + 1]

    def _find_squares(self, name: str) -> list[int]:
        """Find sizes that all names of an equation can share, as in `(h//14)*(w//14) == 1369`."""
        for condition in itertools.chain(*self._joint.values()):
            names = names_of(condition)
            if name not in names or not any(relation.exact for relation in condition):
                continue
            sizes = {size for size in range(1, _MAX_SQUARE) if evaluate(condition, dict.fromkeys(names, size))}
            starts = sorted(size for size in sizes if size - 1 not in sizes and size > 1)
            if starts:  # The least comes last, since it may only hold because a dim of 1 broadcasts.
                return starts[:_NEAREST][::-1]
        return []


def _outward(center: int) -> Iterator[int]:
    yield center
    for distance in range(1, _MAX_DISTANCE):
        yield center + distance
        yield center - distance


def _beyond_limit(first_from: Callable[[int], int | None], start: int, step: int) -> int | None:
    """Leap over a distant limit that the table does not see, and then bisect for it."""
    for power in range(1, _MAX_DOUBLINGS):
        good = (start + 1) << power if step > 0 else start >> power
        if first_from(good) is not None:
            break
    else:
        return None
    bad = start
    while abs(good - bad) > 1:
        middle = (good + bad) // 2
        if first_from(middle) is None:
            bad = middle
        else:
            good = middle
    return first_from(good)


def _roots(conditions: Sequence[Condition]) -> Iterator[int]:
    """Yield the sizes that conditions on one name spell out, as in `n == 16000 or n == 160000`."""
    for dim, _ in itertools.chain(*conditions):
        if isinstance(dim, Expr) and dim.size == 1:
            yield -dim.constant // dim.terms[0][1]


def input_table(names: Iterable[str]) -> EquivalenceTable:
    """Return a table that knows only that `names` are input dims."""
    table = EquivalenceTable()
    for name in names:
        table.register(symbol(name), SymbolSource.INPUT)
    return table


def names_in(dim: Dim) -> set[str]:
    return {atom.name for atom in symbols(dim)}


def names_of(condition: Condition) -> set[str]:
    return {atom.name for atom in condition_symbols(condition)}


def substituted(condition: Condition, meanings: Mapping[str, Dim]) -> Condition:
    return tuple(Relation(substitute(dim, meanings), exact) for dim, exact in condition)


def size_at(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    """Return the value of `dim` at `sizes`, or None if they do not determine it."""
    try:
        size = substitute(dim, sizes)
    except ZeroDivisionError:
        return None
    return size if isinstance(size, int) else None


def _hold(conditions: Sequence[Condition], sizes: Mapping[str, int]) -> bool:
    return all(evaluate(condition, sizes) is not False for condition in conditions)
