"""Recognise indices that count, and index tuples that run once through a box."""

from __future__ import annotations

from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim, Expr, product
from symdims._ops.registry import kind
from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, operand, operands, producer
from symdims._simplify.matching import MAX_CHAIN, keeps_order, padded, same_count

_MAX_INDICES = 2**22  # of a constant that is worth comparing


class Progression(NamedTuple):
    """Element `i` of a tensor, in row-major order, is `first + step * (i // repeats % length)`.

    `[[2, 2, 2], [4, 4, 4]]` has first 2, step 2, length 2 and 3 repeats. No reshape changes that.
    """

    first: Dim
    step: int = 1
    length: Dim = 1
    repeats: Dim = 1

    def covers(self, context: RewriteContext, dim: Dim) -> bool:
        return self.step == 1 and context.table.equal(self.first, 0) and context.table.equal(self.length, dim)

    def runs_along(self, context: RewriteContext, dims: tuple[Dim, ...], axis: int) -> bool:
        """Whether, in a tensor of `dims`, it takes one step for each position of `axis`."""
        is_aligned = self.length == 1 or same_count(context, dims[axis + 1 :], [self.repeats])
        return is_aligned and context.table.equal(dims[axis], self.length)

    def from_front(self, context: RewriteContext, dim: Dim) -> Progression | None:
        """As indices into an axis of size `dim`. None unless they rise, and all count from the same end."""
        if self.step < 1:
            return None
        if context.table.at_least(self.first, 0):
            return self
        is_from_end = context.table.at_least(-1, self.first + self.step * (self.length - 1))
        return self._replace(first=self.first + dim) if is_from_end and isinstance(self.first, int) else None


def progression(context: RewriteContext, value: ir.Value, steps: int = MAX_CHAIN) -> Progression | None:
    tensor, node = context[value], value.producer()
    if isinstance(tensor.fill, int | Expr):
        return Progression(tensor.fill)
    if tensor.ramp is not None and isinstance(step := tensor.ramp[1], int):
        return Progression(tensor.ramp[0], step, tensor.dims[0])
    if (array := context.array(value, _MAX_INDICES)) is not None:
        return _of_array(array.ravel())
    if (elements := tensor.symbolic_ints) and isinstance(first := elements[0], Expr):
        offsets = [context.table.simplify(element - first) for element in elements]
        found = _of_array(np.array(offsets)) if all(isinstance(offset, int) for offset in offsets) else None
        return found and found._replace(first=first)
    if node is None or not steps or tensor.shape is None:
        return None
    is_widened = kind(node) == "Cast" and context[operand(node, 0)].dtype is DataType.INT32
    if keeps_order(context, node) or (is_widened and tensor.dtype is DataType.INT64):
        return progression(context, operand(node, 0), steps - 1)
    if kind(node) == "Expand":
        return _broadcast(context, operand(node, 0), tensor.dims, steps - 1)
    return _of_flat_index(context, node, steps // 2) if kind(node) == "Add" and tensor.dtype is DataType.INT64 else None


def _broadcast(context: RewriteContext, value: ir.Value, dims: tuple[Dim, ...], steps: int) -> Progression | None:
    """Of `value` once it is expanded to `dims`."""
    if (before := context[value].shape) is not None and (source := progression(context, value, steps)) is not None:
        for axis, dim in enumerate(dims):
            if context.table.equal(dim, source.length) and source.runs_along(context, padded(before, len(dims)), axis):
                return source._replace(repeats=product(dims[axis + 1 :]))
    return None


def _of_flat_index(context: RewriteContext, add: ir.Node, steps: int) -> Progression | None:
    """`row * width + column`, as TorchScript writes `x[rows, columns]`."""
    dims = context[add.outputs[0]].dims
    for offsets, columns in permutations(operands(add)):
        for rows, width in permutations(operands(scaled)) if (scaled := producer(offsets, "Mul")) else ():
            if not isinstance(stride := context[width].fill, int | Expr):
                continue
            outer, inner = _broadcast(context, rows, dims, steps), _broadcast(context, columns, dims, steps)
            if outer and inner and outer.step == 1 and inner.covers(context, stride):
                if same_count(context, [stride, inner.repeats], [outer.repeats]):
                    return Progression(outer.first * stride, 1, outer.length * stride, inner.repeats)
    return None


def _of_array(indices: NDArray[Any]) -> Progression | None:
    if not indices.size:
        return None
    first = int(indices[0])
    if not (repeats := int(np.argmax(indices != first))):
        return Progression(first)
    heads = indices[::repeats]
    step, length = int(heads[1]) - first, int(np.argmax(np.append(heads[1:], first) == first)) + 1
    expected = first + step * (np.arange(indices.size) // repeats % length)
    return Progression(first, step, length, repeats) if np.array_equal(indices, expected) else None


def box(context: RewriteContext, data: ir.Value, indices: ir.Value) -> list[Progression] | None:
    """For each leading axis of `data`, what the tuples take of it, if they name each combination once, in order."""
    dims, shape = context[data].shape, context[indices].shape
    if dims is None or not shape or not isinstance(depth := shape[-1], int) or not 0 < depth <= len(dims):
        return None
    sides: list[Progression] = []
    for column, dim in reversed(list(zip(_columns(context, indices, depth), dims))):
        if column is None or (side := column.from_front(context, dim)) is None:
            return None
        if side.length != 1 and not same_count(context, [inner.length for inner in sides], [side.repeats]):
            return None
        sides.insert(0, side)
    return sides if same_count(context, shape[:-1], [side.length for side in sides]) else None


def _columns(context: RewriteContext, indices: ir.Value, depth: int) -> list[Progression | None]:
    if depth == 1:
        return [progression(context, indices)]
    if (array := context.array(indices, _MAX_INDICES)) is not None:
        return [_of_array(column) for column in array.reshape(-1, depth).T]
    concat, dims = producer(indices, "Concat"), (*context[indices].dims[:-1], 1)
    if concat is None or len(concat.inputs) != depth or not all(context.same_dims(x, dims) for x in operands(concat)):
        return [None]
    return [progression(context, column) for column in operands(concat)]
