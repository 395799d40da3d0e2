"""Drop reshapes, merge their chains, and give them constant targets."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._inference.ops.layout import RESHAPES
from symdims._inference.tensor import TRACKED_FLOATS
from symdims._rewriting.draft import added_ones, constant_target
from symdims._rewriting.plan import Plan, Planned, ints, new
from symdims._rewriting.site import Site, on, operand, optional_operand, producer, sole_user
from symdims._simplify.order import MAX_CHAIN, RESHAPES_AT_TIMES, keeps_order, same_count
from symdims._simplify.sizes import holds_sizes

_PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}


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
            return site.replace(reshaped)
    is_chain = node.op_type == "Reshape" and len(sources) > 1
    return site.replace(_reshaped_by_same_target(site, sources[-1])) if is_chain else None


def reshaped_by_constants(site: Site, source: ir.Value, dims: Sequence[Dim]) -> Planned | None:
    before = site[source].shape
    if before is not None:
        if axes := added_ones(site.table, before, dims):
            return new("Unsqueeze", source, axes=axes)
        if axes := added_ones(site.table, dims, before):
            return new("Squeeze", source, axes=axes)
    if (target := constant_target(site.table, before or (), dims)) is not None:
        return new("Reshape", source, ints(target))
    if before is not None and len(dims) == 2 and (site.opset >= 9 or site[source].dtype in TRACKED_FLOATS):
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


@on("Reshape")
def multiply_unflattened(site: Site) -> Plan | None:
    """Multiply a tensor by a matrix without flattening it first and restoring its dims afterwards."""
    flat_result = operand(site.node, 0)
    product = producer(flat_result, "Gemm", "MatMul")
    if product is None or sole_user(flat_result) is None:
        return None
    flatten = producer(product.inputs[0], *RESHAPES)
    if flatten is None or any(_PLAIN_GEMM.get(name) != a.value for name, a in product.attributes.items()):
        return None
    source, weight, bias = operand(flatten, 0), operand(product, 1), optional_operand(product, 2)
    before, flat, matrix = site[source].shape, site[flatten.outputs[0]].shape, site[weight].static
    if not before or flat is None or len(flat) != 2 or matrix is None or len(matrix) != 2 or 0 in matrix:
        return None
    if before[-1] != matrix[0] or (bias is not None and site[bias].shape != matrix[1:]):
        return None
    if not site.same_dims((*before[:-1], matrix[1]), site.result.shape):
        return None
    result = new("MatMul", source, weight)
    return site.replace(result if bias is None else new("Add", result, bias))


RULES = [merge_reshapes, multiply_unflattened]
