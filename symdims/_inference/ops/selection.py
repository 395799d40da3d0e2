"""Operators that pick elements or classes, most of them by looking at data."""

from __future__ import annotations

from symdims._algebra.expr import Dim, Expr
from symdims._inference.axes import Terms, axis_map
from symdims._inference.costs import bytes_of, heap, scratch, without_products
from symdims._inference.ops import arithmetic
from symdims._inference.rules import Op, rule
from symdims._inference.tensor import DataType, Real, Tensor, Unknown


@rule("Compress")
def compress(op: Op, x: Tensor, condition: Tensor) -> Tensor:
    """The condition may be shorter or longer than the axis."""
    flat = op.attr("axis") is None
    if flat and x.shape is None:
        return x.with_dims([Unknown()])
    dims, axis = ((x.size,), 0) if flat else (x.dims, op.axis(x))
    length = dims[axis]
    count: Dim | Unknown = Unknown(0, length if condition.shape is None else op.min(length, condition.size))
    if (flags := condition.ints) is not None and isinstance(length, int):
        count = sum(flags[:length])
    elif flags is not None:
        count = sum(op.min(op.max(length - index, 0), 1) for index, flag in enumerate(flags) if flag)
    elif isinstance(condition.fill, int | Expr):
        count = condition.fill * op.min(length, condition.size)
    return x.with_dims([*dims[:axis], count, *dims[axis + 1 :]])


@rule("Unique")
def unique(op: Op, x: Tensor) -> list[Tensor]:
    flat = op.attr("axis") is None
    if flat and x.shape is None:
        count = Unknown()
        return [x.with_dims([count]), *(x.with_dims([dim], DataType.INT64) for dim in (count, Unknown(), count))]
    dims, axis = ((x.size,), 0) if flat else (x.dims, op.axis(x))
    count = Unknown(int(op.table.at_least(x.size, 1)), dims[axis])
    values = x.with_dims([*dims[:axis], count, *dims[axis + 1 :]])
    return [values, *(x.with_dims([dim], DataType.INT64) for dim in (count, dims[axis], count))]


@rule("NonMaxSuppression")
def non_max_suppression(op: Op, boxes: Tensor, scores: Tensor, limit: Tensor | None) -> Tensor:
    if boxes.shape is None or scores.shape is None:
        return boxes.with_dims([Unknown(), 3], DataType.INT64)
    batch, classes, count = scores.dims
    op.equal(boxes.dims[0], batch)
    op.equal(boxes.dims[1], count)
    if limit is None:
        count = 0
    elif limit.ints:
        count = op.min(count, max(limit.ints[0], 0))
    return boxes.with_dims([Unknown(0, batch * classes * count), 3], DataType.INT64)


@rule("OneHot")
def one_hot(op: Op, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    axis = op.axis(indices.rank + 1, -1)
    classes = None if depth.fill is None else arithmetic.cast(op, depth.fill, depth.dtype, DataType.INT64)
    if classes is None or isinstance(classes, float | Real):
        return values.with_dims([*indices.dims[:axis], Unknown(1), *indices.dims[axis:]])
    op.require_at_least(classes, 1)
    return values.with_dims([*indices.dims[:axis], classes, *indices.dims[axis:]])


@rule("Multinomial")
def multinomial(op: Op, x: Tensor) -> Tensor:
    return x.with_dims([x.dims[0], op.attr("sample_size", 1)], DataType(op.attr("dtype", DataType.INT32)))


without_products("Compress Unique NonMaxSuppression OneHot Multinomial")


@axis_map("OneHot")
def one_hot_axes(op: Op, y: Tensor, indices: Tensor) -> Terms:
    own, axis = list(range(indices.rank)), op.axis(y, -1)
    return Terms([own], [[*own[:axis], None, *own[axis:]]])


@heap("Unique")
def unique_heap(op: Op, y: Tensor, x: Tensor) -> Dim:
    """For each distinct item, a node of a tree with a copy of it, and a list of its places."""
    nodes = 152 * x.size if op.attr("axis") is None else 192 * x.dims[op.axis(x)]
    return nodes + bytes_of(x) * (4 if x.dtype is DataType.STRING else 2)


@heap("NonMaxSuppression")
def suppression_heap(op: Op, y: Tensor, boxes: Tensor) -> Dim:
    """The candidates of one class, and a list of results that grows by doubling."""
    return 24 * boxes.dims[1] + 2 * bytes_of(y)


@heap("OneHot")
def one_hot_heap(op: Op, y: Tensor, indices: Tensor) -> Dim:
    return bytes_of(indices)


@scratch("Multinomial")
def multinomial_scratch(op: Op, y: Tensor, x: Tensor) -> list[Dim]:
    return [8 * x.dims[1]]
