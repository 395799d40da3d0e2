"""These are the rules of the operators that pick elements or classes, most of them by looking at data."""

from __future__ import annotations

from symdims._algebra.expr import Dim, Expr
from symdims._ops import arithmetic
from symdims._ops.axis_maps import AxisSpec, mixing
from symdims._ops.op import Op
from symdims._ops.registry import Trait, axis_map, rule
from symdims._ops.tensor import DataType, Real, Tensor, Unknown


@rule("Compress")
def compress(op: Op, x: Tensor, condition: Tensor) -> Tensor:
    """The condition may be shorter or longer than the axis."""
    if op.attr("axis") is None:
        if x.shape is None:
            return x.with_dims([Unknown()])
        x = x.with_dims([x.size])
    axis = op.axis(x)
    length, flags = x.dims[axis], condition.ints
    count: Dim | Unknown = Unknown(0, length if condition.shape is None else op.min(length, condition.size))
    if flags is not None and isinstance(length, int):
        count = sum(flags[:length])
    elif flags is not None:
        count = sum(op.min(op.max(length - index, 0), 1) for index, flag in enumerate(flags) if flag)
    elif isinstance(condition.fill, int | Expr):
        count = condition.fill * op.min(length, condition.size)
    return x.with_dims(x.dims_with(axis, count))


@axis_map("Compress")
def compress_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec | None:
    if op.attr("axis") is None:
        return None
    return mixing([op.axis(x)], x)


@rule("Unique", traits=Trait.NO_MACS)
def unique(op: Op, x: Tensor) -> list[Tensor]:
    """The outputs are the values, where each first occurs, which one each element is, and how often each occurs."""
    length: Dim | Unknown
    if op.attr("axis") is None and x.shape is None:
        count, length = Unknown(), Unknown()
        values = x.with_dims([count])
    else:
        if op.attr("axis") is None:
            x = x.with_dims([x.size])
        axis = op.axis(x)
        length = x.dims[axis]
        count = Unknown(int(op.table.at_least(x.size, 1)), length)
        values = x.with_dims(x.dims_with(axis, count))
    return [values, *[x.with_dims([dim], DataType.INT64) for dim in (count, length, count)]]


@rule("NonMaxSuppression", traits=Trait.NO_MACS)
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


@rule("OneHot", traits=Trait.NO_MACS)
def one_hot(op: Op, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    axis = op.axis(indices.rank + 1, -1)
    classes = None if depth.fill is None else arithmetic.cast(op, depth.fill, depth.dtype, DataType.INT64)
    if classes is None or isinstance(classes, float | Real):
        return values.with_dims([*indices.dims[:axis], Unknown(1), *indices.dims[axis:]])
    op.require_at_least(classes, 1)
    return values.with_dims([*indices.dims[:axis], classes, *indices.dims[axis:]])


@axis_map("OneHot")
def one_hot_axes(op: Op, y: Tensor, indices: Tensor) -> AxisSpec:
    own, axis = list(range(indices.rank)), op.axis(y, -1)
    return AxisSpec([own], [[*own[:axis], None, *own[axis:]]])


@rule("Multinomial", traits=Trait.RANDOM | Trait.NO_MACS)
def multinomial(op: Op, x: Tensor) -> Tensor:
    return x.with_dims([x.dims[0], op.attr("sample_size", 1)], DataType(op.attr("dtype", DataType.INT32)))
