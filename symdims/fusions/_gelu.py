"""Gelu in its erf, tanh and quick spellings.

The arithmetic around the Erf, Tanh or Sigmoid is multiplied out, so the order of its factors does not matter.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

import onnx_ir as ir

from symdims._rewriter.context import RewriteContext, on, operand, operands, producer
from symdims._rewriter.plan import Declined, Plan, new
from symdims.fusions._matching import next_node, scalar

# Coefficients by the powers of the input `x` and of the Erf, Tanh or Sigmoid.
Polynomial: TypeAlias = dict[tuple[int, int], float]

_ONE, _X, _X_CUBED, _CURVE, _X_CURVE = (0, 0), (1, 0), (3, 0), (0, 1), (1, 1)
_TANH_SLOPE = math.sqrt(2 / math.pi)
_ARGUMENTS = {"Erf": {_X: math.sqrt(0.5)}, "Tanh": {_X: _TANH_SLOPE, _X_CUBED: 0.044715 * _TANH_SLOPE}}
_QUICK_GELU, _MINUS_ONE = {_X_CURVE: 1.0}, {_ONE: -1.0}
_ARITHMETIC = ("Add", "Sub", "Neg", "Mul", "Div", "Pow")
_MAX_DEPTH = 6
_FAST_GELU = "com.microsoft.FastGelu"
_OPERATORS = {
    "Erf": ("Gelu", "com.microsoft.Gelu"),
    "Tanh": ("Gelu", _FAST_GELU),
    "Sigmoid": ("com.microsoft.QuickGelu",),
}


@on("Erf", "Tanh", "Sigmoid")
def fuse_activation(context: RewriteContext) -> Plan | None:
    curve = context.node
    is_quick = curve.op_type == "Sigmoid"
    if (op := context.allowed(*_OPERATORS[curve.op_type])) is None:
        return None
    declined = None
    for x in _ancestors(operand(curve, 0)):
        argument = _expand(context, operand(curve, 0), x)
        if argument is None or argument.keys() != _ARGUMENTS.get(curve.op_type, {_X: 1.0}).keys():
            continue
        sign = math.copysign(1, argument[_X])  # Erf and Tanh are odd: erfc(-z) is 1 - erf(-z)
        if (last := _last_node(context, x, _QUICK_GELU if is_quick else {_X: 0.5, _X_CURVE: 0.5 * sign})) is None:
            continue
        if not is_quick and not _is_close(context, _multiply(argument, {_ONE: sign}), _ARGUMENTS[curve.op_type]):
            declined = Declined("the constants are not those of Gelu")
            continue
        context.require_float(x)
        if op == _FAST_GELU and not context.require_dims(x):
            raise Declined("FastGelu takes no scalar")
        approximate = "tanh" if op == "Gelu" and curve.op_type == "Tanh" else None
        fused = new(op, x, alpha=argument[_X] if is_quick else None, approximate=approximate)
        return Plan({last.outputs[0]: fused}, fused=fused)
    if declined:
        raise declined
    return None


def _ancestors(value: ir.Value) -> Iterator[ir.Value]:
    """`value` and what arithmetic computes it from, nearest first."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        yield from level
        nodes = [node for each in level if (node := producer(each, *_ARITHMETIC))]
        level = list(dict.fromkeys(each for node in nodes for each in operands(node)))


def _last_node(context: RewriteContext, x: ir.Value, wanted: Polynomial) -> ir.Node | None:
    """The node after the curve that computes `wanted`."""
    value = context.node.outputs[0]
    for _ in range(_MAX_DEPTH):
        if (node := next_node(value, *_ARITHMETIC)) is None:
            return None
        value = node.outputs[0]
        if (found := _expand(context, value, x)) is not None and _is_close(context, found, wanted):
            return node
    return None


def _expand(context: RewriteContext, value: ir.Value, x: ir.Value, depth: int = _MAX_DEPTH) -> Polynomial | None:
    """`value` as a polynomial of `x` and the site's curve, if it is one."""
    if value is x or value is context.node.outputs[0]:
        return {_X if value is x else _CURVE: 1.0}
    if (number := scalar(context, value, x)) is not None:
        return {_ONE: number}
    if not depth or (node := producer(value, *_ARITHMETIC)) is None:
        return None
    a = _expand(context, operand(node, 0), x, depth - 1)
    b = _MINUS_ONE if node.op_type == "Neg" else _expand(context, operand(node, 1), x, depth - 1)
    return None if a is None or b is None else _combine(node.op_type, a, b)


def _combine(op_type: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    if op_type == "Add":
        return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
    if op_type == "Sub":
        return _combine("Add", a, _multiply(b, _MINUS_ONE))
    if op_type in ("Mul", "Neg"):
        return _multiply(a, b)
    number = b[_ONE] if b.keys() == {_ONE} else None
    if op_type == "Div":
        return _multiply(a, {_ONE: 1 / number}) if number else None
    if len(a) > 1 or number not in (2, 3):
        return None
    return _multiply(a, a if number == 2 else _multiply(a, a))


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), left in a.items():
        for (k, m), right in b.items():
            product[i + k, j + m] += left * right
    return dict(product)


def _is_close(context: RewriteContext, found: Polynomial, wanted: Polynomial) -> bool:
    """Up to the rounding of constants that are written with five digits, or stored in float16."""
    tolerance = 1e-3 if context.result.dtype == ir.DataType.FLOAT16 else 2e-5
    return found.keys() == wanted.keys() and all(math.isclose(found[k], wanted[k], rel_tol=tolerance) for k in wanted)
