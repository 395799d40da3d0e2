"""Merge transposes with each other, and with the reshapes around them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriting.site import Site, operand, producer, sole_user
from symdims._simplify.order import RESHAPES, perm_of, same_count
from symdims._simplify.registry import rewrite


@rewrite("Transpose")
def merge_transposes(site: Site) -> ir.Value | None:
    source, perm = operand(site.node, 0), perm_of(site, site.node)
    if perm is None:
        return None
    inner = producer(source, "Transpose")
    if inner is not None and (first := perm_of(site, inner)) is not None and len(first) == len(perm):
        source, perm = operand(inner, 0), [first[axis] for axis in perm]
    if perm == sorted(perm):
        return source
    return None if source is site.node.inputs[0] else site.add("Transpose", source, perm=perm)


@rewrite(*RESHAPES)
def transpose_without_regrouping(site: Site) -> ir.Value | None:
    """Axes that are merged, transposed and split again can be transposed as they are."""
    transposed = operand(site.node, 0)
    transpose = producer(transposed, "Transpose")
    merge = None if transpose is None else producer(transpose.inputs[0], *RESHAPES)
    if transpose is None or merge is None or sole_user(transposed) is None:
        return None
    source = operand(merge, 0)
    before, merged, outer_perm = site[source].shape, site[merge.outputs[0]].shape, perm_of(site, transpose)
    if before is None or merged is None or outer_perm is None or (groups := _groups(site, before, merged)) is None:
        return None
    perm = [axis for group in outer_perm for axis in groups[group]]
    if not site.same_dims([before[axis] for axis in perm], site[site.node.outputs[0]].shape):
        return None
    return site.add("Transpose", source, perm=perm) if perm != sorted(perm) else source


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
