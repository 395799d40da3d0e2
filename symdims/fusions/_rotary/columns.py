"""These functions trace the columns of a tensor back through the operators that only move them.

A column is a position on the last axis. Exporters pair columns up with many different Slices,
Reshapes and Concats. We run those nodes on the column numbers, and compare the results.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._ops import KEEP_ORDER, REPEATS
from symdims._ops.slicing import cuts
from symdims._rewriter.context import RewriteContext, operand, producer
from symdims._rewriter.matching import axis_of

_TRACED_OPS = (*KEEP_ORDER, *REPEATS, "Neg", "Concat", "Slice", "Split", "Gather")
_MAX_COLUMNS = 4096
_MAX_DEPTH = 12
_MAX_DEPTH_BEHIND_WIDE_CONCAT = 3

Array = NDArray[Any]
RowShape = tuple[int, ...]  # A row spans one or more trailing axes, whose sizes are fixed.


class ColumnMap(NamedTuple):
    """Each row of a value holds these columns of the same row of `source`.

    For example, `Concat(-x[..., 2:], x[..., :2])` has the numbers `[-3, -4, 1, 2]`.
    """

    source: ir.Value
    source_width: int
    numbers: Array  # They count from 1, so that a negated column can have a negative number.

    def with_numbers(self, numbers: Array) -> ColumnMap:
        return self._replace(numbers=numbers)

    def shares_source(self, other: ColumnMap) -> bool:
        return self.source is other.source and self.source_width == other.source_width

    def describes(self, context: RewriteContext, value: ir.Value) -> bool:
        """Return True if `value` holds exactly these columns."""
        other = trace_columns(context, value)
        return other is not None and self.shares_source(other) and np.array_equal(self.numbers, other.numbers)


def trace_columns(context: RewriteContext, value: ir.Value, rank: int = 1, depth: int = _MAX_DEPTH) -> ColumnMap | None:
    """Return where the columns of `value` come from. A row spans its last `rank` axes."""
    row = _row_shape(context, value, rank)
    if row is None:
        return None
    node = producer(value, *_TRACED_OPS)
    if node and depth > 0:
        columns = _trace_through(context, value, node, row, depth - 1)
        if columns:
            return columns
    width = math.prod(row)
    return ColumnMap(value, width, np.arange(1, width + 1).reshape(row))


def earlier_values(value: ir.Value, source: ir.Value, limit: int) -> Iterator[ir.Value]:
    """Follow first inputs from `value` back to `source`, and yield at most `limit` values."""
    for _ in range(limit):
        node = value.producer()
        if value is source or node is None or not node.inputs:
            return
        value = operand(node, 0)
        yield value


def negative_axis(context: RewriteContext, node: ir.Node) -> int | None:
    """Return the node's `axis` counted from the back, if the rank is known."""
    dims = context[operand(node, 0)].shape
    if not dims:
        return None
    return axis_of(node) % len(dims) - len(dims)


def split_pairs(array: Array, interleaved: bool) -> tuple[Array, Array]:
    """Return the first columns of all pairs, and the second ones."""
    if interleaved:
        return array[..., 0::2], array[..., 1::2]
    half = array.shape[-1] // 2
    return array[..., :half], array[..., half:]


def join_pairs(first: Array, second: Array, interleaved: bool) -> Array:
    """Undo `split_pairs` for one row."""
    axis = -1 if interleaved else 0
    return np.stack([first, second], axis).ravel()


def _row_shape(context: RewriteContext, value: ir.Value, rank: int) -> RowShape | None:
    """Return the last `rank` dims of `value`, if they are fixed and their product is small."""
    dims = context[value].shape or ()
    row = tuple(dim for dim in dims[-rank:] if isinstance(dim, int))
    if len(row) == rank and 0 < math.prod(row) <= _MAX_COLUMNS:
        return row
    return None


def _trace_through(
    context: RewriteContext, value: ir.Value, node: ir.Node, row: RowShape, depth: int
) -> ColumnMap | None:
    """Trace the data inputs of `node`, which must have one source, and apply the node to them."""
    count = len(node.inputs) if node.op_type == "Concat" else 1
    if count > 2:  # Nested wide Concats would take exponential time.
        depth = min(depth, _MAX_DEPTH_BEHIND_WIDE_CONCAT)
    parts: list[ColumnMap] = []
    for index in range(count):
        rank = _input_row_rank(context, value, node, index, row)
        if not rank:
            return None
        part = trace_columns(context, operand(node, index), rank, depth)
        if part is None or (parts and not part.shares_source(parts[0])):
            return None
        parts.append(part)
    numbers = _run_on_rows(context, value, node, [part.numbers for part in parts], row)
    if numbers is None or numbers.shape != row:
        return None
    return parts[0].with_numbers(numbers)


def _input_row_rank(context: RewriteContext, value: ir.Value, node: ir.Node, index: int, row: RowShape) -> int | None:
    """Return how many trailing axes of an input become `row`, or None if the node mixes rows."""
    axis_map = context.axes(node)
    if axis_map is None:
        return None
    data = operand(node, index)
    rank = context[data].rank
    if node.op_type in KEEP_ORDER:
        for row_rank in range(1, rank + 1):
            input_row = _row_shape(context, data, row_rank)
            if input_row and math.prod(input_row) == math.prod(row):
                return row_rank
        return None
    leading = context.dims(value)[: -len(row)]
    row_rank = rank - len(leading)
    # An axis map labels the axes along which the node is parallel, counted from the back.
    is_parallel = all(label in axis_map.inputs[index] for label in range(-rank, -row_rank))
    if row_rank > 0 and is_parallel and context.same_dims(context.dims(data)[:-row_rank], leading):
        return row_rank
    return None


def _run_on_rows(
    context: RewriteContext, value: ir.Value, node: ir.Node, inputs: list[Array], row: RowShape
) -> Array | None:
    """Compute a row of `value` from a row of column numbers for each data input of `node`."""
    op = node.op_type
    numbers = inputs[0]
    axis = negative_axis(context, node) or 0
    if op in KEEP_ORDER:
        return numbers.reshape(row)
    if op == "Neg":
        return -numbers
    if op == "Slice":
        return _run_slice(context, node, numbers)
    if op == "Concat":
        return np.concatenate(inputs, axis)
    if op in REPEATS:
        if numbers.ndim != len(row):
            return None
        return np.tile(numbers, np.floor_divide(row, numbers.shape))
    if op == "Split":
        indices = _split_indices(context, value, node, axis)
    else:
        indices = context.array(operand(node, 1), _MAX_COLUMNS)
    if indices is None:
        return None
    size = numbers.shape[axis]
    if np.any(indices < -size) or np.any(indices >= size):
        return None
    return np.take(numbers, indices, axis)


def _split_indices(context: RewriteContext, value: ir.Value, split: ir.Node, axis: int) -> Array | None:
    """Return the positions of the Split's input that go to its output `value`."""
    start = 0
    for output in split.outputs:
        dims = context[output].shape
        size = dims[axis] if dims else None
        if not isinstance(size, int):
            break
        if output is value:
            return np.arange(start, start + size)
        start += size
    return None


def _run_slice(context: RewriteContext, node: ir.Node, numbers: Array) -> Array | None:
    """Apply a Slice to a row, if its bounds are constant and its steps are positive."""
    ranges = context.decode(cuts, node)
    if ranges is None:
        return None
    index = [slice(None)] * numbers.ndim
    leading_rank = context[operand(node, 0)].rank - numbers.ndim
    for axis, start, end, step in ranges:
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(step, int)) or step < 1:
            return None
        index[axis - leading_rank] = slice(start, end, step)
    return numbers[tuple(index)]
