"""A quantized group is `DequantizeLinear -> operator -> QuantizeLinear`.

A runtime makes one integer kernel of such a group, so rewrites must leave it whole.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


def is_dequantized(value: ir.Value | None) -> bool:
    """Return whether a DequantizeLinear computes `value`."""
    if value is None:
        return False
    node = value.producer()
    return node is not None and node.op_type == "DequantizeLinear"


def feeds_quantizer(value: ir.Value) -> bool:
    """Return whether a QuantizeLinear reads `value`."""
    return any(user.op_type == "QuantizeLinear" for user, _ in value.uses())


def in_quantized_group(node: ir.Node, inputs: Iterable[ir.Value | None]) -> bool:
    """Return whether a change to these inputs of `node` may break up a quantized group."""
    return node.op_type in QUANTIZERS or any(map(is_dequantized, inputs))
