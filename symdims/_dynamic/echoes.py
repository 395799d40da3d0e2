"""Constants that repeat the exported size of the very axis that they work on. Each function finds one or None."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._dynamic.findings import SMALL
from symdims._dynamic.walk import Walk
from symdims._rewriting.site import operand, optional_operand


def _is_size_of(walk: Walk, number: Dim, dim: Dim) -> bool:
    return isinstance(number, int) and number > SMALL and walk.found.is_free(dim) and walk.found.size(dim) == number


def _numbers(walk: Walk, node: ir.Node, index: int) -> list[int]:
    value = optional_operand(node, index)
    array = None if value is None else walk.array(value)
    return [] if array is None else array.ravel().tolist()


def _pad(walk: Walk, node: ir.Node) -> ir.Value | ir.Node | None:
    """As before a convolution that is as long as its input."""
    dims = walk.operand_dims(node, 0)
    axes = _numbers(walk, node, 3) or list(range(len(dims)))
    amounts = node.attributes.get_ints("pads") or _numbers(walk, node, 1)
    pairs = [(amount, dims[axis]) for amount, axis in zip(amounts, axes * 2) if dims]
    is_echo = any(_is_size_of(walk, amount, dim - less) for amount, dim in pairs for less in (0, 1))
    return (optional_operand(node, 1) or node) if is_echo else None


def _tile(walk: Walk, node: ir.Node) -> ir.Value | None:
    pairs = zip(_numbers(walk, node, 1), walk.operand_dims(node, 0))
    return operand(node, 1) if any(_is_size_of(walk, *pair) for pair in pairs) else None


def _concat(walk: Walk, node: ir.Node) -> ir.Value | None:
    """Padding again, as `zeros_like(x)`."""
    axis = node.attributes.get_int("axis", 1)
    parts = [(operand(node, i), dims[axis]) for i in range(len(node.inputs)) if (dims := walk.operand_dims(node, i))]
    free = {dim for _, dim in parts if walk.found.is_free(dim)}
    for x, length in parts:
        if any(_is_size_of(walk, length, dim) for dim in free):
            array = walk.array(x)
            if walk[x].fill is not None or (array is not None and (array == array.take([0], axis)).all()):
                return x
    return None


def _split(walk: Walk, node: ir.Node) -> ir.Node | None:
    """One piece for each position."""
    dims, axis = walk.operand_dims(node, 0), node.attributes.get_int("axis", 0)
    is_even = "split" not in node.attributes and optional_operand(node, 1) is None
    return node if is_even and dims and _is_size_of(walk, len(node.outputs), dims[axis]) else None


def _grid(walk: Walk, node: ir.Node) -> ir.Value | None:
    pairs = zip(walk.operand_dims(node, 1)[1:-1], walk.operand_dims(node, 0)[2:])
    return operand(node, 1) if any(_is_size_of(walk, *pair) for pair in pairs) else None


def _fill(walk: Walk, node: ir.Node) -> ir.Value | ir.Node | None:
    """Such as a weight of `1/seq` for each position."""
    if node not in walk.found.results:
        return None
    if node.op_type == "Expand":
        array = walk.array(operand(node, 0))
        return operand(node, 0) if array is not None and walk.found.spells_size(array) else None
    tensor = node.attributes.get_tensor("value")
    return node if tensor is not None and walk.found.spells_size(tensor.numpy()) else None


ECHOES: dict[str, Callable[[Walk, ir.Node], ir.Value | ir.Node | None]] = {
    "Pad": _pad,
    "Tile": _tile,
    "Concat": _concat,
    "Split": _split,
    "GridSample": _grid,
    "Expand": _fill,
    "ConstantOfShape": _fill,
}
