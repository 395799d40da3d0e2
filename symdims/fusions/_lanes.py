"""Follow the positions of a tensor's last axis, its lanes, back through the operators that only move them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._ops import KEEP_ORDER, REPEATS
from symdims._ops.slicing import cuts
from symdims._rewriter.context import RewriteContext, operand, producer

_FOLLOWED = (*KEEP_ORDER, *REPEATS, "Neg", "Concat", "Slice", "Split", "Gather")
_MAX_LANES = 4096
_MAX_DEPTH = 12
_MAX_DEPTH_BEHIND_WIDE_CONCAT = 3


class Lanes(NamedTuple):
    """Each row of a value holds these lanes of the same row of `source`, whose rows are `width` long."""

    source: ir.Value
    width: int
    picks: NDArray[np.int64]  # counted from 1, and negative where the lane is negated

    def picking(self, picks: NDArray[np.int64]) -> Lanes:
        return self._replace(picks=picks)

    def shares_source(self, other: Lanes) -> bool:
        return self.source is other.source and self.width == other.width

    def matches(self, other: Lanes | None) -> bool:
        return other is not None and self.shares_source(other) and np.array_equal(self.picks, other.picks)


def trace(context: RewriteContext, value: ir.Value, rank: int = 1, depth: int = _MAX_DEPTH) -> Lanes | None:
    """Where the lanes of `value` come from. A row is made of its last `rank` axes, whose sizes must be numbers."""
    row = _row(context, value, rank)
    if row is None:
        return None
    node = producer(value, *_FOLLOWED)
    if depth and node is not None and (lanes := _moved(context, value, node, row, depth - 1)) is not None:
        return lanes
    return Lanes(value, math.prod(row), np.arange(1, math.prod(row) + 1, dtype=np.int64).reshape(row))


def axis_from_back(context: RewriteContext, node: ir.Node) -> int | None:
    dims = context[operand(node, 0)].shape
    return node.attributes.get_int("axis", 0) % len(dims) - len(dims) if dims else None


def _row(context: RewriteContext, value: ir.Value, rank: int) -> tuple[int, ...] | None:
    dims = context[value].shape or ()
    row = tuple(dim for dim in dims[-rank:] if isinstance(dim, int))
    return row if len(row) == rank and 0 < math.prod(row) <= _MAX_LANES else None


def _moved(context: RewriteContext, value: ir.Value, node: ir.Node, row: tuple[int, ...], depth: int) -> Lanes | None:
    count = len(node.inputs) if node.op_type == "Concat" else 1
    if count > 2:  # nested wide Concats would take exponential time
        depth = min(depth, _MAX_DEPTH_BEHIND_WIDE_CONCAT)
    parts: list[Lanes] = []
    for index in range(count):
        rank = _input_rank(context, value, node, index, row)
        part = trace(context, operand(node, index), rank, depth) if rank else None
        if part is None or (parts and not part.shares_source(parts[0])):
            return None
        parts.append(part)
    picks = _picks(context, value, node, [part.picks for part in parts], row)
    return parts[0].picking(picks) if picks is not None and picks.shape == row else None


def _input_rank(
    context: RewriteContext, value: ir.Value, node: ir.Node, index: int, row: tuple[int, ...]
) -> int | None:
    """How many axes of an operand make up the row that becomes `row`, if the node leaves the rows as they are."""
    if (axes := context.axes(node)) is None:
        return None
    data, leading = operand(node, index), context.dims(value)[: -len(row)]
    if node.op_type in KEEP_ORDER:
        ranks = range(1, context[data].rank + 1)
        return next((rank for rank in ranks if math.prod(_row(context, data, rank) or (0,)) == math.prod(row)), None)
    labels = range(-context[data].rank, len(leading) - context[data].rank)
    is_parallel = all(label in axes.inputs[index] for label in labels) and context[data].rank > len(leading)
    return -labels.stop if is_parallel and context.same_dims(context.dims(data)[: len(leading)], leading) else None


def _picks(
    context: RewriteContext, value: ir.Value, node: ir.Node, parts: list[NDArray[np.int64]], row: tuple[int, ...]
) -> NDArray[np.int64] | None:
    """What `node` makes of a row of each operand."""
    picks, axis = parts[0], axis_from_back(context, node) or 0
    if node.op_type in KEEP_ORDER:
        return picks.reshape(row)
    if node.op_type == "Neg":
        return -picks
    if node.op_type == "Slice":
        return _sliced(context, node, picks)
    if node.op_type in REPEATS:
        return np.tile(picks, np.floor_divide(row, picks.shape)) if picks.ndim == len(row) else None
    if node.op_type == "Concat":
        return np.concatenate(parts, axis)
    is_split = node.op_type == "Split"
    indices = _split_indices(context, value, node, axis) if is_split else context.array(operand(node, 1), _MAX_LANES)
    is_within = indices is not None and np.all((-picks.shape[axis] <= indices) & (indices < picks.shape[axis]))
    return np.take(picks, indices, axis) if indices is not None and is_within else None


def _split_indices(context: RewriteContext, value: ir.Value, node: ir.Node, axis: int) -> NDArray[np.int64] | None:
    shapes = [context[output].shape for output in node.outputs[: (value.index() or 0) + 1]]
    widths = [width for dims in shapes if dims and isinstance(width := dims[axis], int)]
    return np.arange(sum(widths[:-1]), sum(widths)) if len(widths) == len(shapes) else None


def _sliced(context: RewriteContext, node: ir.Node, picks: NDArray[np.int64]) -> NDArray[np.int64] | None:
    if (made := context.decode(cuts, node)) is None:
        return None
    index, leading = [slice(None)] * picks.ndim, context[operand(node, 0)].rank - picks.ndim
    for axis, *bounds in made:
        numbers = [bound for bound in bounds if isinstance(bound, int)]
        if len(numbers) < len(bounds) or numbers[-1] < 1:
            return None
        index[axis - leading] = slice(*numbers)
    return picks[tuple(index)]


def unpaired(array: NDArray[Any], interleaved: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    half = array.shape[-1] // 2
    return (array[..., 0::2], array[..., 1::2]) if interleaved else (array[..., :half], array[..., half:])
