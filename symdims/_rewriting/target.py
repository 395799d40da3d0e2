"""What each runtime takes. Rewrites ask the record, never its name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

KERNEL_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
SKIP_LAYER_NORM = "com.microsoft.SkipLayerNormalization"
SKIP_RMS_NORM = "com.microsoft.SkipSimplifiedLayerNormalization"


@dataclass(frozen=True)
class Target:
    """A runtime that the result is for. A fused operator is illegal unless it is listed here."""

    name: str
    operators: Mapping[str, int]  # the fused operators to emit, each with the first opset at which to do so
    avoids: tuple[str, ...] = ()  # slower than their parts: taken apart, and kept from being formed at load
    # At load, ONNX Runtime makes a skip norm of an Add and a LayerNormalization, whatever the norm's axis.
    fuses_skip_norm_at_load: bool = True


_PORTABLE = {"LayerNormalization": 17, "Gelu": 20, "RMSNormalization": 23, "RotaryEmbedding": 23}
_ONNX_RUNTIME = _PORTABLE | {
    "LayerNormalization": 1,  # it has these two in the default domain of every opset
    "SimplifiedLayerNormalization": 1,
    "com.microsoft.Gelu": 1,
    "com.microsoft.FastGelu": 1,
    "com.microsoft.QuickGelu": 1,
    "com.microsoft.RotaryEmbedding": 11,  # its positions take a Range
    "com.microsoft.Attention": 1,
    "com.microsoft.MultiHeadAttention": 1,
}

ORT = Target("ort", _ONNX_RUNTIME | {SKIP_LAYER_NORM: 1, SKIP_RMS_NORM: 1, "com.microsoft.BiasGelu": 1})
# No BiasGelu: ONNX Runtime makes it at load, unless it can give the bias to a quantized MatMul instead.
CPU = Target("cpu", _ONNX_RUNTIME | {"Attention": 23}, avoids=(SKIP_LAYER_NORM, SKIP_RMS_NORM))
ONNX = Target("onnx", _PORTABLE | {"Attention": 23, "Swish": 24})

TARGETS = {target.name: target for target in (ORT, CPU, ONNX)}
