"""Activations, gates, and other operators that keep their input's shape."""

from __future__ import annotations

from symdims._algebra.expr import Dim, product, total
from symdims._inference.axes import Terms, axis_map, equation, in_any_order
from symdims._inference.costs import bytes_of, macs, scratch, without_products
from symdims._inference.ops.contrib import MICROSOFT, contrib
from symdims._inference.rules import Op, rule
from symdims._inference.tensor import DataType, Tensor

_KEEP_SHAPE = """BiasAdd BiasGelu BiasSoftmax FastGelu GatedAdd Gelu Inverse LongformerAttention MoE QMoE QuickGelu
    ScaledSiLU Trilu"""


@rule("Expm1", "GeGLU", "Log1p", "LogCumSumExp", "SwiGLU")
@contrib(*_KEEP_SHAPE.split())
def same_shape(op: Op, x: Tensor) -> Tensor:
    return x.like()


@rule("BitCast")
def bit_cast(op: Op, x: Tensor) -> Tensor:
    return x.like(DataType(op.attr("to")))


@contrib("BiasSplitGelu")
def split_gelu(op: Op, x: Tensor) -> Tensor:
    return x.with_dims([*x.dims[:-1], x.dims[-1] // 2])


@contrib("LinearAttentionGate")
def linear_attention_gate(op: Op, x: Tensor) -> list[Tensor]:
    return [x.like(), x.like()]


@axis_map("Gelu", "QuickGelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def activation_axes(op: Op, y: Tensor, x: Tensor, bias: Tensor | None) -> Terms:
    return equation("...->...", renumber=in_any_order) if bias is None else equation("...c,c->...c")


without_products("Expm1 GeGLU Log1p LogCumSumExp SwiGLU BitCast")
without_products("BiasAdd BiasSoftmax GatedAdd ScaledSiLU Trilu BiasSplitGelu LinearAttentionGate", MICROSOFT)


@macs("MoE", "QMoE", domain=MICROSOFT)
def experts_macs(op: Op, y: Tensor, x: Tensor, router: Tensor, *rest: Tensor | None) -> Dim:
    """Each row visits `k` experts. A byte of a quantized weight may hold several numbers."""
    is_packed = op.type == "QMoE"
    bits = [op.attr(f"fc{n}_expert_weight_bits") or op.attr("expert_weight_bits", 4) for n in (1, 2, 3)]
    layers = zip(rest[:: 3 if is_packed else 2], bits)
    each = total(product(w.dims[1:]) * (8 // width if is_packed else 1) for w, width in layers if w is not None)
    return product(x.dims[:-1]) * each * int(op.attr("k", 1))


@scratch("BiasGelu", "FastGelu", domain=MICROSOFT)
def biased_scratch(op: Op, y: Tensor, x: Tensor, bias: Tensor | None) -> list[Dim]:
    return [] if bias is None else [bytes_of(y)]
