"""Convolution, pooling and resizing. Where ONNX Runtime departs from the spec, these follow ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Dim, ceil_div, product
from symdims._inference.axes import Terms, apart_from, axis_map, equation
from symdims._inference.costs import bytes_of, scratch
from symdims._inference.ops import arithmetic, reals
from symdims._inference.ops.creation import sizes_in
from symdims._inference.rules import Invalid, Op, rule
from symdims._inference.tensor import DataType, Element, Real, Tensor, Unknown


def _windows(op: Op, kernel: Sequence[Dim]) -> list[tuple[Dim, int, int, int]]:
    """For each spatial axis: the window's extent, the stride, and the padding before and after."""
    count = len(kernel)
    pads = (op.attr("auto_pad", "NOTSET") in ("NOTSET", "") and op.attr("pads")) or [0] * 2 * count
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, op.attr("dilations") or [1] * count)]
    return list(zip(extents, op.attr("strides") or [1] * count, pads[:count], pads[count:], strict=True))


def _pads_to_same(op: Op) -> bool:
    return op.attr("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _spatial(x: Tensor, kernel: Sequence[Dim]) -> tuple[Dim, ...]:
    if x.rank != len(kernel) + 2:
        raise Invalid(f"its input has rank {x.rank}, not {len(kernel) + 2}")
    return x.dims[2:]


def conv_dims(op: Op, x: Tensor, weight: Tensor) -> list[Dim]:
    kernel = weight.dims[2:]
    dims = [x.dims[0], weight.dims[0]]
    for length, (extent, stride, before, after) in zip(_spatial(x, kernel), _windows(op, kernel)):
        dims.append(ceil_div(length, stride) if _pads_to_same(op) else (length + before + after - extent) // stride + 1)
        op.require_at_least(dims[-1], 1)
    op.equal(x.dims[1], weight.dims[1] * op.attr("group", 1))
    return dims


@rule("Conv")
def conv(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    if x.shape is None:
        return x.with_dims([Unknown(), weight.dims[0], *(Unknown(1) for _ in weight.dims[2:])], weight.dtype)
    return x.with_dims(conv_dims(op, x, weight), weight.dtype)


@rule("ConvTranspose")
def conv_transpose(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    kernel = weight.dims[2:]
    op.equal(x.dims[1], weight.dims[0])
    dims = [x.dims[0], weight.dims[1] * op.attr("group", 1)]
    if given := op.attr("output_shape"):
        return x.with_dims([*dims, *given[-len(kernel) :]])
    extras = op.attr("output_padding") or [0] * len(kernel)
    for length, extra, (extent, stride, before, after) in zip(_spatial(x, kernel), extras, _windows(op, kernel)):
        full = (length - 1) * stride + extra + extent
        dims.append(op.min(full, length * stride) if _pads_to_same(op) else full - before - after)
        op.require_at_least(dims[-1], 1)
    return x.with_dims(dims)


def _require_unless_no_batch(op: Op, x: Tensor) -> None:
    for length in x.dims[1:]:
        op.require(at_least(length, 1), equals(x.dims[0], 0))


def pool_dims(op: Op, x: Tensor) -> list[Dim | Unknown]:
    kernel = op.attr("kernel_shape")
    _require_unless_no_batch(op, x)
    dims: list[Dim | Unknown] = list(x.dims[:2])
    for length, size, (extent, stride, before, after) in zip(_spatial(x, kernel), kernel, _windows(op, kernel)):
        if _pads_to_same(op):
            # ONNX Runtime pads as if there were no dilation, and the spec does not.
            key = (op.type, length, size, extent, stride, op.attr("ceil_mode"), op.attr("auto_pad"))
            dims.append(ceil_div(length, stride) if extent == size else Unknown(key=key))
            continue
        room = length + before + after - extent
        if op.attr("ceil_mode", 0):  # a last window that starts past the data is dropped
            count = ceil_div(room, stride) + 1
            count = op.max(op.min(count, ceil_div(length + before, stride)), count - 1)
        else:  # rounding toward zero lets a window hang over a short input
            count = op.max(room, 0) // stride - op.max(-room, 0) // stride + 1
        op.require_at_least(count, 0)
        dims.append(count)
    return dims


@rule("AveragePool", "LpPool", "MaxPool")
def pool(op: Op, x: Tensor) -> tuple[Tensor, Tensor]:
    dims = pool_dims(op, x)
    return x.with_dims(dims), x.with_dims(dims, DataType.INT64)


@rule("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(op: Op, x: Tensor) -> Tensor:
    _require_unless_no_batch(op, x)
    return x.with_dims(x.dims[:2] + (1,) * (x.rank - 2))


@rule("Resize", "Upsample")
def resize(op: Op, x: Tensor, *inputs: Tensor | None) -> Tensor:
    has_roi = op.type == "Resize" and op.version >= 11
    scales, sizes = (None if t is None or t.shape == (0,) else t for t in (*inputs[has_roi:], None, None)[:2])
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


@axis_map("Conv")
def conv_axes(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> Terms:
    text = "bc*,nc*,n->bn*" if op.attr("group", 1) == 1 else "b*->b*"
    return equation(text, macs=y.size * product(weight.dims[1:]))


@axis_map("ConvTranspose")
def conv_transpose_axes(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> Terms:
    return equation("b*->b*", macs=x.size * product(weight.dims[1:]))


@axis_map("AveragePool", "LpPool", "MaxPool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def pool_axes(op: Op, y: Tensor) -> Terms | None:
    """The indices of a MaxPool count through all axes."""
    return equation("bc*->bc*") if op.output_count == 1 else None


@axis_map("Resize")
def resize_axes(op: Op, y: Tensor, x: Tensor, *inputs: Tensor | None) -> Terms | None:
    first = 1 + (op.version >= 11)
    scales, sizes = (None if t is None or t.shape == (0,) else t for t in (*inputs[first - 1 :], None, None)[:2])
    mode = op.attr("coordinate_transformation_mode", "")
    if op.attr("axes") or op.attr("keep_aspect_ratio_policy", "stretch") != "stretch" or mode.startswith("tf_"):
        return None
    if sizes is not None:
        labels = apart_from([axis for axis in range(x.rank) if not op.table.equal(x.dims[axis], y.dims[axis])], x.rank)
        return Terms([labels], [labels], target=3)
    if scales is None or (factors := scales.elements) is None:
        return None
    labels = apart_from([axis for axis, factor in enumerate(factors) if factor != 1], x.rank)

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any] | None:
        """The kernels interpolate along the last two of four axes."""
        moved = [dict(zip(to, factors)).get(axis, 1.0) for axis in range(rank)]
        is_plain = all(isinstance(factor, float) for factor in moved) and (inputs[0] is None or inputs[0].shape == (0,))
        return {first: moved} if is_plain and rank == 4 and moved[:2] == [1, 1] else None

    return Terms([labels], [labels], renumber=renumber)


@scratch("ConvTranspose")
def conv_transpose_scratch(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> list[Dim]:
    """The patches of one image and group."""
    return [bytes_of(x, product((*x.dims[2:], *weight.dims[1:])))]
