"""Small questions that several fusions ask about the nodes around them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graphs import op_name
from symdims._rewriting.site import Site, operand, producer, sole_user


def both_orders(node: ir.Node | None) -> list[tuple[ir.Value, ir.Value]]:
    """The operands of a commutative node, both ways round; nothing if there is no node."""
    if node is None:
        return []
    first, second = operand(node, 0), operand(node, 1)
    return [(first, second), (second, first)]


def next_node(value: ir.Value, *ops: str) -> ir.Node | None:
    """The only reader of `value`, if it is one of these operators."""
    user = sole_user(value)
    return user if user is not None and op_name(user) in ops else None


def scalar(site: Site, value: ir.Value, beside: ir.Value) -> float | None:
    """The number in a one-element constant that adds no axis when it is broadcast with `beside`."""
    array = site.array(value, 1)
    if array is None or array.size != 1 or array.ndim > len(site[beside].shape or ()):
        return None
    return float(array.item())


def has_dims(site: Site, value: ir.Value, dims: Sequence[Dim]) -> bool:
    return site.same_dims(site[value].shape, dims)


def without_bias(site: Site, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """`value` as a tensor of its own shape plus a vector along its last axis."""
    if dims := site[value].shape:
        for rest, bias in both_orders(producer(value, "Add")):
            if has_dims(site, bias, dims[-1:]) and has_dims(site, rest, dims):
                return rest, bias
    return None
