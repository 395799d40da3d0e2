"""Compute in int64 the sizes that a model takes through int32, so that they meet the others and are shared."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import product
from symdims._ops import MOVES
from symdims._ops.tensor import MAX_INTEGER_ELEMENTS, DataType
from symdims._rewriter.context import RewriteContext, on, operand, operands, producer
from symdims._rewriter.plan import Operand, Plan, new

_MAY_OVERFLOW: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "ReduceProd": lambda x: product(x.ravel()),  # which saturates, where the Cast would wrap
}
_ON_ALL_INPUTS = ("Add", "Sub", "Mul", "Neg", "Concat", "Div", "Max", "Min", "Mod")
_ON_FIRST_INPUT = (*(op for op in MOVES if op != "Identity"), "ReduceProd")


@on(*_ON_ALL_INPUTS, *_ON_FIRST_INPUT)
def narrow_afterwards(context: RewriteContext) -> Plan | None:
    """The Cast moves below the node, until it meets the one that widens again."""
    node, results = context.node, [context[output] for output in context.node.outputs]
    if any(x.dtype is not DataType.INT32 or x.elements is None for x in results) or all(x.ints for x in results):
        return None
    narrow = operands(node) if node.op_type in _ON_ALL_INPUTS else [operand(node, 0)]
    inputs = [_widened(context, value) for value in narrow]
    if any(each is None for each in inputs) or not any(isinstance(each, ir.Value) for each in inputs):
        return None
    if node.op_type in _MAY_OVERFLOW:
        exact = np.ravel(_MAY_OVERFLOW[node.op_type](*(np.atleast_1d(context[value].array) for value in narrow)))  # type: ignore[arg-type]
        found = context.result.symbolic_ints or ()
        if len(exact) != len(found) or not all(map(context.table.equal, exact, found)):
            return None
    attributes: dict[str, Any] = dict(node.attributes)
    wide = new(node.op_type, *inputs, *node.inputs[len(narrow) :], outputs=len(results), **attributes)
    return Plan({old: new("Cast", each, to=int(DataType.INT32)) for old, each in zip(node.outputs, wide.outputs)})


@on("Cast", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def read_wide(context: RewriteContext) -> Plan | None:
    node = context.node
    inputs = [_widened(context, value) for value in operands(node)]
    if any(each is None for each in inputs) or not any(isinstance(each, ir.Value) for each in inputs):
        return None
    attributes: dict[str, Any] = dict(node.attributes)
    return context.replace(new(node.op_type, *inputs, **attributes))


def _widened(context: RewriteContext, value: ir.Value) -> Operand | None:
    """What has the elements of an int32 `value` in int64, at no cost."""
    tensor = context[value]
    if tensor.dtype is not DataType.INT32 or tensor.symbolic_ints is None:
        return None
    if (array := context.array(value, MAX_INTEGER_ELEMENTS)) is not None:
        return array.astype(np.int64)
    if (cast := producer(value, "Cast")) is None:
        return None
    source = context[operand(cast, 0)]
    if source.dtype is not DataType.INT64 or source.symbolic_ints is None:
        return None
    return operand(cast, 0) if all(map(context.table.equal, source.symbolic_ints, tensor.symbolic_ints)) else None


RULES = [narrow_afterwards, read_wide]
