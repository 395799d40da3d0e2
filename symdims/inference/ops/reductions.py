"""Operators that combine elements along axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from symdims.algebra.expr import Dim, product
from symdims.inference.ops import arithmetic
from symdims.inference.ops.layout import constant_axes
from symdims.inference.rules import Op, rule
from symdims.inference.tensor import INTEGER_RANGES, DataType, Element, Tensor, Unknown

_COMBINE = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_OTHERS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceSumSquare")


def _reduced(op: Op, x: Tensor, axes: list[int]) -> list[Dim]:
    keep = op.attr("keepdims", 1)
    return [1 if axis in axes else dim for axis, dim in enumerate(x.dims) if keep or axis not in axes]


@rule(*_COMBINE, *_OTHERS)
def reduce(op: Op, x: Tensor, axes_input: Tensor | None) -> Tensor:
    if axes_input is not None and axes_input.ints is None and op.attr("keepdims", 1):
        return x.with_dims(1 if dim == 1 else Unknown() for dim in x.dims)
    given = constant_axes(op, axes_input)
    if not given and op.attr("noop_with_empty_axes", 0):
        return x.like()
    if not given and not op.attr("keepdims", 1) and x.shape is None:
        return x.with_dims(())
    axes = sorted(set(op.axes(given, x))) if given else list(range(x.rank))
    result = x.with_dims(_reduced(op, x, axes))
    if op.type not in _COMBINE or x.dtype not in INTEGER_RANGES or x.dtype is DataType.BOOL:
        return result
    if (array := x.array) is not None and array.size:
        rows = np.moveaxis(array, axes, range(-len(axes), 0)).reshape(-1, math.prod(array.shape[a] for a in axes))
        elements = tuple(_running(op, _COMBINE[op.type], x.dtype, row)[-1] for row in rows)
        return result if None in elements else result._replace(elements=elements)
    return result.filled(_of_uniform(op, x, axes))


def _of_uniform(op: Op, x: Tensor, axes: list[int]) -> Element | None:
    """The result for a tensor that is filled with one value, or for all of a range."""
    if op.type == "ReduceSum" and x.fill is not None:
        return arithmetic.compute(op, "Mul", x.dtype, x.fill, product(x.dims[axis] for axis in axes))
    if op.type in ("ReduceMax", "ReduceMin") and x.span and (x.fill is not None or len(axes) == x.rank):
        if all(op.nonempty(x.dims[axis]) for axis in axes):
            return x.span[op.type == "ReduceMax"]
    return None


def _running(op: Op, name: str, dtype: DataType | None, values: Iterable[Any]) -> list[Any]:
    return list(
        itertools.accumulate(values, lambda a, b: None if a is None else arithmetic.compute(op, name, dtype, a, b))
    )


@rule("ArgMax", "ArgMin")
def arg_extreme(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(_reduced(op, x, [op.axis(x)]), DataType.INT64)


@rule("CumSum", "CumProd")
def cumulative(op: Op, x: Tensor, axis: Tensor) -> Tensor:
    if x.sizes is None or not x.sizes or not axis.ints or (array := x.array) is None:
        return x.like()
    name, start = ("Add", 0) if op.type == "CumSum" else ("Mul", 1)
    rows = np.moveaxis(array, op.axes(axis.ints, x)[0], -1)[..., :: -1 if op.attr("reverse", 0) else 1]
    for index in np.ndindex(rows.shape[:-1]):
        running = _running(op, name, x.dtype, [start, *rows[index]])
        rows[index] = running[:-1] if op.attr("exclusive", 0) else running[1:]
    elements = tuple(array.flat)
    return x.like() if None in elements else x._replace(elements=elements)
