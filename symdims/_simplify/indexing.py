"""Gathers and scatters whose indices only count, and so stand for a slice or for the whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops.layout import permutation
from symdims._rewriter.context import RewriteContext, on, operand, operands, producer
from symdims._rewriter.plan import Operand, Plan, Planned, ints, new
from symdims._simplify import index_arithmetic
from symdims._simplify.matching import same_count
from symdims._simplify.progressions import Progression, box, progression
from symdims._simplify.reshapes import with_dims
from symdims._simplify.sizes import holds_sizes
from symdims._simplify.slices import END, constant_bound

_MAX_SHUFFLED = 4096  # positions of an axis that a constant may list


class _Window(NamedTuple):
    """The part of one axis that indices name. Its bounds are None at the ends of the axis."""

    axis: int
    side: Progression
    dim: Dim
    start: Operand | None
    end: Operand | None

    def of(self, x: Operand) -> Planned:
        return _cut(x, self.axis, self.start, self.end, self.side.step)


@on("Gather")
def drop_gather(context: RewriteContext) -> Plan | None:
    data, indices = operands(context.node)
    dims, shape, axis = context[data].shape, context[indices].shape, context.node.attributes.get_int("axis", 0)
    if not dims or not shape or not -len(dims) <= axis < len(dims) or not same_count(context, shape, [dims[axis]]):
        return None
    side = (found := progression(context, indices)) and found.from_front(context, dims[axis])
    if not side or not side.covers(context, dims[axis]) or (side.length != 1 and side.repeats != 1):
        return None
    if (reshaped := with_dims(context, data, dims, context.result.dims)) is None:
        reshaped = _reshaped_as_gathered(context, data, axis % len(dims), axis % len(dims) + 1, len(shape))
    return context.replace(reshaped if reshaped is data or not holds_sizes(context.result) else None)


@on("GatherND")
def slice_instead_of_gathering(context: RewriteContext) -> Plan | None:
    (data, indices), result = operands(context.node), context.result.shape
    if (
        result is None
        or context.node.attributes.get_int("batch_dims")
        or (sides := box(context, data, indices)) is None
    ):
        return None
    if (windows := _windows(context, data, dict(enumerate(sides)), indices)) == []:
        return context.replace(with_dims(context, data, context[data].dims, result))
    if windows is None or context.stored(indices) is not None:
        return None
    part: Operand = data
    for window in windows:
        part = window.of(part)
    # A Slice clamps where a Gather refuses, so the Reshape goes on saying how large the result is.
    return context.replace(_reshaped_as_gathered(context, part, 0, len(sides), context[indices].rank - 1))


def _reshaped_as_gathered(context: RewriteContext, x: Operand, start: int, end: int, rank: int) -> Planned | None:
    """To the dims of the node's data, with those from `start` to `end` replaced by the first `rank` of its indices."""
    data, indices = operands(context.node)
    runs = (data, range(start)), (indices, range(rank)), (data, range(end, context[data].rank))
    target = new("Concat", *(new("Gather", new("Shape", value), ints(axes)) for value, axes in runs), axis=0)
    return new("Reshape", x, target, allowzero=1)


@on("ScatterND")
def skip_overwritten(context: RewriteContext) -> Plan | None:
    """TorchScript writes `x[i] /= y` as the same assignment twice."""
    node, earlier = context.node, producer(context.node.inputs[0], "ScatterND")
    if earlier is not None and earlier.inputs[1] is node.inputs[1] and _overwrites(node):
        return context.replace_input(0, operand(earlier, 0))
    return None


@on("ScatterND")
def assign_box(context: RewriteContext) -> Plan | None:
    data, indices, updates = operands(context.node)
    if (
        not _overwrites(context.node)
        or context[updates].shape is None
        or (sides := box(context, data, indices)) is None
    ):
        return None
    dims = [*(side.length for side in sides), *context[data].dims[len(sides) :]]
    return _assign(context, dict(enumerate(sides)), with_dims(context, updates, context[updates].dims, dims))


@on("ScatterElements")
def assign_along_axis(context: RewriteContext) -> Plan | None:
    data, indices, updates = operands(context.node)
    dims, shape, axis = context[data].shape, context[indices].shape, context.node.attributes.get_int("axis", 0)
    if not _overwrites(context.node) or not dims or not shape or not -len(dims) <= axis < len(dims) == len(shape):
        return None
    axis %= len(dims)
    if not context.same_dims(updates, shape) or not context.same_dims(
        (*dims[:axis], shape[axis], *dims[axis + 1 :]), shape
    ):
        return None
    side = (found := progression(context, indices)) and found.from_front(context, dims[axis])
    return _assign(context, {axis: side}, updates) if side and side.runs_along(context, shape, axis) else None


def _overwrites(scatter: ir.Node) -> bool:
    return scatter.attributes.get_string("reduction", "none") == "none"


def _assign(context: RewriteContext, sides: dict[int, Progression], updates: Operand | None) -> Plan | None:
    data = operand(context.node, 0)
    windows = _windows(context, data, sides, operand(context.node, 2))
    if updates is None or windows is None or (windows and holds_sizes(context.result)):
        return None
    if not all(window.side.step == 1 or _positions(window) is not None for window in windows):
        return None
    result: Operand
    turn = producer(data, "Transpose") if windows and producer(context.node.inputs[2], "Transpose") else None
    if turn is not None and (perm := context.decode(permutation, turn)) is not None:
        # Dynamo brings the axis to the front only for the scatter's sake. These Transposes cancel with its own.
        unturned = new("Transpose", updates, perm=[perm.index(axis) for axis in range(len(perm))])
        moved = [window._replace(axis=perm[window.axis]) for window in windows]
        result = new("Transpose", _joined(operand(turn, 0), moved, unturned), perm=perm)
    else:
        result = _joined(data, windows, updates)
    if all(_is_inside(context, window) for window in windows):
        return context.replace(result)
    # Only an empty tensor lets indices pass that are out of range, and its axis must not grow by them.
    axis = windows[0].axis
    return context.replace(_cut(result, axis, None, _size(data, axis)) if len(windows) == 1 else None)


def _joined(data: Operand, windows: Sequence[_Window], updates: Operand) -> Operand:
    """`data` with `updates` in the place that `windows` cut out."""
    if not windows:
        return updates
    window, axis = windows[0], windows[0].axis
    inside = _joined(window.of(data), windows[1:], updates)
    if (positions := _positions(window)) is not None and window.side.step > 1:
        return new("Gather", new("Concat", data, inside, axis=axis), ints(positions), axis=axis)
    before = [] if window.start is None else [_cut(data, axis, None, window.start)]
    after = [] if window.end is None else [_cut(data, axis, window.end, None)]
    return new("Concat", *before, inside, *after, axis=axis)


def _positions(window: _Window) -> list[int] | None:
    """Where each position of the axis is found once the updates are appended to it."""
    first, step, count, _ = window.side
    if not (isinstance(dim := window.dim, int) and isinstance(first, int) and isinstance(count, int)):
        return None
    if not 0 <= first <= first + step * (count - 1) < dim <= _MAX_SHUFFLED:
        return None
    positions = np.arange(dim)
    positions[first::step][:count] = dim + np.arange(count)
    return list(positions)


def _is_inside(context: RewriteContext, window: _Window) -> bool:
    return context.table.at_least(window.side.first, 0) and context.table.at_least(window.dim, _past_last(window.side))


def _past_last(side: Progression) -> Dim:
    return side.first + side.step * (side.length - 1) + 1


def _windows(
    context: RewriteContext, data: ir.Value, sides: dict[int, Progression], sized: ir.Value
) -> list[_Window] | None:
    """Of the axes that are not taken whole. A bound is a constant, or comes from a dim of `data` or of `sized`."""
    windows = []
    for axis, side in sides.items():
        dim = context[data].dims[axis]
        if side.covers(context, dim):
            continue
        if side.step > 1 and not isinstance(side.length, int):
            return None
        bounds: list[Operand | None] = []
        for bound, edge in ((side.first, 0), (_past_last(side), dim)):
            is_at_edge = context.table.equal(bound, edge)
            bounds.append(None if is_at_edge else _bound(context, context.table.simplify(bound), data, axis, sized))
            if bounds[-1] is None and not is_at_edge:
                return None
        windows.append(_Window(axis, side, dim, *bounds))
    return windows


def _bound(context: RewriteContext, bound: Dim, data: ir.Value, axis: int, sized: ir.Value) -> Operand | None:
    dim = context[data].dims[axis]
    if (number := constant_bound(context, bound, dim)) is not None:
        return ints([number])
    for value, index, held in [(data, axis, dim), *((sized, *each) for each in enumerate(context[sized].dims))]:
        if isinstance(offset := context.table.simplify(bound - held), int):
            return new("Add", _size(value, index), ints([offset]))
        if context.table.equal(bound, dim - held):
            return new("Sub", _size(data, axis), _size(value, index))
    return None


def _size(value: ir.Value, axis: int) -> Planned:
    return new("Gather", new("Shape", value), ints([axis]))


def _cut(x: Operand, axis: int, start: Operand | None, end: Operand | None, step: int = 1) -> Planned:
    bounds = ints([0]) if start is None else start, ints([END]) if end is None else end
    return new("Slice", x, *bounds, ints([axis]), None if step == 1 else ints([step]))


RULES = [
    drop_gather,
    slice_instead_of_gathering,
    skip_overwritten,
    assign_box,
    assign_along_axis,
    *index_arithmetic.RULES,
]
