"""These are the rules of the operators that make a tensor from constants or from sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from symdims._algebra.expr import Dim, Expr, ceil_div
from symdims._ops import reals
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, Trait, form, rule
from symdims._ops.tensor import DataType, Element, Tensor, Unknown, UnknownRank, element_limit, is_plain_float, ramp_of

_MAX_RANK = 64
_CONSTANT_ATTRIBUTES = (
    "value",
    "value_int",
    "value_ints",
    "value_float",
    "value_floats",
    "value_string",
    "value_strings",
)


def sizes_in(shape: Tensor) -> Sequence[Dim | Unknown]:
    """Return the entries of a tensor that holds a shape."""
    if shape.symbolic_ints is not None:
        return shape.symbolic_ints
    rank = shape.size
    if not isinstance(rank, int) or rank > _MAX_RANK:
        raise UnknownRank
    return [Unknown() for _ in range(rank)]


@rule("Constant", known=form(0, **dict.fromkeys(_CONSTANT_ATTRIBUTES, ANY)), traits=Trait.NO_MACS)
def constant(op: Op) -> Tensor:
    value = op.attr("value")
    if isinstance(value, Tensor):
        return value
    for kind, dtype in (("int", DataType.INT64), ("float", DataType.FLOAT), ("string", DataType.STRING)):
        single, several = op.attr(f"value_{kind}"), op.attr(f"value_{kind}s")
        if several is not None:
            return _listed(dtype, (len(several),), several)
        if single is not None:
            return _listed(dtype, (), [single])
    raise UnknownRank


def _listed(dtype: DataType, shape: tuple[int, ...], elements: Sequence[Any]) -> Tensor:
    if len(elements) > element_limit(dtype) or not all(map(is_plain_float, elements)):
        return Tensor(dtype, shape)
    return Tensor(dtype, shape, tuple(np.array(elements, dtype.numpy()).tolist()))


@rule("Shape", known=form(1, start=ANY, end=ANY), traits=Trait.NO_MACS)
def shape(op: Op, x: Tensor) -> Tensor:
    if x.shape is None:
        return Tensor(DataType.INT64).with_dims([Unknown()])
    dims = x.dims[op.attr("start", 0) : op.attr("end")]
    return Tensor(DataType.INT64, (len(dims),), dims)


@rule("Size", traits=Trait.NO_MACS)
def size(op: Op, x: Tensor) -> Tensor:
    return Tensor(DataType.INT64, (), (x.size,) if x.has_size else None)


@rule("ConstantOfShape", known=form(1, value=ANY), traits=Trait.NO_MACS)
def constant_of_shape(op: Op, shape: Tensor) -> Tensor:
    value: Tensor = op.attr("value", Tensor(DataType.FLOAT, (1,), (0.0,)))
    for dim in shape.symbolic_ints or ():
        op.require_at_least(dim, 0)
    return value.part(sizes_in(shape))


@rule("Range", known=form(3), traits=Trait.NO_MACS)
def range_(op: Op, *inputs: Tensor) -> Tensor:
    first = inputs[0]
    start, limit, step = (x.fill for x in inputs)
    if start is None or limit is None or step is None:
        return first.with_dims([Unknown()])
    if step == 0:
        raise Invalid("its step is 0")
    if not (isinstance(start, int | Expr) and isinstance(limit, int | Expr) and isinstance(step, int | Expr)):
        return first.with_dims([_float_range_length(op, start, limit, step)])
    sign = sign_of_step(op, step)
    if sign == 0:
        return first.with_dims([Unknown()])
    length = op.max(ceil_div(sign * (limit - start), sign * step), 0)
    return ramp_of(first.dtype, start, step, length, rises=sign > 0)


def sign_of_step(op: Op, step: Dim) -> int:
    """Return 1 or -1, or 0 if the sign is not known. No node runs with a step of 0."""
    for sign in (1, -1):
        if op.table.at_least(sign * step, 0):
            op.require_at_least(sign * step, 1)
            return sign
    return 0


def _float_range_length(op: Op, *values: Element) -> Dim | Unknown:
    """ONNX Runtime counts in double: ceil((limit - start)/step)."""
    match values:
        case (float() as first, float() as last, float() as delta) if math.isfinite((last - first) / delta):
            return max(math.ceil((last - first) / delta), 0)
    exact = [real for real in map(reals.as_real, values) if real and not real.rounded]
    if len(exact) < 3 or not isinstance(exact[2].numerator, int) or not exact[2].numerator:
        return Unknown()
    if not reals.assume_exact(op, *exact):
        return Unknown()
    start, limit, step = exact
    distance = (limit.numerator * start.denominator - start.numerator * limit.denominator) * step.denominator
    unit = step.numerator * start.denominator * limit.denominator
    sign = 1 if op.table.at_least(step.numerator, 0) else -1
    return op.max(ceil_div(sign * distance, sign * unit), 0)


@rule("EyeLike", traits=Trait.NO_MACS)
@rule("RandomNormalLike", "RandomUniformLike", "Bernoulli", traits=Trait.RANDOM | Trait.NO_MACS)
def like(op: Op, x: Tensor) -> Tensor:
    return x.like(DataType(op.attr("dtype")) if op.attr("dtype") else None)


@rule("RandomNormal", "RandomUniform", traits=Trait.RANDOM | Trait.NO_MACS)
def random(op: Op) -> Tensor:
    return Tensor(DataType(op.attr("dtype", DataType.FLOAT)), op.attr("shape"))
