"""Names for the sizes and run-time numbers that have no formula."""

from __future__ import annotations

import math
from collections.abc import Hashable

import onnx_ir as ir

from symdims.algebra.condition import at_least, equals
from symdims.algebra.expr import MAX_SIZE, Atom, Dim, Expr, size, symbol
from symdims.inference.facts import Origin
from symdims.inference.table import Source, Table
from symdims.inference.tensor import INTEGER_RANGES, DataType, Tensor, Unknown

_MAX_NAMED_ELEMENTS = 8
_MAX_DEFINITION_SIZE = 12


class FreshNames:
    """Each name stands for one axis of one value, so that it means the same in every round.

    These names are provisional: `Spelling` picks the ones that users see.
    """

    def __init__(self) -> None:
        self.origins: dict[Atom, Origin] = {}
        self._names: dict[Hashable, Expr] = {}

    def size(self, key: Hashable, origin: Origin, table: Table) -> Expr:
        name = self._name(key, origin, signed=False)
        table.register(name, Source.SIZE)
        return name

    def settle(self, dim: Dim | Unknown, key: Hashable, origin: Origin, table: Table) -> Dim:
        """`dim` as a number or a short formula of sizes, naming it if it is neither."""
        if isinstance(dim, Unknown):
            name = self.size(key if dim.key is None else dim.key, origin, table)
            table.learn((at_least(name, dim.low),))
            if dim.high is not None and size(dim.high) <= MAX_SIZE:
                table.learn((at_least(dim.high, name),))
            return table.simplify(name)
        if size(dim) <= MAX_SIZE * MAX_SIZE:
            dim = table.simplify(dim)
        if size(dim) <= MAX_SIZE and table.source(dim) is not Source.ELEMENT:
            return dim
        name = self.size(dim, origin, table)
        low, high = table.bounds(dim)
        if size(dim) <= _MAX_DEFINITION_SIZE:
            table.learn((equals(name, dim),))
        if 0 < low < 2**31:
            table.learn((at_least(name, int(low)),))
        if high < 2**31:
            table.learn((at_least(int(high), name),))
        return table.simplify(name)

    def with_elements(self, tensor: Tensor, key: Hashable, value: ir.Value, table: Table) -> Tensor:
        """Name the elements of a small integer tensor, so that two uses of one number are seen to agree."""
        static = tensor.static
        if tensor.dtype not in INTEGER_RANGES or tensor.dtype is DataType.BOOL or static is None:
            return tensor
        if tensor.elements is not None or not 0 <= math.prod(static) <= _MAX_NAMED_ELEMENTS:
            return tensor
        low, high = INTEGER_RANGES[tensor.dtype]
        elements = []
        for index in range(math.prod(static)):
            name = self._name(("element", key, index), Origin(value, index, False), signed=True)
            table.register(name, Source.ELEMENT, low, high)
            elements.append(name)
        return Tensor(tensor.dtype, static, tuple(elements))

    def _name(self, key: Hashable, origin: Origin, *, signed: bool) -> Expr:
        if key not in self._names:
            # No name in a model can hold a lone surrogate, so these collide with none.
            name = self._names[key] = symbol(f"\udc80{len(self._names):06}", signed=signed)
            assert name.atom is not None
            self.origins[name.atom] = origin
        return self._names[key]
