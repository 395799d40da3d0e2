"""Drop reshapes, merge their chains, and give them constant targets."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._inference.tensor import TRACKED_FLOATS
from symdims._rewriting.site import Site, operand
from symdims._simplify.order import MAX_CHAIN, RESHAPES, RESHAPES_AT_TIMES, keeps_order, same_count
from symdims._simplify.registry import rewrite
from symdims._simplify.sizes import holds_sizes


@rewrite(*RESHAPES, *RESHAPES_AT_TIMES)
def merge_reshapes(site: Site) -> ir.Value | None:
    """Go straight from the earliest value that has the same elements in the same order."""
    node, result = site.node, site[site.node.outputs[0]]
    if result.shape is None or not keeps_order(site, node):
        return None
    sources = [operand(node, 0)]
    while len(sources) < MAX_CHAIN and (inner := sources[-1].producer()) is not None and keeps_order(site, inner):
        sources.append(operand(inner, 0))
    for source in reversed(sources):
        if site.same_dims(site[source].shape, result.shape):
            return source
    if holds_sizes(result):  # these have a form of their own
        return None
    is_computed = node.op_type in ("Reshape", "Expand") and site[operand(node, 1)].ints is None
    for source in reversed(sources if is_computed else sources[1:]):
        if (reshaped := reshaped_by_constants(site, source, result.shape)) is not None:
            return reshaped
    return _reshaped_by_same_target(site, sources[-1]) if node.op_type == "Reshape" and len(sources) > 1 else None


def reshaped_by_constants(site: Site, source: ir.Value, dims: Sequence[Dim]) -> ir.Value | None:
    before = site[source].shape
    if before is not None:
        if axes := _added_ones(site, before, dims):
            return site.add_with_axes("Unsqueeze", source, axes)
        if axes := _added_ones(site, dims, before):
            return site.add_with_axes("Squeeze", source, axes)
    if (target := _constant_target(site, before or (), dims)) is not None:
        return site.add("Reshape", source, site.ints(target))
    if before is not None and len(dims) == 2 and (site.editor.opset >= 9 or site[source].dtype in TRACKED_FLOATS):
        for axis in range(1, len(before)):
            if same_count(site, before[:axis], dims[:1]) and same_count(site, before[axis:], dims[1:]):
                return site.add("Flatten", source, axis=axis)
    return None


def _added_ones(site: Site, short: Sequence[Dim], long: Sequence[Dim]) -> list[int] | None:
    """The axes of `long` that make it out of `short`, if all are of size 1."""
    if long.count(1) < len(long) - len(short) or len(long) <= len(short):
        return None
    axes: list[int] = []
    for axis, dim in enumerate(long):
        matched = axis - len(axes)
        if matched == len(short) or not site.same_dim(dim, short[matched]):
            if dim != 1:
                return None
            axes.append(axis)
    return axes if len(axes) == len(long) - len(short) else None


def _constant_target(site: Site, before: Sequence[Dim], dims: Sequence[Dim]) -> list[int] | None:
    """0 copies a dim, and -1 stands for one more, but only where the others cannot be 0."""
    target = []
    for axis, dim in enumerate(dims):
        if isinstance(dim, int) and dim > 0:
            target.append(dim)
        else:
            target.append(0 if axis < len(before) and site.same_dim(dim, before[axis]) else -1)
    if -1 not in target:
        return target
    others_filled = all(entry or site.table.at_least(dim, 1) for entry, dim in zip(target, dims))
    return target if target.count(-1) == 1 and others_filled else None


def _reshaped_by_same_target(site: Site, source: ir.Value) -> ir.Value | None:
    """A target that copies no dim of its input suits any input."""
    node, target = site.node, operand(site.node, 1)
    entries = site[target].symbolic_ints
    if entries is None:
        return None
    if all(site.table.differ(entry, 0) for entry in entries):
        return site.add("Reshape", source, target)
    if site.editor.opset >= 14 and site.same_dims(entries, site[node.outputs[0]].shape):
        return site.add("Reshape", source, target, allowzero=1)
    return None
