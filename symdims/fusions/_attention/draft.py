"""Plan nodes without touching the graph, so that any step of the plan may still decline."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim, exact_quotient
from symdims.fusions._attention.layout import Factor, Layout, dims_of, joined, size_of
from symdims.fusions._fusion import Declined, FusionSite

_ALLOWZERO_OPSET = 14


@dataclass(frozen=True, eq=False)
class Planned:
    """The first output of a node that does not exist yet."""

    op_type: str
    inputs: tuple[Operand | None, ...]
    dims: tuple[Dim, ...]
    options: dict[str, Any]  # the keywords of `Site.add_node`


Operand: TypeAlias = "ir.Value | Planned | NDArray[Any]"


class Draft:
    def __init__(self, site: FusionSite, measurable: Iterable[ir.Value]) -> None:
        """Sizes are read off the model's inputs, or else off the `measurable` values."""
        self.site = site
        self._holders: dict[Dim, tuple[ir.Value, int]] = {}
        for value in (*site.editor.model.graph.inputs, *measurable):
            for axis, dim in enumerate(site[value].shape or ()):
                if not isinstance(dim := site.table.simplify(dim), int):
                    self._holders.setdefault(dim, (value, axis))
        self._built: dict[Planned, ir.Value] = {}

    def build(self, x: Operand) -> ir.Value:
        """Insert what computes `x`. This alone changes the graph."""
        if isinstance(x, ir.Value):
            return x
        if not isinstance(x, Planned):
            return self.site.editor.constant(x)
        if x not in self._built:
            inputs = [None if each is None else self.build(each) for each in x.inputs]
            self._built[x] = self.site.add_node(x.op_type, *inputs, **x.options).outputs[0]
        return self._built[x]

    def dims(self, x: Operand) -> tuple[Dim, ...]:
        return dims_of(self.site, x) if isinstance(x, ir.Value) else x.dims if isinstance(x, Planned) else x.shape

    def op(self, op_type: str, *inputs: Operand | None, dims: Sequence[Dim] | None = None, **options: Any) -> Planned:
        """Without `dims`, the inputs are broadcast; on each axis they must be 1 or equal."""
        if dims is None:
            shapes = [self.dims(x) for x in inputs if x is not None and self.dims(x)]
            dims = [next((dim for dim in column if dim != 1), 1) for column in zip(*shapes, strict=True)]
        return Planned(op_type, inputs, tuple(dims), options)

    def reduce_max(self, x: Operand) -> Planned:
        """Over the last axis, which is kept."""
        dims = (*self.dims(x)[:-1], 1)
        return self._with_axes("ReduceMax", x, [len(dims) - 1], dims, as_input_from=18)

    def arranged(self, source: Operand, axes: Layout) -> Operand:
        """The tensor that this view of `source` stands for."""
        factors = [factor for axis in axes for factor in joined([axis]) or (Factor(1, 0),)]
        wanted = [factor for factor in factors if factor.stride != 0]
        if (stored := _in_stored_order(wanted)) != wanted:
            source = self.reshape(source, [factor.size for factor in stored])
            order = [stored.index(factor) for factor in wanted]
            source = self.op("Transpose", source, dims=[factor.size for factor in wanted], perm=order)
        if any(factor.stride == 0 and factor.size != 1 for factor in factors):
            source = self.reshape(source, [1 if factor.stride == 0 else factor.size for factor in factors])
            source = self.expand(source, [factor.size for factor in factors])
        return self.reshape(source, [size_of(axis) for axis in axes])

    def expand(self, x: Operand, dims: Sequence[Dim]) -> Operand:
        """To `dims`, which are as many as `x` has."""
        target = [1 if own == dim else dim for own, dim in zip(self.dims(x), dims, strict=True)]
        return self.op("Expand", x, self._vector(target), dims=dims)

    def reshape(self, x: Operand, dims: Sequence[Dim]) -> Operand:
        own, table = self.dims(x), self.site.table
        if own == tuple(dims):
            return x
        if isinstance(x, Planned) and x.op_type == "Reshape" and x.inputs[0] is not None:
            return self.reshape(x.inputs[0], dims)
        target = [0 if not isinstance(dim, int) and own[i : i + 1] == (dim,) else dim for i, dim in enumerate(dims)]
        computed = [i for i, dim in enumerate(target) if not isinstance(dim, int)]
        if computed and (axes := _inserted_ones(own, dims)):
            return self._with_axes("Unsqueeze", x, axes, dims, as_input_from=13)
        if len(computed) == 1 and all(table.at_least(dim, 1) for i, dim in enumerate(dims) if i not in computed):
            target[computed[0]] = -1
        elif not all(table.at_least(dims[i], 1) for i in computed):  # a computed 0 would copy the input's dim
            if self.site.editor.opset >= _ALLOWZERO_OPSET:
                return self.op("Reshape", x, self._vector(dims), dims=dims, allowzero=1)
            if not all(self.site.scope.nonempty(dims[i], self.site.node) for i in computed):
                raise Declined("a size may be 0, which Reshape cannot express before opset 14")
        if computed and -1 not in target:  # ONNX Runtime would turn a lone computed entry into -1, even beside a 0
            target = list(dims)
        return self.op("Reshape", x, self._vector(target), dims=dims)

    def _with_axes(self, op_type: str, x: Operand, axes: list[int], dims: Sequence[Dim], as_input_from: int) -> Planned:
        if self.site.editor.opset >= as_input_from:
            return self.op(op_type, x, _ints(axes), dims=dims)
        return self.op(op_type, x, dims=dims, axes=axes)

    def _vector(self, dims: Sequence[Dim]) -> Operand:
        if all(isinstance(dim, int) for dim in dims):
            return _ints(dims)
        return self.op("Concat", *map(self._size, dims), dims=[len(dims)], axis=0)

    def _size(self, dim: Dim) -> Operand:
        if (size := self._computed(dim, steps=2)) is None:
            raise Declined("no tensor holds a size that the fused operator needs")
        return size

    def _computed(self, dim: Dim, steps: int) -> Operand | None:
        """A vector that holds `dim`, in at most `steps` operations on sizes that tensors have."""
        if isinstance(dim, int):
            return _ints([dim])
        if dim in self._holders:
            value, axis = self._holders[dim]
            shape = self.op("Shape", value, dims=[self.site[value].rank])
            return self.op("Gather", shape, _ints([axis]), dims=[1])
        for budget in range(steps):
            for held in self._holders:
                if isinstance(times := exact_quotient(held, dim), int):
                    return self.op("Div", self._size(held), _ints([times]))
                for op_type, rest in (("Mul", exact_quotient(dim, held)), ("Add", dim - held)):
                    if rest is not None and (other := self._computed(rest, budget)) is not None:
                        return self.op(op_type, self._size(held), other)
        return None


def _ints(numbers: Sequence[Dim]) -> NDArray[np.int64]:
    return np.array(numbers, np.int64)


def _inserted_ones(before: Sequence[Dim], after: Sequence[Dim]) -> list[int] | None:
    """The new axes, if `after` is `before` with further dims of 1."""
    pending, axes = list(before), []
    for axis, dim in enumerate(after):
        if pending[:1] == [dim]:
            del pending[0]
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return None if pending else axes


def _in_stored_order(factors: list[Factor]) -> list[Factor]:
    by_stride = {factor.stride: factor for factor in factors}
    stored: list[Factor] = []
    stride: Dim = 1
    while stride in by_stride:
        stored.insert(0, by_stride.pop(stride))
        stride *= stored[0].size
    if len(stored) != len(factors):
        raise Declined("the layout of an operand cannot be followed")
    return stored
