"""A Pad with zeros goes into the node that reads it, where that can pad for itself."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._rewriter.context import RewriteContext, on, operand, optional_operand, producer, sole_user
from symdims._rewriter.plan import Plan, new
from symdims._simplify.weights import attributes_of


@on("Conv", "ConvTranspose", "AveragePool")
def absorb_pad(context: RewriteContext) -> Plan | None:
    node = context.node
    if (found := _zero_padding(context, operand(node, 0))) is None:
        return None
    (x, before, after), attributes = found, attributes_of(node)
    if (
        len(before) < 3
        or any(before[:2] + after[:2])
        or attributes.pop("auto_pad", "NOTSET") not in ("NOTSET", "VALID")
    ):
        return None
    amounts = before[2:] + after[2:]
    own = attributes.get("pads", [0] * len(amounts))
    if len(own) != len(amounts) or ("auto_pad" in node.attributes and any(own)):
        return None
    if (pads := _joined(node.op_type, attributes, list(own), amounts)) is None:
        return None
    is_filled = all(context.table.at_least(dim, 1) for dim in context.dims(x)[2:])
    if node.op_type != "Conv" and not is_filled:  # a pool refuses an empty map
        return None
    attributes |= {"pads": pads, "count_include_pad": 1 if node.op_type == "AveragePool" else None}
    return Plan({node.outputs[0]: new(node.op_type, x, *node.inputs[1:], **attributes)})


@on("Gemm", "MatMul", after=["Pad"])
def drop_rows_that_meet_zeros(context: RewriteContext) -> Plan | None:
    """The columns that a Pad adds to the input take rows of the weight out of the product."""
    node, padded, weight = context.node, operand(context.node, 0), operand(context.node, 1)
    found, stored = _zero_padding(context, padded), context.stored(weight)
    if found is None or stored is None or len(stored.shape) != 2 or sole_user(weight) is None:
        return None
    (x, before, after), attributes = found, attributes_of(node)
    if attributes.get("transA") or any(before[:-1] + after[:-1]) or not context.table.at_least(context.dims(x)[-1], 1):
        return None
    if (matrix := context.editor.storage.read(stored)) is None or not np.isfinite(matrix).all():
        return None
    axis = int(bool(attributes.get("transB")))
    kept = context.editor.storage.hold(matrix.take(range(before[-1], matrix.shape[axis] - after[-1]), axis))
    return context.replace(new(node.op_type, x, kept, *node.inputs[2:], **attributes))


def _joined(op: str, attributes: dict[str, Any], own: list[int], amounts: list[int]) -> list[int] | None:
    if op == "ConvTranspose":  # its own pads are cut off the result, to which each input position adds a stride
        strides = [*attributes.get("strides", [1] * (len(own) // 2))] * 2
        pads = [mine - amount * stride for mine, amount, stride in zip(own, amounts, strides)]
        return pads if len(pads) == len(own) and min(pads) >= 0 and "output_shape" not in attributes else None
    pads = [mine + amount for mine, amount in zip(own, amounts)]
    if op == "AveragePool":
        counts_zeros = not attributes.get("ceil_mode") and (attributes.get("count_include_pad") or not any(own))
        is_dense = set(attributes.get("dilations", [1])) == {1}
        fits = all(pad < size for pad, size in zip(pads, [*attributes.get("kernel_shape", [0])] * 2))
        return pads if counts_zeros and is_dense and fits else None
    return pads


def _zero_padding(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, list[int], list[int]] | None:
    """What is padded to give `value`, and the zeros before and after it on each axis."""
    pad = producer(value, "Pad")
    if pad is None or pad.attributes.get_string("mode", "constant") != "constant" or context.editor.is_frozen(pad):
        return None
    x, (pads, fill, axes) = operand(pad, 0), (optional_operand(pad, index) for index in (1, 2, 3))
    if (pad.attributes.get_float("value", 0.0) if fill is None else context[fill].fill) != 0:
        return None
    rank = len(context[x].shape or ())
    amounts = pad.attributes.get_ints("pads") if pads is None else context[pads].ints
    places = range(rank) if axes is None else context[axes].ints
    if not rank or not amounts or not places or len(amounts) != 2 * len(places) or min(amounts) < 0:
        return None
    if producer(x, "DequantizeLinear"):  # its reader would become the core of a quantized group
        return None
    before, after = [0] * rank, [0] * rank
    for axis, first, last in zip(places, amounts, amounts[len(places) :]):
        before[axis % rank], after[axis % rank] = first, last
    return x, before, after


RULES = [absorb_pad, drop_rows_that_meet_zeros]
