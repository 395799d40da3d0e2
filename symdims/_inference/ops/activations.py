"""Activations, gates, and other operators that keep their input's shape."""

from __future__ import annotations

from symdims._inference.axes import Terms, axis_map, equation, in_any_order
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
