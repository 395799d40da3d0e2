"""A reduction absorbs the reshapes around it, and a sum that is divided by its count is a mean."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Expr, product
from symdims._ops import RESHAPES
from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, input_of, on, operand, operands
from symdims._rewriter.matching import are_positive, private_producer, reduced_axes, reduced_dims
from symdims._rewriter.plan import Plan, new
from symdims._simplify.matching import holds_sizes, same_count

_POOL = "GlobalAveragePool"
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", _POOL)


@on(*RESHAPES, after=_REDUCTIONS)
def reduce_without_reshaping(context: RewriteContext) -> Plan | None:
    """Rewrite `Reshape(Reduce(Reshape(x))) -> Reduce(x)`. The inner Reshape may be absent."""
    node = private_producer(operand(context.node, 0), *_REDUCTIONS)
    if not node or context.result.shape is None or holds_sizes(context.result):
        return None
    axes = reduced_axes(context, node)
    if not axes:
        return None
    x = operand(node, 0)
    op = node.op_type
    choices = _before_reshape(context, x, axes)
    if op == _POOL:
        # Runtimes have their best kernels for a pool, so it stays unless its input was reshaped for it.
        op = "ReduceMean"
    else:
        choices.append((x, axes))
    for source, source_axes in choices:
        for keepdims in (0, 1):
            dims = reduced_dims(context.dims(source), source_axes, keepdims)
            if context.same_dims(dims, context.result.shape):
                return context.replace(new(op, source, axes=source_axes, keepdims=keepdims))
    return None


def _before_reshape(context: RewriteContext, x: ir.Value, axes: Sequence[int]) -> list[tuple[ir.Value, Sequence[int]]]:
    """Return what `x` was reshaped from, with each run of its last axes that holds the elements of `axes`."""
    source = input_of(x, *RESHAPES)
    reduced = context.dims(x)[axes[0] :]
    # Kernels differ on the mean of nothing.
    if not source or len(reduced) != len(axes) or not are_positive(context, reduced):
        return []
    dims = context[source].shape or ()
    all_axes = list(range(len(dims)))
    return [(source, all_axes[start:]) for start in all_axes if same_count(context, dims[start:], reduced)]


@on("Div")
def make_mean(context: RewriteContext) -> Plan | None:
    """Rewrite `Div(ReduceSum(x), count) -> ReduceMean(x)`, as JAX writes a mean."""
    total, divisor = operands(context.node)
    node = private_producer(total, "ReduceSum")
    # A float16 may not hold the count.
    if not node or context.result.dtype is not DataType.FLOAT:
        return None
    axes = reduced_axes(context, node)
    if not axes or not context.same_dims(total, context.result.shape):
        return None
    x = operand(node, 0)
    reduced = [context.dims(x)[axis] for axis in axes]
    count = context[input_of(divisor, "Cast") or divisor].fill
    if isinstance(count, float) and count.is_integer():
        count = int(count)
    if not isinstance(count, int | Expr) or not are_positive(context, reduced):
        return None
    if not context.table.equal(count, product(reduced)):
        return None
    keepdims = node.attributes.get_int("keepdims", 1)
    return context.replace(new("ReduceMean", x, axes=axes, keepdims=keepdims))


RULES = [reduce_without_reshaping, make_mean]
