"""These rules continue positions from the count so far, and take the last position of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._ops.axis_maps import factor_of
from symdims._ops.slicing import TO_THE_END, cuts
from symdims._rewriter.context import operand, optional_operand
from symdims._rewriter.plan import END, Operand, ints, new
from symdims._transforms.stream.reach import FROM_THE_END, Reach, stream_rule
from symdims._transforms.stream.step import StepBuilder
from symdims._transforms.stream.timeline import Recipe, Spans, TimeAxis, Timeline


@stream_rule("Range")
def count_positions(reach: Reach, node: ir.Node) -> Recipe | None:
    """`Range(first, limit, delta)` is `first + delta*i`, if only its limit depends on the length."""
    first, delta = operand(node, 0), operand(node, 2)
    if reach.is_length(first) or reach.is_length(delta):
        raise reach.refusal(node, FROM_THE_END)
    if any(value in reach.timelines for value in node.inputs):
        return None
    dtype = reach.facts[first].dtype
    assert dtype is not None

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        numbers = new("Cast", step.positions(spans[0]), to=int(dtype))
        return [new("Add", new("Mul", numbers, delta), first)]

    return Recipe([Timeline(tuple(reach.new_axes(node, [0])), is_positional=True)], build)


@stream_rule("ConstantOfShape")
def fill_positions(reach: Reach, node: ir.Node) -> Recipe | None:
    result = node.outputs[0]
    growing = [axis for axis, dim in enumerate(reach.facts.dims(result)) if reach.mentions([dim])]

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        return step.rebuilt(node, [step.sizes.vector(step.dims(result, spans))], spans)

    return Recipe([Timeline(tuple(reach.new_axes(node, growing)), is_positional=True)], build)


@stream_rule("Slice")
def slice_table(reach: Reach, node: ir.Node) -> Recipe | None:
    """`table[first : first + seq]` gives the rows of the new positions.

    A Gather takes them, because it fails beyond the table's end, where a Slice would give too few.
    A table that is itself computed for each position is simply asked for the same positions.
    """
    table = operand(node, 0)
    made = reach.facts.decode(cuts, node)
    if made is None or any(None in cut for cut in made):
        return None
    own_axes: Sequence[TimeAxis] = ()
    if table in reach.timelines:
        own_axes = reach.timelines[table].axes
        if not reach.timelines[table].is_positional:
            return None
    before = reach.facts.dims(table)
    after = reach.facts.dims(node.outputs[0])
    growing = [cut for cut in made if reach.mentions([after[cut.axis]])]
    fixed = [cut for cut in made if cut not in growing]
    if not growing or any(reach.mentions([*cut, before[cut.axis]]) for cut in fixed):
        return None
    computed = {factor_of(before, cut.axis): cut for cut in growing if reach.mentions([before[cut.axis]])}
    links = reach.links(node)
    if computed.keys() != {axis.factor for _, axis in links.mixed} or any(cut.start != 0 for cut in computed.values()):
        return None
    for cut in growing:
        if cut.start is None or reach.mentions([cut.start]) or not reach.facts.table.at_least(cut.start, 0):
            raise reach.refusal(node, FROM_THE_END)
        if cut.step != 1:
            return None

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        by_factor = {link.inputs[0]: span for link, span in zip(links.parallel, spans)}
        by_cut = dict(zip(growing, spans[len(links.parallel) :]))
        for factor, cut in computed.items():
            by_factor[factor] = by_cut.pop(cut)
        rows: Operand = table
        if own_axes:
            rows = step.read(table, *[by_factor[axis.factor] for axis in own_axes])
        for cut, span in by_cut.items():
            assert cut.start is not None
            indices = new("Add", step.positions(span), step.sizes.scalar(cut.start))
            rows = new("Gather", rows, indices, axis=cut.axis)
        if fixed:
            rows = step.sizes.sliced(rows, fixed)
        return [rows]

    added = reach.new_axes(node, [cut.axis for cut in growing])
    return Recipe(reach.parallel(node, links.parallel, added).timelines, build)


@stream_rule("CumSum")
def sum_ones(reach: Reach, node: ir.Node) -> Recipe | None:
    """Keras numbers the rows and the columns of a mask by summing ones. That needs no state."""
    x = operand(node, 0)
    tensor = reach.facts[x]
    mixed = reach.links(node).mixed
    if tensor.fill != 1 or tensor.dtype is None or len(mixed) != 1 or node.attributes.get_int("reverse"):
        return None
    dtype = tensor.dtype
    timeline = reach.timelines[x]
    (_, summed), *_ = mixed
    axis, *around = reach.place(x, summed)
    if around != [1, 1] or reach.facts[operand(node, 1)].fill not in (axis, axis - tensor.rank):
        return None
    first = 0 if node.attributes.get_int("exclusive") else 1

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        counts = new("Add", step.positions(spans[timeline.axes.index(summed)]), ints(first))
        along_axis = ints([-1, *[1] * (tensor.rank - axis - 1)])
        numbers = new("Reshape", new("Cast", counts, to=int(dtype)), along_axis)
        return [new("Expand", numbers, step.sizes.vector(step.dims(x, spans)))]

    return Recipe([Timeline(timeline.axes, is_positional=True)], build)


@stream_rule("Trilu")
def cut_triangle(reach: Reach, node: ir.Node) -> Recipe | None:
    """The diagonal moves by as much as the first row and the first column of a span lie apart."""
    x = operand(node, 0)
    offset = optional_operand(node, 1)
    if x not in reach.timelines or offset in reach.timelines:
        return None
    timeline = reach.timelines[x]
    rank = reach.facts[x].rank
    places = [reach.place(x, axis) for axis in timeline.axes]
    if any(place[1:] != (1, 1) for place in places):
        return None

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        starts = {place[0]: step.bounds(span)[0] for place, span in zip(places, spans)}
        moved = step.sizes.scalar(starts.get(rank - 2, 0) - starts.get(rank - 1, 0))
        if offset is not None:
            moved = new("Add", offset, moved)
        return step.rebuilt(node, [step.read(x, *spans), moved], spans)

    return Recipe([timeline], build)


@stream_rule("Gather", "Slice")
def take_last_position(reach: Reach, node: ir.Node) -> Recipe | None:
    """The last position of the input so far is that of the piece."""
    x = operand(node, 0)
    timeline = reach.timelines.get(x)
    if timeline is None or [axis.clock for axis in timeline.axes] != [reach.clock]:
        return None
    axis, *around = reach.place(x, timeline.axes[0])
    if around != [1, 1] or not _takes_last(reach, node, axis):
        return None

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        if node.op_type == "Slice":
            return [new("Slice", step.piece(x), ints([-1]), ints([END]), ints([axis]))]
        shape = reach.facts[operand(node, 1)].static or ()
        return [new("Gather", step.piece(x), np.full(shape, -1, np.int64), axis=axis)]

    return Recipe([Timeline((), padding=timeline.padding)], build)


def _takes_last(reach: Reach, node: ir.Node, axis: int) -> bool:
    last = (-1, reach.dim - 1)
    if node.op_type == "Gather":
        indices = reach.facts[operand(node, 1)]
        own_axis = node.attributes.get_int("axis", 0) % reach.facts[operand(node, 0)].rank
        return own_axis == axis and indices.size == 1 and indices.fill in last
    made = reach.facts.decode(cuts, node) or []
    if len(made) != 1:
        return False
    (cut,) = made
    return cut.axis == axis and cut.start in last and cut.end in (*TO_THE_END, reach.dim) and cut.step == 1
