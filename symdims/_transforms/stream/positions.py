"""These rules continue positions from the count so far, and take the last position of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops.slicing import TO_THE_END, cuts
from symdims._ops.tensor import DataType
from symdims._rewriter.context import operand, optional_operand
from symdims._rewriter.plan import Operand, ints, new
from symdims._transforms.stream.reach import Reach, stream_rule
from symdims._transforms.stream.step import StepBuilder
from symdims._transforms.stream.timeline import NotStreamable, Recipe, Spans, Timeline


@stream_rule("Range")
def count_positions(reach: Reach, node: ir.Node) -> Recipe | None:
    """`Range(first, limit, delta)` is `first + delta*i`, if only its limit depends on the length."""
    first, delta = operand(node, 0), operand(node, 2)
    if reach.is_length(first) or reach.is_length(delta):
        raise NotStreamable(node, f"counts positions from the end of {reach.name}")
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
    """
    table = operand(node, 0)
    made = reach.facts.decode(cuts, node)
    links = reach.links(node)
    if made is None or links.mixed or any(None in cut for cut in made):
        return None
    growing = [cut for cut in made if reach.mentions(cut)]
    fixed = [cut for cut in made if cut not in growing]
    for cut in growing:
        assert cut.start is not None
        if reach.mentions([cut.start, cut.step]) or not reach.facts.table.at_least(cut.start, 0):
            raise NotStreamable(node, f"counts positions from the end of {reach.name}")
        if cut.step != 1 or not reach.mentions([reach.facts.dims(node.outputs[0])[cut.axis]]):
            return None
    recipe = reach.parallel(node, links.parallel, reach.new_axes(node, [cut.axis for cut in growing]))
    if table in reach.timelines and not links.parallel:
        return None

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        rows: Operand = table
        if links.parallel:
            linked = {link.inputs[0]: span for link, span in zip(links.parallel, spans)}
            rows = step.read(table, *[linked[axis.factor] for axis in reach.timelines[table].axes])
        for cut, span in zip(growing, spans[len(links.parallel) :]):
            assert cut.start is not None
            indices = new("Add", step.positions(span), step.sizes.scalar(cut.start))
            rows = new("Gather", rows, indices, axis=cut.axis)
        if fixed:
            axes, starts, ends, steps = map(step.sizes.vector, zip(*fixed))
            rows = new("Slice", rows, starts, ends, axes, steps)
        return [rows]

    return Recipe(recipe.timelines, build)
