"""Merge transposes with each other, and with the reshapes around them."""

from __future__ import annotations

from itertools import islice

from symdims._ops import RESHAPES
from symdims._ops.layout import permutation
from symdims._rewriter.context import RewriteContext, on, operand, producer, sole_user
from symdims._rewriter.plan import Plan, new
from symdims._rewriter.views import View, dense, traced


@on("Transpose")
def merge_transposes(context: RewriteContext) -> Plan | None:
    source, perm = operand(context.node, 0), context.decode(permutation)
    if perm is None:
        return None
    inner = producer(source, "Transpose")
    if inner is not None and (first := context.decode(permutation, inner)) is not None and len(first) == len(perm):
        source, perm = operand(inner, 0), [first[axis] for axis in perm]
    if perm == sorted(perm):
        return context.replace(source)
    return context.replace(None if source is context.node.inputs[0] else new("Transpose", source, perm=perm))


@on(*RESHAPES, after=["Transpose"])
def transpose_without_regrouping(context: RewriteContext) -> Plan | None:
    """Axes that are merged, transposed and split again can be transposed as they are."""
    transposed = operand(context.node, 0)
    transpose = producer(transposed, "Transpose")
    merge = None if transpose is None else producer(transpose.inputs[0], *RESHAPES)
    if transpose is None or merge is None or sole_user(transposed) is None:
        return None
    source = operand(merge, 0)
    if not context.result.shape or len(context[source].shape or ()) != context.result.rank:
        return None
    whole = View(result := context.node.outputs[0], dense(context.dims(result)))
    view = next((view for view in islice(traced(context, whole), 4) if view.source is source), None)
    unused, perm = dict(enumerate(dense(context.dims(source)))), []
    for wanted in view.axes if view else ():
        if (axis := next((axis for axis, own in unused.items() if own == wanted), None)) is None:
            return None
        perm.append(axis)
        del unused[axis]
    return None if unused else context.replace(new("Transpose", source, perm=perm) if perm != sorted(perm) else source)


RULES = [merge_transposes, transpose_without_regrouping]
