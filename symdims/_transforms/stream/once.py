"""Find what depends only on the inputs without the streamed dim, and where a step takes it over."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, symbols
from symdims._graph.walks import read_by
from symdims._ops import RANDOM
from symdims._ops.axis_maps import Factor, factor_of, locate
from symdims._rewriter.context import GraphFacts, operand
from symdims._transforms.stream.layouts import Stored, heads_first, is_recomputed, role_in_attention
from symdims._transforms.stream.reach import Reach, symbols_in
from symdims._transforms.stream.sizes import SizeBuilder
from symdims._transforms.stream.timeline import NotStreamable


class Handover(NamedTuple):
    """The once model gives a tensor as it is, or cross-attention's keys or values in a cache's layout."""

    stem: str
    layout: Stored | None = None
    length: Dim = 0  # The positions of that layout.


def whole_inputs(reach: Reach) -> list[ir.Value]:
    """Return the inputs that are not streamed, apart from weights that a caller may override."""
    inputs = reach.facts.model.graph.inputs
    return [value for value in inputs if value not in reach.inputs and not value.is_initializer()]


def find_handovers(reach: Reach) -> dict[ir.Value, Handover]:
    """Return the tensors that are computed once and that a step reads."""
    once = _computed_once(reach)
    graph = reach.facts.model.graph
    found: dict[ir.Value, Handover] = {}
    for node in graph:
        if not once.isdisjoint(node.outputs) or reach.computes_sizes(node):
            continue
        for value in read_by(node):
            if value in once:
                source, handover = _handover(reach, node, value, once)
                found.setdefault(source, handover)
    for value in graph.outputs:
        if value in once:
            found.setdefault(value, Handover(value.name or "output"))
    return found


def _computed_once(reach: Reach) -> set[ir.Value]:
    """Weights and sizes are not among these. Each model that needs one has it."""
    facts = reach.facts
    inputs = set(whole_inputs(reach))
    sizes = SizeBuilder()
    for value in inputs:
        sizes.measure(value, [facts.table.simplify(dim) for dim in facts[value].shape or ()])
    streamed_dims = {dim for value in reach.inputs for dim in facts.dims(value) if not sizes.knows(dim)}
    only_in_step = {atom for dim in streamed_dims for atom in symbols(dim)}

    once: set[ir.Value] = set()
    in_step = set(reach.timelines)
    for node in facts.model.graph:
        read = read_by(node)
        is_random = node.op_type in RANDOM
        if reach.computes_sizes(node):
            continue
        needs_step_size = any(symbols_in(facts[value]) & only_in_step for value in read)
        if needs_step_size or not in_step.isdisjoint([*read, *node.outputs]):
            if is_random:
                raise NotStreamable(node, "would draw other numbers for each piece")
            in_step.update(node.outputs)
        elif is_random or not once.isdisjoint(read) or not inputs.isdisjoint(read):
            once.update(node.outputs)
    return once


def _handover(reach: Reach, reader: ir.Node, value: ir.Value, once: set[ir.Value]) -> tuple[ir.Value, Handover]:
    """Cut before the heads of cross-attention are repeated, and in the layout that its kernel reads."""
    facts = reach.facts
    axis_map = facts.axes(reader)
    dims = facts[value].shape or ()
    role = role_in_attention(value)
    if reader.op_type != "MatMul" or reader.inputs[1] is not value or axis_map is None or role is None or len(dims) < 3:
        return value, Handover(role if role and reader.op_type.endswith("Attention") else "tensor")

    positions = factor_of(facts.dims(value), len(dims) - (1 if role == "key" else 2))
    rows = _in_operand(facts, reader, 1, reach.rows.get(reader.outputs[0]))
    while is_recomputed(facts, value):
        node = value.producer()
        assert node is not None
        earlier = _in_operand(facts, node, 0, positions)
        if earlier is None or operand(node, 0) not in once:
            break
        value, positions, rows = operand(node, 0), earlier, _in_operand(facts, node, 0, rows)
    if positions.size == 1 or locate(facts.dims(value), positions) is None:
        return value, Handover(role)
    return value, Handover(role, heads_first(facts.dims(value), positions, rows, role), positions.size)


def _in_operand(facts: GraphFacts, node: ir.Node, index: int, factor: Factor | None) -> Factor | None:
    axis_map = facts.axes(node)
    if axis_map is None or factor is None:
        return None
    followed = axis_map.follow(axis_map.outputs[0], factor)
    return followed.inputs[index] if followed else None
