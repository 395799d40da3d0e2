"""Find the largest size of one dim that the constraints and a memory budget allow."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from symdims._algebra.condition import Condition, Relation, condition_symbols, evaluate, show_condition
from symdims._algebra.expr import Atom, Dim, Expr, split, substitute, symbols
from symdims._cost.footprint import Footprint
from symdims._cost.units import in_bytes
from symdims._errors import SymdimsError
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._inference.table import Table
from symdims._reporting.constraints import Demand
from symdims._reporting.costs import input_sizes
from symdims._reporting.records import Fit

_LARGEST = 2**62
_MAX_GAP = 1 << 14  # between two valid sizes
_PRECISION = 500  # the search ends within one part in this many


class Line:
    """The sizes of all input dims, as functions of one number that grows with the dim `name`."""

    def __init__(
        self, inferred: Inference, table: Table, sizes: Mapping[str, int], demands: Sequence[Demand], name: str | None
    ) -> None:
        meanings = inferred.input_dims
        ties = [condition for demand in demands for condition in demand.conditions]
        ties += [fact.condition for fact in inferred.facts if fact.basis is Basis.USER]
        table = _tied(table, ties, [*meanings.values()], None if name is None else meanings[name])
        dims = input_sizes(inferred, table, sizes)
        free = [each for each, dim in dims.items() if isinstance(dim, Expr) and dim.atom and dim.atom.name == each]
        if name is not None and isinstance(dims[name], int):
            raise SymdimsError(f"{name!r} cannot vary: it is {dims[name]} at these sizes")
        if not free:
            raise SymdimsError("every input dim has a size: leave out the one whose largest size you want")
        if len(free) > 1:
            others = [each for each in free if name is None or each not in {s.name for s in symbols(dims[name])}]
            wanted = f"all but one of {', '.join(free)}" if name is None or not others else ", ".join(others)
            raise SymdimsError(f"cannot tell what fits without the size of {wanted}")
        self.name = name or free[0]
        (self._free,) = symbols(dims[free[0]])
        self.low, self.high = table.bounds(self._free.dim)
        if isinstance(own := dims[self.name], Expr) and isinstance(slope := split(own, self._free)[0], int):
            if slope < 0:  # as `past` in `total - seq`
                dims = {each: substitute(dim, {free[0]: -self._free.dim}) for each, dim in dims.items()}
                self.low, self.high = -self.high, -self.low
        self._dims = dims
        stated = [(condition, demand.constraint.condition) for demand in demands for condition in demand.conditions]
        stated += [(fact.condition, "") for fact in inferred.facts]
        self._conditions = [pair for pair in stated if {s.name for s in condition_symbols(pair[0])} <= dims.keys()]

    def sizes(self, step: int) -> dict[str, int]:
        sizes = {name: substitute(dim, {self._free.name: step}) for name, dim in self._dims.items()}
        return {name: size for name, size in sizes.items() if isinstance(size, int)}

    def objection(self, step: int) -> str | None:
        sizes = self.sizes(step)
        for condition, text in self._conditions:
            if evaluate(condition, sizes) is False:
                return text or show_condition(condition)
        return next((f"{name} >= 0" for name, size in sizes.items() if size < 0), None)

    def first_valid(self, steps: range) -> int | None:
        return next((step for step in steps[:_MAX_GAP] if self.objection(step) is None), None)


def largest_fit(line: Line, footprint: Footprint, memory: int) -> Fit:
    needed = cache(lambda step: footprint.at(line.sizes(step)))
    low, high = int(max(line.low, -_LARGEST)), int(min(line.high, _LARGEST))
    low += low < high and line.sizes(low)[line.name] == 0  # that an empty input fits is no answer
    if (first := line.first_valid(range(low, high + 1))) is None:
        raise SymdimsError(f"no size of {line.name!r} is valid: the model needs {line.objection(low)}")
    if high < _LARGEST and line.objection(high) is None and needed(high) <= memory:
        best = high
    elif needed(first) > memory:
        size, amount = line.sizes(first)[line.name], in_bytes(needed(first))
        raise SymdimsError(
            f"nothing fits in {in_bytes(memory)}: {line.name}={size} needs about {amount}, "
            f"of which {in_bytes(footprint.fixed)} are the weights and the runtime"
        )
    else:

        def valid_below(step: int) -> int:
            return first if (found := line.first_valid(range(step, first - 1, -1))) is None else found

        best = valid_below(_last_within(lambda step: needed(valid_below(step)), memory, first, high))
    sizes = line.sizes(best)
    is_last = line.first_valid(range(best + 1, high + 1)) is None
    return Fit(line.name, sizes[line.name], sizes, memory, needed(best), line.objection(best + 1) if is_last else None)


def _last_within(needed: Callable[[int], int], memory: int, first: int, last: int) -> int:
    """`first` fits. Gallop to a step that does not, then close in."""
    good, bad = first, last + 1
    while bad - good > 1 + (good - first) // _PRECISION:
        step = min(first + 8 * (good - first + 1), last) if bad > last else (good + bad) // 2
        good, bad = (step, bad) if needed(step) <= memory else (good, step)
    return good


def _tied(table: Table, conditions: Sequence[Condition], dims: list[Dim], wanted: Dim | None) -> Table:
    """A dim that only has to cover others, as in `total >= past + seq`, does so exactly, unless it has a size."""

    def free(table: Table) -> set[Atom]:
        return {name for dim in dims for name in symbols(table.simplify(dim))}

    for dim, _ in (relation for condition in conditions for relation in condition):
        if isinstance(dim, Expr) and len({math.copysign(1, factor) for _, factor in dim.terms}) == 2:
            case = table.given(Relation(dim, True))
            if case is not None and 0 < len(free(case)) < len(free(table)):
                table = case if wanted is None or isinstance(case.simplify(wanted), Expr) else table
    return table
