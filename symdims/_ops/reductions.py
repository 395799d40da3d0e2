"""These are the rules of the operators that combine elements along axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from symdims._algebra.expr import MAX_SIZE, Dim, Expr, product, size, total
from symdims._ops import arithmetic, integers, reals
from symdims._ops.axis_maps import AxisSpec, apart_from, mixing
from symdims._ops.layout import constant_axes
from symdims._ops.op import Op
from symdims._ops.registry import ANY, FLAG, axis_map, declare, form, rule
from symdims._ops.tensor import INTEGER_RANGES, DataType, Element, Real, Tensor, Unknown, UnknownRank, ramp_of

_COMBINE = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_OTHERS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceSumSquare")
_MAX_STEP = 2**24  # of a running sum that cannot overflow


def _reduced(op: Op, x: Tensor, axes: list[int]) -> list[Dim]:
    if op.attr("keepdims", 1):
        return [1 if axis in axes else dim for axis, dim in enumerate(x.dims)]
    return [dim for axis, dim in enumerate(x.dims) if axis not in axes]


declare(
    *_COMBINE,
    "ReduceL2",
    "ReduceMean",
    "ReduceSumSquare",
    known=form(axes=ANY, keepdims=FLAG, noop_with_empty_axes=FLAG),
)


@rule(*_COMBINE, *_OTHERS)
def reduce(op: Op, x: Tensor, axes_input: Tensor | None) -> Tensor:
    if axes_input is not None and axes_input.ints is None and op.attr("keepdims", 1):
        return x.with_dims(1 if dim == 1 else Unknown() for dim in x.dims)
    if axes_input is not None and axes_input.ints is None and axes_input.size == 1 and x.rank:
        return x.with_dims(Unknown() for _ in x.dims[1:])  # of several axes, one might be listed twice
    given = constant_axes(op, x, axes_input)
    is_idle = op.attr("noop_with_empty_axes", 0)
    if not given and is_idle:
        if is_idle != 1:  # ONNX Runtime and onnx read it differently
            raise UnknownRank
        return x if op.type in _COMBINE else x.like()
    if not given and not op.attr("keepdims", 1) and x.shape is None:
        return x.with_dims(())
    axes = sorted(set(op.axes(given, x))) if given else list(range(x.rank))
    result = x.with_dims(_reduced(op, x, axes))
    # Floats are only followed where they came from sizes.
    is_sizes = x.dtype in INTEGER_RANGES or any(isinstance(e, Real) for e in x.elements or x.extremes or ())
    if op.type not in _COMBINE or not (is_sizes or (op.type == "ReduceSum" and x.fill == 1)):
        return result
    array = x.array
    if array is not None:
        if not result.is_small:
            return result
        count = math.prod(array.shape[axis] for axis in axes)
        rows = np.moveaxis(array, axes, range(-len(axes), 0)).reshape(math.prod(result.static or ()), count)
        elements = tuple(_combined(op, x.dtype, list(row)) for row in rows)
        return result if None in elements else result._replace(elements=elements)  # type: ignore[arg-type]
    if op.type == "ReduceSum" and x.fill is not None:
        return result.filled(_accumulated(op, product, x.dtype, [x.fill, product(x.dims[axis] for axis in axes)]))
    if op.type in ("ReduceMax", "ReduceMin") and x.span and (x.fill is not None or len(axes) == x.rank):
        if all(op.assume_nonempty(x.dims[axis]) for axis in axes):
            least, greatest = x.span
            return result.filled(greatest if op.type == "ReduceMax" else least)
    return result


def _combined(op: Op, dtype: DataType | None, row: list[Element]) -> Element | None:
    """Reduce one row of known elements."""
    if op.type in ("ReduceSum", "ReduceProd"):
        return _accumulated(op, total if op.type == "ReduceSum" else _short_product, dtype, row)
    return _running(op, _COMBINE[op.type], dtype, row)[-1] if row else None


def _short_product(dims: list[Dim]) -> Dim | None:
    """Multiply, unless the formula gets too long."""
    result: Dim = 1
    for dim in dims:
        result *= dim
        if size(result) > MAX_SIZE:
            return None
    return result


def _accumulated(
    op: Op, combine: Callable[[list[Dim]], Dim | None], dtype: DataType | None, values: list[Element]
) -> Element | None:
    """Return a sum or product if it is the same in any order. ONNX Runtime accumulates integers in double."""
    if dtype in INTEGER_RANGES:
        sizes = [value for value in values if isinstance(value, int | Expr)]
        if any(integers.through_double(op, each, DataType.INT64) is None for each in sizes):
            return None
        number = combine(sizes)
        return None if number is None else integers.through_double(op, number, dtype)
    exact = [Real(v, 1, ()) if isinstance(v, int | Expr) else reals.as_real(v) for v in values]
    whole = [real for real in exact if real and real.denominator == 1 and op.table.at_least(real.numerator, 0)]
    if len(whole) < len(values) or dtype is DataType.FLOAT16:
        return None
    number = combine([real.numerator for real in whole])
    return None if number is None else Real(number, 1, (*reals.peaks_of(*whole), number))


def _running(op: Op, name: str, dtype: DataType | None, values: Iterable[Any]) -> list[Any]:
    """Apply the operator `name` from left to right, and return each partial result."""

    def step(result: Element | None, value: Element | None) -> Element | None:
        return None if result is None else arithmetic.compute(op, name, dtype, result, value)

    return list(itertools.accumulate(values, step))


@rule("ArgMax", "ArgMin", known=form(1, axis=ANY, keepdims=FLAG, select_last_index=FLAG))
def arg_extreme(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(_reduced(op, x, [op.axis(x)]), DataType.INT64)


@axis_map(*_COMBINE, *_OTHERS, "ArgMax", "ArgMin")
def reduce_axes(op: Op, y: Tensor, x: Tensor, axes_input: Tensor | None) -> AxisSpec | None:
    is_single = op.type in ("ArgMax", "ArgMin")
    given = [op.attr("axis", 0)] if is_single else constant_axes(op, x, axes_input)
    if not given:
        return None
    axes = op.axes(given, x)
    labels = apart_from(axes, x.rank)

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any]:
        moved = [to[axis] for axis in axes]
        if is_single:
            return {"axis": moved[0]}
        return {"axes": moved} if axes_input is None else {1: moved}

    kept = labels if op.attr("keepdims", 1) else [label for label in labels if label is not None]
    return AxisSpec(["..." if op.type in ("ReduceSum", "ReduceMean") else labels], [kept], renumber=renumber)


@rule("CumSum", known=form(exclusive=FLAG, reverse=FLAG))
@rule("CumProd")
def cumulative(op: Op, x: Tensor, axis: Tensor) -> Tensor:
    step = x.fill if op.type == "CumSum" and x.dtype is DataType.INT64 and x.elements is None else None
    if isinstance(step, int | Expr) and x.rank == 1 and not op.attr("reverse", 0):
        if integers.is_modest(step, _MAX_STEP) and op.table.at_least(step, 0):
            return ramp_of(x.dtype, 0 if op.attr("exclusive", 0) else step, step, x.dims[0], rises=True)
    array = x.array
    if not x.symbolic_ints or not axis.ints or array is None:
        return x.like()
    name, start = ("Add", 0) if op.type == "CumSum" else ("Mul", 1)
    rows = np.moveaxis(array, op.axes(axis.ints, x)[0], -1)  # It is a view, through which `array` is filled.
    if op.attr("reverse", 0):
        rows = rows[..., ::-1]
    for index in np.ndindex(rows.shape[:-1]):
        running = _running(op, name, x.dtype, [start, *rows[index]])
        rows[index] = running[:-1] if op.attr("exclusive", 0) else running[1:]
    elements = tuple(array.flat)
    return x.like() if None in elements else x._replace(elements=elements)


@axis_map("CumSum", "CumProd")
def cumulative_axes(op: Op, y: Tensor, x: Tensor, axis: Tensor) -> AxisSpec | None:
    if not axis.ints:
        return None
    (mixed,) = op.axes(axis.ints, x)
    return mixing([mixed], x, renumber=lambda to, _: {1: to[mixed]})
