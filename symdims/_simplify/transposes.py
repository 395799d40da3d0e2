"""Merge transposes with each other, and with the reshapes around them."""

from __future__ import annotations

from collections.abc import Sequence

from symdims._algebra.expr import Dim
from symdims._inference.ops.layout import RESHAPES, permutation
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, operand, producer, sole_user
from symdims._simplify.order import same_count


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


@on(*RESHAPES)
def transpose_without_regrouping(site: Site) -> Plan | None:
    """Axes that are merged, transposed and split again can be transposed as they are."""
    transposed = operand(site.node, 0)
    transpose = producer(transposed, "Transpose")
    merge = None if transpose is None else producer(transpose.inputs[0], *RESHAPES)
    if transpose is None or merge is None or sole_user(transposed) is None:
        return None
    source = operand(merge, 0)
    before, merged, outer_perm = site[source].shape, site[merge.outputs[0]].shape, site.decode(permutation, transpose)
    if before is None or merged is None or outer_perm is None or (groups := _groups(site, before, merged)) is None:
        return None
    perm = [axis for group in outer_perm for axis in groups[group]]
    if not site.same_dims([before[axis] for axis in perm], site.result.shape):
        return None
    return site.replace(new("Transpose", source, perm=perm) if perm != sorted(perm) else source)


def _groups(site: Site, fine: Sequence[Dim], coarse: Sequence[Dim]) -> list[range] | None:
    """For each of `coarse`, the run of `fine` axes that it is the product of."""
    groups, start = [], 0
    for dim in coarse:
        end = next((end for end in range(start, len(fine) + 1) if same_count(site, fine[start:end], [dim])), None)
        if end is None:
            return None
        groups.append(range(start, end))
        start = end
    return groups if start == len(fine) else None


RULES = [merge_transposes, transpose_without_regrouping]
