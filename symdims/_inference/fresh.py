"""Make private symbols for the sizes and run-time numbers that have no formula."""

from __future__ import annotations

import math
from collections.abc import Hashable

import onnx_ir as ir

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import MAX_SIZE, Atom, Dim, Expr, private_symbol, size
from symdims._inference.facts import SymbolOrigin
from symdims._inference.scope import Scope
from symdims._inference.table import EquivalenceTable, SymbolSource
from symdims._ops.tensor import INTEGER_RANGES, DataType, Element, Real, Tensor, Unknown

_MAX_NAMED_ELEMENTS = 8
_MAX_DEFINITION_SIZE = 12
_USEFUL_BOUND = 2**31


class FreshSymbols:
    """Each symbol stands for one quantity, such as the number of elements that one NonZero finds.

    A key identifies the quantity, so that its symbol is the same in every round. Inside a loop, it is the
    quantity of the current iteration. The symbols are private: `DimNamer` picks the names that users see.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.origins: dict[Atom, SymbolOrigin] = {}
        self._symbols: dict[Hashable, Expr] = {}

    def size(self, key: Hashable, origin: SymbolOrigin, table: EquivalenceTable) -> Expr:
        """Return the symbol of the size that `key` identifies."""
        name = self._symbol(key, origin, signed=False)
        table.register(name, SymbolSource.SIZE)
        return name

    def unknown(self, dim: Unknown, key: Hashable, origin: SymbolOrigin, table: EquivalenceTable) -> Dim:
        """Return a symbol for `dim`, and tell the table its bounds."""
        if dim.key is not None:
            key = dim.key
        name = self.size(key, origin, table)
        table.learn((at_least(name, dim.low),))
        if dim.high is not None and size(dim.high) <= MAX_SIZE:
            table.learn((at_least(dim.high, name),))
        return table.simplify(name)

    def formula(self, dim: Dim, origin: SymbolOrigin, table: EquivalenceTable) -> Dim:
        """Return `dim` simplified, or a symbol for it if it is too long or holds run-time numbers."""
        if size(dim) <= MAX_SIZE * MAX_SIZE:
            dim = table.simplify(dim)
        if size(dim) <= MAX_SIZE and table.source(dim) is not SymbolSource.ELEMENT:
            return dim
        name = self.size(dim, origin, table)
        low, high = table.bounds(dim)
        if size(dim) <= _MAX_DEFINITION_SIZE:
            table.learn((equals(name, dim),))
        if 0 < low < _USEFUL_BOUND:
            table.learn((at_least(name, int(low)),))
        if high < _USEFUL_BOUND:
            table.learn((at_least(int(high), name),))
        return table.simplify(name)

    def with_elements(self, tensor: Tensor, key: Hashable, value: ir.Value, table: EquivalenceTable) -> Tensor:
        """Give each element of a small integer tensor a symbol, so that two uses of it are seen to agree."""
        if tensor.elements is not None or tensor.dtype not in INTEGER_RANGES or tensor.dtype is DataType.BOOL:
            return tensor
        static = tensor.static
        if static is None or not 0 <= math.prod(static) <= _MAX_NAMED_ELEMENTS:
            return tensor
        low, high = INTEGER_RANGES[tensor.dtype]
        elements = []
        for index in range(math.prod(static)):
            name = self._symbol(("element", key, index), SymbolOrigin(value, index, False), signed=True)
            table.register(name, SymbolSource.ELEMENT, low, high)
            elements.append(table.simplify(name))
        return Tensor(tensor.dtype, static, tuple(elements))

    def _symbol(self, key: Hashable, origin: SymbolOrigin, *, signed: bool) -> Expr:
        if key not in self._symbols:
            name = self._symbols[key] = private_symbol(f"{self._prefix}{len(self._symbols):06}", signed=signed)
            assert name.atom is not None
            self.origins[name.atom] = origin
        return self._symbols[key]


class OutputNamer:
    """Turns the outputs of one node's rule into short, simplified formulas, with a symbol for each unknown."""

    def __init__(self, fresh: FreshSymbols, scope: Scope, *, declarable: bool) -> None:
        self.has_named = False  # If so, the outputs are not those of every node with such inputs.
        self._fresh, self._scope = fresh, scope
        self._table, self._declarable = scope.table, declarable
        self._shared: dict[Unknown, Dim] = {}

    def tensor(self, tensor: Tensor, value: ir.Value, shape_key: Hashable, element_key: Hashable) -> Tensor:
        """Return `tensor` as it is stored. Tensors with equal keys have the same shape, or the same elements."""
        if tensor.numel is not None and size(tensor.numel) > MAX_SIZE:
            tensor = tensor._replace(numel=None)
        if tensor.shape is None:
            return tensor
        dims, memo = tuple(tensor.shape), self._scope.memo
        if (OutputNamer, dims) not in memo:  # The memo holds the shapes that need no change.
            dims = tuple([self._dim(dim, shape_key, value, axis) for axis, dim in enumerate(tensor.open_dims)])
            if dims == tensor.shape:
                memo[OutputNamer, dims] = True
        if tensor.elements is not None and all(map(_is_short, tensor.elements)):
            elements = [self._table.simplify(x) if isinstance(x, Expr) else x for x in tensor.elements]
            return Tensor(tensor.dtype, dims, tuple(elements))

        # Drop what is too long to keep. Most tensors have nothing to drop, and are not copied.
        if dims is not tensor.shape or tensor.elements is not None:
            tensor = tensor._replace(shape=dims, elements=None)
        if (tensor.extremes or tensor.ramp) and not (tensor.extremes and all(map(_is_short, tensor.extremes))):
            tensor = tensor._replace(extremes=None, ramp=None)
        tensor = tensor.filled(tensor.fill)
        named = self._fresh.with_elements(tensor, element_key, value, self._table)
        self.has_named |= named is not tensor
        return named

    def _dim(self, dim: Dim | Unknown, key: Hashable, value: ir.Value, axis: int) -> Dim:
        if isinstance(dim, int):
            if 0 <= dim < 2**63:
                return dim
            dim = Unknown()
        origin = SymbolOrigin(value, axis, self._declarable)
        if isinstance(dim, Expr):
            return self._fresh.formula(dim, origin, self._table)
        self.has_named = True
        if dim not in self._shared:
            self._shared[dim] = self._fresh.unknown(dim, (key, axis), origin, self._table)
        return self._shared[dim]


def _is_short(element: Element) -> bool:
    if isinstance(element, Real):
        element = element.numerator
    return not isinstance(element, Expr) or element.size <= MAX_SIZE
