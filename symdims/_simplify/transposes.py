"""Merge transposes with each other, and with the reshapes around them."""

from __future__ import annotations

from itertools import islice

from symdims._inference.ops import RESHAPES
from symdims._inference.ops.layout import permutation
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, operand, producer, sole_user
from symdims._rewriting.views import View, dense, traced


@on("Transpose")
def merge_transposes(site: Site) -> Plan | None:
    source, perm = operand(site.node, 0), site.decode(permutation)
    if perm is None:
        return None
    inner = producer(source, "Transpose")
    if inner is not None and (first := site.decode(permutation, inner)) is not None and len(first) == len(perm):
        source, perm = operand(inner, 0), [first[axis] for axis in perm]
    if perm == sorted(perm):
        return site.replace(source)
    return site.replace(None if source is site.node.inputs[0] else new("Transpose", source, perm=perm))


@on(*RESHAPES, after=["Transpose"])
def transpose_without_regrouping(site: Site) -> Plan | None:
    """Axes that are merged, transposed and split again can be transposed as they are."""
    transposed = operand(site.node, 0)
    transpose = producer(transposed, "Transpose")
    merge = None if transpose is None else producer(transpose.inputs[0], *RESHAPES)
    if transpose is None or merge is None or sole_user(transposed) is None:
        return None
    source = operand(merge, 0)
    if not site.result.shape or len(site[source].shape or ()) != site.result.rank:
        return None
    whole = View(result := site.node.outputs[0], dense(site.dims(result)))
    view = next((view for view in islice(traced(site, whole), 4) if view.source is source), None)
    unused, perm = dict(enumerate(dense(site.dims(source)))), []
    for wanted in view.axes if view else ():
        if (axis := next((axis for axis, own in unused.items() if own == wanted), None)) is None:
            return None
        perm.append(axis)
        del unused[axis]
    return None if unused else site.replace(new("Transpose", source, perm=perm) if perm != sorted(perm) else source)


RULES = [merge_transposes, transpose_without_regrouping]
