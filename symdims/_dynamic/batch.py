"""Free the batch: a walk over the model, its branches and its loops, which puts new nodes beside the old."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, symbol, symbols
from symdims._dynamic.bodies import with_bodies
from symdims._dynamic.formulas import SMALL
from symdims._dynamic.idioms import Idioms
from symdims._dynamic.parallel import batched
from symdims._dynamic.rows import Batch, Place
from symdims._dynamic.sketch import Refused, read_by, title
from symdims._dynamic.walk import with_names
from symdims._graphs import all_nodes, is_used, subgraphs
from symdims._inference.ops.creation import RANDOM
from symdims._inference.result import Inference
from symdims._inference.tensor import TRACKED_FLOATS, Real
from symdims._rewriting.plan import Declined, Operand, new
from symdims._rewriting.site import Site, operands


def free_batch(
    site: Site, size: Dim, axes: Mapping[ir.Value, int], wanted: Mapping[ir.Value, int]
) -> tuple[dict[str, int], dict[str, int]]:
    """`axes` are those of the inputs, and `wanted` those that the user gave for outputs.

    Returns the outputs that hold the whole batch several times along one axis, and how often.
    Also returns the batch axis of each output that has one.
    """
    graph, old = site.editor.model.graph, next(site.dims(value)[axis] for value, axis in axes.items())
    assert isinstance(old, int)
    batch = Batch(site, old, size)
    for value, axis in axes.items():
        batch.take(value, Place(axis), is_sure=True)
    _walk(batch, graph)
    places = {y: at for y in graph.outputs if (at := _place_in_output(batch, y, wanted.get(y))) is not None}
    blocks = {y.name or "": at.outer for y, at in places.items() if isinstance(at.outer, int) and at.outer > 1}
    output_axes = {y.name or "": at.axis for y, at in places.items()}
    output_axes |= {y.name or "": axes[y] for y in graph.outputs if y in axes}  # An input that is passed on.
    batch.give(graph, [places.get(y) for y in graph.outputs])
    for value, size_of_original in batch.sizes.items():
        value.replace_all_uses_with(size_of_original, replace_graph_outputs=True)
    return blocks, output_axes


def refuse_measured_batch(model: ir.Model, names: Mapping[str, Mapping[int, str]], name: str) -> None:
    """Refuse `x / x.shape[0]`, where each row depends on how many rows there are."""
    if not any(node.op_type in ("Shape", "Size") for node in all_nodes(model.graph)):
        return
    copy = model.clone()
    with_names(copy, names)
    inferred = Inference(copy)
    for node in all_nodes(copy.graph):
        if node.op_type not in ("Add", "Sub", "Mul", "Div") or inferred[node.outputs[0]].elements:
            continue
        for value in operands(node):
            number = inferred[value].fill
            if isinstance(number, Real) and symbol(name).atom in symbols(number.numerator * number.denominator):
                raise Refused(f"{title(node)} computes with the number of rows, so a row depends on the others")


def refuse_baked_batch(site: Site, size: int) -> None:
    """Refuse `x / 8` in an export with a batch of 8. The factors 2 and 1/2 are too common to tell."""
    if size <= SMALL:
        return
    idioms = Idioms(site)
    for node in all_nodes(site.editor.model.graph):
        if node.op_type not in ("Mul", "Div") or site[node.outputs[0]].dtype not in TRACKED_FLOATS:
            continue
        for value in operands(node):
            number = site[value].fill
            is_size = isinstance(number, float) and np.isclose(abs(number), [size, 1 / size], 1e-3, 0).any()
            if is_size and not idioms.meaning(node, np.array(size)):
                raise Refused(f"{title(value)} of {title(node)} may have been computed from the exported batch")


def _walk(batch: Batch, graph: ir.Graph) -> None:
    nodes = list(graph)
    batch.builder.insert_before(nodes[0] if nodes else graph)
    for node in nodes:
        try:
            if node.op_type in RANDOM:
                raise Declined("it draws its numbers for the exported batch")
            if batch.rows.keys().isdisjoint(read_by(node)):
                for value in filter(is_used, node.outputs):
                    batch.sketch.measure(value, batch.site[value].shape or ())
            elif node.op_type in ("Shape", "Size"):
                batch.sizes[node.outputs[0]] = batch.builder.value(_sizes_of_original(batch, node))
            elif subgraphs(node):
                with_bodies(batch, node, _walk)
                continue
            else:
                for value, rows in batched(batch, node).items():
                    batch.note(value, rows)
        except Declined as declined:
            raise Refused(f"{title(node)}: {declined.reason}") from None
        batch.builder.insert_before(node)


def _sizes_of_original(batch: Batch, node: ir.Node) -> Operand:
    """They go on describing the exported batch, as do all values that are computed from them."""
    result = batch.site[node.outputs[0]]
    if result.symbolic_ints is None or node.outputs[0] in batch.site.editor.model.graph.outputs:
        raise Declined("its result has no place for the batch")
    sizes = [batch.site.table.simplify(dim) for dim in result.symbolic_ints]
    return new("Identity", batch.sketch.vector(sizes) if result.rank else batch.sketch.scalar(sizes[0]))


def _place_in_output(batch: Batch, value: ir.Value, wanted: int | None) -> Place | None:
    """None for an output that stays as it is."""
    node, dims = value.producer(), batch.site[value].shape and batch.dims(value)
    if node is None:
        return None
    if value not in batch.rows:
        place = Place(wanted or 0)
        is_built_for_batch = dims and dims[place.axis : place.axis + 1] == (batch.old,) and not _depends_on_data(value)
        return place if is_built_for_batch and not batch.numbering(value, place) else None
    places = batch.places(value)
    if dims and batch.old == 1:  # an axis of size 1; or else the user must say along which one to join the rows
        places += [Place(axis, 1, dim) for axis, dim in enumerate(dims)]
        places = [at for at in places if dims[at.axis] == 1] or [at for at in places if at.axis == wanted]
    if not places:
        raise Refused(f"the output {value.name!r} of {title(node)} has no place for the batch")
    if wanted is not None and all(at.axis != wanted for at in places):
        raise Refused(f"the output {value.name!r} has the batch on axis {places[0].axis}, and not on axis {wanted}")
    return next((at for at in places if at.axis == wanted), places[0])


def _depends_on_data(value: ir.Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        if (node := (value := pending.pop()).producer()) is None and not value.is_initializer():
            return True
        if node is not None and node.op_type != "Shape":
            pending += (fresh := set(read_by(node)) - seen)
            seen |= fresh
    return False
