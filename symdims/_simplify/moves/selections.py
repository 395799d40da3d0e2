"""Compute only what is read: a Slice, Gather or Split along a parallel factor moves above the nodes that lead to it."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim, product, substitute, symbols, total
from symdims._graph.walks import is_used
from symdims._ops.axis_maps import AxisMap, Factor, Followed, factor_of, locate
from symdims._ops.slicing import Cut, cuts
from symdims._ops.tensor import DataType
from symdims._rewriter.clone_node import is_quantized, resized, result_of, with_dims, with_size, work
from symdims._rewriter.context import RewriteContext, on, operand, operands, sole_user
from symdims._rewriter.plan import Declined, Operand, Plan, Planned, ints, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._simplify.slices import sliced

_WORK_PER_COPY = 8  # so that the copies are next to nothing where the selection happens to take all
_LARGE = 1024
_SELECTIONS = ("Slice", "Gather", "Split")


class Selection(NamedTuple):
    """`size` positions of one axis of a node's first input."""

    result: ir.Value
    axis: int
    size: Dim
    take: Callable[[Operand, int], Planned]  # the same positions of this axis of another tensor, which keeps its rank
    finish: Callable[[Operand], Operand] = lambda part: part


class Step(NamedTuple):
    node: ir.Node
    axes: AxisMap
    followed: Followed


@on(*_SELECTIONS)
def compute_only_what_is_read(context: RewriteContext) -> Plan | None:
    source = operand(context.node, 0)
    if source.producer() is None or not sole_user(source) or len(source.uses()) > 1:
        return None
    if context[source].elements or context[source].shape is None:
        return None
    for selection in _selections(context):
        factor = factor_of(context.dims(source), selection.axis)
        if not _is_smaller(context, selection.size, factor.size):
            continue
        if steps := _worthwhile(context, steps_to(context, source, factor)):
            with suppress(Declined):
                return _plan(context, selection, steps)
    return None


def _selections(context: RewriteContext) -> Iterator[Selection]:
    node, used = context.node, [value for value in context.node.outputs if is_used(value)]
    if len(used) != 1 or any(context[value].shape is None for value in node.outputs):
        return
    result, dims = used[0], context.dims(used[0])
    if node.op_type == "Slice":
        made = context.decode(cuts) or []
        if all(isinstance(number, int) for cut in made for number in cut):
            yield from (_of_cut(result, dims, cut, [each for each in made if each is not cut]) for cut in made)
        elif len(made) == 1 and context[operand(node, 1)].dtype is DataType.INT64:
            bounds, steps, axis = node.inputs[1:3], node.inputs[4:], made[0].axis
            yield Selection(result, axis, dims[axis], lambda x, at: new("Slice", x, *bounds, ints([at]), *steps))
        return
    axis = node.attributes.get_int("axis", 0) % max(context[operand(node, 0)].rank, 1)
    if node.op_type == "Split":
        start = total(context.dims(value)[axis] for value in node.outputs[: result.index()])
        if isinstance(start, int) and isinstance(dims[axis], int):
            yield _of_cut(result, dims, Cut(axis, start, start + dims[axis]), [])
        return
    _, indices = operands(node)
    if context[indices].shape == ():
        listed = new("Unsqueeze", indices, axes=[0])
        yield Selection(result, axis, 1, _gathering(listed), lambda part: new("Squeeze", part, axes=[axis]))
    elif len(context[indices].shape or ()) == 1:
        yield Selection(result, axis, dims[axis], _gathering(indices))


def _of_cut(result: ir.Value, dims: tuple[Dim, ...], cut: Cut, others: list[Cut]) -> Selection:
    def take(x: Operand, axis: int) -> Planned:
        return sliced(x, [cut._replace(axis=axis)])

    return Selection(result, cut.axis, dims[cut.axis], take, lambda part: sliced(part, others) if others else part)


def _gathering(indices: Operand) -> Callable[[Operand, int], Planned]:
    return lambda x, axis: new("Gather", x, indices, axis=axis)


def _is_smaller(context: RewriteContext, count: Dim, size: Dim) -> bool:
    """At some size, and never larger. Nor may it be empty where the whole is not, which some kernels refuse."""
    filled = context.table.given(at_least(size, 1))
    if filled is None or context.table.equal(count, size):
        return False
    return filled.at_least(size, count) and filled.at_least(count, 1)


def steps_to(context: RewriteContext, source: ir.Value, factor: Factor) -> Iterator[Step]:
    """The nodes that could do with some positions alone if only these were read of `source`, the latest first."""
    positions, anchor = context.editor.positions, context.node
    read: dict[tuple[ir.Node, int], Factor] = {}
    waiting: list[tuple[list[float], int, ir.Node, int, Factor]] = []
    queued: set[ir.Node] = set()

    def want(value: ir.Value | None, factor: Factor) -> None:
        if value is not None and (node := value.producer()) and node.graph is anchor.graph and node not in queued:
            queued.add(node)
            latest_first = [-number for number in positions[node]]
            heapq.heappush(waiting, (latest_first, len(queued), node, value.index() or 0, factor))

    def is_enough(value: ir.Value, part: Factor | None) -> bool:
        if part is None:  # a whole result, such as a cache, is computed as late as the selection
            return all(user.graph is anchor.graph and positions[user] > positions[anchor] for user in value.consumers())
        return value is source or (not value.is_graph_output() and all(read.get(use) == part for use in value.uses()))

    want(source, factor)
    while waiting:
        *_, node, index, factor = heapq.heappop(waiting)
        if (axes := context.axes(node)) is None or (followed := axes.follow(axes.outputs[index], factor)) is None:
            continue
        if not all(map(is_enough, node.outputs, followed.outputs)) or not _can_shrink(
            context, Step(node, axes, followed)
        ):
            continue
        yield Step(node, axes, followed)
        for position, part in enumerate(followed.inputs):
            if part is not None:
                read[node, position] = part
                want(node.inputs[position], part)


def _can_shrink(context: RewriteContext, step: Step) -> bool:
    node, axes, followed = step
    if axes.terms.checks or is_quantized(node, followed.inputs):
        return False
    if axes.terms.gate is not None and None in followed.outputs and not context.target.folded_groups_cache:
        return False  # fewer queries than new keys, as with folded groups
    parts = zip((*node.inputs, *node.outputs), (*followed.inputs, *followed.outputs))
    for value, part in parts:
        if part is None:
            continue
        if value is None or context[value].shape is None or not locate(context.dims(value), part):
            return False
    return True


def _worthwhile(context: RewriteContext, steps: Iterable[Step]) -> list[Step]:
    """The most of `steps` after which the operands that must be cut are few, or small beside the work."""
    source = operand(context.node, 0)
    taken: list[Step] = []
    edge: dict[ir.Value, set[Factor | None]] = {}
    best, saved, has_products = 0, total([]), False
    for node, axes, followed in steps:
        taken.append(Step(node, axes, followed))
        before = len(edge)
        for value in node.outputs:
            edge.pop(value, None)
        for read, part in zip(node.inputs, followed.inputs):
            if read is not None and part is not None:
                edge.setdefault(read, set()).add(part)
        if node.op_type in _SELECTIONS:  # two that only changed places would do so for ever
            continue
        saved, has_products = saved + (own := work(context, node, axes)), has_products or axes.terms.macs != 0
        if (own == 0 and len(edge) >= before) or (not edge and context.node.op_type == "Gather"):
            continue  # without a Gather left, an index out of range would no longer fail
        cut = [
            (context.dims(value), part) for value, parts in edge.items() if not context.stored(value) for part in parts
        ]
        is_single = len(cut) < 2 and all(part and part.size in dims for dims, part in cut)
        copied = total(product(dims) for dims, _ in cut) - product(context.dims(source))
        if (has_products or is_single) and saved != 0 and _is_never_negative(saved - _WORK_PER_COPY * copied):
            best = len(taken)
    return taken[:best]


def _is_never_negative(amount: Dim) -> bool:
    """Judged where no name, one name or every name is large, since a polynomial of sizes has its extremes there."""
    names = [atom.name for atom in symbols(amount)]
    for large in ([], names, *([name] for name in names)):
        with suppress(ZeroDivisionError):
            number = substitute(amount, {name: _LARGE if name in large else 1 for name in names})
            if not isinstance(number, int) or number < 0:
                return False
    return True


def _plan(context: RewriteContext, selection: Selection, steps: list[Step]) -> Plan:
    inside = {value for step in steps for value in step.node.outputs}
    read = [value for step in steps for value in step.node.inputs if value is not None and value not in inside]
    builder, count = PlanBuilder(context, read), selection.size
    made: dict[tuple[ir.Value | None, Factor | None], Operand] = {}
    wholes: dict[ir.Value, Operand] = {}
    for node, axes, followed in reversed(steps):
        for value, part in zip(node.inputs, followed.inputs):
            if value is not None and part is not None and (value, part) not in made:
                made[value, part] = _taken(builder, selection, value, part)
        inputs = [made.get(pair, pair[0]) for pair in zip(node.inputs, followed.inputs)]
        smaller = resized(
            builder, node, axes, inputs, with_size(context.dims(node.outputs[0]), followed.outputs[0], count)
        )
        for position, (value, part) in enumerate(zip(node.outputs, followed.outputs)):
            if is_used(value) and part is None:
                wholes[value] = result_of(smaller, position)
            elif is_used(value):
                made[value, part] = with_dims(result_of(smaller, position), with_size(context.dims(value), part, count))
    source = operand(context.node, 0)
    result = selection.finish(made[source, factor_of(context.dims(source), selection.axis)])
    return Plan({selection.result: result, **wholes}, builder.assumptions)


def _taken(builder: PlanBuilder, selection: Selection, value: ir.Value, part: Factor) -> Operand:
    dims = builder.dims(value)
    place = locate(dims, part)
    assert place is not None
    axis, outer, inner = place
    front, back = [*dims[:axis], *[outer] * (outer != 1)], [*[inner] * (inner != 1), *dims[axis + 1 :]]
    apart = builder.reshape(value, [*front, part.size, *back])
    taken = with_dims(selection.take(apart, len(front)), [*front, selection.size, *back])
    builder.measure(taken, builder.dims(taken))
    return builder.reshape(taken, with_size(dims, part, selection.size))
