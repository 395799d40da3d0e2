"""A dense layer is a MatMul on its input, whether it came as a Gemm on flattened rows or as an Einsum."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops import RESHAPES
from symdims._ops.einsum import subscripts
from symdims._rewriter.context import RewriteContext, on, operand, operands, optional_operand, producer, sole_user
from symdims._rewriter.plan import Operand, Plan, ints, new
from symdims._simplify.matching import MAX_CHAIN, same_count
from symdims._simplify.reshapes import with_dims


@on(*RESHAPES, after=["Gemm", "MatMul"])
def multiply_unflattened(context: RewriteContext) -> Plan | None:
    """Multiply a tensor by a matrix without flattening it first and restoring its dims afterwards."""
    flat_result, after = operand(context.node, 0), context.result.shape
    product = producer(flat_result, "Gemm", "MatMul")
    if product is None or after is None or sole_user(flat_result) is None:
        return None
    flatten, matrix = producer(product.inputs[0], *RESHAPES), _matrix(context, product)
    if flatten is None or matrix is None or len(context[flatten.outputs[0]].shape or ()) != 2:
        return None
    (weight, depth, width), bias = matrix, optional_operand(product, 2)
    if bias is not None and context[bias].shape != (width,):
        return None
    for source in _with_same_elements(context, operand(flatten, 0)):
        before = context[source].shape or ()
        given, wanted = _leading(context, before, depth), _leading(context, after, width)
        for leading in sorted(given + wanted, key=lambda dims: (dims != before[:-1]) + (dims != after[:-1])):
            if (rows := with_dims(context, source, before, (*leading, depth))) is not None:
                result = new("MatMul", rows, weight)
                result = result if bias is None else new("Add", result, bias)
                if (restored := with_dims(context, result, (*leading, width), after)) is not None:
                    return context.replace(restored)
    return None


def _matrix(context: RewriteContext, product: ir.Node) -> tuple[Operand, int, int] | None:
    """What MatMul would take as the second operand, with its two sizes."""
    weight, attributes = operand(product, 1), product.attributes
    sizes, factors = context[weight].static, ("alpha", "beta") if optional_operand(product, 2) else ("alpha",)
    if sizes is None or len(sizes) != 2 or 0 in sizes:
        return None
    if attributes.get_int("transA", 0) or any(attributes.get_float(name, 1.0) != 1 for name in factors):
        return None
    if not attributes.get_int("transB", 0):
        return weight, sizes[0], sizes[1]
    return (new("Transpose", weight, perm=[1, 0]), sizes[1], sizes[0]) if _is_own_weight(context, weight) else None


def _is_own_weight(context: RewriteContext, value: ir.Value) -> bool:
    """Whether folding can store it in another layout without keeping the old one."""
    readers = ("Gemm", "Einsum", "Transpose", "Reshape")  # the last two are layers that were rewritten before
    return context.stored(value) is not None and all(user.op_type in readers for user in value.consumers())


def _with_same_elements(context: RewriteContext, source: ir.Value) -> Iterator[ir.Value]:
    """`source`, then its reshapes that are computed before the site's node."""
    positions = context.editor.positions
    users = [
        user for user, index in islice(source.uses(), MAX_CHAIN) if index == 0 and user.graph is context.node.graph
    ]
    earlier = [user.outputs[0] for user in users if user in positions and positions[user] < positions[context.node]]
    values = (source, *(value for value in earlier if producer(value, *RESHAPES)))
    return (value for value in values if context[value].shape)


def _leading(context: RewriteContext, dims: Sequence[Dim], row: int) -> list[tuple[Dim, ...]]:
    """Each way to read `dims` as leading axes and a row. One leading axis is the flat form itself."""
    ends = [end for end in range(len(dims)) if end != 1 and same_count(context, dims[end:], [row])]
    return [tuple(dims[:end]) for end in ends]


@on("Einsum")
def multiply_without_einsum(context: RewriteContext) -> Plan | None:
    """As in "bij,bjk->bik", or in "abc,dce->abde" with a weight, which becomes a matrix."""
    terms, inputs = context.decode(subscripts), operands(context.node)
    if terms is None or len(inputs) != 2 or any(len(set(term)) < len(term) for term in terms):
        return None
    sizes: dict[str, Dim] = {}
    for term, value in zip(terms, inputs):
        if not all(
            context.table.equal(dim, sizes.setdefault(label, dim)) for label, dim in zip(term, context.dims(value))
        ):
            return None  # it broadcasts
    if not all(context.table.at_least(dim, 1) for label, dim in sizes.items() if label not in terms[2]):
        return None
    left, right, result = terms
    if len(left) == len(right) > 1 and right[:-1] == [*left[:-2], left[-1]] and result == [*left[:-1], right[-1]]:
        return context.replace(new("MatMul", *inputs))
    return context.replace(_dense(context, inputs, terms) or _dense(context, inputs[::-1], [right, left, result]))


def _dense(context: RewriteContext, inputs: list[ir.Value], terms: list[list[str]]) -> Operand | None:
    """The last axes of the first operand are summed with a weight, whose other axes take their place."""
    (x, weight), (own, weights, result) = inputs, terms
    kept = len(set(own) - set(weights))
    summed, added, sizes = own[kept:], result[kept:], context[weight].static
    if own[:kept] != result[:kept] or sorted(summed + added) != sorted(weights) or not summed or not added:
        return None
    if sizes is None or 0 in sizes or context.result.shape is None:
        return None
    perm = [weights.index(label) for label in summed + added]
    depth = math.prod(sizes[axis] for axis in perm[: len(summed)])
    width, leading = math.prod(sizes) // depth, context.dims(x)[:kept]
    matrix: Operand = weight if perm == sorted(perm) else new("Transpose", weight, perm=perm)
    matrix = matrix if len(perm) == 2 else new("Reshape", matrix, ints([depth, width]))
    rows = with_dims(context, x, context.dims(x), (*leading, depth))
    if rows is None or (matrix is not weight and not _is_own_weight(context, weight)):
        return None
    return with_dims(context, new("MatMul", rows, matrix), (*leading, width), context.result.shape)


RULES = [multiply_unflattened, multiply_without_einsum]
