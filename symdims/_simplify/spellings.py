"""What tf2onnx writes for a choice between integers, and for erfc."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from symdims._inference.tensor import DataType
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, operand, operands, producer
from symdims._rewriting.target import KERNEL_FLOATS
from symdims._simplify.sizes import holds_sizes

_WHERE_OPSET = 9  # also that of comparing integers
_ERF_OPSET = 9
_INDICES = (DataType.INT32, DataType.INT64)


@on("Add")
def choose_without_multiplying(site: Site) -> Plan | None:
    """`flag*a + (not flag)*b`. With floats, 0 times inf would differ."""
    if site.opset < _WHERE_OPSET or site.result.dtype not in _INDICES or holds_sizes(site.result):
        return None
    first, second = map(_flagged, operands(site.node))
    for chosen, others in ((first, second), (second, first)):
        for flag, a in chosen:
            for negated, b in others:
                if (negation := producer(negated, "Not")) and negation.inputs[0] is flag:
                    return site.replace(new("Where", flag, a, b))
    return None


def _flagged(value: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
    """Each way to read `value` as the Cast of one value times another."""
    factors = operands(node) if (node := producer(value, "Mul")) else []
    return [(operand(cast, 0), b) for a, b in zip(factors, reversed(factors)) if (cast := producer(a, "Cast"))]


@on("Less", "Greater")
def compare_without_cast(site: Site) -> Plan | None:
    """An integer has the sign of its float."""
    cast, zero = producer(site.node.inputs[0], "Cast"), operand(site.node, 1)
    if cast is None or site.opset < _WHERE_OPSET or site[zero].dtype is not DataType.FLOAT:
        return None
    x, array = operand(cast, 0), site.array(zero, 1)
    if (dtype := site[x].dtype) not in _INDICES or array is None or array.any():
        return None
    return site.replace(new(site.node.op_type, x, array.astype(dtype.numpy())))


@on("Erfc")
def spell_out_erfc(site: Site) -> Plan | None:
    """tf2onnx passes this operator of TensorFlow on, as in Keras's Gelu, although ONNX has none."""
    node = site.node
    if len(node.inputs) != 1 or len(node.outputs) != 1 or (dtype := site[operand(node, 0)].dtype) not in KERNEL_FLOATS:
        return None
    return site.replace(
        new("Sub", np.ones((), dtype.numpy()), new("Erf", *node.inputs)) if site.opset >= _ERF_OPSET else None
    )


RULES = [choose_without_multiplying, compare_without_cast, spell_out_erfc]
