"""Operators that read or write elements by index."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Dim, Expr, indicator, minimum, product
from symdims._inference.axes import Terms, along, apart_from, axis_map, equation
from symdims._inference.costs import THREADS, bytes_of, heap, without_products
from symdims._inference.ops import arithmetic
from symdims._inference.rules import Invalid, Op, rule
from symdims._inference.tensor import DataType, Extremes, Tensor, Unknown, from_array


def _require_in_range(op: Op, span: Extremes | None, length: Dim, result: Tensor) -> None:
    """Indices are only sure to be checked when something is read."""
    if span is not None and isinstance(span[0], int | Expr) and isinstance(span[1], int | Expr):
        for relation in (at_least(length - 1, span[1]), at_least(span[0], -length)):
            if not op.table.at_least(relation.dim, 0):
                op.require(relation, *(equals(dim, 0) for dim in result.dims))


@rule("Gather")
def gather(op: Op, data: Tensor, indices: Tensor) -> Tensor:
    axis = op.axis(data)
    result = data.part(data.dims[:axis] + indices.dims + data.dims[axis + 1 :])
    _require_in_range(op, indices.span, data.dims[axis], result)
    if (array := data.array) is not None and (chosen := indices.ints) is not None:
        if not all(-array.shape[axis] <= index < array.shape[axis] for index in chosen):
            return result
        return from_array(data.dtype, array.take(list(chosen), axis).reshape(result.static))
    if data.ramp and indices.symbolic_ints:
        first, step = data.ramp
        positions = [index + data.dims[0] * op.table.simplify(indicator(-1 - index)) for index in indices.symbolic_ints]
        return result._replace(elements=tuple(first + position * step for position in positions))
    return result


@rule("GatherElements")
def gather_elements(op: Op, data: Tensor, indices: Tensor) -> Tensor:
    if indices.shape is None:
        return data.part(Unknown() for _ in data.dims)
    result = data.part(indices.dims)
    if data.shape is not None:
        _require_in_range(op, indices.span, data.dims[op.axis(data)], result)
    if (array := data.array) is not None and (places := _places(op, array.shape, indices)):
        return result._replace(elements=tuple(array[place] for place in places))
    return result


def _places(op: Op, shape: tuple[int, ...], indices: Tensor) -> list[tuple[int, ...]]:
    """Where each index of GatherElements or ScatterElements points; nothing, unless all are known and valid."""
    if not indices.ints or indices.rank != len(shape):
        return []
    axis = op.axis(indices)
    places = [
        (*own[:axis], index + shape[axis] * (index < 0), *own[axis + 1 :])
        for own, index in zip(np.ndindex(*indices.static or ()), indices.ints)
    ]
    return places if all(0 <= i < length for place in places for i, length in zip(place, shape)) else []


@rule("Scatter", "ScatterElements")
def scatter_elements(op: Op, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    array = data.array
    if array is None or updates.elements is None or op.attr("reduction", "none") != "none":
        return data.like()
    places = _places(op, array.shape, indices)
    if len(set(places)) != len(updates.elements) or indices.shape != updates.shape:
        return data.like()
    for place, update in zip(places, updates.elements):
        array[place] = update
    return from_array(data.dtype, array)


@rule("GatherND")
def gather_nd(op: Op, data: Tensor, indices: Tensor) -> Tensor:
    batch, depth = op.attr("batch_dims", 0), op.table.simplify(indices.dims[-1])
    if not isinstance(depth, int):
        return Tensor(data.dtype)
    if batch + depth > data.rank:
        raise Invalid(f"its indices reach past rank {data.rank}")
    result = data.part(indices.dims[:-1] + data.dims[batch + depth :])
    for span, length in zip(indices.columns or [indices.span] * (depth == 1), data.dims[batch:]):
        _require_in_range(op, span, length, result)
    if (array := data.array) is not None and indices.ints and not batch:
        rows = np.reshape(indices.ints, (-1, depth))
        if ((rows < array.shape[:depth]) & (-rows <= array.shape[:depth])).all():
            return from_array(data.dtype, array[tuple(rows.T)].reshape(result.static))
    return result


@rule("ScatterND")
def scatter_nd(op: Op, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if data.shape is None or indices.shape is None or updates.shape is None:
        return data.like()
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        return data.like()
    expected = indices.dims[:-1] + data.dims[depth:]
    if len(expected) != updates.rank:
        raise Invalid(f"its updates have rank {updates.rank}, not {len(expected)}")
    for wanted, own in zip(expected, updates.dims):
        op.equal(wanted, own)
    array, new = data.array, updates.array
    if array is None or new is None or not indices.ints or op.attr("reduction", "none") != "none":
        return data.like()
    rows, limits = np.reshape(indices.ints, (-1, depth)), np.array(array.shape[:depth])
    if not ((rows < limits) & (-rows <= limits)).all() or new.size != len(rows) * math.prod(array.shape[depth:]):
        return data.like()
    if len(set(map(tuple, rows % limits))) < len(rows):  # which update wins is undefined
        return data.like()
    array[tuple(rows.T)] = new.reshape(len(rows), *array.shape[depth:])
    return from_array(data.dtype, array)


@rule("TensorScatter", "Trilu", "ReverseSequence")
def overwrite(op: Op, data: Tensor) -> Tensor:
    return data.like()


@rule("NonZero")
def non_zero(op: Op, x: Tensor) -> Tensor:
    """ONNX Runtime takes a scalar for a vector of one element."""
    indices = Tensor(DataType.INT64)
    if x.shape is None:
        return indices.with_dims([Unknown(), Unknown()])
    if x.rank and x.ints is not None and (array := x.array) is not None:
        return from_array(DataType.INT64, np.array(array.nonzero()).astype(object))
    flag = arithmetic.cast(op, x.fill, x.dtype, DataType.BOOL) if isinstance(x.fill, int | float | Expr) else None
    return indices.with_dims([max(x.rank, 1), x.size * flag if isinstance(flag, int | Expr) else Unknown(0, x.size)])


@rule("TopK")
def top_k(op: Op, x: Tensor, k: Tensor | None) -> tuple[Tensor, Tensor]:
    axis = op.axis(x, -1)
    count: Dim | Unknown = (
        op.attr("k") if k is None else k.symbolic_ints[0] if k.symbolic_ints else Unknown(0, x.dims[axis])
    )
    if not isinstance(count, Unknown):
        op.require_at_least(count, 0)
        op.require_at_least(x.dims[axis], count)
    dims = [*x.dims[:axis], count, *x.dims[axis + 1 :]]
    return x.part(dims), x.with_dims(dims, DataType.INT64)


@axis_map("Gather")
def gather_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> Terms:
    axis, own = op.axis(data), list(range(indices.rank))
    labels = apart_from([axis], data.rank)
    return Terms([labels, own], [[*labels[:axis], *own, *labels[axis + 1 :]]], checks=True)


@axis_map("GatherElements")
def gather_elements_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> Terms:
    axis = op.axis(data)
    return Terms(
        [apart_from([axis], data.rank), "..."], ["..."], checks=True, renumber=lambda to, _: {"axis": to[axis]}
    )


@axis_map("GatherND")
def gather_nd_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> Terms | None:
    batch, depth = op.attr("batch_dims", 0), indices.dims[-1]
    if not isinstance(depth, int):
        return None
    own: list[Hashable] = list(range(indices.rank - 1))
    rest = apart_from((), data.rank)[batch + depth :]
    return Terms([[*own[:batch], *[None] * depth, *rest], [*own, None]], [[*own, *rest]], checks=True)


@axis_map("ScatterND")
def scatter_nd_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor, updates: Tensor) -> Terms | None:
    if not isinstance(depth := indices.dims[-1], int):
        return None
    labels = apart_from(range(depth), data.rank)
    return Terms([labels, "", apart_from(range(indices.rank - 1), updates.rank)], [labels], checks=True)


@axis_map("ScatterElements")
def scatter_elements_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor, updates: Tensor) -> Terms | None:
    axis = op.axis(data)
    is_whole = all(op.table.equal(a, b) for i, (a, b) in enumerate(zip(data.dims, indices.dims)) if i != axis)
    return along(op, axis, data, indices, updates, checks=True) if is_whole else None


@axis_map("Trilu")
def trilu_axes(op: Op, y: Tensor) -> Terms:
    return equation("...__->...__")


@axis_map("TopK")
def top_k_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    return along(op, op.axis(x, -1), x)


without_products("Scatter TensorScatter ReverseSequence NonZero")


@heap("NonZero")
def non_zero_heap(op: Op, y: Tensor) -> Dim:
    return bytes_of(y)


@heap("GatherND", "ScatterND")
def offsets_heap(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> Dim:
    return 8 * product(indices.dims[:-1])


@heap("ScatterElements", "Scatter")
def scatter_heap(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> Dim:
    return 8 * indices.size


@heap("TopK")
def top_k_heap(op: Op, y: Tensor, x: Tensor) -> Dim:
    """Each thread sorts the indices of a whole row, unless `k` is small beside its length."""
    axis = op.axis(x, -1)
    return 8 * minimum(x.dims[axis], y.dims[axis] * y.dims[axis]) * minimum(product(x.dims[:axis]), THREADS)


@axis_map("ReverseSequence")
def reverse_axes(op: Op, y: Tensor) -> Terms:
    own = "_b..." if op.attr("batch_axis", 1) else "b_..."
    return equation(f"{own},b->{own}", checks=True)
