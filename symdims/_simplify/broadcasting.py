"""Expand and Tile, and the expansion that an operator's own broadcasting would do anyway."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr
from symdims._inference.ops.elementwise import BROADCASTING
from symdims._inference.tensor import TRACKED_FLOATS
from symdims._rewriting.plan import Plan, ints
from symdims._rewriting.site import Site, on, operand, producer
from symdims._simplify.order import padded


@on("Tile")
def drop_single_tile(site: Site) -> Plan | None:
    return site.replace(site.node.inputs[0] if site[operand(site.node, 1)].fill == 1 else None)


@on("Expand")
def make_target_constant(site: Site) -> Plan | None:
    """An axis that keeps its size needs no more than a 1."""
    node = site.node
    before, after = site[operand(node, 0)].shape, site[node.outputs[0]].shape
    if before is None or after is None or site[operand(node, 1)].ints is not None:
        return None
    target = [1 if site.table.equal(old, dim) else dim for old, dim in zip(padded(before, len(after)), after)]
    return site.replace_input(1, ints(target)) if all(isinstance(dim, int) for dim in target) else None


@on(*BROADCASTING, "Expand")
def drop_expansion(site: Site) -> Plan | None:
    """Max, Min and Sum broadcast from opset 8, which is also the first with Expand."""
    node = site.node
    for index in range(1 if node.op_type == "Expand" else len(node.inputs)):
        value = operand(node, index)
        if node.op_type in ("Div", "Mod") and index == 1 and not _is_safe_divisor(site, value):
            continue
        if (expand := producer(value, "Expand")) is not None:
            if _gives_same_shape(site, index, site[operand(expand, 0)].shape):
                return site.replace_input(index, operand(expand, 0))
        elif (tensor := site[value]).extremes is not None and tensor.dtype is not None and site.opset >= 8:
            if isinstance(fill := tensor.fill, int | float) and _gives_same_shape(site, index, ()):
                return site.replace_input(index, np.array(fill, tensor.dtype.numpy()))
    return None


def _is_safe_divisor(site: Site, value: ir.Value) -> bool:
    """ONNX Runtime refuses an integer divisor of 0 even if the result is empty, unless the divisor is empty too."""
    tensor, fill = site[value], site[value].fill
    if tensor.dtype in TRACKED_FLOATS or (isinstance(fill, int | Expr) and site.table.differ(fill, 0)):
        return True
    return tensor.shape is not None and all(site.table.at_least(dim, 1) for dim in tensor.shape)


def _gives_same_shape(site: Site, index: int, smaller: Sequence[Dim] | None) -> bool:
    """Whether the node's result keeps its shape if input `index` shrinks to `smaller`."""
    node, result = site.node, site.result.shape
    if smaller is None or result is None:
        return False
    if node.op_type == "Expand":
        others = [site[operand(node, 1)].symbolic_ints]
    else:
        others = [site[operand(node, other)].shape for other in range(len(node.inputs)) if other != index]
    shapes = [smaller, *(shape for shape in others if shape is not None)]
    if max(map(len, shapes)) != len(result):
        return False
    columns = zip(result, *(padded(shape, len(result)) for shape in shapes))
    return all(any(site.table.equal(dim, wanted) for dim in dims) for wanted, *dims in columns)


RULES = [drop_single_tile, make_target_constant, drop_expansion]
