"""Drop reshapes, merge their chains, and give them constant targets."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._inference.ops import RESHAPES
from symdims._inference.tensor import TRACKED_FLOATS
from symdims._rewriting.draft import added_ones, constant_target
from symdims._rewriting.plan import Input, Operand, Plan, Planned, ints, new
from symdims._rewriting.site import Site, on, operand
from symdims._simplify.order import MAX_CHAIN, RESHAPES_AT_TIMES, keeps_order, same_count
from symdims._simplify.sizes import holds_sizes


@on(*RESHAPES, *RESHAPES_AT_TIMES)
def merge_reshapes(site: Site) -> Plan | None:
    """Go straight from the earliest value that has the same elements in the same order."""
    node, result = site.node, site.result
    if result.shape is None or not keeps_order(site, node):
        return None
    sources = [operand(node, 0)]
    while len(sources) < MAX_CHAIN and (inner := sources[-1].producer()) is not None and keeps_order(site, inner):
        sources.append(operand(inner, 0))
    for source in reversed(sources):
        if site.same_dims(source, result.shape):
            return site.replace(source)
    if holds_sizes(result):  # these have a form of their own
        return None
    is_computed = node.op_type in ("Reshape", "Expand") and site[operand(node, 1)].ints is None
    for source in reversed(sources if is_computed else sources[1:]):
        if (reshaped := reshaped_by_constants(site, source, result.shape)) is not None:
            return _become(site, reshaped)
    is_chain = node.op_type == "Reshape" and len(sources) > 1
    return site.replace(_reshaped_by_same_target(site, sources[-1])) if is_chain else None


def _become(site: Site, reshaped: Planned) -> Plan | None:
    """A Reshape that only needs another target stays, which takes half as long as a new one."""
    node, (source, *rest) = site.node, reshaped.inputs
    is_alike = reshaped.op == node.op_type == "Reshape" and not node.attributes.get_int("allowzero")
    return Plan({Input(node, 1): rest[0]}) if is_alike and source is node.inputs[0] else site.replace(reshaped)


def reshaped_by_constants(site: Site, source: ir.Value, dims: Sequence[Dim]) -> Planned | None:
    return _by_constants(site, source, site[source].shape, dims)


def with_dims(site: Site, x: Operand, before: Sequence[Dim], dims: Sequence[Dim]) -> Operand | None:
    """`x`, whose dims are `before`, with as many elements under `dims`, if that needs no computed target."""
    return x if site.same_dims(tuple(before), tuple(dims)) else _by_constants(site, x, before, dims)


def _by_constants(site: Site, source: Operand, before: Sequence[Dim] | None, dims: Sequence[Dim]) -> Planned | None:
    if before is not None:
        if axes := added_ones(site.table, before, dims):
            return new("Unsqueeze", source, axes=axes)
        if axes := added_ones(site.table, dims, before):
            return new("Squeeze", source, axes=axes)
    if (target := constant_target(site.table, before or (), dims)) is not None:
        return new("Reshape", source, ints(target))
    if before is not None and len(dims) == 2 and (site.opset >= 9 or site.result.dtype in TRACKED_FLOATS):
        for axis in range(1, len(before)):
            if same_count(site, before[:axis], dims[:1]) and same_count(site, before[axis:], dims[1:]):
                return new("Flatten", source, axis=axis)
    return None


def _reshaped_by_same_target(site: Site, source: ir.Value) -> Planned | None:
    """A target that copies no dim of its input suits any input."""
    node, target = site.node, operand(site.node, 1)
    entries = site[target].symbolic_ints
    if entries is None:
        return None
    if all(site.table.differ(entry, 0) for entry in entries):
        return new("Reshape", source, target)
    if site.opset >= 14 and site.same_dims(entries, node.outputs[0]):
        return new("Reshape", source, target, allowzero=1)
    return None


RULES = [merge_reshapes]
