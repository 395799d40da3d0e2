"""These functions plan a node of the graph again, on other operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, exact_quotient, product
from symdims._graph.walks import op_name
from symdims._ops import KEEP_ORDER
from symdims._ops.axis_maps import AxisMap, Factor, locate
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.plan import Declined, Operand, Output, Planned, new
from symdims._rewriter.plan_builder import PlanBuilder, expand_target


def cloned(
    node: ir.Node, inputs: Sequence[Operand | None], dims: Sequence[Dim], changes: Mapping[str | int, Any] | None = None
) -> Planned:
    """Plan a clone of `node`. `changes` sets attributes by name, and constant inputs by position."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    operands = list(inputs)
    for place, value in (changes or {}).items():
        if isinstance(place, str):
            attributes[place] = value
        else:
            array = np.array(value)
            is_float = array.dtype.kind == "f" and array.size
            operands += [None] * (place + 1 - len(operands))
            operands[place] = array.astype(np.float32 if is_float else np.int64)
    planned = new(op_name(node), *operands, outputs=len(node.outputs), dims=dims, **attributes)
    return dataclasses.replace(planned, clone_of=node)


def resized(
    builder: PlanBuilder, node: ir.Node, axes: AxisMap, inputs: Sequence[Operand | None], dims: Sequence[Dim]
) -> Operand:
    """Plan `node` on operands whose parallel factors have other sizes, so that its first result has `dims`."""
    first = inputs[0]
    assert first is not None
    if node.op_type == "Reshape" or (node.op_type == "Squeeze" and len(node.inputs) + len(node.attributes) == 1):
        return builder.reshape(first, dims)
    if axes.spec.target is None:
        return cloned(node, inputs, dims)
    before = (1,) * (len(dims) - len(builder.dims(first))) + builder.dims(first)
    target = list(dims)
    if node.op_type == "Expand":
        target = expand_target(before, dims)
    elif node.op_type == "AffineGrid":  # It is given the dims of an image, whose channels it ignores.
        target = [dims[0], 1, *dims[1:-1]]
    elif node.op_type == "Tile":
        for axis, own in enumerate(before[: len(dims)]):
            times = exact_quotient(dims[axis], own)
            if times is None:
                raise Declined("the repeats of a Tile are not whole numbers")
            target[axis] = times
    at = axes.spec.target
    return cloned(node, [*inputs[:at], builder.vector(target), *inputs[at + 1 :]], dims)


def result_of(planned: Operand, position: int) -> Operand:
    """Return one output. `resized` may give back an operand itself, which has no further outputs."""
    if position and isinstance(planned, Planned):
        return Output(planned, position)
    return planned


def with_dims(x: Operand, dims: Sequence[Dim]) -> Operand:
    """Return `x` with its dims, so that a PlanBuilder can go on from it."""
    if isinstance(x, Output):
        return new("Identity", x, dims=dims)
    if isinstance(x, Planned) and x.dims is None:
        return dataclasses.replace(x, dims=tuple(dims))
    return x


def with_size(dims: Sequence[Dim], factor: Factor | None, size: Dim) -> tuple[Dim, ...]:
    """Return `dims` as they are once `factor` has `size` positions."""
    if factor is None:
        return tuple(dims)
    place = locate(dims, factor)
    if place is None:
        raise Declined("a factor lies across two axes")
    axis, outer, inner = place
    return (*dims[:axis], outer * size * inner, *dims[axis + 1 :])


def work(context: GraphFacts, node: ir.Node, axes: AxisMap) -> Dim:
    """Return the node's multiply-adds, plus the elements that it writes."""
    if node.op_type in KEEP_ORDER:
        return 0
    return axes.spec.macs + product(context.dims(node.outputs[0]))
