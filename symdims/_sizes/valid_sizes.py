"""Which sizes of the input dims a model takes, and the nearest ones where it does not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from symdims._algebra.condition import Condition, at_least, condition_symbols, equals, evaluate
from symdims._algebra.expr import Dim, symbol
from symdims._inference.facts import Basis, Fact
from symdims._sizes.solver import Sizes, Solver, size_at

_MAX_ALTERNATIVES = 3
_DIRECTIONS = {-1: "below", 1: "above"}


def binding(facts: Iterable[Fact]) -> list[Condition]:
    """The conditions that every input has to meet."""
    return [fact.condition for fact in facts if fact.basis not in (Basis.BRANCH, Basis.FITS)]


def broken_demand(facts: Iterable[Fact], sizes: Mapping[str, int], batches: Iterable[Dim]) -> Condition | None:
    """One that stops the model at `sizes`, unless one of the `batches` that they leave open is empty."""
    excuses = {equals(batch, 0) for batch in batches if size_at(batch, sizes) is None}
    for fact in facts:
        if evaluate(tuple(each for each in fact.condition if each not in excuses) or fact.condition, sizes) is False:
            is_excused = any(size_at(dim, sizes) == 0 for dim in fact.unchecked_if_empty)
            # The later facts may rest on one that the model does not enforce.
            return fact.condition if fact.basis is Basis.DEMANDED and not is_excused else None
    return None


class ValidSizes:
    """The search is bounded: what it finds meets every condition, but it may find nothing."""

    def __init__(self, input_dims: Mapping[str, Dim], conditions: Iterable[Condition]) -> None:
        self.names = list(input_dims)
        formulas = [(equals(symbol(name), dim),) for name, dim in input_dims.items() if dim != symbol(name)]
        self.conditions = [
            each for each in dict.fromkeys([*formulas, *conditions]) if names_of(each) <= input_dims.keys()
        ]

    def broken(self, sizes: Mapping[str, int]) -> Condition | None:
        return next((each for each in self.conditions if evaluate(each, sizes) is False), None)

    def completed(self, sizes: Mapping[str, int]) -> Sizes | None:
        """`sizes`, with small ones for the dims that it leaves out."""
        solver = self._solver(sizes)
        rest = None if solver is None else solver.solve_small()
        return None if rest is None else {name: {**rest, **sizes}[name] for name in self.names}

    def advice(self, sizes: Mapping[str, int]) -> str:
        """Such as "the nearest valid sizes are h=96 (below) or h=128 (above)". Empty if `sizes` need no change."""
        texts = []
        for change in self.repairs(sizes):
            text = " with ".join(f"{name}={size}" for name, size in change.items())
            steps = {1 if size > sizes[name] else -1 for name, size in change.items()}
            texts.append(f"{text} ({_DIRECTIONS[steps.pop()]})" if len(steps) == 1 else text)
        if len(texts) > 1:
            return f"the nearest valid sizes are {', '.join(texts[:-1])} or {texts[-1]}"
        return f"the nearest valid size is {texts[0]}" if texts else ""

    def repairs(self, sizes: Mapping[str, int]) -> list[Sizes]:
        """Changes, each of which makes `sizes` valid: of one dim if that is enough, else of those at fault."""
        if self.completed(sizes) is not None:
            return []
        kept: Sizes = {}
        for name, size in sizes.items():
            if self.completed(kept | {name: size}) is not None:
                kept[name] = size
        faulty = [name for name in sizes if name not in kept]
        alone = [changes for name in dict.fromkeys([*faulty, *sizes]) if (changes := [*self._moved(sizes, [name])])]
        found = [change for changes in alone[:_MAX_ALTERNATIVES] for change in changes] or self._moved(sizes, faulty)
        return list({tuple(change.items()): change for change in found}.values())

    def _moved(self, sizes: Mapping[str, int], names: list[str]) -> Iterator[Sizes]:
        """`names` moved down, then up. One that cannot go that way goes the other."""
        for step in _DIRECTIONS:
            chosen = {name: size for name, size in sizes.items() if name not in names}
            for name in names:
                if (solver := self._solver(chosen)) is None:
                    return
                size = solver.nearest(name, sizes[name], step)
                if size is None and len(names) > 1:
                    size = solver.nearest(name, sizes[name], -step)
                if size is None:
                    break
                chosen[name] = size
            else:
                if change := {name: chosen[name] for name in names if chosen[name] != sizes[name]}:
                    yield change

    def _solver(self, sizes: Mapping[str, int]) -> Solver | None:
        """For the dims that `sizes` leaves out. None if they break a condition whatever those are."""
        # An empty batch excuses much, and is not what anyone means.
        excuses = {relation for each in self.conditions if len(each) > 1 for relation in each}
        free = [symbol(name) for name in self.names if name not in sizes]
        nonempty = [(at_least(name, 1),) for name in free if equals(name, 0) in excuses]
        return Solver(self.names, [*self.conditions, *nonempty]).given(sizes)


def names_of(condition: Condition) -> set[str]:
    return {atom.name for atom in condition_symbols(condition)}
