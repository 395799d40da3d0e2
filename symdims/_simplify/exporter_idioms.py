"""Odd spellings: what tf2onnx writes for the sign of an integer and for erfc, and a Range between vectors."""

from __future__ import annotations

import numpy as np

from symdims._ops.tensor import DataType
from symdims._ort.targets import KERNEL_FLOATS
from symdims._rewriter.context import RewriteContext, on, operand, operands, producer
from symdims._rewriter.plan import Plan, new

_INDICES = (DataType.INT32, DataType.INT64)


@on("Less", "Greater")
def compare_without_cast(context: RewriteContext) -> Plan | None:
    """An integer has the sign of its float."""
    cast, zero = producer(context.node.inputs[0], "Cast"), operand(context.node, 1)
    if cast is None or context[zero].dtype is not DataType.FLOAT:
        return None
    x, array = operand(cast, 0), context.array(zero, 1)
    if (dtype := context[x].dtype) not in _INDICES or array is None or array.any():
        return None
    return context.replace(new(context.node.op_type, x, array.astype(dtype.numpy())))


@on("Erfc")
def spell_out_erfc(context: RewriteContext) -> Plan | None:
    """tf2onnx passes this operator of TensorFlow on, as in Keras's Gelu, although ONNX has none."""
    node = context.node
    if (
        len(node.inputs) != 1
        or len(node.outputs) != 1
        or (dtype := context[operand(node, 0)].dtype) not in KERNEL_FLOATS
    ):
        return None
    # The original does not run, so it has no last bit to keep.
    result = new("Sub", np.ones((), dtype.numpy()), new("Erf", *node.inputs))
    return Plan({node.outputs[0]: result}, is_verbatim=True)


@on("Range")
def count_between_scalars(context: RewriteContext) -> Plan | None:
    """ONNX Runtime's kernel also takes vectors of one element, but the Slice that it makes of a Gather then fails."""
    for index, value in enumerate(operands(context.node)):
        if context[value].shape == (1,):
            return context.replace_input(index, new("Squeeze", value, axes=[0]))
    return None


RULES = [compare_without_cast, spell_out_erfc, count_between_scalars]
