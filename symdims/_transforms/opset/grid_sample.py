"""Spell out the bilinear GridSample of an image, which has no function body, as four weighted gathers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, operands
from symdims._rewriter.plan import Declined, Operand, ints, new
from symdims._rewriter.size_planner import sizes_of
from symdims._transforms.operands import cast, dims_of, dtype_of

_ZERO, _HALF, _ONE = (np.array(number, np.float32) for number in (0, 0.5, 1))


class _Neighbour(NamedTuple):
    """This is the row or the column on one side of each point."""

    position: Operand  # It is clamped to the image.
    weight: Operand
    is_inside: Operand


def grid_sample(context: RewriteContext) -> Sequence[Operand]:
    """Return the sum of the four pixels around each point, each times its weight."""
    node = context.node
    image, grid = operands(node)
    padding = node.attributes.get_string("padding_mode", "zeros")
    is_bilinear = node.attributes.get_string("mode", "linear") in ("linear", "bilinear")
    dtype = dtype_of(context, image)
    if not is_bilinear or padding not in ("zeros", "border") or len(dims_of(context, image)) != 4:
        raise Declined("symdims spells it out only for bilinear sampling of an image, padded with zeros or its border")
    if dtype not in (DataType.FLOAT, DataType.FLOAT16):
        raise Declined("symdims spells it out only for float32 and float16")

    def flattened(x: Operand, source: DataType) -> Operand:
        """Plan `[batch, channels, height*width]` in float32."""
        shape = new("Concat", sizes_of(x, [0, 1]), new("Mul", sizes_of(x, [2]), sizes_of(x, [3])), axis=0)
        return cast(new("Reshape", x, shape, allowzero=1), source, DataType.FLOAT)

    pixels = flattened(image, dtype)
    points = flattened(new("Transpose", grid, perm=[0, 3, 1, 2]), dtype_of(context, grid))
    aligns = bool(node.attributes.get_int("align_corners"))
    columns = _neighbours(new("Gather", points, ints([0]), axis=1), sizes_of(image, [3]), aligns)
    rows = _neighbours(new("Gather", points, ints([1]), axis=1), sizes_of(image, [2]), aligns)
    each_channel = new("Concat", ints([1]), sizes_of(image, [1]), ints([1]), axis=0)

    def pixel(row: _Neighbour, column: _Neighbour) -> Operand:
        index = new("Add", new("Mul", row.position, sizes_of(image, [3])), column.position)
        found = new("GatherElements", pixels, new("Expand", index, each_channel), axis=2)
        if padding == "border":
            return found
        return new("Where", new("And", row.is_inside, column.is_inside), found, _ZERO)

    lines = []
    for row in rows:
        left, right = (new("Mul", pixel(row, column), column.weight) for column in columns)
        lines.append(new("Mul", new("Add", left, right), row.weight))
    shape = new("Concat", sizes_of(image, [0, 1]), sizes_of(grid, [1, 2]), axis=0)
    return [cast(new("Reshape", new("Add", *lines), shape, allowzero=1), DataType.FLOAT, dtype)]


def _neighbours(coordinate: Operand, size: Operand, aligns_corners: bool) -> list[_Neighbour]:
    """Return the positions before and after a coordinate, which runs from -1 to 1 across `size` pixels."""
    length = cast(size, DataType.INT64, DataType.FLOAT)
    last = new("Sub", length, _ONE)
    shifted = new("Add", coordinate, _ONE)
    if aligns_corners:
        place = new("Mul", new("Mul", shifted, _HALF), last)
    else:
        place = new("Mul", new("Sub", new("Mul", shifted, length), _ONE), _HALF)
    before = new("Floor", place)
    fraction = new("Sub", place, before)
    neighbours = []
    for position, weight in ((before, new("Sub", _ONE, fraction)), (new("Add", before, _ONE), fraction)):
        # A comparison is false for NaN, so even that gets a valid index.
        clamped = new("Min", new("Where", new("Greater", position, _ZERO), position, _ZERO), last)
        index = cast(clamped, DataType.FLOAT, DataType.INT64)
        neighbours.append(_Neighbour(index, weight, new("Equal", clamped, position)))
    return neighbours
