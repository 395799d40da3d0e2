"""This module derives the sign of a float tensor from the graph, for finite inputs."""

from __future__ import annotations

import enum
import math

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Expr
from symdims._graph.walks import op_name
from symdims._inference.result import Inference
from symdims._ops import MOVES
from symdims._ops.tensor import INTEGER_RANGES, DataType, Real
from symdims._rewriter.constants import UNREADABLE, read


class Sign(enum.IntEnum):
    """Each member says more than the one before it."""

    ANY = 0
    NOT_NEGATIVE = 1  # it may still be -0.0
    UNSIGNED = 2  # it is positive or +0.0
    POSITIVE = 3


_MAX_DEPTH = 12
_MAX_READ_BYTES = 2**20
# Exp and its like are not POSITIVE, because they underflow.
_UNSIGNED_RESULTS = ("Abs", "Exp", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Sigmoid", "Softmax", "Softplus")
_KEEP_SIGN = (*MOVES, "Cast", "CastLike", "Pow", "Reciprocal", "ReduceMax", "ReduceMean", "ReduceSum", "Sqrt")


def sign_of(inferred: Inference, value: ir.Value | None, depth: int = _MAX_DEPTH) -> Sign:
    """Return the most that holds of every element of `value`."""
    if value is None:
        return Sign.ANY
    known = _sign_of_contents(inferred, value)
    if known is not None:
        return known
    node = value.producer()
    if node is None or depth <= 0:
        return Sign.ANY
    return _sign_of_result(inferred, node, depth - 1)


def _sign_of_contents(inferred: Inference, value: ir.Value) -> Sign | None:
    tensor = inferred[value]
    if tensor.dtype is DataType.BOOL:
        return Sign.UNSIGNED
    if isinstance(tensor.fill, Expr | Real):
        return _sign_of_size(inferred, value, tensor.fill)
    if tensor.fill is not None:
        numbers = np.array(tensor.fill, float)
    else:
        stored = inferred.stored(value)
        if stored is None or stored.nbytes > _MAX_READ_BYTES or stored.dtype is DataType.STRING:
            return None
        try:
            numbers = read(stored).astype(float)
        except UNREADABLE:
            return None
    if (numbers > 0).all():
        return Sign.POSITIVE
    if not (numbers >= 0).all():
        return Sign.ANY
    return Sign.NOT_NEGATIVE if np.signbit(numbers).any() else Sign.UNSIGNED


def _sign_of_size(inferred: Inference, value: ir.Value, size: Expr | Real) -> Sign:
    table = inferred.table(value.graph)
    parts = [size.numerator, size.denominator] if isinstance(size, Real) else [size]
    if all(table.at_least(part, 1) for part in parts):
        return Sign.POSITIVE
    if all(table.at_least(part, 0) for part in parts):
        return Sign.NOT_NEGATIVE
    return Sign.ANY


def _sign_of_result(inferred: Inference, node: ir.Node, depth: int) -> Sign:
    op = op_name(node)
    inputs = node.inputs
    if op in _UNSIGNED_RESULTS or _is_square(inferred, node):
        return Sign.UNSIGNED
    if op in _KEEP_SIGN:
        sign = sign_of(inferred, inputs[0], depth)
        truncates = inferred[node.outputs[0]].dtype in INTEGER_RANGES
        return min(sign, Sign.UNSIGNED) if truncates else sign
    if op == "Relu":
        return Sign.NOT_NEGATIVE
    if op == "Clip":
        return _sign_of_clip(inferred, node, depth)
    if op == "Where" and _chooses_if_positive(inferred, node):
        return sign_of(inferred, inputs[2], depth)
    if op not in ("Add", "Sum", "Max", "Min", "Mul", "Div", "Where", "Concat"):
        return Sign.ANY

    operands = inputs[1:] if op == "Where" else inputs
    # Nodes with several operands use up more depth, which bounds the walk where paths rejoin.
    signs = [sign_of(inferred, operand, depth - len(operands) + 1) for operand in operands]
    if op == "Max":
        if max(signs) is Sign.POSITIVE:
            return Sign.POSITIVE
        return min(max(signs), Sign.NOT_NEGATIVE)
    if op in ("Add", "Sum") and max(signs) is Sign.POSITIVE and min(signs) >= Sign.NOT_NEGATIVE:
        return Sign.POSITIVE
    return min(signs)


def _is_square(inferred: Inference, node: ir.Node) -> bool:
    if op_name(node) == "Mul":
        return node.inputs[0] is node.inputs[1]
    if op_name(node) != "Pow" or node.inputs[1] is None:
        return False
    exponent = inferred[node.inputs[1]].fill
    return isinstance(exponent, int | float) and exponent > 0 and exponent % 2 == 0


def _chooses_if_positive(inferred: Inference, where: ir.Node) -> bool:
    """True for `Where(x > 0, x, other)`, the usual guard of a divisor."""
    condition, chosen = where.inputs[:2]
    test = None if condition is None else condition.producer()
    if test is None or op_name(test) != "Greater" or test.inputs[0] is not chosen:
        return False
    return sign_of(inferred, test.inputs[1], depth=0) >= Sign.NOT_NEGATIVE


def _sign_of_clip(inferred: Inference, node: ir.Node, depth: int) -> Sign:
    """The limits are attributes before opset 11, and inputs from then on."""
    limits = []
    for position, name, default in ((1, "min", -math.inf), (2, "max", math.inf)):
        given = node.inputs[position] if position < len(node.inputs) else None
        if given is None:
            number = node.attributes.get_float(name, default)
            limits.append(Sign.POSITIVE if number > 0 else Sign(int(number == 0)))
        else:
            limits.append(sign_of(inferred, given, depth - 1))
    low, high = limits
    if low is Sign.POSITIVE:
        return high
    return min(low, high, Sign.NOT_NEGATIVE)
