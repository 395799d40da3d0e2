"""These are the rules of ONNX Runtime's activations and gates, and of others that keep their input's shape."""

from __future__ import annotations

from symdims._algebra.expr import Dim, product
from symdims._ops.axis_maps import AxisSpec, equation, in_any_order
from symdims._ops.op import Op
from symdims._ops.registry import ANY, MICROSOFT, Trait, axis_map, contrib, declare, form, macs, rule
from symdims._ops.tensor import DataType, Tensor

declare("QuickGelu", domain=MICROSOFT, known=form(1, alpha=ANY))


@rule("Expm1", "GeGLU", "Log1p", "LogCumSumExp", "SwiGLU", traits=Trait.NO_MACS)
@contrib("BiasAdd", "BiasSoftmax", "GatedAdd", "ScaledSiLU", "Trilu", traits=Trait.NO_MACS)
@contrib("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "Inverse", "LongformerAttention", "MoE", "QMoE")
def same_shape(op: Op, x: Tensor) -> Tensor:
    return x.like()


@axis_map("Gelu", "QuickGelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def activation_axes(op: Op, y: Tensor, x: Tensor, bias: Tensor | None) -> AxisSpec:
    if bias is None:
        return equation("...->...", renumber=in_any_order)
    return equation("...c,c->...c")


@macs("MoE", "QMoE", domain=MICROSOFT)
def experts_macs(op: Op, y: Tensor, x: Tensor, router: Tensor, *rest: Tensor | None) -> Dim:
    """Each row visits `k` experts, which have up to three layers."""
    is_quantized = op.type == "QMoE"
    weights = rest[::3] if is_quantized else rest[::2]  # A bias, and scales if it is quantized, follow each.
    each: Dim = 0
    for layer, weight in enumerate(weights[:3], 1):
        if weight is None:
            continue
        count = product(weight.dims[1:])
        if is_quantized:  # A byte may hold several numbers.
            count *= 8 // (op.attr(f"fc{layer}_expert_weight_bits") or op.attr("expert_weight_bits", 4))
        each += count
    return product(x.dims[:-1]) * each * int(op.attr("k", 1))


@rule("BitCast")
def bit_cast(op: Op, x: Tensor) -> Tensor:
    return x.like(DataType(op.attr("to")))


@contrib("BiasSplitGelu", traits=Trait.NO_MACS)
def split_gelu(op: Op, x: Tensor) -> Tensor:
    return x.with_dims([*x.dims[:-1], x.dims[-1] // 2])


@contrib("LinearAttentionGate", traits=Trait.NO_MACS)
def linear_attention_gate(op: Op, x: Tensor) -> list[Tensor]:
    return [x.like(), x.like()]
