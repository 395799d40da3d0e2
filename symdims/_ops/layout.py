"""These are the rules of the operators that move or repeat elements without changing them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from symdims._algebra.expr import Dim, product, total
from symdims._ops.axis_maps import AxisSpec, Regrouped, along, equation, per_sample
from symdims._ops.creation import sizes_in
from symdims._ops.elementwise import mapped
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, Trait, axis_map, form, rule
from symdims._ops.tensor import MAX_FLOAT_ELEMENTS, Extremes, Tensor, Unknown, UnknownRank, from_array

RESHAPING = Trait.MOVES | Trait.KEEPS_ORDER | Trait.RESHAPES


def constant_axes(op: Op, x: Tensor, axes: Tensor | None = None) -> Sequence[int] | None:
    """Read the axes from the input, or from the attribute of older opsets. Return None if there are none."""
    if axes is None:
        stated: Sequence[int] | None = op.attr("axes")
        return stated
    if axes.ints is None:
        raise UnknownRank
    return axes.ints


def permutation(op: Op, x: Tensor) -> list[int]:
    """Return the `perm` of a Transpose, which by default reverses the axes."""
    perm = list(op.attr("perm") or range(x.rank)[::-1])
    if sorted(perm) != list(range(len(perm if x.shape is None else x.shape))):
        raise Invalid("its perm does not fit its input")
    return perm


@rule("Transpose", known=form(1, perm=ANY), traits=Trait.MOVES)
def transpose(op: Op, x: Tensor) -> Tensor:
    perm = permutation(op, x)
    array = x.array
    if array is not None:
        return from_array(x.dtype, array.transpose(perm))
    return x.rearranged(x.dims[axis] for axis in perm)


@axis_map("Transpose")
def transpose_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    return AxisSpec([range(x.rank)], [permutation(op, x)], moves=True)


@rule("Unsqueeze", known=form(axes=ANY), traits=RESHAPING)
def unsqueeze(op: Op, x: Tensor, axes: Tensor | None) -> Tensor:
    if x.shape is None:
        return x.like()
    if axes is not None and axes.ints is None:
        rank = x.rank + len(sizes_in(axes))
        if set(x.dims) <= {1}:
            return x.rearranged([1] * rank)
        return x.rearranged(Unknown() for _ in range(rank))
    added = constant_axes(op, x, axes) or ()
    dims = list(x.dims)
    places = set(op.axes(added, x.rank + len(added)))
    if len(places) < len(added):
        raise Invalid("it names an axis twice")
    for axis in sorted(places):
        dims.insert(axis, 1)
    return x.rearranged(dims)


@rule("Squeeze", known=form(axes=ANY), traits=RESHAPING)
def squeeze(op: Op, x: Tensor, axes: Tensor | None) -> Tensor:
    if x.shape is None:
        return x.like()
    if axes is not None and axes.ints is None:
        count = len(sizes_in(axes))
        if count == 1:
            return x.rearranged(Unknown() for _ in x.dims[1:])
        if count > 1:  # ONNX Runtime lets an axis be listed twice, so the rank is unknown.
            return Tensor(x.dtype, numel=x.size)
    given = constant_axes(op, x, axes)
    if given:
        dropped = op.axes(given, x)
        op.equal(1, *(x.dims[axis] for axis in dropped))
    else:
        dropped = [axis for axis, dim in enumerate(x.dims) if not op.table.differ(dim, 1)]
        if not all(op.table.equal(x.dims[axis], 1) for axis in dropped):
            return Tensor(x.dtype, numel=x.size)
    return x.rearranged(dim for axis, dim in enumerate(x.dims) if axis not in dropped)


@rule("Flatten", known=form(axis=ANY), traits=RESHAPING)
def flatten(op: Op, x: Tensor) -> Tensor:
    axis = op.attr("axis", 1)
    if x.shape is not None:
        return x.rearranged([product(x.dims[:axis]), product(x.dims[axis:])])
    if axis == 0:
        return x.rearranged([1, x.size if x.has_size else Unknown()])
    return x.rearranged([Unknown(), Unknown()])


@axis_map("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    """One factor spans all, so that each of its parts is parallel."""
    flat = Regrouped([product(y.dims)], "n")
    return AxisSpec([flat], [flat], target=1 if op.type == "Reshape" else None, moves=True)


@rule("Expand", traits=Trait.MOVES | Trait.REPEATS)
def expand(op: Op, x: Tensor, shape: Tensor) -> Tensor:
    if shape.symbolic_ints is None:
        unknown = len(sizes_in(shape))
        padded = (1,) * (unknown - x.rank) + x.dims
        dims: list[Dim | Unknown] = list(padded)
        for axis in range(-unknown, 0):
            if not op.table.differ(padded[axis], 1):  # Only a dim of 1 can grow.
                dims[axis] = Unknown()
        return x.rearranged(dims)
    for dim in shape.symbolic_ints:
        op.require_at_least(dim, 0)
    result = mapped(op, x.dtype, lambda value, _: value, x, Tensor(shape.dtype, shape.symbolic_ints).filled(0))
    return result if result.elements is not None else result._replace(extremes=x.span)


@axis_map("Expand")
def expand_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    return equation("...->...", target=1, moves=True)


@rule("Tile", traits=Trait.MOVES | Trait.REPEATS)
def tile(op: Op, x: Tensor, repeats: Tensor) -> Tensor:
    if repeats.symbolic_ints is None:
        return x.rearranged(Unknown() for _ in (x.shape if x.shape is not None else sizes_in(repeats)))
    if len(repeats.symbolic_ints) != x.rank:
        raise Invalid(f"it has {len(repeats.symbolic_ints)} repeats for rank {x.rank}")
    for count in repeats.symbolic_ints:
        op.require_at_least(count, 0)
    dims = [dim * count for dim, count in zip(x.dims, repeats.symbolic_ints)]
    result = x.with_dims(dims)
    array = x.array
    if array is not None and repeats.ints is not None and result.is_small:
        return from_array(x.dtype, np.tile(array, repeats.ints))
    return result._replace(extremes=x.span)


@axis_map("Tile")
def tile_axes(op: Op, y: Tensor, x: Tensor, repeats: Tensor) -> AxisSpec | None:
    if repeats.symbolic_ints is None:
        return None
    # Each axis of the result has two factors: the number of the copy, and the position in the input.
    dims: list[Dim] = []
    labels = []
    for axis, (count, dim) in enumerate(zip(repeats.symbolic_ints, x.dims)):
        dims += [count, dim]
        labels += [axis, axis - x.rank]

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any] | None:
        if repeats.ints is None:
            return None
        counts = dict(zip(to, repeats.ints))
        return {1: [counts.get(axis, 1) for axis in range(rank)]}

    return AxisSpec(["..."], [Regrouped(dims, labels)], target=1, moves=True, renumber=renumber)


@rule("Concat", known=form(ANY, axis=ANY))
def concat(op: Op, *parts: Tensor) -> Tensor:
    dtype = next((part.dtype for part in parts if part.dtype is not None), None)
    ranked = [part for part in parts if part.shape is not None]
    if not ranked:
        raise UnknownRank
    if any(part.rank != ranked[0].rank for part in ranked):
        raise Invalid("its inputs differ in rank")
    axis = op.axis(ranked[0], 1)
    # ONNX Runtime does not compare the other dims of an empty input.
    compared = [part for part in ranked if part.dims[axis] != 0] or ranked[:1]
    all_dims = dict.fromkeys(chain.from_iterable(part.dims for part in compared))
    maybe_empty = tuple(dim for dim in all_dims if not isinstance(dim, int))
    length: Dim | Unknown = total(part.dims[axis] for part in ranked) if len(ranked) == len(parts) else Unknown()
    dims = []
    for index, sizes in enumerate(zip(*[part.dims for part in compared])):
        dims.append(length if index == axis else op.equal(*sizes, unchecked_if_empty=maybe_empty))
    result = Tensor(dtype).with_dims(dims)
    if len(ranked) < len(parts):
        return result
    if all(part.elements is not None for part in compared) and result.static is not None:
        return from_array(dtype, np.concatenate([part.array for part in compared], axis))
    if len({part.fill for part in parts}) == 1 and parts[0].fill is not None:
        return result.filled(parts[0].fill)
    if axis == len(dims) - 1 and isinstance(length, int) and length <= MAX_FLOAT_ELEMENTS:
        spans = tuple(chain.from_iterable(map(_columns, parts)))
        return result._replace(columns=spans) if any(spans) and len(spans) == length else result
    return result


def _columns(x: Tensor) -> Sequence[Extremes | None]:
    """Return the extremes of each position of the last axis."""
    if x.rank == 1 and x.elements is not None:
        return [(element, element) for element in x.elements]
    width = x.dims[-1]
    if x.columns:
        return x.columns
    if width == 1:
        return [x.span]
    return [None] * width if isinstance(width, int) else []


@axis_map("Concat")
def concat_axes(op: Op, y: Tensor, *parts: Tensor) -> AxisSpec:
    return along(op.axis(y, 1), *parts)


@rule("DepthToSpace", "SpaceToDepth", known=form(1, blocksize=ANY, mode=ANY))
def move_blocks(op: Op, x: Tensor) -> Tensor:
    batch, channels, height, width = x.dims
    block = op.attr("blocksize")
    if op.type == "DepthToSpace":
        op.equal(channels % (block * block), 0)
        return x.with_dims([batch, channels // (block * block), height * block, width * block])
    op.equal(0, height % block, width % block)
    return x.with_dims([batch, channels * block * block, height // block, width // block])


axis_map("DepthToSpace", "SpaceToDepth")(per_sample)
