"""These rules fuse Gelu, HardSigmoid and HardSwish."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from symdims._rewriter.context import RewriteContext, on, operand, operands, producer, sole_user
from symdims._rewriter.matching import match_binary, match_with_scalar, next_node, operand_orders, scalar
from symdims._rewriter.plan import Declined, Plan, new
from symdims.fusions._matching import match_relu, match_with_number

# The key (i, j) holds the coefficient of x**i * curve**j. The curve is the Erf, Tanh or Sigmoid.
Polynomial = dict[tuple[int, int], float]
_ONE = (0, 0)
_X = (1, 0)
_X_CUBED = (3, 0)
_CURVE = (0, 1)
_X_TIMES_CURVE = (1, 1)

_TANH_SLOPE = math.sqrt(2 / math.pi)
# The argument that each curve has in a Gelu. That of a Sigmoid may have any coefficient.
_ARGUMENTS = {
    "Erf": {_X: math.sqrt(0.5)},
    "Tanh": {_X: _TANH_SLOPE, _X_CUBED: 0.044715 * _TANH_SLOPE},
    "Sigmoid": {_X: 1.0},
}
_FAST_GELU = "com.microsoft.FastGelu"
_OPERATORS = {
    "Erf": ("Gelu", "com.microsoft.Gelu"),
    "Tanh": ("Gelu", _FAST_GELU),
    "Sigmoid": ("com.microsoft.QuickGelu",),
}
_ARITHMETIC = ("Add", "Sub", "Neg", "Mul", "Div", "Pow")
_MAX_DEPTH = 6


@on("Erf", "Tanh", "Sigmoid")
def fuse_gelu(context: RewriteContext) -> Plan | None:
    """Fuse the three forms of Gelu.

        0.5 * x * (1 + Erf(x / sqrt(2)))                          ->  Gelu(x)
        0.5 * x * (1 + Tanh(sqrt(2/pi) * (x + 0.044715 * x**3)))  ->  Gelu(x, approximate="tanh")
        x * Sigmoid(alpha * x)                                    ->  QuickGelu(x, alpha)

    The arithmetic is multiplied out into polynomials, so the order of the factors does not matter.
    """
    curve = context.node.op_type
    op = context.allowed(*_OPERATORS[curve])
    if op is None:
        return None
    curve_input = operand(context.node, 0)
    has_wrong_constants = False
    for x in _arithmetic_ancestors(curve_input):
        argument = _as_polynomial(context, curve_input, x)
        if argument is None or argument.keys() != _ARGUMENTS[curve].keys():
            continue
        # Erf and Tanh are odd, and some exporters write 1 + erf(z) as 1 - erf(-z).
        sign = math.copysign(1, argument[_X])
        wanted = {_X: 0.5, _X_TIMES_CURVE: 0.5 * sign}
        if curve == "Sigmoid":
            wanted = {_X_TIMES_CURVE: 1.0}
        result = _find_result(context, x, wanted)
        if result is None:
            continue
        if curve != "Sigmoid" and not _is_same_polynomial(context, _scale(argument, sign), _ARGUMENTS[curve]):
            has_wrong_constants = True
            continue

        context.require_float(x)
        if op == _FAST_GELU and not context.require_dims(x):
            raise Declined("FastGelu takes no scalar")
        if curve == "Sigmoid":
            fused = new(op, x, alpha=argument[_X])
        elif curve == "Tanh" and op == "Gelu":
            fused = new(op, x, approximate="tanh")
        else:
            fused = new(op, x)
        return Plan({result: fused}, fused=fused)
    if has_wrong_constants:
        raise Declined("the constants are not those of Gelu")
    return None


def _arithmetic_ancestors(value: ir.Value) -> Iterator[ir.Value]:
    """Yield `value` and the values from which arithmetic computes it, nearest first."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        yield from level
        inputs = []
        for each in level:
            node = producer(each, *_ARITHMETIC)
            if node:
                inputs += operands(node)
        level = list(dict.fromkeys(inputs))


def _find_result(context: RewriteContext, x: ir.Value, wanted: Polynomial) -> ir.Value | None:
    """Follow the arithmetic after the curve, and return the value that equals `wanted`."""
    value = context.node.outputs[0]
    for _ in range(_MAX_DEPTH):
        node = next_node(value, *_ARITHMETIC)
        if node is None:
            break
        value = node.outputs[0]
        found = _as_polynomial(context, value, x)
        if found and _is_same_polynomial(context, found, wanted):
            return value
    return None


def _as_polynomial(context: RewriteContext, value: ir.Value, x: ir.Value, depth: int = _MAX_DEPTH) -> Polynomial | None:
    """Return `value` as a polynomial in `x` and the curve, if it is one."""
    if value is x:
        return {_X: 1.0}
    if value is context.node.outputs[0]:
        return {_CURVE: 1.0}
    number = scalar(context, value, x)
    if number is not None:
        return {_ONE: number}
    node = producer(value, *_ARITHMETIC)
    if node is None or depth == 0:
        return None
    a = _as_polynomial(context, operand(node, 0), x, depth - 1)
    if a is None:
        return None
    if node.op_type == "Neg":
        return _scale(a, -1)
    b = _as_polynomial(context, operand(node, 1), x, depth - 1)
    if b is None:
        return None
    return _combine(node.op_type, a, b)


def _combine(op_type: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    """Apply a binary operator to two polynomials. Return None if the result is not a simple one."""
    if op_type == "Add":
        return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
    if op_type == "Sub":
        return _combine("Add", a, _scale(b, -1))
    if op_type == "Mul":
        return _multiply(a, b)
    if b.keys() != {_ONE}:
        return None
    number = b[_ONE]
    if op_type == "Div" and number != 0:
        return _scale(a, 1 / number)
    if op_type == "Pow" and len(a) == 1 and number in (2, 3):
        square = _multiply(a, a)
        return square if number == 2 else _multiply(a, square)
    return None


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), left in a.items():
        for (k, m), right in b.items():
            product[i + k, j + m] += left * right
    return dict(product)


def _scale(a: Polynomial, factor: float) -> Polynomial:
    return _multiply(a, {_ONE: factor})


def _is_same_polynomial(context: RewriteContext, a: Polynomial, b: Polynomial) -> bool:
    return a.keys() == b.keys() and all(_is_close(context, a[powers], b[powers]) for powers in a)


def _is_close(context: RewriteContext, a: float, b: float) -> bool:
    """Compare two constants, one of which may be written with five digits or stored in float16."""
    tolerance = 1e-3 if context.result.dtype is ir.DataType.FLOAT16 else 2e-5
    return math.isclose(a, b, rel_tol=tolerance)


@on("Mul", "Div", after=["Mul", "Clip", "Min", "Max", "Relu"])
def fuse_hard_swish(context: RewriteContext) -> Plan | None:
    """Fuse HardSigmoid and HardSwish as TensorFlow, JAX and Paddle write them.

    relu6(x + 3) / 6           ->  HardSigmoid(x)
    factor * relu6(x + 3) / 6  ->  factor * HardSigmoid(x), or HardSwish(x) if the factor is x
    """
    op = context.node.op_type
    wanted = 6 if op == "Div" else 1 / 6
    for numerator, number in match_with_scalar(context, context.node.outputs[0], op):
        if not _is_close(context, number, wanted) or not sole_user(numerator):
            continue
        for relu6, factor in [(numerator, None), *match_binary(numerator, "Mul")]:
            x = match_with_number(context, match_relu(context, relu6, 6), "Add", 3)
            if x:
                return _plan_hard_swish(context, x, factor)
    return None


def _plan_hard_swish(context: RewriteContext, x: ir.Value, factor: ir.Value | None) -> Plan:
    context.require_float(x)
    result = context.node.outputs[0]
    # The multiplication by x may also come after the division.
    mul = next_node(result, "Mul")
    if factor is None and mul and (result, x) in operand_orders(mul):
        result = mul.outputs[0]
        factor = x
    if factor is x and context.allowed("HardSwish"):
        fused = new("HardSwish", x)
        return Plan({result: fused}, fused=fused)
    fused = new("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    replacement = new("Mul", factor, fused) if factor else fused
    return Plan({result: replacement}, fused=fused)
