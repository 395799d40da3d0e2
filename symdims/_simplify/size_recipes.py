"""A recipe is the one node that makes a scalar or a vector of sizes from their earliest sources.

A recipe depends only on the values before it, so a graph that follows its recipes is left alone.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from itertools import groupby
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, all_terms
from symdims._inference.table import EquivalenceTable, SymbolSource
from symdims._rewriter.plan import Planned, new


class Sizes(NamedTuple):
    """These are the contents of an int64 tensor."""

    elements: tuple[Dim, ...]
    shape: tuple[int, ...]

    @staticmethod
    def vector(elements: Sequence[Dim]) -> Sizes:
        return Sizes(tuple(elements), (len(elements),))

    @property
    def constants(self) -> list[int] | None:
        """These are the elements, if all of them are numbers."""
        numbers = [element for element in self.elements if isinstance(element, int)]
        if len(numbers) < len(self.elements):
            return None
        return numbers


class SizeSource(NamedTuple):
    """A size is found at `sizes[position]`, which are the dims of `value` or its elements."""

    value: ir.Value
    sizes: Sizes
    position: int
    is_dim: bool


# A recipe's inputs may be Sizes, which the caller finds or makes in turn.
_recipe: Callable[..., Planned] = new


class SizeSources:
    """This knows the earliest source of each size, in one graph and those around it."""

    def __init__(self, table: EquivalenceTable, opset: int, outer: SizeSources | None) -> None:
        self._table = table
        self._opset = opset
        self._sources: MutableMapping[Dim, SizeSource] = {}
        if outer is not None:
            self._sources = ChainMap({}, outer._sources)

    def note(self, value: ir.Value, sizes: Sizes, *, is_dim: bool) -> None:
        """Make `value` the source of those of its sizes that have none yet."""
        for position, size in enumerate(sizes.elements):
            if isinstance(size, Expr) and self._source(size) is None:
                # Arithmetic is as cheap as reading a computed tensor, and keeps nothing from being fused.
                if value.producer() is None or self._arithmetic(size) is None:
                    self._sources[size] = SizeSource(value, sizes, position, is_dim)

    def recipe(self, wanted: Sizes) -> Planned | None:
        """Return the node that makes `wanted`, or None if one of the sizes has no source."""
        elements = wanted.elements
        if len(elements) == 1 and len(wanted.shape) < 2 and self._source(elements[0]) is None:
            computed = self._arithmetic(elements[0])
            if wanted.shape or computed is None:
                return computed
            return _recipe("Squeeze", Sizes.vector(elements))
        if not all(isinstance(size, int) or self._source(size) or self._arithmetic(size) for size in elements):
            return None
        if len(wanted.shape) > 1:
            return _recipe("Reshape", Sizes.vector(elements), Sizes.vector(wanted.shape))

        # One tensor may hold all of them in a row.
        for offset, size in enumerate(elements):
            source = self._source(size)
            if source is not None and source.position >= offset:
                start = source.position - offset
                if self._are_alike(source.sizes.elements[start : start + len(elements)], elements):
                    return self._excerpt(source, start, wanted)

        parts: list[Sizes] = []
        for is_constant, group in groupby(elements, lambda size: isinstance(size, int)):
            if is_constant:
                parts.append(Sizes.vector(list(group)))
            else:
                parts += [Sizes.vector([size]) for size in group]
        return _recipe("Concat", *parts, axis=0)

    def _are_alike(self, a: Sequence[Dim], b: Sequence[Dim]) -> bool:
        """Sizes of an outer graph may have a simpler form in this one."""
        return a == b or [*map(self._table.simplify, a)] == [*map(self._table.simplify, b)]

    def _source(self, size: Dim) -> SizeSource | None:
        source = self._sources.get(size)
        if source is not None and is_present(source.value):
            return source
        return None

    def _excerpt(self, source: SizeSource, start: int, wanted: Sizes) -> Planned:
        """Return the node that takes `wanted` out of one source, from `start` on."""
        end = start + len(wanted.elements)
        if not source.sizes.shape:
            return _recipe("Reshape", source.value, Sizes.vector([1]))
        if source.is_dim and wanted.shape == source.sizes.shape:
            return _recipe("Shape", source.value)
        if source.is_dim and self._opset >= 15:
            if wanted.shape:
                return _recipe("Shape", source.value, start=start, end=end)
            return _recipe("Squeeze", Sizes.vector(wanted.elements))
        indices = Sizes(tuple(range(start, end)), wanted.shape)
        return _recipe("Gather", source.sizes if source.is_dim else source.value, indices)

    def _arithmetic(self, size: Dim) -> Planned | None:
        """Return the one Add or Mul that makes `size` of input dims and numbers, if there is one."""
        terms = all_terms(size)
        operands: list[Dim]
        if len(terms) == 1:
            ((atoms, number),) = terms
            op_type = "Mul"
            operands = [atom.dim for atom in atoms]
            if number != 1:
                operands.append(number)
        elif all(not atoms or (len(atoms), number) == (1, 1) for atoms, number in terms):
            op_type = "Add"
            operands = [atoms[0].dim if atoms else number for atoms, number in terms]
        else:
            return None
        if len(operands) != 2 or self._table.source(size) is not SymbolSource.INPUT:
            return None
        for operand in operands:
            if isinstance(operand, Expr) and (operand.atom is None or operand.atom.args or not self._source(operand)):
                return None
        return _recipe(op_type, *(Sizes.vector([operand]) for operand in operands))


def is_present(value: ir.Value) -> bool:
    """Return whether `value` has not been removed from its graph."""
    node = value.producer()
    return node is None or node.graph is not None
