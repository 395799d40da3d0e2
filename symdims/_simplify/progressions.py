"""These functions recognize indices that only count, such as those of an expanded Range."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim, Expr, product
from symdims._ops.registry import kind
from symdims._ops.tensor import DataType
from symdims._rewriter.context import GraphFacts, operand, operands, producer
from symdims._rewriter.matching import match_binary, operand_orders, padded
from symdims._simplify.matching import MAX_CHAIN, are_numbers, keeps_order, same_count

_MAX_INDICES = 2**22  # a larger constant is not worth comparing


class Progression(NamedTuple):
    """Element `i` of a tensor, in row-major order, is `first + step * (i // repeats % length)`.

    `[[2, 2, 2], [4, 4, 4]]` has first 2, step 2, length 2 and 3 repeats. No reshape changes that.
    """

    first: Dim
    step: int = 1
    length: Dim = 1
    repeats: Dim = 1

    @property
    def last(self) -> Dim:
        return self.first + self.step * (self.length - 1)

    def covers(self, facts: GraphFacts, dim: Dim) -> bool:
        """Return whether the indices are `0, 1, ..., dim - 1`."""
        return self.step == 1 and facts.table.equal(self.first, 0) and facts.table.equal(self.length, dim)

    def runs_along(self, facts: GraphFacts, dims: tuple[Dim, ...], axis: int) -> bool:
        """Return whether, in a tensor of `dims`, the indices take one step for each position of `axis`."""
        is_aligned = self.length == 1 or same_count(facts, dims[axis + 1 :], [self.repeats])
        return is_aligned and facts.table.equal(dims[axis], self.length)


def from_front(facts: GraphFacts, indices: Progression | None, dim: Dim) -> Progression | None:
    """Count the indices from the front of an axis of size `dim`, if they rise and have one sign."""
    if not indices or indices.step < 1:
        return None
    if facts.table.at_least(indices.first, 0):
        return indices
    if isinstance(indices.first, int) and facts.table.at_least(-1, indices.last):
        return indices._replace(first=indices.first + dim)
    return None


def progression(facts: GraphFacts, value: ir.Value, steps: int = MAX_CHAIN) -> Progression | None:
    """Return the progression that `value` holds, looking back through at most `steps` nodes."""
    tensor = facts[value]
    if isinstance(tensor.fill, int | Expr):
        return Progression(tensor.fill)
    if tensor.ramp:
        first, step = tensor.ramp
        if isinstance(step, int):
            return Progression(first, step, tensor.dims[0])
    array = facts.array(value, _MAX_INDICES)
    if array is not None:
        return _of_array(array.ravel())
    elements = tensor.symbolic_ints
    if elements and isinstance(elements[0], Expr):
        offsets = [facts.table.simplify(element - elements[0]) for element in elements]
        if not are_numbers(offsets):
            return None
        found = _of_array(np.array(offsets))
        return found and found._replace(first=elements[0])

    node = value.producer()
    if not node or not steps or tensor.shape is None:
        return None
    op = kind(node)
    is_int64 = tensor.dtype is DataType.INT64
    widens = op == "Cast" and is_int64 and facts[operand(node, 0)].dtype is DataType.INT32
    if widens or keeps_order(facts, node):
        return progression(facts, operand(node, 0), steps - 1)
    if op == "Expand":
        return _of_broadcast(facts, operand(node, 0), tensor.dims, steps - 1)
    if op == "Add" and is_int64:
        return _of_flat_index(facts, node, steps // 2)  # the search branches here
    return None


def _of_broadcast(facts: GraphFacts, value: ir.Value, dims: tuple[Dim, ...], steps: int) -> Progression | None:
    """Return the progression that `value` holds once it is expanded to `dims`."""
    before = facts[value].shape
    source = progression(facts, value, steps)
    if before is None or not source:
        return None
    for axis, dim in enumerate(dims):
        if facts.table.equal(dim, source.length) and source.runs_along(facts, padded(before, len(dims)), axis):
            return source._replace(repeats=product(dims[axis + 1 :]))
    return None


def _of_flat_index(facts: GraphFacts, add: ir.Node, steps: int) -> Progression | None:
    """Return the progression of `rows * width + columns`, as TorchScript writes `x[rows, columns]`."""
    dims = facts[add.outputs[0]].dims
    for offsets, columns in operand_orders(add):
        for rows, width in match_binary(offsets, "Mul"):
            stride = facts[width].fill
            if not isinstance(stride, int | Expr):
                continue
            outer = _of_broadcast(facts, rows, dims, steps)
            inner = _of_broadcast(facts, columns, dims, steps)
            if not outer or not inner or outer.step != 1 or not inner.covers(facts, stride):
                continue
            if same_count(facts, [stride, inner.repeats], [outer.repeats]):
                return Progression(outer.first * stride, 1, outer.length * stride, inner.repeats)
    return None


def _of_array(indices: NDArray[Any]) -> Progression | None:
    """Guess a progression from the start of a vector, and check it against the whole."""
    if not indices.size:
        return None
    first = int(indices[0])
    repeats = int(np.argmax(indices != first))
    if not repeats:
        return Progression(first)
    # The indices count up to where the first one comes again, or to the end.
    later = np.append(indices[repeats::repeats], first)
    step = int(later[0]) - first
    length = int(np.argmax(later == first)) + 1
    expected = first + step * (np.arange(indices.size) // repeats % length)
    if not np.array_equal(indices, expected):
        return None
    return Progression(first, step, length, repeats)


def box(facts: GraphFacts, data: ir.Value, indices: ir.Value) -> list[Progression] | None:
    """Return what the index tuples of a GatherND or ScatterND take of each leading axis of `data`.

    The tuples must name each combination once, in row-major order.
    """
    dims = facts[data].shape
    shape = facts[indices].shape
    if dims is None or not shape:
        return None
    depth = shape[-1]
    if not isinstance(depth, int) or not 0 < depth <= len(dims):
        return None
    sides = []
    inner_lengths: list[Dim] = []
    for column, dim in reversed(list(zip(_columns(facts, indices, depth), dims))):
        side = from_front(facts, column, dim)
        if not side or (side.length != 1 and not same_count(facts, inner_lengths, [side.repeats])):
            return None
        sides.append(side)
        inner_lengths.insert(0, side.length)
    if not same_count(facts, shape[:-1], inner_lengths):
        return None
    return sides[::-1]


def _columns(facts: GraphFacts, indices: ir.Value, depth: int) -> list[Progression | None]:
    """Return the progression of each column of `indices`, read as [-1, depth]. The list holds None on failure."""
    if depth == 1:
        return [progression(facts, indices)]
    array = facts.array(indices, _MAX_INDICES)
    if array is not None:
        return list(map(_of_array, array.reshape(-1, depth).T))
    concat = producer(indices, "Concat")
    if not concat or len(concat.inputs) != depth:
        return [None]
    dims = (*facts[indices].dims[:-1], 1)
    if not all(facts.same_dims(column, dims) for column in operands(concat)):
        return [None]
    return [progression(facts, column) for column in operands(concat)]
