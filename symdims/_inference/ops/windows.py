"""Convolution and pooling. Where ONNX Runtime departs from the spec, these follow ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Dim, ceil_div, product
from symdims._inference.axes import Terms, axis_map, equation
from symdims._inference.costs import THREADS, bytes_of, scratch
from symdims._inference.ops.contrib import MICROSOFT
from symdims._inference.rules import Invalid, Op, rule
from symdims._inference.tensor import DataType, Tensor, Unknown

_CONV_BYTES_PER_THREAD = 1 << 16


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


@scratch("ConvInteger", "DeformConv")
def patches_scratch(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> list[Dim]:
    """The patches of one image."""
    return [bytes_of(x, product((*y.dims[2:], x.dims[1], *weight.dims[2:])))]


@scratch("Conv")
@scratch("FusedConv", domain=MICROSOFT)
def conv_scratch(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> list[Dim]:
    """The float kernel for up to three axes unfolds a few patches at a time, and none if each is one position."""
    if x.rank > 5 or x.dtype is not DataType.FLOAT:
        return patches_scratch(op, y, x, weight)
    is_pointwise = set(_windows(op, weight.dims[2:])) == {(1, 1, 0, 0)}
    return [] if is_pointwise else [_CONV_BYTES_PER_THREAD * THREADS]


@scratch("ConvTranspose")
def conv_transpose_scratch(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> list[Dim]:
    """The patches of one image and group."""
    return [bytes_of(x, product((*x.dims[2:], *weight.dims[1:])))]
