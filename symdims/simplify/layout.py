"""Reshapes and transposes: drop them, merge their chains, and give them constant targets."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims.algebra.expr import MAX_SIZE, Dim, product, size
from symdims.rewriting.site import Site, operand, producer
from symdims.simplify.registry import rewrite
from symdims.simplify.sizes import held_sizes

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MAX_CHAIN = 8  # how far back to look, which keeps the work linear where a chain cannot be merged


@rewrite("Transpose")
def merge_transposes(site: Site) -> ir.Value | None:
    source, perm = operand(site.node, 0), _perm(site, site.node)
    if perm is None:
        return None
    if (inner := producer(source, "Transpose")) is not None and (first := _perm(site, inner)) is not None:
        source, perm = operand(inner, 0), [first[axis] for axis in perm]
    if perm == sorted(perm):
        return source
    return None if source is site.node.inputs[0] else site.add("Transpose", source, perm=perm)


def _perm(site: Site, node: ir.Node) -> list[int] | None:
    if perm := node.attributes.get_ints("perm"):
        return list(perm)
    shape = site[operand(node, 0)].shape
    return None if shape is None else list(reversed(range(len(shape))))


@rewrite(*_RESHAPES, "Transpose", "Expand")
def merge_reshapes(site: Site) -> ir.Value | None:
    """Go straight from the earliest value that has the same elements in the same order."""
    node, result = site.node, site[site.node.outputs[0]]
    if result.shape is None or not _keeps_order(site, node):
        return None
    sources = [operand(node, 0)]
    while len(sources) < _MAX_CHAIN and (inner := sources[-1].producer()) is not None and _keeps_order(site, inner):
        sources.append(operand(inner, 0))
    for source in reversed(sources):
        if site.same_dims(site[source].shape, result.shape):
            return source
    if held_sizes(result) is not None:  # these have a form of their own
        return None
    is_computed = node.op_type in ("Reshape", "Expand") and site[operand(node, 1)].ints is None
    for source in reversed(sources if is_computed else sources[1:]):
        if (reshaped := _reshaped_by_constants(site, source, result.shape)) is not None:
            return reshaped
    return _reshaped_by_same_target(site, sources[-1]) if node.op_type == "Reshape" and len(sources) > 1 else None


def _keeps_order(site: Site, node: ir.Node) -> bool:
    if node.domain or node.op_type not in ("Transpose", "Expand"):
        return not node.domain and node.op_type in _RESHAPES
    before, after = site[operand(node, 0)].shape, site[node.outputs[0]].shape
    if before is None or after is None:
        return False
    if node.op_type == "Expand":
        return site.same_dims((1,) * (len(after) - len(before)) + before, after)
    moved = [axis for axis in _perm(site, node) or () if before[axis] != 1]
    return moved == sorted(moved)


def _reshaped_by_constants(site: Site, source: ir.Value, dims: Sequence[Dim]) -> ir.Value | None:
    before = site[source].shape
    if before is not None:
        if axes := _added_ones(site, before, dims):
            return site.add_with_axes("Unsqueeze", source, axes)
        if axes := _added_ones(site, dims, before):
            return site.add_with_axes("Squeeze", source, axes)
    if (target := _constant_target(site, before or (), dims)) is not None:
        return site.add("Reshape", source, site.ints(target))
    if before is not None and len(dims) == 2 and sum(map(size, before)) <= MAX_SIZE:
        for axis in range(1, len(before)):
            if site.same_dims((product(before[:axis]), product(before[axis:])), dims):
                return site.add("Flatten", source, axis=axis)
    return None


def _added_ones(site: Site, short: Sequence[Dim], long: Sequence[Dim]) -> list[int] | None:
    """The axes of `long` that make it out of `short`, if all are of size 1."""
    if long.count(1) < len(long) - len(short) or len(long) <= len(short):
        return None
    axes: list[int] = []
    for axis, dim in enumerate(long):
        matched = axis - len(axes)
        if matched == len(short) or not site.table.equal(dim, short[matched]):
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
            target.append(0 if axis < len(before) and site.table.equal(dim, before[axis]) else -1)
    if -1 not in target:
        return target
    others_filled = all(entry or site.table.at_least(dim, 1) for entry, dim in zip(target, dims))
    return target if target.count(-1) == 1 and others_filled else None


def _reshaped_by_same_target(site: Site, source: ir.Value) -> ir.Value | None:
    """A target that copies no dim of its input suits any input."""
    node, target = site.node, operand(site.node, 1)
    entries = site[target].sizes
    if entries is None:
        return None
    if all(site.table.differ(entry, 0) for entry in entries):
        return site.add("Reshape", source, target)
    if site.editor.opset >= 14 and site.same_dims(entries, site[node.outputs[0]].shape):
        return site.add("Reshape", source, target, allowzero=1)
    return None
