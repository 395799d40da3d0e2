"""This module decides which input sizes are valid, and finds the nearest ones that are.

Only the sets below say which facts bind, after "What is assumed" in docs/guarantees.md.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

from symdims._algebra.condition import Condition, at_least, equals, evaluate
from symdims._algebra.expr import Dim, symbol
from symdims._inference.facts import Basis, Fact
from symdims._sizes.solver import Sizes, Solver, names_of, size_at

# Valid sizes meet all of these. An assumption in a branch binds only the inputs that take it.
BINDING = frozenset(Basis) - {Basis.BRANCH}
# The formulas of dims rest on all of these, since sizes alone do not tell which branches run.
BEHIND_FORMULAS = frozenset(Basis)
# These are shown as constraints: the model has no right answer for other sizes.
CONSTRAINING = frozenset({Basis.DEMANDED, Basis.EXPORT})
# These were stated, and inference cannot find them again. No later run may drop them.
STATED = frozenset({Basis.USER, Basis.EXPORT})

_MAX_ALTERNATIVES = 3
_DIRECTIONS = {-1: "below", 1: "above"}


def conditions_of(facts: Iterable[Fact], bases: Collection[Basis]) -> list[Condition]:
    return [fact.condition for fact in facts if fact.basis in bases]


def only_on(names: Iterable[str], conditions: Iterable[Condition]) -> list[Condition]:
    """Return the conditions that mention no other dims than `names`."""
    allowed = set(names)
    return [each for each in conditions if names_of(each) <= allowed]


def without_empty(condition: Condition, dims: Iterable[Dim]) -> Condition:
    """Drop the alternatives that one of `dims` is 0, as in `seq <= 64 or batch == 0`."""
    empty = {equals(dim, 0) for dim in dims}
    return tuple(each for each in condition if each not in empty) or condition


def facts_that_apply(facts: list[Fact], sizes: Mapping[str, int]) -> list[Fact]:
    """Stop at the first fact that is false and not enforced, since later ones may rest on it."""
    for index, fact in enumerate(facts):
        if evaluate(fact.condition, sizes) is False and not _is_enforced(fact, sizes):
            return facts[:index]
    return facts


def broken_constraint(facts: Iterable[Fact], sizes: Mapping[str, int], batches: Iterable[Dim]) -> Condition | None:
    """Find a constraint that `sizes` break, given that no batch that they leave open is empty."""
    open_batches = [batch for batch in batches if size_at(batch, sizes) is None]
    for fact in facts:
        if evaluate(without_empty(fact.condition, open_batches), sizes) is False:
            return fact.condition if _is_enforced(fact, sizes) else None
    return None


def _is_enforced(fact: Fact, sizes: Mapping[str, int]) -> bool:
    for dim in fact.unchecked_if_empty:
        if size_at(dim, sizes) == 0:
            return False
    return fact.basis in CONSTRAINING


class ValidSizes:
    """These are the sizes of the input dims that meet some conditions.

    The search is bounded: what it finds meets every condition, but it may find nothing.
    """

    def __init__(self, input_dims: Mapping[str, Dim], conditions: Iterable[Condition]) -> None:
        self.names = list(input_dims)
        formulas = [(equals(symbol(name), dim),) for name, dim in input_dims.items() if dim != symbol(name)]
        self.conditions = only_on(input_dims, dict.fromkeys([*formulas, *conditions]))

    def broken(self, sizes: Mapping[str, int]) -> Condition | None:
        """Return the first condition that is false at `sizes`."""
        for condition in self.conditions:
            if evaluate(condition, sizes) is False:
                return condition
        return None

    def completed(self, sizes: Mapping[str, int]) -> Sizes | None:
        """Add small valid sizes for the dims that `sizes` leaves out."""
        solver = self._solver(sizes)
        if solver is None:
            return None
        found = solver.solve_small()
        if found is None:
            return None
        found.update(sizes)
        return {name: found[name] for name in self.names}

    def advice(self, sizes: Mapping[str, int]) -> str:
        """Name the nearest valid sizes, as in "h=96 (below)". The text is empty for valid sizes."""
        texts: list[str] = []
        for change in self._repairs(sizes):
            text = " with ".join(f"{name}={size}" for name, size in change.items())
            for step, direction in _DIRECTIONS.items():
                if all((size - sizes[name]) * step > 0 for name, size in change.items()):
                    text += f" ({direction})"
            if text not in texts:
                texts.append(text)
        if not texts:
            return ""
        last = texts.pop()
        if texts:
            return f"the nearest valid sizes are {', '.join(texts)} or {last}"
        return f"the nearest valid size is {last}"

    def _repairs(self, sizes: Mapping[str, int]) -> Iterator[Sizes]:
        """Yield changes that make `sizes` valid. Several dims change only if one is not enough."""
        if self.completed(sizes) is not None:
            return
        kept: Sizes = {}
        faulty = []
        for name, size in sizes.items():
            if self.completed(kept | {name: size}) is None:
                faulty.append(name)
            else:
                kept[name] = size

        alternatives = 0
        for name in [*faulty, *kept]:
            changes = list(self._moved(sizes, [name]))
            if changes and alternatives < _MAX_ALTERNATIVES:
                alternatives += 1
                yield from changes
        if not alternatives:
            yield from self._moved(sizes, faulty)

    def _moved(self, sizes: Mapping[str, int], names: list[str]) -> Iterator[Sizes]:
        """Move `names` down, and then up. Of several, one that cannot go that way goes the other."""
        others = {name: size for name, size in sizes.items() if name not in names}
        for step in _DIRECTIONS:
            chosen = dict(others)
            change: Sizes = {}
            for name in names:
                solver = self._solver(chosen)
                if solver is None:
                    return
                size = solver.nearest(name, sizes[name], step)
                if size is None and len(names) > 1:
                    size = solver.nearest(name, sizes[name], -step)
                if size is None:
                    change.clear()
                    break
                chosen[name] = size
                if size != sizes[name]:
                    change[name] = size
            if change:
                yield change

    def _solver(self, sizes: Mapping[str, int]) -> Solver | None:
        """Return a solver for the dims that `sizes` leaves out, or None if none can be valid."""
        # An empty batch satisfies many conditions, and is not what anyone means.
        conditions = list(self.conditions)
        for name in self.names:
            is_empty = equals(symbol(name), 0)
            if name not in sizes and any(len(each) > 1 and is_empty in each for each in self.conditions):
                conditions.append((at_least(symbol(name), 1),))
        return Solver(self.names, conditions).given(sizes)
