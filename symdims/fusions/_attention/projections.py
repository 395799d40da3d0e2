"""Recognise a query, key and value that are linear layers of one input."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from symdims._rewriting.site import Site, operand, producer
from symdims._rewriting.views import View, size_of
from symdims.fusions._attention.block import Block, is_packed


class Projection(NamedTuple):
    input: ir.Value
    weight: ir.Value
    bias: ir.Value | None
    width: int


def shared_projections(site: Site, block: Block) -> list[Projection] | None:
    if block.group > 1 or block.caches:
        return None
    found = [each for view in (block.query, block.key, block.value) if (each := _projection(site, view))]
    if len(found) < 3 or any(each.input is not found[0].input for each in found):
        return None
    return found if site[found[0].input].dtype == block.dtype else None


def _projection(site: Site, view: View) -> Projection | None:
    batch, heads, length, size = map(size_of, view.axes)
    width = heads * size
    if not isinstance(width, int) or not is_packed(view.axes) or site.dims(view.source) != (batch, length, width):
        return None
    projected, bias = view.source, None
    if (add := producer(projected, "Add")) is not None:
        index = 0 if producer(add.inputs[0], "MatMul") else 1
        projected, bias = operand(add, index), operand(add, 1 - index)
        if site.stored(bias) is None or site[bias].shape != (width,):
            return None
    if (product := producer(projected, "MatMul")) is None or _is_shared(view.source) or _is_shared(projected):
        return None
    source, weight = operand(product, 0), operand(product, 1)
    if site.stored(weight) is None or site[weight].dims[1:] != (width,) or site[weight].size == 0:
        return None
    return Projection(source, weight, bias, width) if len(site[source].shape or ()) == 3 else None


def _is_shared(value: ir.Value) -> bool:
    """Then the layer would be computed twice."""
    return value.is_graph_output() or len(value.uses()) > 1
