"""A target says what a runtime takes. Rewrites ask the record, never its name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from symdims._ops.attention import LAST_ATTENTION_KERNEL

KERNEL_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
SKIP_LAYER_NORM = "com.microsoft.SkipLayerNormalization"
SKIP_RMS_NORM = "com.microsoft.SkipSimplifiedLayerNormalization"


def _since(opset: int) -> range:
    return range(opset, 2**31)


_ALWAYS, _NEVER = _since(1), range(0)


@dataclass(frozen=True)
class Target:
    """The runtimes that the result is for. An operator or a form is illegal unless it is allowed here.

    docs/deploying.md has the fault behind each field.
    """

    name: str
    operators: Mapping[str, range]  # the fused operators to emit, each with the opsets at which to do so
    # These take about so many times as long as their parts. They are taken apart, and kept from being formed at load.
    avoids: Mapping[str, int] = field(default_factory=dict)
    makes_gemm_at_load: bool = True  # of a MatMul and its bias
    softmax_on_any_axis: bool = False  # in place of one on the last axis between two Transposes
    broadcast_skip: bool = False  # a skip norm whose skip lacks the batch
    half_skip_norm: bool = False  # a skip norm in float16
    attention_cache: bool = False  # a past and a present on an attention operator
    folded_groups_cache: bool = False  # the same where grouped heads have become further queries
    lowest_bias: bool = False  # the lowest float32 in the bias of MultiHeadAttention
    bias_without_batch: bool = False  # a bias of [1, heads or 1, queries, keys]
    bias_without_heads: range = _NEVER  # the opsets that may have one of [batch, 1, queries, keys]
    projection_biases: bool = False  # those of the queries, keys and values as one input of MultiHeadAttention
    key_padding_mask: bool = False  # that input of MultiHeadAttention, in place of a bias
    skips_padding: bool = False  # packing without a flag if no output changes, and a Loop around each attention
    soft_cap: bool = False  # on a standard Attention without a mask
    blocked_convolutions: bool = False  # fast kernels that take a 2-D Conv and no 1-D one
    slow_cubic_resize: bool = False  # many times slower than the MatMuls that do the same
    assumes_nonempty_attention: bool = False  # to have the standard Attention, for lack of another operator


_ATTENTION = {"Attention": range(23, LAST_ATTENTION_KERNEL + 1)}
# The web's WebGPU backend lacks these, and DirectML the last two. Each would be copied to the host and back.
_NOT_ON_EVERY_GPU = {
    "Sum": _since(8),
    "HardSwish": _since(14),
    "RMSNormalization": _since(23),
    "RotaryEmbedding": _since(23),
}
_STANDARD = {"LayerNormalization": _since(17), "Gelu": _since(20)}
_ONNX_RUNTIME = _STANDARD | {
    "LayerNormalization": _ALWAYS,  # it has these two in the default domain of every opset
    "SimplifiedLayerNormalization": _ALWAYS,
    "com.microsoft.Gelu": _ALWAYS,
    "com.microsoft.FastGelu": _ALWAYS,
    "com.microsoft.QuickGelu": _ALWAYS,
    "com.microsoft.RotaryEmbedding": _since(11),  # its positions take a Range
    "com.microsoft.MultiHeadAttention": _ALWAYS,
}

# ONNX Runtime from 1.20 on the CPU, CUDA, DirectML and the web. No BiasGelu: it makes that at load where it has one.
ORT = Target(
    "ort",
    _ONNX_RUNTIME | dict.fromkeys([SKIP_LAYER_NORM, SKIP_RMS_NORM], _ALWAYS),
    softmax_on_any_axis=True,
    attention_cache=True,
)
# Its CPU provider, from 1.20.
CPU = Target(
    "cpu",
    _ONNX_RUNTIME | _NOT_ON_EVERY_GPU | _ATTENTION,
    avoids={SKIP_LAYER_NORM: 7, SKIP_RMS_NORM: 2},  # as measured on 1.32
    broadcast_skip=True,
    half_skip_norm=True,
    attention_cache=True,
    folded_groups_cache=True,
    lowest_bias=True,
    bias_without_batch=True,
    bias_without_heads=_since(23),  # wrong before 1.21.1, and this opset needs 1.23
    projection_biases=True,
    key_padding_mask=True,
    skips_padding=True,
    soft_cap=True,
    blocked_convolutions=True,
    slow_cubic_resize=True,
)
# TensorRT and OpenVINO.
ONNX = Target(
    "onnx",
    _STANDARD | _NOT_ON_EVERY_GPU | _ATTENTION,
    makes_gemm_at_load=False,
    half_skip_norm=True,
    assumes_nonempty_attention=True,
)

TARGETS = {target.name: target for target in (ORT, CPU, ONNX)}
