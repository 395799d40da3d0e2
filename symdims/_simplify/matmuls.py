"""These rules write a dense layer as a MatMul, whether it came as a Gemm on flattened rows or as an Einsum."""

from __future__ import annotations

import math
from itertools import islice

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops import RESHAPES
from symdims._ops.einsum import subscripts
from symdims._rewriter.context import RewriteContext, input_of, on, operand, operands, optional_operand, producer
from symdims._rewriter.matching import known_rank, private_producer
from symdims._rewriter.permutations import transposed
from symdims._rewriter.plan import Operand, Plan, ints, new
from symdims._simplify.matching import MAX_CHAIN, same_count
from symdims._simplify.reshapes import with_dims


@on(*RESHAPES, after=["Gemm", "MatMul"])
def multiply_unflattened(context: RewriteContext) -> Plan | None:
    """Rewrite `Reshape(Gemm(Flatten(x), w, b)) -> Add(MatMul(x, w), b)`, and likewise for a MatMul."""
    after = context.result.shape
    layer = private_producer(operand(context.node, 0), "Gemm", "MatMul")
    if not layer or after is None:
        return None
    flat = operand(layer, 0)
    x = input_of(flat, *RESHAPES)
    matrix = _matrix(context, layer)
    if not x or not matrix or known_rank(context[flat]) != 2:
        return None
    weight, depth, width = matrix
    bias = optional_operand(layer, 2)
    if bias and context[bias].shape != (width,):
        return None
    for source in (x, *_earlier_reshapes(context, x)):
        before = context[source].shape
        if not before:
            continue
        choices = _leading_dims(context, before, depth) + _leading_dims(context, after, width)
        # Prefer the dims that the input or the result has already, which saves their Reshape.
        existing = [before[:-1], after[:-1]]
        choices.sort(key=existing.count, reverse=True)
        for leading in choices:
            rows = with_dims(context, source, before, (*leading, depth))
            if rows is None:
                continue
            result = new("MatMul", rows, weight)
            if bias:
                result = new("Add", result, bias)
            restored = with_dims(context, result, (*leading, width), after)
            if restored is not None:
                return context.replace(restored)
    return None


def _matrix(context: RewriteContext, layer: ir.Node) -> tuple[Operand, int, int] | None:
    """Return what a MatMul would take in place of the layer's weight, with its two sizes."""
    weight = operand(layer, 1)
    attributes = layer.attributes
    sizes = context[weight].static
    if sizes is None or len(sizes) != 2 or 0 in sizes:
        return None
    if attributes.get_int("transA") or attributes.get_float("alpha", 1.0) != 1:
        return None
    if optional_operand(layer, 2) and attributes.get_float("beta", 1.0) != 1:
        return None
    rows, columns = sizes
    if not attributes.get_int("transB"):
        return weight, rows, columns
    if _can_change_layout(context, weight):
        return transposed(weight, [1, 0]), columns, rows
    return None


def _can_change_layout(context: RewriteContext, weight: ir.Value) -> bool:
    """Return whether folding can store the weight in another layout without keeping the old one."""
    # A Transpose or Reshape belongs to a layer that was rewritten before.
    readers = ("Gemm", "Einsum", "Transpose", "Reshape")
    return context.stored(weight) is not None and all(user.op_type in readers for user in weight.consumers())


def _earlier_reshapes(context: RewriteContext, source: ir.Value) -> list[ir.Value]:
    """Return the reshapes of `source` that are computed before the current node."""
    positions = context.positions
    found = []
    for user, index in islice(source.uses(), MAX_CHAIN):
        if index != 0 or user.graph is not context.node.graph or user not in positions:
            continue
        if positions[user] < positions[context.node] and producer(user.outputs[0], *RESHAPES):
            found.append(user.outputs[0])
    return found


def _leading_dims(context: RewriteContext, dims: tuple[Dim, ...], row: int) -> list[tuple[Dim, ...]]:
    """Return the leading dims of each way to read `dims` as rows of `row` elements."""
    # One leading axis is the flat form itself.
    return [dims[:end] for end in range(len(dims)) if end != 1 and same_count(context, dims[end:], [row])]


@on("Einsum")
def multiply_without_einsum(context: RewriteContext) -> Plan | None:
    """Rewrite `Einsum("bij,bjk->bik", a, b) -> MatMul(a, b)`.

    In an equation such as "abc,dce->abde", a weight is first made into a matrix.
    """
    terms = context.decode(subscripts)
    inputs = operands(context.node)
    if terms is None or len(inputs) != 2 or any(len(set(term)) < len(term) for term in terms):
        return None
    left, right, result = terms
    a, b = inputs
    sizes: dict[str, Dim] = {}
    for term, value in zip(terms, inputs):
        for label, dim in zip(term, context.dims(value)):
            if not context.table.equal(dim, sizes.setdefault(label, dim)):
                return None  # the Einsum broadcasts
    for label, dim in sizes.items():
        if label not in result and not context.table.at_least(dim, 1):
            return None  # the sum may be empty
    if len(left) == len(right) > 1:
        *batch, row, summed = left
        column = right[-1]
        if right == [*batch, summed, column] and result == [*batch, row, column]:
            return context.replace(new("MatMul", a, b))
    layer = _dense_layer(context, a, b, left, right, result)
    if layer is None:
        layer = _dense_layer(context, b, a, right, left, result)
    return context.replace(layer)


def _dense_layer(
    context: RewriteContext,
    x: ir.Value,
    weight: ir.Value,
    x_labels: list[str],
    weight_labels: list[str],
    result_labels: list[str],
) -> Operand | None:
    """Return a MatMul if the last axes of `x` are summed with `weight`, whose other axes replace them."""
    kept = len(set(x_labels) - set(weight_labels))
    summed = x_labels[kept:]
    added = result_labels[kept:]
    if (
        not summed
        or not added
        or x_labels[:kept] != result_labels[:kept]
        or sorted(summed + added) != sorted(weight_labels)
    ):
        return None
    sizes = context[weight].static
    if sizes is None or 0 in sizes or context.result.shape is None:
        return None
    perm = [weight_labels.index(label) for label in summed + added]
    depth = math.prod(sizes[axis] for axis in perm[: len(summed)])
    width = math.prod(sizes) // depth
    matrix = transposed(weight, perm)
    if len(perm) != 2:
        matrix = new("Reshape", matrix, ints([depth, width]))
    leading = context.dims(x)[:kept]
    rows = with_dims(context, x, context.dims(x), (*leading, depth))
    if rows is None or (matrix is not weight and not _can_change_layout(context, weight)):
        return None
    return with_dims(context, new("MatMul", rows, matrix), (*leading, width), context.result.shape)


RULES = [multiply_unflattened, multiply_without_einsum]
