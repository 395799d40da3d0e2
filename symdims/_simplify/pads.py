"""These rules drop a Pad that adds nothing, and let a layer absorb the zero padding before it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._graph.quantized_groups import is_dequantized
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand, producer, sole_user
from symdims._rewriter.matching import are_positive, attributes_of, copy_node, known_rank
from symdims._rewriter.plan import Plan, new
from symdims._simplify.matching import read_weight


def _pad_amounts(context: RewriteContext, pad: ir.Node) -> Sequence[int] | None:
    """Return the `pads` of a Pad of any opset, if they are constant."""
    pads = optional_operand(pad, 1)
    if pads is None:
        return pad.attributes.get_ints("pads")
    return context[pads].ints


@on("Pad")
def drop_empty_pad(context: RewriteContext) -> Plan | None:
    """Rewrite `Pad(x, zeros) -> x`."""
    amounts = _pad_amounts(context, context.node)
    if amounts is None or any(amounts):
        return None
    return context.replace(context.node.inputs[0])


@on("Conv", "ConvTranspose", "AveragePool")
def absorb_pad(context: RewriteContext) -> Plan | None:
    """Rewrite `Conv(Pad(x, p), pads=q) -> Conv(x, pads=p + q)`, and likewise for the other two."""
    node = context.node
    found = _zero_padding(context, operand(node, 0))
    if not found:
        return None
    x, before, after = found
    attributes = attributes_of(node)
    if len(before) < 3 or any(before[:2] + after[:2]):  # only spatial axes can be padded
        return None
    if attributes.pop("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    amounts = before[2:] + after[2:]
    own = attributes.get("pads", [0] * len(amounts))
    if len(own) != len(amounts) or ("auto_pad" in node.attributes and any(own)):
        return None
    # Unlike a Conv, the other two refuse an empty image.
    if node.op_type != "Conv" and not are_positive(context, context.dims(x)[2:]):
        return None
    pads = np.add(own, amounts).tolist()
    if node.op_type == "ConvTranspose":
        # Its own pads are cut off the result, to which each input position adds a stride.
        strides = [*attributes.get("strides", [1] * (len(own) // 2))] * 2
        pads = [mine - amount * stride for mine, amount, stride in zip(own, amounts, strides)]
        if len(pads) != len(own) or min(pads) < 0 or "output_shape" in attributes:
            return None
    elif node.op_type == "AveragePool":
        if attributes.get("ceil_mode") or (any(own) and not attributes.get("count_include_pad")):
            return None
        if set(attributes.get("dilations", [1])) != {1}:
            return None
        kernel = [*attributes.get("kernel_shape", [0])]
        if any(pad >= size for pad, size in zip(pads, kernel * 2)):
            return None
        attributes["count_include_pad"] = 1
    attributes["pads"] = pads
    return context.replace(new(node.op_type, x, *node.inputs[1:], **attributes))


@on("Gemm", "MatMul", after=["Pad"])
def drop_rows_that_meet_zeros(context: RewriteContext) -> Plan | None:
    """Rewrite `MatMul(Pad(x, p columns), w) -> MatMul(x, w[:-p])`."""
    node = context.node
    weight = operand(node, 1)
    found = _zero_padding(context, operand(node, 0))
    if not found or known_rank(context[weight]) != 2 or not sole_user(weight):
        return None
    x, before, after = found
    if (
        node.attributes.get_int("transA")
        or any(before[:-1] + after[:-1])
        or not are_positive(context, context.dims(x)[-1:])
    ):
        return None
    matrix = read_weight(context, weight)
    if matrix is None:
        return None
    axis = 1 if node.attributes.get_int("transB") else 0
    kept = matrix.take(range(before[-1], matrix.shape[axis] - after[-1]), axis)
    return context.replace(copy_node(node, x, context.storage.hold(kept), *node.inputs[2:]))


def _zero_padding(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, list[int], list[int]] | None:
    """Return `x` if `value` is `Pad(x)`, with the number of zeros before and after it on each axis."""
    pad = producer(value, "Pad")
    if not pad or pad.attributes.get_string("mode", "constant") != "constant" or context.is_frozen(pad):
        return None
    x = operand(pad, 0)
    fill = optional_operand(pad, 2)
    number = context[fill].fill if fill else pad.attributes.get_float("value", 0.0)
    # Without the Pad, the reader of a DequantizeLinear would become part of a quantized group.
    if number != 0 or is_dequantized(x):
        return None
    rank = known_rank(context[x])
    amounts = _pad_amounts(context, pad)
    given_axes = optional_operand(pad, 3)
    axes = context[given_axes].ints if given_axes else range(rank)
    if not rank or not amounts or not axes or len(amounts) != 2 * len(axes) or min(amounts) < 0:
        return None
    before = [0] * rank
    after = [0] * rank
    for axis, first, last in zip(axes, amounts, amounts[len(axes) :]):
        before[axis % rank] = first
        after[axis % rank] = last
    return x, before, after
