"""Go through a model, its branches and its loops, and put batched nodes beside the old ones."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, symbol, symbols
from symdims._graph.walks import (
    SIZE_READERS,
    all_nodes,
    computed_from,
    is_used,
    op_name,
    reachable,
    read_by,
    sources_of,
    subgraphs,
)
from symdims._inference.result import Inference
from symdims._ops import RANDOM
from symdims._ops.tensor import Real
from symdims._rewriter.context import GraphFacts, operand, operands, producer
from symdims._rewriter.plan import Declined, Operand, new
from symdims._transforms.dynamic.building import CannotFree, describe, name_axes
from symdims._transforms.dynamic.known_layers import KnownLayers
from symdims._transforms.dynamic.request import AxisNames
from symdims._transforms.dynamic_batch.parallel import batched
from symdims._transforms.dynamic_batch.placement import BatchAxis, BatchState

_PATHS = "rows may take different paths through it"


def free_batch(
    context: GraphFacts, exported: int, size: Dim, axes: Mapping[str, int]
) -> tuple[dict[str, int], dict[str, int]]:
    """Free the batch, which lies on these `axes` of the inputs and of some outputs.

    Returns how often each output holds the whole batch, if that is more than once, and on which axis.
    """
    graph = context.model.graph
    batch = BatchState(context, exported, size)
    for value in graph.inputs:
        if value.name and value.name in axes:
            batch.receive(value, BatchAxis(axes[value.name]), is_sure=True)
    _batch_graph(batch, graph)
    places = [_place_in_output(batch, value, axes.get(value.name or "")) for value in graph.outputs]
    named = {value.name or "": place for value, place in zip(graph.outputs, places) if place}
    batch.set_outputs(graph, places)
    for value, exported_shape in batch.shapes.items():
        value.replace_all_uses_with(exported_shape, replace_graph_outputs=True)
    blocks = {name: at.outer for name, at in named.items() if isinstance(at.outer, int) and at.outer > 1}
    return blocks, {name: at.axis for name, at in named.items()}


def refuse_measured_batch(model: ir.Model, names: AxisNames, name: str) -> None:
    """Refuse `x / x.shape[0]`, where each row depends on how many rows there are."""
    if not any(node.op_type in SIZE_READERS for node in all_nodes(model.graph)):
        return
    model = model.clone()
    name_axes(model, names)
    inferred = Inference(model)
    for node in all_nodes(model.graph):
        if node.op_type in ("Add", "Sub", "Mul", "Div") and not inferred[node.outputs[0]].elements:
            for value in operands(node):
                number = inferred[value].fill
                if isinstance(number, Real) and symbol(name).atom in symbols(number.numerator * number.denominator):
                    raise CannotFree(
                        f"{describe(node)} computes with the number of rows, so a row depends on the others"
                    )


def refuse_baked_batch(context: GraphFacts, size: int) -> None:
    """Refuse `x / 8` in an export with a batch of 8, unless the 8 is something else."""
    nodes = all_nodes(context.model.graph)
    values = filter(None, (value for node in nodes for value in node.inputs))
    is_other_dim = any((context[value].shape or ()).count(size) > 1 for value in values)
    if size <= 2 or is_other_dim:  # The factors 2 and 1/2 are everywhere.
        return
    layers = KnownLayers(context)
    for node in nodes:
        for value in operands(node) if node.op_type in ("Mul", "Div") else ():
            number = context[value].fill
            is_size = isinstance(number, float) and np.isclose(abs(number), [size, 1 / size], 1e-3, 0).any()
            if is_size and not layers.meaning(node, np.array(size)):
                raise CannotFree(
                    f"{describe(value)} of {describe(node)} may have been computed from the exported batch"
                )


def _batch_graph(batch: BatchState, graph: ir.Graph) -> None:
    nodes = list(graph)
    batch.writer.insert_before(nodes[0] if nodes else graph)
    for node, following in itertools.zip_longest(nodes, nodes[1:]):
        anchor = node
        try:
            if node.op_type in RANDOM:
                raise Declined("it draws its numbers for the exported batch")
            if not batch.is_in(read_by(node)):
                for value in filter(is_used, node.outputs):
                    batch.builder.measure(value, batch.context[value].shape or ())
            elif node.op_type in SIZE_READERS:
                batch.shapes[node.outputs[0]] = batch.writer.value(_exported_shape(batch, node.outputs[0]))
            elif subgraphs(node):
                _batch_control_flow(batch, node)
                anchor = following or graph  # The node stays, and the new nodes read its results.
            else:
                for value, rows in batched(batch, node).items():
                    batch.record(value, rows)
        except Declined as declined:
            raise CannotFree(f"{describe(node)}: {declined.reason}") from None
        batch.writer.insert_before(anchor)


def _exported_shape(batch: BatchState, value: ir.Value) -> Operand:
    """Return a Shape's result for the exported batch, which all values computed from it go on describing."""
    result = batch.context[value]
    if result.symbolic_ints is None or value in batch.context.model.graph.outputs:
        raise Declined("its result has no place for the batch")
    sizes = list(map(batch.context.table.simplify, result.symbolic_ints))
    return new("Identity", batch.builder.vector(sizes) if result.rank else batch.builder.scalar(sizes[0]))


def _place_in_output(batch: BatchState, value: ir.Value, wanted: int | None) -> BatchAxis | None:
    """Return where a model's output gets the batch, or None if the output stays as it is."""
    node = value.producer()
    if node is None:
        return None
    dims = batch.context[value].shape and batch.dims(value)
    if value not in batch.rows:
        place = BatchAxis(wanted or 0)
        has_batch_size = dims and dims[place.axis : place.axis + 1] == (batch.exported,)
        if has_batch_size and not _depends_on_data(value) and not batch.numbering(value, place):
            return place
        return None
    places = batch.places(value)
    if dims and batch.exported == 1:
        # Without an axis of size 1, the user must say along which axis to join the rows.
        places += [BatchAxis(axis, 1, dim) for axis, dim in enumerate(dims)]
        places = [at for at in places if dims[at.axis] == 1] or [at for at in places if at.axis == wanted]
    if not places:
        raise CannotFree(f"the output {value.name!r} of {describe(node)} has no place for the batch")
    for place in places:
        if wanted in (None, place.axis):
            return place
    raise CannotFree(f"the output {value.name!r} has the batch on axis {places[0].axis}, and not on axis {wanted}")


def _depends_on_data(value: ir.Value) -> bool:
    """Return whether `value` is computed from the elements of an input, and not only from its dims."""

    def sources(result: ir.Value) -> list[ir.Value]:
        return [] if producer(result, "Shape") else sources_of(result)

    return any(each.producer() is None and not each.is_initializer() for each in reachable([value], sources))


def _batch_control_flow(batch: BatchState, node: ir.Node) -> None:
    """Give an If or a Loop batched operands and bodies, if all rows take the same path through it."""
    if op_name(node) not in ("If", "Loop"):
        raise Declined("the batch is not followed into its body")
    if batch.is_in(node.inputs[:2]):
        raise Declined(_PATHS)
    batch_bodies = _batch_branches if node.op_type == "If" else _batch_loop
    for value, place in zip(node.outputs, batch_bodies(batch, node)):
        if place:
            batch.receive(value, place)


def _best_place(batch: BatchState, value: ir.Value) -> BatchAxis:
    """Return where `value` has the batch. One that lacks it, such as a first state, gets it on an axis of that size."""
    dims = batch.dims(value)
    if value in batch.rows and batch.places(value):
        return batch.places(value)[0]
    if batch.exported in dims:
        return BatchAxis(dims.index(batch.exported))
    if dims and batch.exported == 1:
        return BatchAxis(0, 1, dims[0])
    raise Declined(f"{value.name!r} has no place for the batch")


def _batch_branches(batch: BatchState, node: ir.Node) -> list[BatchAxis | None]:
    """Batch both branches of an If, and return the place of the batch in each result."""
    graphs = subgraphs(node)
    for graph in graphs:
        with batch.builder.inside():
            _batch_graph(batch, graph)
    places = []
    for result, *values in zip(node.outputs, *(graph.outputs for graph in graphs)):
        first = next(filter(batch.rows.get, values), None)
        place = first and _best_place(batch, first)
        if place and len({batch.dims(value)[place.axis] for value in (result, *values)}) > 1:
            raise Declined("its branches give results of different sizes along the batch")
        places.append(place)
    for graph in graphs:
        with batch.builder.inside():
            for value in filter(batch.rows.get, graph.outputs):
                batch.record(value, batch.rows[value])  # Sizes can be read off it again.
            batch.set_outputs(graph, places)
    return places


def _batch_loop(batch: BatchState, node: ir.Node) -> list[BatchAxis | None]:
    """Batch the states and the body of a Loop, and return the place of the batch in each result."""
    (body,) = subgraphs(node)
    initial = [operand(node, index) for index in range(2, len(node.inputs))]
    states = list(zip(initial, body.inputs[2:], body.outputs[1:]))

    # A state gets the batch from its initial value, or from an earlier iteration.
    reached = set(batch.rows) | {inner for first, inner, _ in states if first in batch.rows}
    while True:
        reached = computed_from(body, reached)
        late = {inner for _, inner, last in states if last in reached} - reached
        if not late:
            break
        reached |= late
    if body.outputs[0] in reached:
        raise Declined(_PATHS)

    places: dict[ir.Value, BatchAxis] = {}
    for index, (first, inner, last) in enumerate(states, start=2):
        if inner in reached:
            place = places[inner] = _best_place(batch, first)
            if len({batch.dims(value)[place.axis] for value in (first, inner, last)}) > 1:
                raise Declined(f"{inner.name!r} grows along the axis that holds the batch")
            batch.require_same_rows(first, place)
            node.replace_input_with(index, batch.writer.value(batch.arranged(first, place)))
    batch.writer.insert_before(node)

    carried = list(map(places.get, body.inputs[2:]))
    with batch.builder.inside():
        for inner, place in places.items():
            batch.receive(inner, place)
            inner.shape = ir.Shape([None] * len(batch.dims(inner)))
        _batch_graph(batch, body)
        scanned = [_best_place(batch, y) if y in batch.rows else None for y in body.outputs[1 + len(states) :]]
        batch.set_outputs(body, [None, *carried, *scanned])
    # The iterations of a scanned result are stacked on a new first axis.
    return carried + [place and place._replace(axis=place.axis + 1) for place in scanned]
