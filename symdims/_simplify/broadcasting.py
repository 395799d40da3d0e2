"""Expand and Tile, and the expansion that an operator's own broadcasting would do anyway."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriting.site import Site, operand, producer
from symdims._simplify.order import padded
from symdims._simplify.registry import rewrite

_BINARY = "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Mod Mul Or Pow Sub Xor"
_VARIADIC = ("Max", "Min", "Sum")  # they broadcast from opset 8, which is also the first with Expand


@rewrite("Tile")
def drop_single_tile(site: Site) -> ir.Value | None:
    return site.node.inputs[0] if site[operand(site.node, 1)].fill == 1 else None


@rewrite("Expand")
def make_target_constant(site: Site) -> None:
    """An axis that keeps its size needs no more than a 1."""
    node = site.node
    before, after = site[operand(node, 0)].shape, site[node.outputs[0]].shape
    if before is None or after is None or site[operand(node, 1)].ints is not None:
        return
    target = [1 if site.same_dim(old, new) else new for old, new in zip(padded(before, len(after)), after)]
    if len(numbers := [dim for dim in target if isinstance(dim, int)]) == len(target):
        site.editor.set_input(node, 1, site.ints(numbers))


@rewrite(*_BINARY.split(), *_VARIADIC, "Where", "Expand")
def drop_needless_expansion(site: Site) -> None:
    node = site.node
    for index in range(1 if node.op_type == "Expand" else len(node.inputs)):
        value = operand(node, index)
        if node.op_type in ("Div", "Mod") and index == 1 and site[value].fill == 0:
            continue  # it may be empty, but ONNX Runtime refuses to load a constant divisor of 0
        if (expand := producer(value, "Expand")) is not None:
            if _gives_same_shape(site, index, site[operand(expand, 0)].shape):
                site.editor.set_input(node, index, expand.inputs[0])
        elif (tensor := site[value]).extremes is not None and tensor.dtype is not None and site.editor.opset >= 8:
            if isinstance(fill := tensor.fill, int | float) and _gives_same_shape(site, index, ()):
                site.editor.set_input(node, index, site.editor.constant(np.array(fill, tensor.dtype.numpy())))


def _gives_same_shape(site: Site, index: int, smaller: Sequence[Dim] | None) -> bool:
    """Whether the node's result keeps its shape if input `index` shrinks to `smaller`."""
    node, result = site.node, site[site.node.outputs[0]].shape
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
    return all(any(site.same_dim(dim, wanted) for dim in dims) for wanted, *dims in columns)
