"""A constant at other sizes: a uniform value, a range or a causal mask for any, and a position table for fewer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim
from symdims._dynamic.findings import Axes
from symdims._dynamic.formulas import SMALL
from symdims._dynamic.sketch import title
from symdims._dynamic.walk import Walk
from symdims._rewriting.plan import Operand, ints, new
from symdims._rewriting.site import operand

Array: TypeAlias = NDArray[Any]


def rebuild(walk: Walk, node: ir.Node, index: int, wanted: Axes) -> None:
    """Give `node` its constant at the `wanted` dims."""
    value = operand(node, index)
    array = walk.array(value)
    assert array is not None
    dims = [wanted.get(axis, dim) for axis, dim in enumerate(array.shape)]
    for axis in wanted:
        array = array.take([0], axis) if _is_uniform(array, axis) else array
    varying = [axis for axis in sorted(wanted) if array.shape[axis] != 1]
    own = [dims[axis] if axis in varying else size for axis, size in enumerate(array.shape)]
    made = _counting(walk, array, own, varying) if varying else None
    meaning = "counts positions"
    if not varying and not walk.found.spells_size(array):
        made = array
    if made is None and len(varying) == 2 and not walk.found.spells_size(array):
        made, meaning = _causal(walk, array, own, *varying), "is a causal mask, and no sliding window"
    if made is None and varying and (node, index) in walk.found.tables:
        made, meaning = _cut(walk, array, own, varying), "is a table that was cut, and not stretched"
    if made is None:
        sizes = " by ".join(str(walk.found.size(dims[axis])) for axis in varying or wanted)
        made = walk.stand_in(value, dims, f"{title(value)} was made for {sizes} positions, and does not show others")
    if varying:
        walk.guess(f"{title(value)} {meaning}")
    walk.give(node, index, walk.sketch.expand(made, dims))


def _is_uniform(array: Array, axis: int) -> bool:
    return bool((array == array.take([0], axis)).all())


def _counting(walk: Walk, array: Array, dims: Sequence[Dim], varying: Sequence[int]) -> Operand | None:
    """A sum of ranges, as `i`, `i - j` or a grid, whose steps and first numbers owe nothing to a size."""
    if array.dtype.kind not in "if" or min(array.shape[axis] for axis in varying) < 3 or not np.isfinite(array).all():
        return None
    corner = tuple(slice(0, 1 if axis in varying else None) for axis in range(array.ndim))
    first, steps = array[corner], {axis: np.diff(array, axis=axis) for axis in varying}
    if not all((step == step[corner]).all() and (step == step.round()).all() for step in steps.values()):
        return None
    strides = {int(number) for step in steps.values() for number in np.unique(np.abs(step))} - {0, 1}
    if any(walk.found.spells_size(np.array(stride)) for stride in strides):
        return None
    start: Dim | None = 0
    if len(varying) == 1 and not strides and (first == first.flat[0]).all() and first.flat[0] % 1 == 0:
        start = walk.found.first_position(int(first.flat[0]), dims[varying[0]])
        if start is None or (start != 0 and (steps[varying[0]] != 1).any()):
            return None
        first = np.zeros_like(first)
    elif (first < 0).any() or (first >= max(strides, default=1)).any():  # such as the centre of a cell
        return None
    dtype, made = ir.DataType.from_numpy(array.dtype), first
    for axis, step in steps.items():
        counted = new("Cast", walk.sketch.positions(dims, axis, start or 0), to=dtype)
        made = new("Add", made, new("Mul", counted, step[corner]), dims=dims)  # type: ignore[assignment]
    return made


def _causal(walk: Walk, array: Array, dims: Sequence[Dim], rows: int, columns: int) -> Operand | None:
    """A triangle whose edge ends in the last corner, or next to it."""
    for queries, keys in ((rows, columns), (columns, rows)):
        plane = np.moveaxis(array, (queries, keys), (-2, -1))
        count, length = plane.shape[-2:]
        seen, hidden = plane[..., -1:, :1], plane[..., :1, -1:]
        for strict in (0, 1) if count <= length and length > SMALL else ():
            if np.array_equal(plane, np.where(np.tri(count, length, length - count - strict, bool), seen, hidden)):
                last_seen = walk.sketch.positions(dims, queries, dims[keys] - dims[queries] - strict)
                is_hidden = new("Greater", walk.sketch.positions(dims, keys), last_seen)
                choices = [np.moveaxis(each, (-2, -1), (queries, keys)) for each in (hidden, seen)]
                if array.dtype.kind != "b":
                    return new("Where", is_hidden, *choices, dims=dims)
                if (hidden != seen).all():  # ONNX Runtime has no Where of booleans
                    flags = is_hidden if hidden.all() else new("Not", is_hidden) if seen.all() else None
                    return flags and new("Identity", flags, dims=dims)
    return None


def _cut(walk: Walk, array: Array, dims: Sequence[Dim], varying: Sequence[int]) -> Operand | None:
    """A vector for each position of a sequence, or a bias for each distance. A shorter one reads their start."""
    found, length = walk.found, dims[varying[0]]
    parts = [part for each in found.sums.get(length, [(length,)]) for part in each if found.is_free(part)]
    if len(set(parts)) != 1 or parts[0] in found.products or any(map(found.is_free, found.ahead_of(length))):
        return None  # the patches of an image, or positions that start behind a past
    features = [axis for axis in range(array.ndim) if axis not in varying and not _is_uniform(array, axis)]
    plane = np.moveaxis(array, varying, range(len(varying)))
    if len(varying) == 1:
        is_table = len(features) == 1 and array.dtype.kind not in "iub"
    else:
        is_table = [dims[axis] for axis in varying] == [length] * 2 and np.array_equal(plane[1:, 1:], plane[:-1, :-1])
    if not is_table or len(np.unique(plane[:4])) <= 2 or _is_fitted(walk, plane if len(varying) == 1 else plane[:, 0]):
        return None
    walk.assume(at_least(len(plane), length))
    ends = walk.sketch.vector([length] * len(varying))
    return new("Slice", array, ints([0] * len(varying)), ends, ints(varying), dims=dims)


def _is_fitted(walk: Walk, table: Array) -> bool:
    """A ramp that counts from the last position, or whose step is one over a length."""
    columns = np.abs(table.astype(float)).reshape(len(table), -1)
    for part in (columns, columns[1:]):
        is_mirrored = np.isclose(part, part[::-1], 0, 1e-5).all(0) & (np.ptp(part, axis=0) > 0.01)
        if len(part) > 4 and is_mirrored.any():
            return True
    steps = np.diff(table.astype(float), axis=0)
    if (table > 0).all() and not np.allclose(steps, steps.mean(0), 1e-3):
        steps = np.diff(np.log(table.astype(float)), axis=0)
    if not np.isfinite(steps).all() or not steps.any() or not np.allclose(steps, steps.mean(0), 0.05):
        return False
    slopes = np.abs(steps.mean(0))
    return not table[-1].any() or walk.found.spells_size(np.array(slopes[slopes > 0].min()))
