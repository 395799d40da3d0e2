"""Fused, quantized and re-laid-out forms of convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

from symdims._algebra.expr import Dim, ceil_div, maximum, product
from symdims._inference.costs import macs, scratch, without_products
from symdims._inference.ops.contrib import MICROSOFT, contrib
from symdims._inference.ops.windows import conv_dims, pool_dims
from symdims._inference.rules import Op, rule
from symdims._inference.tensor import DataType, Tensor, Unknown

_BLOCKED = "com.microsoft.nchwc"
_WIDEST_BLOCK = 16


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


@contrib("NhwcMaxPool", "QLinearAveragePool")
@contrib("AveragePool", "MaxPool", domain=_BLOCKED)
def pool(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(_in_own_layout(op, pool_dims(op, _to_channels_first(op, x))))


@contrib("QLinearGlobalAveragePool")
@contrib("GlobalAveragePool", "GlobalMaxPool", domain=_BLOCKED)
def pool_globally(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(_in_own_layout(op, _to_channels_first(op, x).dims[:2] + (1,) * (x.rank - 2)))


@contrib("ReorderInput", domain=_BLOCKED)
def to_blocks(op: Op, x: Tensor) -> Tensor:
    """The channels are padded to whole blocks, whose width depends on the processor."""
    batch, channels, *spatial = _to_channels_first(op, x).dims
    most = ceil_div(channels, _WIDEST_BLOCK) * _WIDEST_BLOCK
    return x.with_dims([batch, channels if most == channels else Unknown(channels, most), *spatial])


@contrib("ReorderOutput", domain=_BLOCKED)
def from_blocks(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(_in_own_layout(op, [x.dims[0], op.attr("channels"), *x.dims[2:]]))


@contrib("Conv", domain=_BLOCKED)
def blocked_conv(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    """The input's channels may be padded, so nothing is demanded of them."""
    matching = x.with_dims([x.dims[0], weight.dims[1] * op.attr("group", 1), *x.dims[2:]])
    return x.with_dims(conv_dims(op, matching, weight))


@contrib("Upsample", domain=_BLOCKED)
def blocked_upsample(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(dim * scale for dim, scale in zip(x.dims, op.attr("scales"), strict=True))


without_products("NhwcMaxPool QLinearAveragePool QLinearGlobalAveragePool", MICROSOFT)
without_products("AveragePool MaxPool GlobalAveragePool GlobalMaxPool ReorderInput ReorderOutput Upsample", _BLOCKED)


@macs("ConvInteger", "QLinearConv", "DeformConv")
@macs("FusedConv", "NhwcFusedConv", "NhwcConv", "QLinearConv", domain=MICROSOFT)
@macs("Conv", domain=_BLOCKED)
def conv_variant_macs(op: Op, y: Tensor, *inputs: Tensor) -> Dim:
    return y.size * product(inputs[3 if op.type == "QLinearConv" else 1].dims[1:])


@scratch("QLinearConv")
@scratch("QLinearConv", domain=MICROSOFT)
def qlinear_conv_scratch(op: Op, y: Tensor, x: Tensor, scale: Tensor, zero: Tensor, weight: Tensor) -> list[Dim]:
    """One image's sums in int32 and its patches. The kernel for signed weights has pointers for the whole batch."""
    _, channels, *positions = _to_channels_first(op, y).dims
    taps = product((*positions, *weight.dims[2:]))
    depth = weight.dims[1] * op.attr("group", 1)
    is_symmetric = weight.dtype is DataType.INT8 and depth % 4 == 0 and product(weight.dims[2:]) != 1
    return [4 * channels * product(positions), taps * maximum(8 * y.dims[0] if is_symmetric else 8, depth)]


@scratch("QLinearAveragePool", domain=MICROSOFT)
def quantized_pool_scratch(op: Op, y: Tensor, x: Tensor) -> list[Dim]:
    return [4 * x.size]
