"""Names for the sizes and run-time numbers that have no formula."""

from __future__ import annotations

import math
from collections.abc import Hashable

import onnx_ir as ir

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import MAX_SIZE, Atom, Dim, Expr, private_symbol, size
from symdims._inference.facts import Origin
from symdims._inference.scope import Scope
from symdims._inference.table import EquivalenceTable, Source
from symdims._ops.tensor import INTEGER_RANGES, DataType, Element, Real, Tensor, Unknown

_MAX_NAMED_ELEMENTS = 8
_MAX_DEFINITION_SIZE = 12
_USEFUL_BOUND = 2**31


class FreshNames:
    """Each name stands for one quantity, which its key identifies, so that it means the same in every round.

    Inside a loop, that is the quantity of the current turn. These names are provisional: `Spelling` picks the
    ones that users see.
    """

    def __init__(self, mark: str = "") -> None:
        self._mark = mark
        self.origins: dict[Atom, Origin] = {}
        self._names: dict[Hashable, Expr] = {}

    def size(self, key: Hashable, origin: Origin, table: EquivalenceTable) -> Expr:
        name = self._name(key, origin, signed=False)
        table.register(name, Source.SIZE)
        return name

    def unknown(self, dim: Unknown, key: Hashable, origin: Origin, table: EquivalenceTable) -> Dim:
        name = self.size(key if dim.key is None else dim.key, origin, table)
        table.learn((at_least(name, dim.low),))
        if dim.high is not None and size(dim.high) <= MAX_SIZE:
            table.learn((at_least(dim.high, name),))
        return table.simplify(name)

    def formula(self, dim: Dim, origin: Origin, table: EquivalenceTable) -> Dim:
        """`dim` simplified; or a name for it, if it is too long or speaks of run-time numbers."""
        if size(dim) <= MAX_SIZE * MAX_SIZE:
            dim = table.simplify(dim)
        if size(dim) <= MAX_SIZE and table.source(dim) is not Source.ELEMENT:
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
        """Name the elements of a small integer tensor, so that two uses of one number are seen to agree."""
        if tensor.elements is not None or tensor.dtype not in INTEGER_RANGES or tensor.dtype is DataType.BOOL:
            return tensor
        static = tensor.static
        if static is None or not 0 <= math.prod(static) <= _MAX_NAMED_ELEMENTS:
            return tensor
        low, high = INTEGER_RANGES[tensor.dtype]
        elements = []
        for index in range(math.prod(static)):
            name = self._name(("element", key, index), Origin(value, index, False), signed=True)
            table.register(name, Source.ELEMENT, low, high)
            elements.append(table.simplify(name))
        return Tensor(tensor.dtype, static, tuple(elements))

    def _name(self, key: Hashable, origin: Origin, *, signed: bool) -> Expr:
        if key not in self._names:
            name = self._names[key] = private_symbol(f"{self._mark}{len(self._names):06}", signed=signed)
            assert name.atom is not None
            self.origins[name.atom] = origin
        return self._names[key]


class OutputNamer:
    """Turns what one node's rule answered into short, simplified formulas, with a name for each unknown."""

    def __init__(self, names: FreshNames, scope: Scope, *, declarable: bool) -> None:
        self.has_named = False  # then the answer is not that of every node with such inputs
        self._names, self._scope, self._table, self._declarable = names, scope, scope.table, declarable
        self._shared: dict[Unknown, Dim] = {}

    def tensor(self, tensor: Tensor, value: ir.Value, shape_key: Hashable, element_key: Hashable) -> Tensor:
        """Tensors with equal keys are known to have the same shape, or the same elements."""
        if tensor.numel is not None and size(tensor.numel) > MAX_SIZE:
            tensor = tensor._replace(numel=None)
        if tensor.shape is None:
            return tensor
        dims, memo = tuple(tensor.shape), self._scope.memo
        if (OutputNamer, dims) not in memo:  # the shapes that need no change
            dims = tuple([self._dim(dim, shape_key, value, axis) for axis, dim in enumerate(tensor.open_dims)])
            if dims == tensor.shape:
                memo[OutputNamer, dims] = True
        if tensor.elements is not None and all(map(_is_short, tensor.elements)):
            elements = [self._table.simplify(x) if isinstance(x, Expr) else x for x in tensor.elements]
            return Tensor(tensor.dtype, dims, tuple(elements))
        extremes = tensor.extremes if tensor.extremes and all(map(_is_short, tensor.extremes)) else None
        if dims is tensor.shape and extremes is tensor.extremes is tensor.elements is tensor.ramp is None:
            result = tensor
        else:
            result = Tensor(
                tensor.dtype, dims, None, extremes, tensor.columns, tensor.numel, tensor.ramp if extremes else None
            )
        result = result.filled(result.fill)
        named = self._names.with_elements(result, element_key, value, self._table)
        self.has_named = self.has_named or named is not result
        return named

    def _dim(self, dim: Dim | Unknown, key: Hashable, value: ir.Value, axis: int) -> Dim:
        if isinstance(dim, int):
            if 0 <= dim < 2**63:
                return dim
            dim = Unknown()
        origin = Origin(value, axis, self._declarable)
        if isinstance(dim, Expr):
            return self._names.formula(dim, origin, self._table)
        self.has_named = True
        if dim not in self._shared:
            self._shared[dim] = self._names.unknown(dim, (key, axis), origin, self._table)
        return self._shared[dim]


def _is_short(element: Element) -> bool:
    formula = element.numerator if isinstance(element, Real) else element
    return not isinstance(formula, Expr) or formula.size <= MAX_SIZE
