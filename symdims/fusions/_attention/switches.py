"""Masks that hold two numbers, however they are computed from their condition."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._ops import MOVES
from symdims._rewriter.context import RewriteContext, operand, operands, producer
from symdims.fusions._attention.bounds import MAX_MASK_ELEMENTS, uniform

_MAX_DEPTH = 8
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Not": np.logical_not,
    "And": np.logical_and,
    "Equal": np.equal,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Where": np.where,
    "Cast": lambda x: x if np.isin(x, (0, 1)).all() else None,
    "Expand": lambda x: x,
}


class Switch(NamedTuple):
    """`Where(condition, if_true, if_false)`, but for broadcasting. `(1 - keep) * -1e4` is `Switch(keep, -1e4, 0)`."""

    condition: ir.Value  # boolean, or nothing but 0 and 1
    if_false: float
    if_true: float


def as_switch(context: RewriteContext, value: ir.Value, depth: int = _MAX_DEPTH) -> Switch | None:
    if context[value].shape is None or (dtype := context[value].dtype) is None:
        return None
    if depth and (node := producer(value, *_FUNCTIONS)) is not None:
        inputs = operands(node)[: 1 if node.op_type == "Expand" else None]
        numbers = [uniform(context, each) for each in inputs]
        varying = [each for each, number in zip(inputs, numbers) if number is None]
        if len(varying) == 1 and (inner := as_switch(context, varying[0], depth - 1)) is not None:
            with np.errstate(all="ignore"):
                pair = _FUNCTIONS[node.op_type](*(np.array(inner[1:] if x is None else [x, x], float) for x in numbers))
                if pair is not None and (dtype.is_floating_point() or np.isin(pair, (0, 1)).all()):
                    return Switch(inner.condition, *map(float, pair.astype(dtype.numpy())))
    return Switch(value, 0, 1) if _is_binary(context, value) else None


def _is_binary(context: RewriteContext, value: ir.Value) -> bool:
    for _ in range(_MAX_DEPTH):
        if context[value].dtype == ir.DataType.BOOL or context[value].fill in (0, 1):
            return True
        if (node := producer(value, *MOVES, "Cast", "Trilu")) is None:
            break
        value = operand(node, 0)
    array = context.array(value, MAX_MASK_ELEMENTS)
    return array is not None and bool(((array == 0) | (array == 1)).all())
