"""A reduction takes in the reshapes around it, and a sum that is divided by its count is a mean."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, product
from symdims._ops import RESHAPES
from symdims._ops.layout import constant_axes
from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, on, operand, producer, sole_user
from symdims._rewriter.plan import Plan, Planned, ints, new
from symdims._simplify.matching import same_count
from symdims._simplify.sizes import holds_sizes

_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare")
_POOL = "GlobalAveragePool"


@on(*RESHAPES, after=[*_REDUCTIONS, _POOL])
def reduce_without_reshaping(context: RewriteContext) -> Plan | None:
    """A pool stays unless its input was reshaped for it, since runtimes have their best kernels for that."""
    reduced, result = operand(context.node, 0), context.result.shape
    node = producer(reduced, *_REDUCTIONS, _POOL)
    if node is None or result is None or sole_user(reduced) is None or holds_sizes(context.result):
        return None
    if not (axes := _axes(context, node)):
        return None
    x, op = operand(node, 0), "ReduceMean" if node.op_type == _POOL else node.op_type
    for source, own in [*_before_reshape(context, x, axes), *([] if node.op_type == _POOL else [(x, axes)])]:
        for keeps in (0, 1):
            dims = [
                1 if axis in own else dim for axis, dim in enumerate(context.dims(source)) if keeps or axis not in own
            ]
            if context.same_dims(dims, result):
                return context.replace(_reduce(context, op, source, own, keeps))
    return None


def _before_reshape(context: RewriteContext, x: ir.Value, axes: list[int]) -> list[tuple[ir.Value, list[int]]]:
    """What `x` was reshaped from, with each run of last axes that holds the same elements as the last `axes` of `x`."""
    reshape, reduced = producer(x, *RESHAPES), context.dims(x)[axes[0] :]
    if reshape is None or len(reduced) != len(axes) or not _is_filled(context, reduced):
        return []
    dims = context[source := operand(reshape, 0)].shape or ()
    return [(source, [*range(i, len(dims))]) for i in range(len(dims)) if same_count(context, dims[i:], reduced)]


@on("Div")
def make_mean(context: RewriteContext) -> Plan | None:
    """JAX divides by the product of the sizes. A float16 may not hold that."""
    total, divisor = operand(context.node, 0), operand(context.node, 1)
    node = producer(total, "ReduceSum")
    if node is None or context.result.dtype is not DataType.FLOAT or sole_user(total) is None:
        return None
    if not (axes := _axes(context, node)) or not context.same_dims(total, context.result.shape):
        return None
    x, cast = operand(node, 0), producer(divisor, "Cast")
    count, reduced = context[operand(cast, 0) if cast else divisor].fill, [context.dims(x)[axis] for axis in axes]
    count = int(count) if isinstance(count, float) and count.is_integer() else count
    if not (
        isinstance(count, int | Expr) and _is_filled(context, reduced) and context.table.equal(count, product(reduced))
    ):
        return None
    return context.replace(_reduce(context, "ReduceMean", x, axes, node.attributes.get_int("keepdims", 1)))


def _is_filled(context: RewriteContext, dims: Sequence[Dim]) -> bool:
    """Kernels differ on the mean of nothing."""
    return all(context.table.at_least(dim, 1) for dim in dims)


def _axes(context: RewriteContext, node: ir.Node) -> list[int]:
    """In order, if they are stated."""
    rank = len(context[operand(node, 0)].shape or ())
    named = range(2, rank) if node.op_type == _POOL else context.decode(constant_axes, node)
    return sorted({axis % rank for axis in named or ()}) if rank else []


def _reduce(context: RewriteContext, op: str, x: ir.Value, axes: list[int], keeps: int) -> Planned:
    takes_input = context.opset >= (13 if op == "ReduceSum" else 18)
    return new(op, x, ints(axes), keepdims=keeps) if takes_input else new(op, x, axes=axes, keepdims=keeps)


RULES = [reduce_without_reshaping, make_mean]
