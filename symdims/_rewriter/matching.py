"""Simplifications, fusions and transforms build their patterns from these small matchers.

A matcher that takes None finds nothing in it, so that calls can be chained.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graph.walks import op_name
from symdims._ops import COMMUTATIVE, VARIADIC
from symdims._ops.layout import constant_axes
from symdims._ops.registry import kind
from symdims._ops.tensor import Tensor
from symdims._rewriter.context import GraphFacts, operand, operands, optional_operand, producer, sole_user
from symdims._rewriter.plan import Operand, Planned, new

ValuePair = tuple[ir.Value, ir.Value]

_IN_ANY_ORDER = frozenset([*COMMUTATIVE, *VARIADIC])


def private_producer(value: ir.Value, *ops: str) -> ir.Node | None:
    """Return the node that computes `value`, if it is one of these operators and has only one reader."""
    node = producer(value, *ops)
    if node and sole_user(value):
        return node
    return None


def next_node(value: ir.Value, *ops: str) -> ir.Node | None:
    """Return the only consumer of `value`, if it is one of these operators."""
    user = sole_user(value)
    return user if kind(user) in ops else None


def operand_orders(node: ir.Node | None) -> list[ValuePair]:
    """Return the operands of a node that has two, and also the swapped pair if their order does not matter."""
    if node is None or len(node.inputs) != 2:
        return []
    a, b = operands(node)
    if node.op_type in _IN_ANY_ORDER:
        return [(a, b), (b, a)]
    return [(a, b)]


def match_binary(value: ir.Value | None, op: str) -> list[ValuePair]:
    """Return each `(a, b)` for which `value` is `op(a, b)`. A commutative operator gives two."""
    return operand_orders(producer(value, op))


def match_with_scalar(facts: GraphFacts, value: ir.Value | None, op: str) -> Iterator[tuple[ir.Value, float]]:
    """Yield each `(x, number)` for which `value` is `op(x, number)`."""
    for x, constant in match_binary(value, op):
        number = scalar(facts, constant, x)
        if number is not None:
            yield x, number


def scalar(facts: GraphFacts, value: ir.Value, beside: ir.Value) -> float | None:
    """Return the number in a one-element constant that adds no axis when broadcast with `beside`."""
    array = facts.array(value, 1)
    if array is None or not array.size or array.ndim > known_rank(facts[beside]):
        return None
    return float(array.item())


def clip_bounds(facts: GraphFacts, clip: ir.Node, largest: float = math.inf) -> tuple[float, float] | None:
    """Return the bounds of a Clip of any opset, if they are constant. `largest` stands for one that is left out."""
    bounds = []
    for index, name, default in ((1, "min", -largest), (2, "max", largest)):
        given = optional_operand(clip, index)
        bound: float | None = clip.attributes.get_float(name, default)
        if given is not None:
            bound = scalar(facts, given, operand(clip, 0))
        if bound is None or math.isnan(bound):
            return None
        bounds.append(bound)
    return bounds[0], bounds[1]


def axis_of(node: ir.Node) -> int:
    """Return the node's `axis`, which may be negative. Only an early Concat defaults to 1."""
    return node.attributes.get_int("axis", 1 if node.op_type == "Concat" else 0)


def reduced_axes(facts: GraphFacts, node: ir.Node) -> tuple[int, ...]:
    """Return the axes that a reduction names, sorted and counted from the front, or none if they are not known."""
    rank = known_rank(facts[operand(node, 0)])
    if not rank:
        return ()
    if node.op_type == "GlobalAveragePool":
        return tuple(range(2, rank))
    axes = facts.decode(constant_axes, node) or ()
    return tuple(sorted({axis % rank for axis in axes}))


def reduced_dims(dims: Sequence[Dim], axes: Collection[int], keepdims: int) -> list[Dim]:
    """Return what a reduction over `axes` leaves of `dims`."""
    result = []
    for axis, dim in enumerate(dims):
        if axis not in axes:
            result.append(dim)
        elif keepdims:
            result.append(1)
    return result


def known_rank(tensor: Tensor) -> int:
    """Return the rank, or 0 if it is unknown."""
    return len(tensor.shape or ())


def padded(shape: Sequence[Dim], rank: int) -> tuple[Dim, ...]:
    """Return the shape with the leading ones that broadcasting adds."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def are_positive(facts: GraphFacts, dims: Iterable[Dim]) -> bool:
    """Return whether each dim is proved to be at least 1."""
    return all(facts.table.at_least(dim, 1) for dim in dims)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """Return the values of the node's attributes, without the lists that are empty."""
    return {name: each.value for name, each in node.attributes.items() if each.value != ()}


def copy_node(node: ir.Node, *inputs: Operand | None) -> Planned:
    """Plan a node with the same operator and attributes, on other inputs."""
    attributes: dict[str, Any] = dict(node.attributes)
    return new(op_name(node), *inputs, outputs=len(node.outputs), **attributes)
