"""Where each size is first found, and the one node that makes a scalar or vector of sizes from there.

A recipe depends only on the values before it, so a graph that follows its recipes is left alone.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from itertools import groupby
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, all_terms
from symdims._inference.table import EquivalenceTable, Source
from symdims._rewriter.plan import Planned, new


class Sizes(NamedTuple):
    """The contents of an int64 tensor."""

    elements: tuple[Dim, ...]
    shape: tuple[int, ...]

    @staticmethod
    def vector(elements: Sequence[Dim]) -> Sizes:
        return Sizes(tuple(elements), (len(elements),))

    @property
    def constants(self) -> list[int] | None:
        numbers = [element for element in self.elements if isinstance(element, int)]
        return numbers if len(numbers) == len(self.elements) else None


class SizeSource(NamedTuple):
    """`sizes[position]` of `value`: one of its dims, or one of its elements."""

    value: ir.Value
    sizes: Sizes
    position: int
    is_dim: bool


_recipe: Callable[..., Planned] = new  # its inputs are ingredients, which `sizes.py` finds or makes


class Places:
    """The earliest place of each size, in one graph and those around it."""

    def __init__(self, table: EquivalenceTable, opset: int, outer: Places | None) -> None:
        self._table, self._opset = table, opset
        self._places: MutableMapping[Dim, SizeSource] = {} if outer is None else ChainMap({}, outer._places)

    def note(self, value: ir.Value, sizes: Sizes, *, is_dim: bool) -> None:
        for position, size in enumerate(sizes.elements):
            if isinstance(size, Expr) and self._place(size) is None:
                # Arithmetic is as cheap as reading a computed tensor, and keeps nothing from being fused.
                if value.producer() is None or self._arithmetic(size) is None:
                    self._places[size] = SizeSource(value, sizes, position, is_dim)

    def recipe(self, wanted: Sizes) -> Planned | None:
        """None if one of the sizes is nowhere to be had."""
        elements = wanted.elements
        if len(elements) == 1 and len(wanted.shape) < 2 and self._place(elements[0]) is None:
            computed = self._arithmetic(elements[0])
            return computed if wanted.shape or computed is None else _recipe("Squeeze", Sizes.vector(elements))
        if not all(isinstance(size, int) or self._place(size) or self._arithmetic(size) for size in elements):
            return None
        if len(wanted.shape) > 1:
            return _recipe("Reshape", Sizes.vector(elements), Sizes.vector(wanted.shape))
        for offset, size in enumerate(elements):
            if (place := self._place(size)) is not None and (start := place.position - offset) >= 0:
                if self._are_alike(place.sizes.elements[start : start + len(elements)], elements):
                    return self._excerpt(place, start, wanted)
        parts: list[Sizes] = []
        for is_constant, group in groupby(elements, lambda size: isinstance(size, int)):
            run = list(group)
            parts += [Sizes.vector(run)] if is_constant else [Sizes.vector([size]) for size in run]
        return _recipe("Concat", *parts, axis=0)

    def _are_alike(self, a: Sequence[Dim], b: Sequence[Dim]) -> bool:
        """Those of an outer graph may be simpler in this one."""
        return a == b or [*map(self._table.simplify, a)] == [*map(self._table.simplify, b)]

    def _place(self, size: Dim) -> SizeSource | None:
        place = self._places.get(size)
        return place if place is not None and is_present(place.value) else None

    def _excerpt(self, place: SizeSource, start: int, wanted: Sizes) -> Planned:
        end = start + len(wanted.elements)
        if not place.sizes.shape:
            return _recipe("Reshape", place.value, Sizes.vector([1]))
        if place.is_dim and wanted.shape == place.sizes.shape:
            return _recipe("Shape", place.value)
        if place.is_dim and self._opset >= 15:
            if wanted.shape:
                return _recipe("Shape", place.value, start=start, end=end)
            return _recipe("Squeeze", Sizes.vector(wanted.elements))
        indices = Sizes(tuple(range(start, end)), wanted.shape)
        return _recipe("Gather", place.sizes if place.is_dim else place.value, indices)

    def _arithmetic(self, size: Dim) -> Planned | None:
        """A single sum or product of input dims and numbers."""
        terms = all_terms(size)
        operands: list[Dim]
        if len(terms) == 1:
            ((atoms, number),) = terms
            op_type, operands = "Mul", [atom.dim for atom in atoms] + [number] * (number != 1)
        elif all(not atoms or (len(atoms), number) == (1, 1) for atoms, number in terms):
            op_type, operands = "Add", [atoms[0].dim if atoms else number for atoms, number in terms]
        else:
            return None
        if len(operands) != 2 or self._table.source(size) is not Source.INPUT:
            return None
        for operand in operands:
            if isinstance(operand, Expr) and (operand.atom is None or operand.atom.args or not self._place(operand)):
                return None
        return _recipe(op_type, *(Sizes.vector([operand]) for operand in operands))


def is_present(value: ir.Value) -> bool:
    node = value.producer()
    return node is None or node.graph is not None
