"""The input sizes that the original accepts and that the rewritten model answers for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import Condition, Relation, condition_symbols, equals, evaluate, show_condition
from symdims._algebra.expr import Dim, Expr, substitute, symbol, symbols
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._errors import SymdimsError
from symdims._inference.declared import declared_dims
from symdims._inference.facts import Basis
from symdims._inference.premises import Metadata, list_dims
from symdims._inference.result import Inference
from symdims._inference.solving import Sizes, size_at
from symdims._inference.valid_sizes import ValidSizes
from symdims._reporting.constraints import simplest_demands
from symdims._sizes.search import Region, SizeSearch
from symdims._sizes.wishes import free_names, input_shape, name_of
from symdims._verify.inputs.branches import BranchAssumptions
from symdims._verify.inputs.feeds import Feed, required_inputs
from symdims._verify.result import at_sizes

__all__ = ["Sizes", "Space", "size_at"]


class _Axis(NamedTuple):
    """Of an input, in both models."""

    name: str | None
    axis: int
    old: Dim
    new: int | str | None


class Space:
    """Everything here is in the original's dim names."""

    def __init__(self, shapes: Inference, rewritten: ir.Model, pins: Mapping[str, int] | None = None) -> None:
        """Without `pins`, each dim that the rewritten model fixes is taken to be pinned on purpose."""
        self.shapes = shapes
        graph = shapes.model.graph
        self.names = free_names(shapes)
        self.inputs = {value: input_shape(shapes, value) for value in required_inputs(graph)}
        self.overridable = [value for value in graph.inputs if value not in self.inputs and shapes.model.ir_version > 3]
        self.fixed = [
            each for each in self._restated(rewritten) if isinstance(each.old, Expr) and isinstance(each.new, int)
        ]
        # What the rewritten model's nodes demand is left out: accepting fewer sizes is a fault to find.
        self.assumed = [fact.condition for fact in shapes.facts if fact.basis is Basis.USER]
        self.assumed += self._pinned(pins)
        stored = list(self._assumptions_of(rewritten))
        self.assumed += [condition for basis, condition in stored if basis is not Basis.BRANCH]
        self.branches = BranchAssumptions(shapes, [condition for basis, condition in stored if basis is Basis.BRANCH])
        self.rejected: set[Region] = set()  # The original has failed on all sizes that were tried in these.

    @cached_property
    def search(self) -> SizeSearch:
        return SizeSearch(self.shapes, self.assumed)

    def sizes_of(self, feed: Feed) -> Sizes:
        """The sizes of a user's feed, which has to keep to the input dims' names and to the assumptions."""
        axes = [
            (value.name, dim, size)
            for value, dims in self.inputs.items()
            if isinstance(array := feed.get(value.name or ""), np.ndarray)
            for dim, size in zip(dims or (), array.shape)
        ]
        sizes: Sizes = {}
        for _, dim, size in axes:
            if isinstance(dim, Expr) and dim.atom is not None and not dim.atom.args:
                sizes.setdefault(dim.atom.name, size)
        for name, dim, size in axes:
            if evaluate((equals(dim, size),), sizes) is False:
                raise SymdimsError(f"input {name!r} has {dim}={size}, but other axes make it {size_at(dim, sizes)}")
        for condition in self.assumed:
            if evaluate(condition, sizes) is False:
                raise SymdimsError(f"the rewritten model assumes {show_condition(condition)}{self._advice(sizes)}")
        return sizes

    def objection(self, sizes: Sizes) -> str | None:
        """The constraint of the original that `sizes` break, and what to take instead."""
        demands = simplest_demands(self.shapes.facts, self.shapes.input_dims)
        broken = next((demand.constraint.condition for demand in demands if demand.is_broken(sizes)), None)
        return broken and f"the model needs {broken}{self._advice(sizes)}"

    def _advice(self, sizes: Sizes) -> str:
        advice = ValidSizes({name: symbol(name) for name in self.names}, [*self.assumed, *self.search.demanded]).advice(
            sizes
        )
        return f", which is false {at_sizes(sizes)}" + (advice and f"; {advice}")

    def narrowing(self) -> str | None:
        """An input axis that the rewritten model fixes, although nothing says that it has only that size."""
        table = self.shapes.table().fork()
        for condition in self.assumed:
            table.learn(condition)
        for name, axis, old, new in self.fixed:
            if isinstance(new, int) and not table.equal(old, new):
                return (
                    f"the rewritten model fixes axis {axis} of input {name!r} to {new}, where the original takes {old}"
                )
        return None

    def meanings_of(self, rewritten: Inference) -> dict[str, Dim]:
        """What the input dims of the rewritten model are in the original, which may have other names for them."""
        counterparts = {value.name: value for value in rewritten.model.graph.inputs}
        meanings: dict[str, Dim] = {}
        for value, dims in self.inputs.items():
            if value.name not in counterparts:
                continue
            for old, new in zip(dims or (), input_shape(rewritten, counterparts[value.name]) or ()):
                name = name_of(new)
                if name is not None:
                    meanings.setdefault(name, old)
        return meanings

    def translated(self, dim: Dim, meanings: Mapping[str, Dim]) -> Dim | None:
        """Return a formula of the rewritten model in the original's input dims, if it can be said in those."""
        if not all(atom.name in meanings for atom in symbols(dim)):
            return None
        try:
            return substitute(dim, meanings)
        except ArithmeticError:
            return None

    def _restated(self, rewritten: ir.Model) -> Iterator[_Axis]:
        counterparts = {value.name: value for value in rewritten.graph.inputs}
        for value in (*self.inputs, *self.overridable):
            stated = declared_dims(counterparts[value.name]) if value.name in counterparts else None
            for axis, (old, new) in enumerate(zip(input_shape(self.shapes, value) or (), stated or ())):
                yield _Axis(value.name, axis, old, new)

    def _pinned(self, pins: Mapping[str, int] | None) -> list[Condition]:
        if pins is None:
            return [(equals(old, new),) for _, _, old, new in self.fixed if isinstance(new, int)]
        meanings = self.shapes.input_dims
        if unknown := [name for name in pins if name not in meanings]:
            raise SymdimsError(f"{unknown[0]!r} is not an input dim; {list_dims(meanings)}")
        return [(equals(meanings[name], size),) for name, size in pins.items()]

    def _assumptions_of(self, rewritten: ir.Model) -> Iterator[tuple[Basis, Condition]]:
        meanings: dict[str, Dim] = dict(self.shapes.input_dims)
        for _, _, old, new in self._restated(rewritten):
            if isinstance(new, str):
                meanings.setdefault(new, old)
        for basis, text in Metadata.read(rewritten).assumptions:
            yield from ((basis, condition) for condition in _conditions(text, meanings))


def _conditions(text: str, meanings: Mapping[str, Dim]) -> list[Condition]:
    """None, if another tool has since renamed the dims that `text` is about."""
    try:
        return [
            tuple(Relation(substitute(dim, meanings), exact) for dim, exact in condition)
            for condition in parse_conditions(text, meanings)
            if all(name.name in meanings for name in condition_symbols(condition))
        ]
    except (ParseError, ZeroDivisionError):
        return []
