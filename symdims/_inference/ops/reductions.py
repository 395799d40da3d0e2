"""Operators that combine elements along axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from symdims._algebra.expr import MAX_SIZE, Dim, Expr, product, size, total
from symdims._inference.axes import Terms, apart_from, axis_map
from symdims._inference.costs import heap, without_products
from symdims._inference.ops import arithmetic, integers, reals
from symdims._inference.ops.layout import constant_axes
from symdims._inference.rules import Op, rule
from symdims._inference.tensor import INTEGER_RANGES, DataType, Element, Real, Tensor, Unknown, UnknownRank, ramp_of

_COMBINE = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_OTHERS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceSumSquare")
_MAX_STEP = 2**24  # of a running sum that cannot overflow


def _reduced(op: Op, x: Tensor, axes: list[int]) -> list[Dim]:
    keep = op.attr("keepdims", 1)
    return [1 if axis in axes else dim for axis, dim in enumerate(x.dims) if keep or axis not in axes]


@rule(*_COMBINE, *_OTHERS)
def reduce(op: Op, x: Tensor, axes_input: Tensor | None) -> Tensor:
    if axes_input is not None and axes_input.ints is None and op.attr("keepdims", 1):
        return x.with_dims(1 if dim == 1 else Unknown() for dim in x.dims)
    if axes_input is not None and axes_input.ints is None and axes_input.size == 1 and x.rank:
        return x.with_dims(Unknown() for _ in x.dims[1:])  # of several axes, one might be listed twice
    given = constant_axes(op, x, axes_input)
    if not given and (is_idle := op.attr("noop_with_empty_axes", 0)):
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
    if (array := x.array) is not None:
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
            return result.filled(x.span[op.type == "ReduceMax"])
    return result


def _combined(op: Op, dtype: DataType | None, row: list[Element]) -> Element | None:
    if op.type in ("ReduceSum", "ReduceProd"):
        return _accumulated(op, total if op.type == "ReduceSum" else _short_product, dtype, row)
    return _running(op, _COMBINE[op.type], dtype, row)[-1] if row else None


def _short_product(dims: list[Dim]) -> Dim | None:
    result: Dim = 1
    for dim in dims:
        if size(result := result * dim) > MAX_SIZE:
            return None
    return result


def _accumulated(
    op: Op, combine: Callable[[list[Dim]], Dim | None], dtype: DataType | None, values: list[Element]
) -> Element | None:
    """A sum or product that is the same in any order. ONNX Runtime accumulates integers in double."""
    if dtype in INTEGER_RANGES:
        sizes = [value for value in values if isinstance(value, int | Expr)]
        if any(integers.through_double(op, each, DataType.INT64) is None for each in sizes):
            return None
        return None if (number := combine(sizes)) is None else integers.through_double(op, number, dtype)
    exact = [Real(v, 1, ()) if isinstance(v, int | Expr) else reals.as_real(v) for v in values]
    whole = [real for real in exact if real and real.denominator == 1 and op.table.at_least(real.numerator, 0)]
    if len(whole) < len(values) or dtype is DataType.FLOAT16:
        return None
    number = combine([real.numerator for real in whole])
    return None if number is None else Real(number, 1, (*(peak for real in whole for peak in real.peaks), number))


def _running(op: Op, name: str, dtype: DataType | None, values: Iterable[Any]) -> list[Any]:
    return list(
        itertools.accumulate(values, lambda a, b: None if a is None else arithmetic.compute(op, name, dtype, a, b))
    )


@rule("ArgMax", "ArgMin")
def arg_extreme(op: Op, x: Tensor) -> Tensor:
    return x.with_dims(_reduced(op, x, [op.axis(x)]), DataType.INT64)


@rule("CumSum", "CumProd")
def cumulative(op: Op, x: Tensor, axis: Tensor) -> Tensor:
    step = x.fill if op.type == "CumSum" and x.dtype is DataType.INT64 and x.elements is None else None
    if isinstance(step, int | Expr) and x.rank == 1 and not op.attr("reverse", 0):
        if integers.is_modest(step, _MAX_STEP) and op.table.at_least(step, 0):
            return ramp_of(x.dtype, 0 if op.attr("exclusive", 0) else step, step, x.dims[0], rises=True)
    if x.symbolic_ints is None or not x.symbolic_ints or not axis.ints or (array := x.array) is None:
        return x.like()
    name, start = ("Add", 0) if op.type == "CumSum" else ("Mul", 1)
    rows = np.moveaxis(array, op.axes(axis.ints, x)[0], -1)[..., :: -1 if op.attr("reverse", 0) else 1]
    for index in np.ndindex(rows.shape[:-1]):
        running = _running(op, name, x.dtype, [start, *rows[index]])
        rows[index] = running[:-1] if op.attr("exclusive", 0) else running[1:]
    elements = tuple(array.flat)
    return x.like() if None in elements else x._replace(elements=elements)


@axis_map(*_COMBINE, *_OTHERS, "ArgMax", "ArgMin")
def reduce_axes(op: Op, y: Tensor, x: Tensor, axes_input: Tensor | None) -> Terms | None:
    is_single = op.type in ("ArgMax", "ArgMin")
    if not (given := [op.attr("axis", 0)] if is_single else constant_axes(op, x, axes_input)):
        return None
    axes = op.axes(given, x)
    labels = apart_from(axes, x.rank)

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any]:
        moved = [to[axis] for axis in axes]
        return {"axis": moved[0]} if is_single else {"axes" if axes_input is None else 1: moved}

    kept = labels if op.attr("keepdims", 1) else [label for label in labels if label is not None]
    return Terms(["..." if op.type in ("ReduceSum", "ReduceMean") else labels], [kept], renumber=renumber)


@axis_map("CumSum")
def cumulative_axes(op: Op, y: Tensor, x: Tensor, axis: Tensor) -> Terms | None:
    if not axis.ints:
        return None
    (mixed,) = op.axes(axis.ints, x)
    labels = apart_from([mixed], x.rank)
    return Terms([labels], [labels], renumber=lambda to, _: {1: to[mixed]})


without_products("CumProd")


@heap(*_COMBINE, *_OTHERS, "ArgMax", "ArgMin")
def reduce_heap(op: Op, y: Tensor, x: Tensor, axes_input: Tensor | None) -> Dim:
    """Unless the axes are the first or the last ones, the kernel lists the offsets of the kept and of the reduced."""
    if axes_input is not None and axes_input.ints is None:
        return 8 * x.size
    axes = op.axes([op.attr("axis", 0)] if op.type.startswith("Arg") else constant_axes(op, x, axes_input) or (), x)
    if len([*itertools.groupby(axis in axes for axis in range(x.rank))]) < 3:
        return 0
    return 8 * sum(product(x.dims[a] for a in range(x.rank - 1) if (a in axes) == side) for side in (True, False))
