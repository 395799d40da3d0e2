"""Recognise the nodes that leave the elements in their order, and only change the dims."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import MAX_SIZE, Dim, product, size
from symdims._ops import RESHAPES
from symdims._ops.layout import permutation
from symdims._rewriter.context import RewriteContext, operand

RESHAPES_AT_TIMES = ("Transpose", "Expand", "Gather")
MAX_CHAIN = 8  # how far back to look, which keeps the work linear where a chain cannot be merged


def keeps_order(context: RewriteContext, node: ir.Node) -> bool:
    if (op := context.editor.kinds[node]) not in RESHAPES_AT_TIMES:
        return op in RESHAPES
    before, after = context[operand(node, 0)].shape, context[node.outputs[0]].shape
    if before is None or after is None:
        return False
    if node.op_type == "Expand":
        return context.same_dims(padded(before, len(after)), after)
    if node.op_type == "Gather":
        indices, axis = context[operand(node, 1)], node.attributes.get_int("axis", 0)
        return -len(before) <= axis < len(before) and before[axis] == 1 and indices.ints in ((0,), (-1,))
    perm = context.decode(permutation, node)
    return perm is not None and (moved := [axis for axis in perm if before[axis] != 1]) == sorted(moved)


def padded(shape: Sequence[Dim], rank: int) -> tuple[Dim, ...]:
    """With the leading ones that broadcasting adds."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def same_count(context: RewriteContext, a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Whether the products of two lists of dims are proved equal."""
    return a == b or (sum(map(size, (*a, *b))) <= MAX_SIZE and context.table.equal(product(a), product(b)))
