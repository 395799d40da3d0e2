"""A reduction absorbs the reshapes around it, and a sum that is divided by its count is a mean."""

from __future__ import annotations

import onnx_ir as ir

from symdims._algebra.expr import Expr, product
from symdims._ops import RESHAPES
from symdims._ops.layout import constant_axes
from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, input_of, on, operand, operands, producer, sole_user
from symdims._rewriter.plan import Plan, ints, new
from symdims._simplify.matching import are_positive, holds_sizes, known_rank, same_count

_POOL = "GlobalAveragePool"
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", _POOL)


@on(*RESHAPES, after=_REDUCTIONS)
def reduce_without_reshaping(context: RewriteContext) -> Plan | None:
    """Rewrite `Reshape(Reduce(Reshape(x))) -> Reduce(x)`. The inner Reshape may be absent."""
    reduced = operand(context.node, 0)
    node = producer(reduced, *_REDUCTIONS)
    if not node or context.result.shape is None or not sole_user(reduced) or holds_sizes(context.result):
        return None
    axes = _reduced_axes(context, node)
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
            dims = []
            for axis, dim in enumerate(context.dims(source)):
                if axis not in source_axes:
                    dims.append(dim)
                elif keepdims:
                    dims.append(1)
            if context.same_dims(dims, context.result.shape):
                return _replace_by_reduction(context, op, source, source_axes, keepdims)
    return None


def _before_reshape(context: RewriteContext, x: ir.Value, axes: list[int]) -> list[tuple[ir.Value, list[int]]]:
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
    node = producer(total, "ReduceSum")
    # A float16 may not hold the count.
    if not node or context.result.dtype is not DataType.FLOAT or not sole_user(total):
        return None
    axes = _reduced_axes(context, node)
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
    return _replace_by_reduction(context, "ReduceMean", x, axes, keepdims)


def _reduced_axes(context: RewriteContext, node: ir.Node) -> list[int]:
    """Return the axes that the node states, sorted and counted from the front."""
    rank = known_rank(context[operand(node, 0)])
    if not rank:
        return []
    if node.op_type == _POOL:
        return list(range(2, rank))
    return sorted({axis % rank for axis in context.decode(constant_axes, node) or ()})


def _replace_by_reduction(context: RewriteContext, op: str, x: ir.Value, axes: list[int], keepdims: int) -> Plan | None:
    axes_are_input = context.opset >= (13 if op == "ReduceSum" else 18)
    if axes_are_input:
        return context.replace(new(op, x, ints(axes), keepdims=keepdims))
    return context.replace(new(op, x, axes=axes, keepdims=keepdims))


RULES = [reduce_without_reshaping, make_mean]
