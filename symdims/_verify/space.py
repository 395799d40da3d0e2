"""The input sizes that the original accepts and that the rewritten model answers for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import Condition, Relation, condition_symbols, equals, evaluate, show_condition
from symdims._algebra.expr import Dim, Expr, substitute, symbol
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._errors import SymdimsError
from symdims._inference.declared import declared_dims
from symdims._inference.facts import Basis
from symdims._inference.premises import Metadata
from symdims._inference.result import Inference
from symdims._inference.tensor import Sequence
from symdims._verify.feeds import Feed, required_inputs

Sizes: TypeAlias = dict[str, int]


class Space:
    """Everything here is in the original's dim names."""

    def __init__(self, shapes: Inference, rewritten: ir.Model) -> None:
        self.shapes = shapes
        self.names = [name for name, meaning in shapes.input_dims.items() if meaning == symbol(name)]
        self.inputs = {value: _input_dims(shapes, value) for value in required_inputs(shapes.model.graph)}
        # What the rewritten model's nodes demand is left out: accepting fewer sizes is a fault to find.
        self.assumed = [fact.condition for fact in shapes.facts if fact.basis is Basis.USER]
        self.assumed += self._premises_of(rewritten)
        demands = (fact.condition for fact in shapes.facts if fact.basis is Basis.DEMANDED)
        self.demanded = [each for each in demands if all(name.name in self.names for name in condition_symbols(each))]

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
                raise SymdimsError(f"the rewritten model assumes {show_condition(condition)}")
        return sizes

    def _premises_of(self, rewritten: ir.Model) -> Iterator[Condition]:
        """Its pinned dims and stored assumptions. It may have other names for the input dims."""
        counterparts = {value.name: value for value in rewritten.graph.inputs}
        meanings: dict[str, Dim] = dict(self.shapes.input_dims)
        for value, dims in self.inputs.items():
            stated = declared_dims(counterparts[value.name]) if value.name in counterparts else None
            for dim, new in zip(dims or (), stated or ()):
                if isinstance(new, int) and isinstance(dim, Expr):
                    yield (equals(dim, new),)
                elif isinstance(new, str):
                    meanings.setdefault(new, dim)
        for _, text in Metadata.read(rewritten).assumptions:
            yield from _conditions(text, meanings)


def size_at(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    try:
        size = substitute(dim, sizes)
    except ZeroDivisionError:
        return None
    return size if isinstance(size, int) else None


def _input_dims(shapes: Inference, value: ir.Value) -> tuple[Dim, ...] | None:
    info = shapes.info(value)
    tensor = info.common if isinstance(info, Sequence) else info
    if tensor is None or tensor.shape is None:
        return None
    return tuple(dim if isinstance(dim, int | Expr) else 2 for dim in tensor.shape)  # Free to vary in a sequence.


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
