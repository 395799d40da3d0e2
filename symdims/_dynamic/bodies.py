"""The batch in an If or a Loop whose course is the same for all rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import onnx_ir as ir

from symdims._dynamic.rows import Batch, Place
from symdims._dynamic.sketch import read_by
from symdims._graphs import op_name, subgraphs
from symdims._rewriting.plan import Declined
from symdims._rewriting.site import operand

_PATHS = "rows may take different paths through it"


def with_bodies(batch: Batch, node: ir.Node, walk: Callable[[Batch, ir.Graph], None]) -> None:
    """`node` stays, and gets other operands and bodies."""
    if op_name(node) not in ("If", "Loop"):
        raise Declined("the batch is not followed into its body")
    if not batch.rows.keys().isdisjoint(node.inputs[:2]):
        raise Declined(_PATHS)
    places = (_branches if node.op_type == "If" else _loop)(batch, node, walk)
    for value, place in zip(node.outputs, places):
        if place is not None:
            batch.take(value, place)
    batch.builder.insert_before(_after(node))


def _after(node: ir.Node) -> ir.Node | ir.Graph:
    assert node.graph is not None
    return next((later for earlier, later in itertools.pairwise(node.graph) if earlier is node), node.graph)


def _reached(graph: ir.Graph, sources: set[ir.Value]) -> set[ir.Value]:
    """The values that depend on the contents of `sources`."""
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not sources.isdisjoint(read_by(node)):
            sources.update(node.outputs)
    return sources


def _place(batch: Batch, value: ir.Value) -> Place:
    """Where it has the batch. A value that lacks it, such as a first state, gets it on an axis of that size."""
    dims = batch.dims(value)
    places = batch.places(value) if value in batch.rows else []
    places += [Place(axis) for axis, dim in enumerate(dims) if dim == batch.old]
    places += [Place(0, 1, dims[0])] if dims and batch.old == 1 else []
    if not places:
        raise Declined(f"{value.name!r} has no place for the batch")
    return places[0]


def _branches(batch: Batch, node: ir.Node, walk: Callable[[Batch, ir.Graph], None]) -> list[Place | None]:
    graphs, ends = subgraphs(node), []
    for graph in graphs:
        with batch.sketch.inside():
            walk(batch, graph)
    for result, *values in zip(node.outputs, *(graph.outputs for graph in graphs)):
        first = next((value for value in values if value in batch.rows), None)
        ends.append(place := first and _place(batch, first))
        sizes = {batch.dims(value)[place.axis] for value in (result, *values)} if place else ()
        if len(sizes) > 1:
            raise Declined("its branches give results of different sizes along the batch")
    for graph in graphs:
        with batch.sketch.inside():
            for value in graph.outputs:
                if value in batch.rows:
                    batch.note(value, batch.rows[value])
            batch.give(graph, ends)
    return ends


def _loop(batch: Batch, node: ir.Node, walk: Callable[[Batch, ir.Graph], None]) -> list[Place | None]:
    (body,) = subgraphs(node)
    count = len(node.inputs) - 2
    states = list(zip((operand(node, 2 + index) for index in range(count)), body.inputs[2:], body.outputs[1:]))
    reached = set(batch.rows) | {inner for first, inner, _ in states if first in batch.rows}
    while late := {inner for _, inner, last in states if last in _reached(body, reached)} - reached:
        reached |= late
    if body.outputs[0] in _reached(body, reached):
        raise Declined(_PATHS)
    places: list[Place | None] = []
    for index, (first, inner, last) in enumerate(states):
        places.append(place := _place(batch, first) if inner in reached else None)
        if place is not None:
            if len({batch.dims(value)[place.axis] for value in (first, inner, last)}) > 1:
                raise Declined(f"{inner.name!r} grows along the axis that holds the batch")
            node.replace_input_with(2 + index, batch.builder.value(batch.arranged(first, batch.dims(first), place)))
    batch.builder.insert_before(node)
    with batch.sketch.inside():
        for (_, inner, _), place in zip(states, places):
            if place is not None:
                batch.take(inner, place)
                inner.shape = ir.Shape([None] * len(batch.dims(inner)))
        walk(batch, body)
        scanned = [_place(batch, value) if value in batch.rows else None for value in body.outputs[1 + count :]]
        batch.give(body, [None, *places, *scanned])
    return [*places, *(place and place._replace(axis=place.axis + 1) for place in scanned)]
