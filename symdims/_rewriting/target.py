"""What each runtime takes. Rewrites ask the record, never its name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from symdims._inference.ops.attention import LAST_ATTENTION_KERNEL

KERNEL_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
SKIP_LAYER_NORM = "com.microsoft.SkipLayerNormalization"
SKIP_RMS_NORM = "com.microsoft.SkipSimplifiedLayerNormalization"


@dataclass(frozen=True)
class Target:
    """A runtime that the result is for. A fused operator is illegal unless it is listed here."""

    name: str
    operators: Mapping[str, range]  # the fused operators to emit, each with the opsets at which to do so
    avoids: tuple[str, ...] = ()  # slower than their parts: taken apart, and kept from being formed at load
    # At load, ONNX Runtime makes a skip norm of an Add and a LayerNormalization, whatever the norm's axis.
    fuses_skip_norm_at_load: bool = True


def _since(opset: int) -> range:
    return range(opset, 2**31)


_ALWAYS = _since(1)
_ATTENTION = {"Attention": range(23, LAST_ATTENTION_KERNEL + 1)}
_PORTABLE = {
    "LayerNormalization": _since(17),
    "Gelu": _since(20),
    "RMSNormalization": _since(23),
    "RotaryEmbedding": _since(23),
}
_ONNX_RUNTIME = _PORTABLE | {
    "LayerNormalization": _ALWAYS,  # it has these two in the default domain of every opset
    "SimplifiedLayerNormalization": _ALWAYS,
    "com.microsoft.Gelu": _ALWAYS,
    "com.microsoft.FastGelu": _ALWAYS,
    "com.microsoft.QuickGelu": _ALWAYS,
    "com.microsoft.RotaryEmbedding": _since(11),  # its positions take a Range
    "com.microsoft.Attention": _ALWAYS,
    "com.microsoft.MultiHeadAttention": _ALWAYS,
}

ORT = Target("ort", _ONNX_RUNTIME | dict.fromkeys([SKIP_LAYER_NORM, SKIP_RMS_NORM, "com.microsoft.BiasGelu"], _ALWAYS))
# No BiasGelu: ONNX Runtime makes it at load, unless it can give the bias to a quantized MatMul instead.
CPU = Target("cpu", _ONNX_RUNTIME | _ATTENTION, avoids=(SKIP_LAYER_NORM, SKIP_RMS_NORM))
ONNX = Target("onnx", _PORTABLE | _ATTENTION | {"Swish": range(24, 25)})  # ONNX Runtime has it for that opset alone

TARGETS = {target.name: target for target in (ORT, CPU, ONNX)}
