"""These rules replace a Gather or Scatter whose indices only count by Slices, Concats and reshapes.

The first half of the file recognizes such indices, and the second half holds the rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim, Expr, product
from symdims._ops.layout import permutation
from symdims._ops.registry import kind
from symdims._ops.tensor import DataType
from symdims._rewriter.context import GraphFacts, RewriteContext, on, operand, operands, producer
from symdims._rewriter.permutations import inverse_perm
from symdims._rewriter.plan import Operand, Plan, Planned, ints, new
from symdims._simplify.matching import (
    MAX_CHAIN,
    are_numbers,
    axis_of,
    holds_sizes,
    is_index,
    keeps_order,
    overwrites,
    padded,
    same_count,
)
from symdims._simplify.reshapes import with_dims
from symdims._simplify.slices import END, constant_bound

_MAX_INDICES = 2**22  # a larger constant is not worth comparing

_MAX_LISTED_POSITIONS = 4096  # a constant may list this many positions of an axis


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
    for offsets, columns in permutations(operands(add)):
        mul = producer(offsets, "Mul")
        if not mul:
            continue
        for rows, width in permutations(operands(mul)):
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
    leading = _sizes(data, range(start))
    trailing = _sizes(data, range(end, context[data].rank))
    target = new("Concat", leading, _sizes(indices, range(rank)), trailing, axis=0)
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
    return context.replace(_slice(result, axis, None, _sizes(data, [axis])))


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
            return new("Add", _sizes(value, [index]), ints([offset]))
        if context.table.equal(bound, dim - size):
            return new("Sub", _sizes(data, [axis]), _sizes(value, [index]))
    return None


def _sizes(value: ir.Value, axes: Sequence[int]) -> Planned:
    """Plan the nodes that read these dims of `value` as a vector."""
    return new("Gather", new("Shape", value), ints(axes))


def _slice(x: Operand, axis: int, start: Operand | None, end: Operand | None, step: int = 1) -> Planned:
    """Plan `x[start:end:step]` along one axis."""
    if start is None:
        start = ints([0])
    if end is None:
        end = ints([END])
    return new("Slice", x, start, end, ints([axis]), None if step == 1 else ints([step]))


RULES = [drop_gather, slice_instead_of_gathering, skip_overwritten, assign_box, assign_along_axis]
