"""Operators that move or repeat elements without changing them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from symdims._algebra.expr import Dim, product, total
from symdims._inference.axes import Regrouped, Terms, along, axis_map, equation
from symdims._inference.ops.creation import sizes_in
from symdims._inference.ops.elementwise import mapped
from symdims._inference.rules import Invalid, Op, rule
from symdims._inference.tensor import MAX_FLOAT_ELEMENTS, Extremes, Tensor, Unknown, UnknownRank, from_array

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
KEEP_ORDER = (*RESHAPES, "Identity")
REPEATS = ("Expand", "Tile")
# Each element of the result is one of the first input.
MOVES = (*KEEP_ORDER, *REPEATS, "Transpose", "Slice", "Split", "Gather", "GatherElements", "GatherND")


def constant_axes(op: Op, x: Tensor, axes: Tensor | None = None) -> Sequence[int] | None:
    """The axes from the input, or before it became one, from the attribute. None if there are none."""
    if axes is None:
        stated: Sequence[int] | None = op.attr("axes")
        return stated
    if axes.ints is None:
        raise UnknownRank
    return axes.ints


def permutation(op: Op, x: Tensor) -> list[int]:
    """Of a Transpose."""
    perm = list(op.attr("perm") or range(x.rank)[::-1])
    if sorted(perm) != list(range(len(perm if x.shape is None else x.shape))):
        raise Invalid("its perm does not fit its input")
    return perm


@rule("Transpose")
def transpose(op: Op, x: Tensor) -> Tensor:
    perm = permutation(op, x)
    if (array := x.array) is not None:
        return from_array(x.dtype, array.transpose(perm))
    return x.rearranged(x.dims[axis] for axis in perm)


@rule("Unsqueeze")
def unsqueeze(op: Op, x: Tensor, axes: Tensor | None) -> Tensor:
    if x.shape is None:
        return x.like()
    if axes is not None and axes.ints is None:
        return x.rearranged(1 if set(x.dims) <= {1} else Unknown() for _ in (*x.dims, *sizes_in(axes)))
    added = constant_axes(op, x, axes) or ()
    dims = list(x.dims)
    if len(places := set(op.axes(added, x.rank + len(added)))) < len(added):
        raise Invalid("it names an axis twice")
    for axis in sorted(places):
        dims.insert(axis, 1)
    return x.rearranged(dims)


@rule("Squeeze")
def squeeze(op: Op, x: Tensor, axes: Tensor | None) -> Tensor:
    if x.shape is None:
        return x.like()
    if axes is not None and axes.ints is None and (count := len(sizes_in(axes))):
        # ONNX Runtime lets an axis be listed twice.
        return x.rearranged(Unknown() for _ in x.dims[1:]) if count == 1 else Tensor(x.dtype, numel=x.size)
    if given := constant_axes(op, x, axes):
        dropped = op.axes(given, x)
        op.equal(1, *(x.dims[axis] for axis in dropped))
    else:
        dropped = [axis for axis, dim in enumerate(x.dims) if not op.table.differ(dim, 1)]
        if not all(op.table.equal(x.dims[axis], 1) for axis in dropped):
            return Tensor(x.dtype, numel=x.size)
    return x.rearranged(dim for axis, dim in enumerate(x.dims) if axis not in dropped)


@rule("Flatten")
def flatten(op: Op, x: Tensor) -> Tensor:
    axis = op.attr("axis", 1)
    if x.shape is None:
        return x.rearranged([Unknown(), Unknown()] if axis else [1, x.size if x.has_size else Unknown()])
    return x.rearranged([product(x.dims[:axis]), product(x.dims[axis:])])


@rule("Expand")
def expand(op: Op, x: Tensor, shape: Tensor) -> Tensor:
    if shape.symbolic_ints is None:
        unknown = len(sizes_in(shape))
        dims = (1,) * (unknown - x.rank) + x.dims
        kept = len(dims) - unknown
        return x.rearranged(d if i < kept or op.table.differ(d, 1) else Unknown() for i, d in enumerate(dims))
    for dim in shape.symbolic_ints:
        op.require_at_least(dim, 0)
    result = mapped(op, x.dtype, lambda value, _: value, x, Tensor(shape.dtype, shape.symbolic_ints).filled(0))
    return result if result.elements is not None else result._replace(extremes=x.span)


@rule("Tile")
def tile(op: Op, x: Tensor, repeats: Tensor) -> Tensor:
    if repeats.symbolic_ints is None:
        return x.rearranged(Unknown() for _ in (x.shape if x.shape is not None else sizes_in(repeats)))
    if len(repeats.symbolic_ints) != x.rank:
        raise Invalid(f"it has {len(repeats.symbolic_ints)} repeats for rank {x.rank}")
    for count in repeats.symbolic_ints:
        op.require_at_least(count, 0)
    dims = [dim * count for dim, count in zip(x.dims, repeats.symbolic_ints)]
    result = x.with_dims(dims)
    if (array := x.array) is not None and repeats.ints is not None and result.is_small:
        return from_array(x.dtype, np.tile(array, repeats.ints))
    return result._replace(extremes=x.span)


@rule("Concat")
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
    maybe_empty = tuple(dict.fromkeys(dim for part in compared for dim in part.dims if not isinstance(dim, int)))
    length: Dim | Unknown = total(part.dims[axis] for part in ranked) if len(ranked) == len(parts) else Unknown()
    columns = enumerate(zip(*(part.dims for part in compared)))
    dims = [length if i == axis else op.equal(*sizes, unchecked_if_empty=maybe_empty) for i, sizes in columns]
    result = Tensor(dtype).with_dims(dims)
    if len(ranked) < len(parts):
        return result
    if all(part.elements is not None for part in compared) and result.static is not None:
        return from_array(dtype, np.concatenate([part.array for part in compared], axis))
    if len({part.fill for part in parts}) == 1 and parts[0].fill is not None:
        return result.filled(parts[0].fill)
    if axis == len(dims) - 1 and isinstance(length, int) and length <= MAX_FLOAT_ELEMENTS:
        spans = tuple(span for part in parts for span in _columns(part))
        return result._replace(columns=spans) if any(spans) and len(spans) == length else result
    return result


def _columns(x: Tensor) -> Sequence[Extremes | None]:
    if x.rank == 1 and x.elements is not None:
        return [(element, element) for element in x.elements]
    width = x.dims[-1]
    return x.columns or [x.span if width == 1 else None] * (width if isinstance(width, int) else 0)


@rule("DepthToSpace", "SpaceToDepth")
def move_blocks(op: Op, x: Tensor) -> Tensor:
    batch, channels, height, width = x.dims
    block = op.attr("blocksize")
    if op.type == "DepthToSpace":
        op.equal(channels % (block * block), 0)
        return x.with_dims([batch, channels // (block * block), height * block, width * block])
    op.equal(0, height % block, width % block)
    return x.with_dims([batch, channels * block * block, height // block, width // block])


@axis_map(*RESHAPES)
def reshape_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    """One factor spans all, so that each of its parts is parallel."""
    flat = Regrouped([product(y.dims)], "n")
    return Terms([flat], [flat], target=1 if op.type == "Reshape" else None, moves=True)


@axis_map("Transpose")
def transpose_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    return Terms([range(x.rank)], [permutation(op, x)], moves=True)


@axis_map("Expand")
def expand_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    return equation("...->...", target=1, moves=True)


@axis_map("Tile")
def tile_axes(op: Op, y: Tensor, x: Tensor, repeats: Tensor) -> Terms | None:
    if repeats.symbolic_ints is None:
        return None
    labels = [label for axis in range(x.rank) for label in (axis, axis - x.rank)]
    dims = [dim for pair in zip(repeats.symbolic_ints, x.dims) for dim in pair]
    return Terms(["..."], [Regrouped(dims, labels)], target=1, moves=True)


@axis_map("Concat")
def concat_axes(op: Op, y: Tensor, *parts: Tensor) -> Terms:
    return along(op, op.axis(y, 1), *parts)


@axis_map("DepthToSpace", "SpaceToDepth")
def block_axes(op: Op, y: Tensor) -> Terms:
    return equation("b*->b*")
