"""ONNX Runtime takes any `d / sqrt(mean(d**n) + epsilon) * scale` for a norm, by its operators alone.

It checks few of the operands, so we list what a true norm has, and guard every other form.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import onnx_ir as ir

from symdims._graph.walks import given_inputs
from symdims._ort.loaded_graph import FaultMatch, LoadedGraph
from symdims._rewriter.context import operand, operands, optional_operand, producer
from symdims._rewriter.plan import Input


class _Norm(NamedTuple):
    """These are the parts of what looks like a norm."""

    power: ir.Node
    mean: ir.Node
    add: ir.Node
    root: ir.Node
    dividend: ir.Value


def false_norm(graph: LoadedGraph, mul: ir.Node) -> FaultMatch | None:
    for quotient, scale in (operands(mul), operands(mul)[::-1]):
        norm = _norm(graph, quotient)
        if norm is not None and not _is_fused_rightly(graph, norm, scale):
            return FaultMatch(Input(norm.root, 0), needs_ranks=(operand(norm.power, 0), scale))
    return None


def _norm(graph: LoadedGraph, quotient: ir.Value) -> _Norm | None:
    """Follow the operators back from the division, on whichever side each one stands."""
    divided = _divided(graph, quotient)
    nodes: list[ir.Node] = []
    values = divided
    for op in ("Sqrt", "Add", "ReduceMean", "Pow"):
        producers = [graph.producer(value, op) for value in values]
        node = next(filter(None, producers), None)
        if node is None:
            return None
        nodes.append(node)
        values = given_inputs(node)
    # The runtime does check that the Pow and the division read one tensor, or two that Subs compute.
    for first, second in itertools.product(map(graph.origin, values), map(graph.origin, divided)):
        if first is second or (producer(first, "Sub") and producer(second, "Sub")):
            root, add, mean, power = nodes
            return _Norm(power, mean, add, root, divided[0])
    return None


def _divided(graph: LoadedGraph, quotient: ir.Value) -> list[ir.Value]:
    """Return the dividend and the divisor, if there are any. The runtime makes `d / r` of `d * (1 / r)`."""
    division = graph.producer(quotient, "Div")
    if division is not None:
        return operands(division)
    mul = graph.producer(quotient, "Mul")
    if mul is None:
        return []
    for factor, dividend in (operands(mul), operands(mul)[::-1]):
        division = graph.producer(factor, "Div")
        if division is not None and graph.is_one(operand(division, 0)):
            return [dividend, operand(division, 1)]
    return []


def _is_fused_rightly(graph: LoadedGraph, norm: _Norm, scale: ir.Value) -> bool:
    """Return whether the nodes are a true norm, or have a form that the runtime leaves alone."""
    base, exponent = operands(norm.power)
    epsilon = operand(norm.add, 1)
    dims, scale_dims = graph[base].shape, graph[scale].shape
    axes = _kept_axes(graph, norm.mean)
    if dims is None or scale_dims is None or axes is None:
        return False
    if not _is_scalar(graph, exponent, len(dims)) or graph[exponent].fill != 2:
        return False
    # Version 1.20 takes its default for an epsilon of another type.
    if not _is_scalar(graph, epsilon, len(dims)) or graph[epsilon].dtype is not ir.DataType.FLOAT:
        return False
    deviations = (graph.origin(base), graph.origin(norm.dividend))
    if not _are_same(*deviations) or not _is_centered_rightly(graph, base, axes):
        return False
    if len(dims) == len(axes):  # it takes the quotient for the scale
        return len(scale_dims) == len(dims) and graph.are_equal(norm.mean, scale_dims, dims)
    if len(scale_dims) != len(axes):
        return True
    normalized = dims[-len(axes) :]
    table = graph.inferred.table(norm.mean.graph)
    is_trailing = axes == list(range(len(dims) - len(axes), len(dims)))
    is_filled = all(table.at_least(dim, 1) for dim in normalized)
    return is_trailing and is_filled and graph.are_equal(norm.mean, scale_dims, normalized)


def _is_scalar(graph: LoadedGraph, value: ir.Value, max_rank: int) -> bool:
    static = graph[value].static
    if static is None or len(static) > max_rank or set(static) - {1}:
        return False
    return graph.is_constant(value)


def _kept_axes(graph: LoadedGraph, mean: ir.Node) -> list[int] | None:
    """Return the sorted axes of a ReduceMean that names them and keeps them."""
    rank = graph.rank(operand(mean, 0))
    given = optional_operand(mean, 1)
    axes = mean.attributes.get_ints("axes") if given is None else graph[given].ints
    if not rank or not axes or not mean.attributes.get_int("keepdims", 1):
        return None
    return sorted(axis % rank for axis in axes)


def _are_same(first: ir.Value, second: ir.Value) -> bool:
    """Older exporters compute the difference twice."""
    a, b = first.producer(), second.producer()
    if a is not None and b is not None and a.op_type == b.op_type == "Sub":
        return list(a.inputs) == list(b.inputs)
    return first is second


def _is_centered_rightly(graph: LoadedGraph, deviation: ir.Value, axes: list[int]) -> bool:
    """Return False for a difference with a mean that is not `x - mean(x)` over these axes."""
    sub = graph.producer(deviation, "Sub")
    if sub is None:
        return True
    x, subtrahend = operands(sub)
    if graph.producer(x, "ReduceMean") is not None:
        return False
    mean = graph.producer(subtrahend, "ReduceMean")
    if mean is None:
        return True
    return graph.origin(operand(mean, 0)) is graph.origin(x) and _kept_axes(graph, mean) == axes
