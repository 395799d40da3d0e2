"""Resize, as ONNX Runtime computes its sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symdims._algebra.expr import Dim, product, total
from symdims._inference.axes import Terms, apart_from, axis_map, equation
from symdims._inference.costs import bytes_of, heap, scratch
from symdims._inference.ops import arithmetic, reals
from symdims._inference.ops.creation import sizes_in
from symdims._inference.rules import Op, rule
from symdims._inference.tensor import DataType, Element, Real, Tensor, Unknown


def resize_operands(op: Op, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The region, the scales and the sizes. An empty one is left out."""
    given = inputs if op.type == "Resize" and op.version >= 11 else (None, *inputs)
    return [None if each is None or each.shape == (0,) else each for each in (*given, None, None, None)[:3]]


@rule("Resize", "Upsample")
def resize(op: Op, x: Tensor, *inputs: Tensor | None) -> Tensor:
    _, scales, sizes = resize_operands(op, inputs)
    axes = op.axes(op.attr("axes") or range(x.rank), x)
    new: Sequence[Dim | Unknown] = [Unknown() for _ in axes]
    if sizes is not None:
        if op.attr("keep_aspect_ratio_policy", "stretch") == "stretch":
            new = sizes_in(sizes)
            for size in sizes.symbolic_ints or ():
                op.require_at_least(size, 0)
        elif sizes.ints and (static := x.with_dims(x.dims[axis] for axis in axes).static) and all(static):
            ratios = np.array(sizes.ints, np.float32) / np.array(static, np.float32)
            ratio = ratios.min() if op.attr("keep_aspect_ratio_policy") == "not_larger" else ratios.max()
            new = [int(float(ratio * np.float32(length)) + 0.5) for length in static]
    elif factors := op.attr("scales") if scales is None else scales.elements:
        new = [_scaled(op, x.dims[axis], factor) for axis, factor in zip(axes, factors, strict=True)]
    elif scales is not None and scales.columns:  # those that are known still settle their axes
        known = [span[0] if span and span[0] == span[1] else None for span in scales.columns]
        new = [Unknown() if factor is None else _scaled(op, x.dims[axis], factor) for axis, factor in zip(axes, known)]
    changed = dict(zip(axes, new, strict=True))
    return x.with_dims(changed.get(axis, dim) for axis, dim in enumerate(x.dims))


def _scaled(op: Op, length: Dim, factor: Element) -> Dim | Unknown:
    """The product is taken in float32: 10 * 0.7 is 7 there, and just below it in double."""
    if factor == 1:
        return length
    if isinstance(length, int) and isinstance(factor, float):
        return int(np.float32(length) * np.float32(factor))
    exact = arithmetic.compute(op, "Mul", DataType.FLOAT, Real(length, 1, ()), factor)
    result = reals.to_integer(op, exact) if isinstance(exact, Real) else None
    return Unknown(key=("Resize", length, factor)) if result is None else result


@axis_map("Resize", "Upsample")
def resize_axes(op: Op, y: Tensor, x: Tensor, *inputs: Tensor | None) -> Terms | None:
    roi, scales, sizes = resize_operands(op, inputs)
    mode, named = op.attr("coordinate_transformation_mode", ""), op.attr("axes")
    if mode == "tf_crop_and_resize" or (mode.startswith("tf_") and op.attr("nearest_mode") != "floor"):
        return None  # these shift an axis that keeps its size too
    if named:
        return None if 0 in op.axes(named, x) else equation("b*->b*")
    if sizes is not None:
        resized = [axis for axis in range(x.rank) if not op.table.equal(x.dims[axis], y.dims[axis])]
        labels = apart_from(resized, x.rank)
        return (
            Terms([labels], [labels], target=3) if op.attr("keep_aspect_ratio_policy", "stretch") == "stretch" else None
        )
    if (factors := op.attr("scales") if scales is None else scales.elements) is None:
        return None
    labels = apart_from([axis for axis, factor in enumerate(factors) if factor != 1], x.rank)

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any] | None:
        """The kernels interpolate along the last two of four axes."""
        moved = [dict(zip(to, factors)).get(axis, 1.0) for axis in range(rank)]
        is_plain = all(isinstance(factor, float) for factor in moved) and roi is None and op.type == "Resize"
        return {1 + (op.version >= 11): moved} if is_plain and rank == 4 and moved[:2] == [1, 1] else None

    return Terms([labels], [labels], renumber=renumber)


def _is_channels_last(x: Tensor, y: Tensor) -> bool:
    return x.rank == 4 and x.dims[1] != y.dims[1]


def _filters(op: Op, x: Tensor, y: Tensor) -> bool:
    """Whether the antialias kernel runs, which goes axis by axis from the last."""
    return bool(op.attr("antialias")) or (op.attr("mode") == "cubic" and _is_channels_last(x, y))


@scratch("Resize", "Upsample")
def resize_scratch(op: Op, y: Tensor, x: Tensor) -> list[Dim]:
    """Tables of positions and weights, and the images that are resized along some of the axes."""
    if not _filters(op, x, y):
        return [24 * total(y.dims[-3:])] if op.attr("mode") in ("linear", "bilinear") else []
    steps = 2 if x.rank % 2 or _is_channels_last(x, y) else 1
    images = [bytes_of(y, product(x.dims[:-done] + y.dims[-done:])) for done in range(1, steps + 1)]
    return [*(16 * (old + new) for old, new in zip(x.dims[-3:], y.dims[-3:])), *images]


@heap("Resize", "Upsample")
def resize_heap(op: Op, y: Tensor, x: Tensor) -> Dim:
    """Indices along each axis. The plain cubic kernel has hash tables of its weights and of one image's rows."""
    if _filters(op, x, y):
        return 24 * total(y.dims)
    return 192 * total(y.dims) + 48 * x.dims[-2] * y.dims[-1] if op.attr("mode") == "cubic" else 8 * total(y.dims)
