"""Multiply a tensor by a matrix without flattening it first and restoring its dims afterwards."""

from __future__ import annotations

from symdims._inference.ops.layout import RESHAPES
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, operand, optional_operand, producer, sole_user
from symdims._rewriting.worklist import on

_PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}


@on("Reshape")
def multiply_unflattened(site: Site) -> Plan | None:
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
    if not site.same_dims((*before[:-1], matrix[1]), site[site.node.outputs[0]].shape):
        return None
    result = new("MatMul", source, weight)
    return site.replace(result if bias is None else new("Add", result, bias))
