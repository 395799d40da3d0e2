"""These are the rules of convolution and pooling, with their fused, quantized and blocked forms.

Where ONNX Runtime departs from the spec, they follow ONNX Runtime.
"""

from __future__ import annotations

from collections.abc import Sequence

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Dim, ceil_div, product
from symdims._ops.axis_maps import AxisSpec, equation, per_sample
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, FLAG, MICROSOFT, Trait, axis_map, contrib, form, macs, rule
from symdims._ops.tensor import DataType, Tensor, Unknown

_CONV_ATTRIBUTES = dict.fromkeys(["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"], ANY)
_BLOCKED = "com.microsoft.nchwc"
_WIDEST_BLOCK = 16


def _windows(op: Op, kernel: Sequence[Dim]) -> list[tuple[Dim, int, int, int]]:
    """Return for each spatial axis the window's extent, the stride, and the padding before and after."""
    count = len(kernel)
    pads = op.attr("pads")
    if not pads or op.attr("auto_pad", "NOTSET") not in ("NOTSET", ""):
        pads = [0] * 2 * count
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
        if _pads_to_same(op):
            dims.append(ceil_div(length, stride))
        else:
            dims.append((length + before + after - extent) // stride + 1)
        op.require_at_least(dims[-1], 1)
    op.equal(x.dims[1], weight.dims[1] * op.attr("group", 1))
    return dims


@rule("Conv", known=form(3, **_CONV_ATTRIBUTES))
def conv(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    if x.shape is None:
        return x.with_dims([Unknown(), weight.dims[0], *(Unknown(1) for _ in weight.dims[2:])], weight.dtype)
    return x.with_dims(conv_dims(op, x, weight), weight.dtype)


@axis_map("Conv")
def conv_axes(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> AxisSpec:
    text = "bc*,nc*,n->bn*" if op.attr("group", 1) == 1 else "b*->b*"
    return equation(text, macs=conv_macs(op, y, x, weight))


@rule("ConvTranspose", known=form(3, **_CONV_ATTRIBUTES, output_padding=ANY, output_shape=ANY))
def conv_transpose(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    kernel = weight.dims[2:]
    op.equal(x.dims[1], weight.dims[0])
    dims = [x.dims[0], weight.dims[1] * op.attr("group", 1)]
    given = op.attr("output_shape")
    if given:
        return x.with_dims([*dims, *given[-len(kernel) :]])
    extras = op.attr("output_padding") or [0] * len(kernel)
    for length, extra, (extent, stride, before, after) in zip(_spatial(x, kernel), extras, _windows(op, kernel)):
        full = (length - 1) * stride + extra + extent
        dims.append(op.min(full, length * stride) if _pads_to_same(op) else full - before - after)
        op.require_at_least(dims[-1], 1)
    return x.with_dims(dims)


@axis_map("ConvTranspose")
def conv_transpose_axes(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> AxisSpec:
    return equation("b*->b*", macs=x.size * product(weight.dims[1:]))


def _require_unless_no_batch(op: Op, x: Tensor) -> None:
    """Demand that no axis but the batch is empty, unless the batch is empty too."""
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


@rule("LpPool")
@rule(
    "AveragePool",
    "MaxPool",
    known=form(
        1,
        kernel_shape=ANY,
        strides=ANY,
        pads=ANY,
        dilations=ANY,
        ceil_mode=FLAG,
        count_include_pad=FLAG,
        storage_order=ANY,
    ),
)
def pool(op: Op, x: Tensor) -> tuple[Tensor, Tensor]:
    dims = pool_dims(op, x)
    return x.with_dims(dims), x.with_dims(dims, DataType.INT64)


@rule("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(op: Op, x: Tensor) -> Tensor:
    _require_unless_no_batch(op, x)
    return x.with_dims(x.dims[:2] + (1,) * (x.rank - 2))


@axis_map("AveragePool", "LpPool", "MaxPool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def pool_axes(op: Op, y: Tensor) -> AxisSpec | None:
    """The indices of a MaxPool count through all axes."""
    return equation("bc*->bc*") if op.output_count == 1 else None


def _is_channels_last(op: Op) -> bool:
    return op.type.startswith("Nhwc") or bool(op.attr("channels_last"))


def _to_channels_first(op: Op, x: Tensor) -> Tensor:
    return x.with_dims([x.dims[0], x.dims[-1], *x.dims[1:-1]]) if _is_channels_last(op) else x


def _in_own_layout(op: Op, dims: Sequence[Dim | Unknown]) -> Sequence[Dim | Unknown]:
    return [dims[0], *dims[2:], dims[1]] if _is_channels_last(op) else dims


@contrib("FusedConv", "NhwcFusedConv")
def fused_conv(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    return x.with_dims(_in_own_layout(op, conv_dims(op, _to_channels_first(op, x), weight)))


@contrib("NhwcConv")
def nhwc_conv(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    """Here the weight has its channels last too."""
    return fused_conv(op, x, _to_channels_first(op, weight))


@rule("ConvInteger")
def conv_integer(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    return x.with_dims(conv_dims(op, x, weight), DataType.INT32)


@rule("QLinearConv")
@contrib("QLinearConv", dtypes=(7,))
def qlinear_conv(op: Op, *inputs: Tensor) -> Tensor:
    return Tensor(inputs[7].dtype, fused_conv(op, inputs[0], inputs[3]).shape)


@axis_map("ConvInteger", "QLinearConv")
def quantized_conv_axes(op: Op, y: Tensor, *inputs: Tensor) -> AxisSpec:
    return equation("b*->b*", macs=conv_macs(op, y, *inputs))


@macs("ConvInteger", "QLinearConv", "DeformConv", "CausalConvWithState")
@macs("FusedConv", "NhwcFusedConv", "NhwcConv", "QLinearConv", "CausalConvWithState", domain=MICROSOFT)
@macs("Conv", domain=_BLOCKED)
def conv_macs(op: Op, y: Tensor, *inputs: Tensor) -> Dim:
    return y.size * product(inputs[3 if op.type == "QLinearConv" else 1].dims[1:])


@contrib("NhwcMaxPool", "QLinearAveragePool", traits=Trait.NO_MACS)
@contrib("AveragePool", "MaxPool", domain=_BLOCKED, traits=Trait.NO_MACS)
def pool_variant(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(_in_own_layout(op, pool_dims(op, _to_channels_first(op, x))))


@contrib("QLinearGlobalAveragePool", traits=Trait.NO_MACS)
@contrib("GlobalAveragePool", "GlobalMaxPool", domain=_BLOCKED, traits=Trait.NO_MACS)
def pool_globally(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(_in_own_layout(op, _to_channels_first(op, x).dims[:2] + (1,) * (x.rank - 2)))


axis_map("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)(per_sample)


@contrib("ReorderInput", domain=_BLOCKED, traits=Trait.NO_MACS)
def to_blocks(op: Op, x: Tensor) -> Tensor:
    """The channels are padded to whole blocks, whose width depends on the processor."""
    batch, channels, *spatial = _to_channels_first(op, x).dims
    most = ceil_div(channels, _WIDEST_BLOCK) * _WIDEST_BLOCK
    return x.with_dims([batch, channels if most == channels else Unknown(channels, most), *spatial])


@contrib("ReorderOutput", domain=_BLOCKED, traits=Trait.NO_MACS)
def from_blocks(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(_in_own_layout(op, [x.dims[0], op.attr("channels"), *x.dims[2:]]))


@contrib("Conv", domain=_BLOCKED)
def blocked_conv(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    """The input's channels may be padded, so nothing is demanded of them."""
    matching = x.with_dims([x.dims[0], weight.dims[1] * op.attr("group", 1), *x.dims[2:]])
    return x.with_dims(conv_dims(op, matching, weight))


@contrib("Upsample", domain=_BLOCKED, traits=Trait.NO_MACS)
def blocked_upsample(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(dim * scale for dim, scale in zip(x.dims, op.attr("scales"), strict=True))
