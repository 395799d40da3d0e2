"""These are the rules of the operators that read or write elements by index."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Dim, Expr
from symdims._ops import arithmetic
from symdims._ops.axis_maps import AxisSpec, along, apart_from, equation
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, FLAG, Trait, axis_map, form, rule
from symdims._ops.slicing import from_front
from symdims._ops.tensor import DataType, Extremes, Tensor, Unknown, from_array


def _require_in_range(op: Op, span: Extremes | None, length: Dim, result: Tensor) -> None:
    """Demand that the indices lie within `length`. A kernel is only sure to check that if it reads something."""
    if span is not None and isinstance(span[0], int | Expr) and isinstance(span[1], int | Expr):
        for relation in (at_least(length - 1, span[1]), at_least(span[0], -length)):
            if not op.table.at_least(relation.dim, 0):
                op.require(relation, *(equals(dim, 0) for dim in result.dims))


@rule("Gather", known=form(axis=ANY), traits=Trait.MOVES)
def gather(op: Op, data: Tensor, indices: Tensor) -> Tensor:
    axis = op.axis(data)
    result = data.part(data.dims[:axis] + indices.dims + data.dims[axis + 1 :])
    _require_in_range(op, indices.span, data.dims[axis], result)
    array, chosen = data.array, indices.ints
    if array is not None and chosen is not None:
        if not all(-array.shape[axis] <= index < array.shape[axis] for index in chosen):
            return result
        return from_array(data.dtype, array.take(list(chosen), axis).reshape(result.static))
    if data.ramp and indices.symbolic_ints:
        first, step = data.ramp
        positions = [from_front(op, data.dims[0], index) for index in indices.symbolic_ints]
        return result._replace(elements=tuple(first + position * step for position in positions))
    return result


@axis_map("Gather")
def gather_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> AxisSpec:
    axis, own = op.axis(data), list(range(indices.rank))
    labels = apart_from([axis], data.rank)
    return AxisSpec([labels, own], [[*labels[:axis], *own, *labels[axis + 1 :]]], checks=True)


@rule("GatherElements", known=form(axis=ANY), traits=Trait.MOVES)
def gather_elements(op: Op, data: Tensor, indices: Tensor) -> Tensor:
    if indices.shape is None:
        return data.part(Unknown() for _ in data.dims)
    result = data.part(indices.dims)
    if data.shape is not None:
        _require_in_range(op, indices.span, data.dims[op.axis(data)], result)
    array = data.array
    if array is not None:
        elements = tuple(array[place] for place in _places(op, array.shape, indices))
        return result._replace(elements=elements) if elements else result
    return result


@axis_map("GatherElements")
def gather_elements_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> AxisSpec:
    axis = op.axis(data)
    return AxisSpec(
        [apart_from([axis], data.rank), "..."], ["..."], checks=True, renumber=lambda to, _: {"axis": to[axis]}
    )


def _places(op: Op, shape: tuple[int, ...], indices: Tensor) -> list[tuple[int, ...]]:
    """Return where each index of GatherElements or ScatterElements points, if all are known and valid."""
    if not indices.ints or indices.rank != len(shape):
        return []
    axis = op.axis(indices)
    places = []
    for own, index in zip(np.ndindex(*indices.static or ()), indices.ints):
        if index < 0:
            index += shape[axis]
        place = (*own[:axis], index, *own[axis + 1 :])
        if not all(0 <= position < length for position, length in zip(place, shape)):
            return []
        places.append(place)
    return places


@rule("Scatter")
@rule("ScatterElements", known=form(3, axis=ANY, reduction=ANY))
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


@axis_map("ScatterElements", "Scatter")
def scatter_elements_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor, updates: Tensor) -> AxisSpec | None:
    axis = op.axis(data)
    if not all(map(op.table.equal, data.dims_with(axis, 1), indices.dims_with(axis, 1))):
        return None
    return along(axis, data, indices, updates, checks=True)


@rule("GatherND", known=form(batch_dims=ANY), traits=Trait.MOVES)
def gather_nd(op: Op, data: Tensor, indices: Tensor) -> Tensor:
    batch, depth = op.attr("batch_dims", 0), op.table.simplify(indices.dims[-1])
    if not isinstance(depth, int):
        return Tensor(data.dtype)
    if batch + depth > data.rank:
        raise Invalid(f"its indices reach past rank {data.rank}")
    result = data.part(indices.dims[:-1] + data.dims[batch + depth :])
    spans = indices.columns
    if not spans and depth == 1:
        spans = (indices.span,)
    for span, length in zip(spans or (), data.dims[batch:]):
        _require_in_range(op, span, length, result)
    array = data.array
    if array is not None and not batch:
        rows = _index_rows(indices, array.shape[:depth])
        if rows is not None:
            return from_array(data.dtype, array[tuple(rows.T)].reshape(result.static))
    return result


def _index_rows(indices: Tensor, limits: tuple[int, ...]) -> NDArray[np.int64] | None:
    """Return the rows of indices of a GatherND or ScatterND, counted from the front, if all are known and valid."""
    if not indices.ints:
        return None
    rows = np.reshape(indices.ints, (-1, len(limits)))
    is_valid = ((rows < limits) & (-rows <= limits)).all()
    return rows % limits if is_valid else None


@axis_map("GatherND")
def gather_nd_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> AxisSpec | None:
    batch, depth = op.attr("batch_dims", 0), indices.dims[-1]
    if not isinstance(depth, int):
        return None
    own: list[Hashable] = list(range(indices.rank - 1))
    rest = apart_from((), data.rank)[batch + depth :]
    return AxisSpec([[*own[:batch], *[None] * depth, *rest], [*own, None]], [[*own, *rest]], checks=True)


@rule("ScatterND", known=form(3, reduction=ANY))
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
    if array is None or new is None or op.attr("reduction", "none") != "none":
        return data.like()
    rows = _index_rows(indices, array.shape[:depth])
    if rows is None or new.size != len(rows) * math.prod(array.shape[depth:]):
        return data.like()
    if len(set(map(tuple, rows))) < len(rows):  # which update wins is undefined
        return data.like()
    array[tuple(rows.T)] = new.reshape(len(rows), *array.shape[depth:])
    return from_array(data.dtype, array)


@axis_map("ScatterND")
def scatter_nd_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor, updates: Tensor) -> AxisSpec | None:
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        return None
    labels = apart_from(range(depth), data.rank)
    return AxisSpec([labels, "", apart_from(range(indices.rank - 1), updates.rank)], [labels], checks=True)


@rule("TensorScatter", "ReverseSequence")
@rule("Trilu", known=form(upper=FLAG))
def overwrite(op: Op, data: Tensor) -> Tensor:
    return data.like()


@axis_map("TensorScatter")
def tensor_scatter_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("b*,b*,b->b*", checks=True)


@axis_map("Trilu")
def trilu_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("...__->...__")


@axis_map("ReverseSequence")
def reverse_axes(op: Op, y: Tensor) -> AxisSpec:
    own = "_b..." if op.attr("batch_axis", 1) else "b_..."
    return equation(f"{own},b->{own}", checks=True)


@rule("NonZero", traits=Trait.NO_MACS)
def non_zero(op: Op, x: Tensor) -> Tensor:
    """ONNX Runtime takes a scalar for a vector of one element."""
    indices = Tensor(DataType.INT64)
    if x.shape is None:
        return indices.with_dims([Unknown(), Unknown()])
    if x.rank and x.ints is not None and x.array is not None:
        return from_array(DataType.INT64, np.array(x.array.nonzero()).astype(object))
    count: Dim | Unknown = Unknown(0, x.size)
    if isinstance(x.fill, int | float | Expr):  # Either all elements count, or none does.
        flag = arithmetic.cast(op, x.fill, x.dtype, DataType.BOOL)
        if isinstance(flag, int | Expr):
            count = x.size * flag
    return indices.with_dims([max(x.rank, 1), count])


@rule("TopK", known=form(axis=ANY, k=ANY, largest=FLAG, sorted=[1]))
def top_k(op: Op, x: Tensor, k: Tensor | None) -> tuple[Tensor, Tensor]:
    axis = op.axis(x, -1)
    count = op.attr("k") if k is None else k.as_size
    if isinstance(count, Unknown):
        count = Unknown(0, x.dims[axis])
    else:
        op.require_at_least(count, 0)
        op.require_at_least(x.dims[axis], count)
    dims = x.dims_with(axis, count)
    return x.part(dims), x.with_dims(dims, DataType.INT64)


@axis_map("TopK")
def top_k_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    return along(op.axis(x, -1), x)
