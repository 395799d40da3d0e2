"""Vary one input dim, while the others keep their sizes or follow it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from symdims._algebra.condition import Relation, at_least, evaluate, show_condition
from symdims._algebra.expr import Dim, substitute, symbol
from symdims._errors import SymdimsError
from symdims._inference.result import Inference
from symdims._sizes.constraints import Demand, tying_conditions
from symdims._sizes.solver import Solver
from symdims._sizes.ties import ties_of
from symdims._sizes.valid_sizes import names_of


class OneFreeDim:
    """The sizes of all input dims, as functions of the size of one."""

    def __init__(
        self, inferred: Inference, dims: Mapping[str, Dim], demands: Sequence[Demand], name: str | None
    ) -> None:
        """`dims` has a number for each input dim that is settled. Without a `name`, it is the one that is left."""
        settled = {each: dim for each, dim in dims.items() if isinstance(dim, int)}
        if name in settled:
            raise SymdimsError(f"{name!r} cannot vary: it is {dims[name]} at these sizes")
        if not (free := [each for each in dims if each not in settled]):
            raise SymdimsError("every input dim has a size: leave out the one whose largest size you want")
        texts = {condition: demand.constraint.condition for demand in demands for condition in demand.conditions}
        binding = tying_conditions(inferred)
        missing = ties_of(list(dims), settled, binding).missing
        if name is None and len(missing) > 1:
            raise SymdimsError(f"cannot tell what fits without the size of all but one of {', '.join(missing)}")
        self.name = name or (missing or free)[0]
        if (ties := ties_of(list(dims), [*settled, self.name], binding)).missing:
            raise SymdimsError(f"cannot tell what fits without the size of {', '.join(ties.missing)}")
        sizes = ties.sizes({**settled, self.name: symbol(self.name)})
        self._dims = {each: sizes[each] for each in dims}
        conditions = [*texts, *binding, *(fact.condition for fact in inferred.facts)]
        conditions += [(at_least(symbol(each), 0),) for each in dims]
        conditions += [(equality,) for equality in ties.equalities.values()]
        self._texts = {each: texts.get(each, "") for each in conditions if names_of(each) <= dims.keys()}
        own = [tuple(Relation(substitute(dim, self._dims), exact) for dim, exact in each) for each in self._texts]
        self._solver = Solver([self.name], own)

    def sizes(self, size: int) -> dict[str, int]:
        sizes = {name: substitute(dim, {self.name: size}) for name, dim in self._dims.items()}
        return {name: size for name, size in sizes.items() if isinstance(size, int)}

    def objection(self, size: int) -> str | None:
        sizes = self.sizes(size)
        return next((text or show_condition(c) for c, text in self._texts.items() if evaluate(c, sizes) is False), None)

    def nearest(self, size: int, step: int) -> int | None:
        return self._solver.nearest(self.name, size, step)
