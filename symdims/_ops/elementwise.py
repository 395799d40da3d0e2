"""These are the rules of the operators that work element by element."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from symdims._algebra.expr import Expr
from symdims._ops import arithmetic, integers
from symdims._ops.axis_maps import AxisSpec, equation, in_any_order
from symdims._ops.op import Op
from symdims._ops.registry import ANY, FLAG, Trait, axis_map, declare, form, having, rule
from symdims._ops.tensor import INTEGER_RANGES, DataType, Element, Info, Tensor, element_limit

_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Swish Tan Tanh ThresholdedRelu"""
_BINARY = "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Xor"
_BROADCASTING = Trait.ELEMENTWISE | Trait.BROADCASTS
# With this number as its second operand, an operator returns its first.
NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0, "Xor": 0}


def mapped(op: Op, dtype: DataType | None, function: Callable[..., Element | None], *inputs: Tensor) -> Tensor:
    """Broadcast `inputs`, and apply `function` to their elements where those are known."""
    if any(x.shape is None for x in inputs):
        shaping = [x for x in inputs if x.shape is None or x.size != 1]
        return Tensor(dtype, numel=shaping[0].numel if len(shaping) == 1 else None)
    result = Tensor(dtype, op.broadcast(*[x.dims for x in inputs]))
    if any(x.elements is None and x.extremes is None for x in inputs):
        return result
    static = result.static
    if static is not None and math.prod(static) <= element_limit(dtype) and all(x.elements is not None for x in inputs):
        elements = tuple(itertools.starmap(function, zip(*[_spread(x, static) for x in inputs])))
        return result if None in elements else result._replace(elements=elements)  # type: ignore[arg-type]
    fills = [x.fill for x in inputs]
    return result if None in fills else result.filled(function(*fills))


def _spread(x: Tensor, shape: tuple[int, ...]) -> Iterable[Any]:
    """Return the elements of `x`, broadcast to `shape`."""
    assert x.elements is not None
    count = math.prod(shape)
    if len(x.elements) == count:
        return x.elements
    if len(x.elements) == 1:
        return x.elements * count
    return np.broadcast_to(x.array, shape).flat  # type: ignore[arg-type]


declare("Max", "Mean", "Min", "Sum", known=form(ANY), traits=Trait.VARIADIC)
declare("Add", "And", "Equal", "Mul", "Or", "Xor", traits=Trait.COMMUTATIVE)
declare("Celu", "Elu", "LeakyRelu", "Swish", "ThresholdedRelu", known=form(1, alpha=ANY))
declare("Gelu", known=form(1, approximate=ANY))
declare("HardSigmoid", known=form(1, alpha=ANY, beta=ANY))
declare("Selu", known=form(1, alpha=ANY, gamma=ANY))
declare("Mod", known=form(fmod=FLAG))


@rule(*_UNARY.split(), traits=Trait.ELEMENTWISE)
@rule(*_BINARY.split(), *arithmetic.COMPARISONS, traits=_BROADCASTING)
def compute(op: Op, *inputs: Tensor) -> Tensor:
    typed = inputs[:1] if op.type == "Pow" else inputs
    dtype = next((x.dtype for x in typed if x.dtype is not None), None)
    result_dtype = DataType.BOOL if op.type in arithmetic.COMPARISONS else dtype
    if op.version < 7 and op.attr("broadcast"):  # The second operand broadcasts to the first.
        return inputs[0].like(result_dtype)
    result = mapped(op, result_dtype, partial(arithmetic.compute, op, op.type, dtype), *inputs)
    is_open = result.span is None and result.elements is None
    if op.type in ("Add", "Sub", "Mul") and dtype is DataType.INT64 and is_open:
        return _moved(op, result, *inputs)
    return result


def _moved(op: Op, result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Carry over the extremes of a range to which one number is added, or which a positive one multiplies."""
    if op.type != "Sub" and a.fill is not None:
        a, b = b, a
    number = b.fill
    if a.span is None or not isinstance(number, int | Expr):
        return result
    if op.type == "Mul" and not (isinstance(number, int) and 0 < number < 2**24):
        return result
    low, high = (arithmetic.compute(op, op.type, a.dtype, end, number) for end in a.span)
    limit = 2**32 if op.type == "Mul" else 2**62  # so that nothing has wrapped
    if not all(isinstance(e, int | Expr) and integers.is_modest(e, limit) for e in (low, high, *a.span, number)):
        return result
    if a.ramp and result.shape == a.shape:
        first, step = a.ramp
        if op.type == "Mul":
            first, step = first * number, step * number
        else:
            first += number if op.type == "Add" else -number
        result = result._replace(ramp=(first, step))
    return result._replace(extremes=(low, high))  # type: ignore[arg-type]


@rule("IsNaN", "IsInf", "RegexFullMatch")
def predicate(op: Op, x: Tensor) -> Tensor:
    return x.like(DataType.BOOL)


@rule("Identity", traits=Trait.MOVES | Trait.KEEPS_ORDER)
def identity(op: Op, x: Info) -> Info:
    return x


@rule("Where", known=form(3), traits=_BROADCASTING)
def where(op: Op, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    dtype = y.dtype if x.dtype is None else x.dtype

    def choose(flag: Any, a: Any, b: Any) -> Element | None:
        if isinstance(flag, int) or a == b:
            return a if flag == 1 else b  # type: ignore[no-any-return]
        return None if dtype is DataType.FLOAT16 else arithmetic.select(flag, a, b)

    return mapped(op, dtype, choose, condition, x, y)


@rule("Clip", known=form(3, min=ANY, max=ANY))
def clip(op: Op, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    # It is a Max and then a Min, with the limits that are given. One that is not known is None.
    limits = {name: limit.fill for name, limit in (("Max", low), ("Min", high)) if limit is not None}
    if op.version < 11:
        limits = {name: op.attr(end) for name, end in (("Max", "min"), ("Min", "max")) if op.attr(end) is not None}

    def clipped(value: Element | None) -> Element | None:
        if value in (math.inf, -math.inf):  # A limit that is left out is the largest finite number.
            return None
        for name, limit in limits.items():
            if value is None or limit is None:
                return None
            value = arithmetic.compute(op, name, x.dtype, value, limit)
        return value

    return mapped(op, x.dtype, clipped, x)


declare("Cast", traits=Trait.ELEMENTWISE)


@rule("Cast", "CastLike", known=form(to=ANY, saturate=ANY, round_mode=ANY))
def cast(op: Op, x: Tensor, like: Tensor | None) -> Tensor:
    dtype = DataType(op.attr("to")) if like is None else like.dtype
    if dtype == x.dtype:
        return x
    result = mapped(op, dtype, lambda value: arithmetic.cast(op, value, x.dtype, dtype), x)
    # Widening keeps the least and the greatest element.
    if x.extremes and result.span is None and x.dtype is DataType.INT32 and dtype is DataType.INT64:
        return result._replace(extremes=x.extremes)
    return result


@rule("PRelu")
def prelu(op: Op, x: Tensor, slope: Tensor) -> Tensor:
    """ONNX Runtime lets the slope widen the result."""
    return x.like() if op.version < 7 else x.with_dims(op.broadcast(x.dims, slope.dims))


def is_inactive(op: Op, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> bool:
    """Tell whether a Dropout passes its input on."""
    return training is None or training.fill == 0


@rule("Dropout", known=form(3, ratio=ANY, seed=ANY))
def dropout(op: Op, x: Tensor) -> tuple[Tensor, Tensor]:
    return x.like(), x.like(DataType.BOOL if op.version >= 10 else None)


@axis_map(*having(Trait.ELEMENTWISE), "IsNaN", "IsInf", "Identity", "PRelu", "BitCast")
@axis_map("RegexFullMatch", "StringConcat")
def elementwise_axes(op: Op, y: Tensor, *inputs: Tensor) -> AxisSpec:
    checks = op.type in ("Div", "Mod") and y.dtype in INTEGER_RANGES
    moves = op.type in ("Identity", "Cast") and y.dtype is inputs[0].dtype
    return AxisSpec(["..."] * len(inputs), ["..."], moves=moves, checks=checks, renumber=in_any_order)


@axis_map("Clip", "CastLike", "Dropout")
def first_operand_axes(op: Op, y: Tensor, *inputs: Tensor) -> AxisSpec | None:
    if op.type == "Dropout" and not is_inactive(op, *inputs):
        return None
    return equation("...->...", renumber=in_any_order)
