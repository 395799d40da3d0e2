"""Rebuild a constant for other sizes.

A uniform value, a range and a causal mask extend to any size. A position table only serves smaller ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim
from symdims._rewriter.context import operand
from symdims._rewriter.plan import Operand, ints, new
from symdims._transforms.dynamic.building import describe
from symdims._transforms.dynamic_length.formulas import SMALL, Array
from symdims._transforms.dynamic_length.walk import LengthWalk


def rebuild_constant(walk: LengthWalk, node: ir.Node, index: int) -> None:
    """Give `node` its constant operand at the dims that an earlier walk has demanded."""
    found = walk.found
    value = operand(node, index)
    wanted = found.constants[node, index]
    array = walk.array(value)
    assert array is not None
    dims = [wanted.get(axis, dim) for axis, dim in enumerate(array.shape)]
    # An axis along which nothing changes is cut to size 1, and expanded again at the end.
    own = list(dims)
    varying = []
    for axis in sorted(wanted):
        if array.shape[axis] == 1 or _is_uniform(array, axis):
            array = array.take([0], axis)
            own[axis] = 1
        else:
            varying.append(axis)

    made: Operand | None = None
    if varying:
        made, meaning = _as_range(walk, array, own, varying), "counts positions"
        if made is None and len(varying) == 2 and not found.spells_size(array):
            made, meaning = _as_causal_mask(walk, array, own, *varying), "is a causal mask, and no sliding window"
        if made is None and (node, index) in found.tables:
            made, meaning = _as_table(walk, array, own, varying), "is a table that was cut, and not stretched"
        walk.guesses.append(f"{describe(value)} {meaning}")
    elif not found.spells_size(array):
        made = array
    if made is None:
        sizes = " by ".join(str(found.size(dims[axis])) for axis in varying or wanted)
        made = walk.stand_in(value, dims, f"{describe(value)} was made for {sizes} positions, and does not show others")
    walk.set_operand(node, index, walk.builder.expand(made, dims))


def _is_uniform(array: Array, axis: int) -> bool:
    return bool((array == array.take([0], axis)).all())


def _as_range(walk: LengthWalk, array: Array, dims: Sequence[Dim], varying: Sequence[int]) -> Operand | None:
    """Rebuild a sum of ranges, such as `i`, `i - j` or a grid, whose steps and start owe nothing to a size."""
    if array.dtype.kind not in "if" or min(array.shape[axis] for axis in varying) < 3 or not np.isfinite(array).all():
        return None
    corner = tuple(slice(1 if axis in varying else None) for axis in range(array.ndim))
    first = array[corner]
    steps = {}
    strides: set[int] = set()
    for axis in varying:
        differences = np.diff(array, axis=axis)
        steps[axis] = differences[corner]
        if (differences != steps[axis].round()).any():
            return None
        strides.update(map(int, np.abs(steps[axis]).flat))
    strides -= {0, 1}
    if any(map(walk.found.spells_size, strides)):
        return None

    start: Dim = 0
    number = first.flat[0]
    if len(varying) == 1 and not strides and (first == number).all() and number % 1 == 0:
        position = walk.found.first_position(int(number), dims[varying[0]])
        if position is None or (position != 0 and (steps[varying[0]] != 1).any()):
            return None
        start = position
        first = np.zeros_like(first)
    elif first.min() < 0 or first.max() >= max(strides, default=1):  # A grid starts inside its first cell.
        return None
    made: Operand = first
    for axis, step in steps.items():
        counted = new("Cast", walk.builder.positions(dims, axis, start), to=ir.DataType.from_numpy(array.dtype))
        made = new("Add", made, new("Mul", counted, step), dims=dims)
    return made


def _as_causal_mask(walk: LengthWalk, array: Array, dims: Sequence[Dim], rows: int, columns: int) -> Operand | None:
    """Rebuild a triangle whose edge ends in the last corner, or next to it."""
    for queries, keys, strict in ((rows, columns, 0), (rows, columns, 1), (columns, rows, 0), (columns, rows, 1)):
        plane = np.moveaxis(array, (queries, keys), (-2, -1))
        count, length = plane.shape[-2:]
        seen, hidden = plane[..., -1:, :1], plane[..., :1, -1:]
        triangle = np.tri(count, length, length - count - strict, bool)
        if count > length or length <= SMALL or not np.array_equal(plane, np.where(triangle, seen, hidden)):
            continue
        last_seen = walk.builder.positions(dims, queries, dims[keys] - dims[queries] - strict)
        is_hidden = new("Greater", walk.builder.positions(dims, keys), last_seen)
        if array.dtype.kind != "b":
            choices = [np.moveaxis(each, (-2, -1), (queries, keys)) for each in (hidden, seen)]
            return new("Where", is_hidden, *choices, dims=dims)
        # ONNX Runtime has no Where of booleans.
        if hidden.all() and not seen.any():
            return new("Identity", is_hidden, dims=dims)
        if seen.all() and not hidden.any():
            return new("Identity", new("Not", is_hidden), dims=dims)
    return None


def _as_table(walk: LengthWalk, array: Array, dims: Sequence[Dim], varying: Sequence[int]) -> Operand | None:
    """Read the start of a table that has a vector for each position, or a bias for each distance."""
    found = walk.found
    length = dims[varying[0]]
    rank = len(varying)
    parts = set(filter(found.is_free, itertools.chain(*found.sums.get(length, [(length,)]))))
    if len(parts) != 1 or parts.pop() in found.products or found.has_free(found.ahead_of(length)):
        return None  # These are the patches of an image, or positions that start behind a past.
    plane = np.moveaxis(array, varying, range(rank))
    if rank == 1:
        table = plane
        features = [axis for axis in range(1, plane.ndim) if not _is_uniform(plane, axis)]
        is_table = len(features) == 1 and array.dtype.kind not in "iub"
    else:
        table = plane[:, 0]
        is_table = [dims[axis] for axis in varying] == [length] * 2 and np.array_equal(plane[1:, 1:], plane[:-1, :-1])
    if not is_table or len(np.unique(plane[:4])) <= 2 or _is_stretched(walk, table.astype(float)):
        return None
    walk.assume(at_least(len(plane), length))
    return new("Slice", array, ints([0] * rank), walk.builder.vector([length] * rank), ints(varying), dims=dims)


def _is_stretched(walk: LengthWalk, table: Array) -> bool:
    """Return True if a table shows the exported length: as a wave's period, or in a ramp's end or slope."""
    columns = np.abs(table).reshape(len(table), -1)
    for part in (columns, columns[1:]):
        is_mirrored = np.isclose(part, part[::-1], 0, 1e-5).all(0) & (np.ptp(part, axis=0) > 0.01)
        if len(part) > 4 and is_mirrored.any():
            return True
    # A column may be `i / n`, or the sine or cosine of that. The usual sinusoid has the angle `i` too.
    first, second = columns[0], columns[1].clip(0, 1)
    angles = np.concatenate([second[first == 0], np.arcsin(second[first == 0]), np.arccos(second[first == 1])])
    divides_by_length = np.isclose(angles[:, None], [1 / len(table), 1 / (len(table) - 1)], 1e-3).any()
    if divides_by_length and not np.isclose(angles, 1).any():
        return True
    steps = np.diff(table, axis=0)
    if (table > 0).all() and not np.allclose(steps, steps.mean(0), 1e-3):  # A decay is a ramp of logarithms.
        steps = np.diff(np.log(table), axis=0)
    if not np.isfinite(steps).all() or not steps.any() or not np.allclose(steps, steps.mean(0), 0.05):
        return False
    slopes = np.abs(steps.mean(0))
    return not table[-1].any() or walk.found.spells_size(slopes[slopes > 0].min())
