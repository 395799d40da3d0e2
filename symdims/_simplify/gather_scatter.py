"""These rules replace a Gather or Scatter whose indices only count by Slices, Concats and reshapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops.layout import permutation
from symdims._rewriter.context import RewriteContext, on, operand, operands, producer
from symdims._rewriter.matching import axis_of
from symdims._rewriter.permutations import inverse_perm
from symdims._rewriter.plan import END, Operand, Plan, Planned, ints, new
from symdims._rewriter.size_planner import sizes_of
from symdims._simplify.matching import holds_sizes, is_index, overwrites, same_count
from symdims._simplify.progressions import Progression, box, from_front, progression
from symdims._simplify.reshapes import with_dims
from symdims._simplify.slices import constant_bound

_MAX_LISTED_POSITIONS = 4096  # a constant may list this many positions of an axis


class _AxisWindow(NamedTuple):
    """Indices name this part of an axis of size `dim`. A bound is None at the end of the axis."""

    axis: int
    indices: Progression
    dim: Dim
    start: Operand | None
    end: Operand | None

    def cut_from(self, x: Operand) -> Planned:
        return _slice(x, self.axis, self.start, self.end, self.indices.step)


@on("Gather")
def drop_gather(context: RewriteContext) -> Plan | None:
    """Rewrite `Gather(x, [0, 1, ..., n - 1]) -> x`, reshaped if the indices are no vector."""
    data, indices = operands(context.node)
    dims = context[data].shape
    shape = context[indices].shape
    axis = axis_of(context.node)
    if not dims or not shape or not is_index(axis, dims):
        return None
    axis %= len(dims)
    dim = dims[axis]
    if not same_count(context, shape, [dim]):
        return None
    taken = from_front(context, progression(context, indices), dim)
    if not taken or not taken.covers(context, dim) or (taken.length != 1 and taken.repeats != 1):
        return None
    reshaped = with_dims(context, data, dims, context.result.dims)
    if reshaped is None:
        reshaped = _reshape_as_gathered(context, data, axis, axis + 1, len(shape))
    if reshaped is not data and holds_sizes(context.result):
        return None
    return context.replace(reshaped)


@on("GatherND")
def slice_instead_of_gathering(context: RewriteContext) -> Plan | None:
    """Rewrite `GatherND(x, every tuple of a box) -> Reshape(Slice(x))`."""
    data, indices = operands(context.node)
    result = context.result.shape
    if result is None or context.node.attributes.get_int("batch_dims"):
        return None
    sides = box(context, data, indices)
    if sides is None:
        return None
    windows = _windows(context, dict(enumerate(sides)), indices)
    if windows == []:
        return context.replace(with_dims(context, data, context[data].dims, result))
    if windows is None or context.stored(indices) is not None:
        return None
    part: Operand = data
    for window in windows:
        part = window.cut_from(part)
    # A Slice clamps where a Gather refuses, so the Reshape goes on saying how large the result is.
    tuple_rank = context[indices].rank - 1
    return context.replace(_reshape_as_gathered(context, part, 0, len(sides), tuple_rank))


def _reshape_as_gathered(context: RewriteContext, x: Operand, start: int, end: int, rank: int) -> Planned:
    """Reshape `x` to `data.shape[:start] + indices.shape[:rank] + data.shape[end:]`."""
    data, indices = operands(context.node)
    leading = sizes_of(data, range(start))
    trailing = sizes_of(data, range(end, context[data].rank))
    target = new("Concat", leading, sizes_of(indices, range(rank)), trailing, axis=0)
    return new("Reshape", x, target, allowzero=1)


@on("ScatterND")
def skip_overwritten(context: RewriteContext) -> Plan | None:
    """Rewrite `ScatterND(ScatterND(x, i, a), i, b) -> ScatterND(x, i, b)`, as in TorchScript's `x[i] /= y`."""
    node = context.node
    earlier = producer(node.inputs[0], "ScatterND")
    if earlier and earlier.inputs[1] is node.inputs[1] and overwrites(node):
        return context.replace_input(0, operand(earlier, 0))
    return None


@on("ScatterND")
def assign_box(context: RewriteContext) -> Plan | None:
    """Rewrite `ScatterND(x, [[a], ..., [b - 1]], u) -> Concat(x[:a], u, x[b:])`, on one or more axes."""
    data, indices, updates = operands(context.node)
    if not overwrites(context.node) or context[updates].shape is None:
        return None
    sides = box(context, data, indices)
    if sides is None:
        return None
    dims = [side.length for side in sides]
    dims += context[data].dims[len(sides) :]
    block = with_dims(context, updates, context[updates].dims, dims)
    return _assign(context, dict(enumerate(sides)), block)


@on("ScatterElements")
def assign_along_axis(context: RewriteContext) -> Plan | None:
    """Rewrite `ScatterElements(x, Expand(Range(a, b)), u) -> Concat(x[:a], u, x[b:])`."""
    data, indices, updates = operands(context.node)
    dims = context[data].shape
    shape = context[indices].shape
    axis = axis_of(context.node)
    if not overwrites(context.node) or not dims or not shape:
        return None
    if len(dims) != len(shape) or not is_index(axis, dims):
        return None
    axis %= len(dims)
    # The updates must span every other axis.
    spanning = list(dims)
    spanning[axis] = shape[axis]
    if not context.same_dims(updates, shape) or not context.same_dims(spanning, shape):
        return None
    side = from_front(context, progression(context, indices), dims[axis])
    if not side or not side.runs_along(context, shape, axis):
        return None
    return _assign(context, {axis: side}, updates)


def _assign(context: RewriteContext, sides: dict[int, Progression], updates: Operand | None) -> Plan | None:
    """Replace a Scatter that writes `updates` to these indices of each axis."""
    data, _, old_updates = operands(context.node)
    windows = _windows(context, sides, old_updates)
    if updates is None or windows is None or (windows and holds_sizes(context.result)):
        return None
    is_inside = True
    for window in windows:
        indices = window.indices
        if indices.step != 1 and _positions(window) is None:
            return None
        is_inside &= context.table.at_least(indices.first, 0)
        is_inside &= context.table.at_least(window.dim, indices.last + 1)

    result = _spliced(data, windows, updates)
    transpose = producer(data, "Transpose")
    if transpose and windows and producer(old_updates, "Transpose"):
        perm = context.decode(permutation, transpose)
        if perm is not None:
            # Dynamo brings the axis to the front only for the Scatter. These Transposes cancel with its own.
            updates = new("Transpose", updates, perm=inverse_perm(perm))
            moved = [window._replace(axis=perm[window.axis]) for window in windows]
            result = new("Transpose", _spliced(operand(transpose, 0), moved, updates), perm=perm)
    if is_inside:
        return context.replace(result)
    if len(windows) > 1:
        return None
    # Only an empty tensor lets indices pass that are out of range, and its axis must not grow by them.
    axis = windows[0].axis
    return context.replace(_slice(result, axis, None, sizes_of(data, [axis])))


def _spliced(data: Operand, windows: Sequence[_AxisWindow], updates: Operand) -> Operand:
    """Return `data` with `updates` in the place that `windows` cut out."""
    if not windows:
        return updates
    window, *others = windows
    axis = window.axis
    parts = [_spliced(window.cut_from(data), others, updates)]
    positions = _positions(window)
    if positions is not None and window.indices.step > 1:
        return new("Gather", new("Concat", data, *parts, axis=axis), ints(positions), axis=axis)
    if window.start is not None:
        parts.insert(0, _slice(data, axis, None, window.start))
    if window.end is not None:
        parts.append(_slice(data, axis, window.end, None))
    return new("Concat", *parts, axis=axis)


def _positions(window: _AxisWindow) -> list[int] | None:
    """Return where each position of the axis is found once the updates are appended to it."""
    first, step, count, _ = window.indices
    dim = window.dim
    if not (isinstance(dim, int) and isinstance(first, int) and isinstance(count, int)):
        return None
    if not 0 <= first <= first + step * (count - 1) < dim <= _MAX_LISTED_POSITIONS:
        return None
    positions = np.arange(dim)
    positions[first::step][:count] = dim + np.arange(count)
    return list(positions)


def _windows(context: RewriteContext, sides: dict[int, Progression], sized: ir.Value) -> list[_AxisWindow] | None:
    """Return a window for each axis of the node's data that is not taken whole.

    Each bound must be a constant, or follow from a dim of the data or of `sized`.
    """
    data = operand(context.node, 0)
    windows = []
    for axis, side in sides.items():
        dim = context[data].dims[axis]
        if side.covers(context, dim):
            continue
        if side.step > 1 and not isinstance(side.length, int):
            return None
        bounds = []
        for bound, edge in ((side.first, 0), (side.last + 1, dim)):
            built = None
            if not context.table.equal(bound, edge):
                built = _build_bound(context, context.table.simplify(bound), data, axis, sized)
                if built is None:
                    return None
            bounds.append(built)
        windows.append(_AxisWindow(axis, side, dim, *bounds))
    return windows


def _build_bound(context: RewriteContext, bound: Dim, data: ir.Value, axis: int, sized: ir.Value) -> Operand | None:
    """Return `bound` as a constant, as a dim plus a constant, or as the difference of two dims."""
    dim = context[data].dims[axis]
    number = constant_bound(context, bound, dim)
    if number is not None:
        return ints([number])
    candidates = [(data, axis)] + [(sized, index) for index in range(context[sized].rank)]
    for value, index in candidates:
        size = context[value].dims[index]
        offset = context.table.simplify(bound - size)
        if isinstance(offset, int):
            return new("Add", sizes_of(value, [index]), ints([offset]))
        if context.table.equal(bound, dim - size):
            return new("Sub", sizes_of(data, [axis]), sizes_of(value, [index]))
    return None


def _slice(x: Operand, axis: int, start: Operand | None, end: Operand | None, step: int = 1) -> Planned:
    """Plan `x[start:end:step]` along one axis."""
    if start is None:
        start = ints([0])
    if end is None:
        end = ints([END])
    return new("Slice", x, start, end, ints([axis]), None if step == 1 else ints([step]))


RULES = [drop_gather, slice_instead_of_gathering, skip_overwritten, assign_box, assign_along_axis]
