"""This rule computes only what is read, by moving a Slice, Gather or Split above the nodes before it.

A selection can pass a node that is parallel along the selected factor (see `axis_maps.py`), if no
other reader needs the remaining positions.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim, product, substitute, symbols, total
from symdims._graph.quantized_groups import in_quantized_group
from symdims._graph.walks import given_inputs, is_used
from symdims._ops.axis_maps import AxisMap, Factor, FollowedFactor, factor_of, locate
from symdims._ops.slicing import Cut, cuts
from symdims._rewriter.clone_node import resized, result_of, with_dims, with_size, work
from symdims._rewriter.context import RewriteContext, on, operand, sole_user
from symdims._rewriter.matching import axis_of
from symdims._rewriter.plan import Declined, Operand, Plan, Planned, ints, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._simplify.matching import are_numbers
from symdims._simplify.slices import sliced

# Each copied element must be outweighed by this much work. Then the copies cost next to nothing,
# even at a size where the selection happens to take every position.
_WORK_PER_COPY = 8
_LARGE_SIZE = 1024
_SELECTING_OPS = ("Slice", "Gather", "Split")


class Selection(NamedTuple):
    """A selection takes `size` positions from one axis of a node's first input."""

    result: ir.Value
    axis: int
    size: Dim
    # `take(x, axis)` plans to take the same positions from another tensor, which keeps its rank.
    take: Callable[[Operand, int], Planned]
    # This plans whatever else the node does, such as to slice other axes or to drop this one.
    finish: Callable[[Operand], Operand] | None = None


class ShrinkableNode(NamedTuple):
    """This node could compute the selected positions alone."""

    node: ir.Node
    axis_map: AxisMap
    factors: FollowedFactor  # This says where each input and output has the selected factor.


@on(*_SELECTING_OPS)
def compute_only_what_is_read(context: RewriteContext) -> Plan | None:
    """Move the selection up as far as that saves work.

    MatMul(Relu(x), w)[:, -1:]  ->  MatMul(Relu(x[:, -1:]), w)
    """
    source = operand(context.node, 0)
    if source.producer() is None or not sole_user(source) or len(source.uses()) > 1:
        return None
    if context[source].elements or context[source].shape is None:
        return None
    for selection in _selections(context, source):
        factor = factor_of(context.dims(source), selection.axis)
        if not _is_smaller(context, selection.size, factor.size):
            continue
        nodes = _worth_shrinking(context, shrinkable_nodes(context, source, factor))
        if nodes:
            with suppress(Declined):
                return _plan(context, selection, nodes, factor)
    return None


def _selections(context: RewriteContext, source: ir.Value) -> Iterator[Selection]:
    """Yield each way to read the context's node as a selection along one axis of `source`."""
    node = context.node
    used = list(filter(is_used, node.outputs))
    if len(used) != 1 or any(context[value].shape is None for value in node.outputs):
        return
    result = used[0]
    if node.op_type == "Slice":
        yield from _slice_selections(context, result)
        return
    dims = context.dims(result)
    axis = axis_of(node) % max(context[source].rank, 1)
    if node.op_type == "Split":
        start = total(context.dims(value)[axis] for value in node.outputs[: result.index()])
        size = dims[axis]
        if isinstance(start, int) and isinstance(size, int):
            yield Selection(result, axis, size, partial(_take_range, Cut(axis, start, start + size)))
        return
    indices = operand(node, 1)
    index_dims = context[indices].shape
    if index_dims == ():
        # A scalar index drops the axis, but the nodes above need it.
        vector = new("Unsqueeze", indices, axes=[0])
        yield Selection(result, axis, 1, partial(_take_indices, vector), partial(new, "Squeeze", axes=[axis]))
    elif index_dims and len(index_dims) == 1:
        yield Selection(result, axis, dims[axis], partial(_take_indices, indices))


def _slice_selections(context: RewriteContext, result: ir.Value) -> Iterator[Selection]:
    """Yield a selection for each axis of a constant Slice, or for the only axis of a computed one."""
    node = context.node
    dims = context.dims(result)
    ranges = context.decode(cuts) or []
    if all(map(are_numbers, ranges)):
        for cut in ranges:
            others = [other for other in ranges if other is not cut]
            finish = partial(sliced, made=others) if others else None
            yield Selection(result, cut.axis, dims[cut.axis], partial(_take_range, cut), finish)
    elif len(ranges) == 1 and context[operand(node, 1)].dtype is ir.DataType.INT64:

        def take(x: Operand, axis: int) -> Planned:
            starts, ends = node.inputs[1:3]
            return new("Slice", x, starts, ends, ints([axis]), *node.inputs[4:])

        axis = ranges[0].axis
        yield Selection(result, axis, dims[axis], take)


def _take_range(cut: Cut, x: Operand, axis: int) -> Planned:
    return sliced(x, [cut._replace(axis=axis)])


def _take_indices(indices: Operand, x: Operand, axis: int) -> Planned:
    return new("Gather", x, indices, axis=axis)


def _is_smaller(context: RewriteContext, count: Dim, size: Dim) -> bool:
    """Return True if `count` may be less than `size`, and is never more.

    It also must not be 0 unless `size` is, because some kernels refuse empty tensors.
    """
    nonempty = context.table.given(at_least(size, 1))
    if nonempty is None or context.table.equal(count, size):
        return False
    return nonempty.at_least(size, count) and nonempty.at_least(count, 1)


def shrinkable_nodes(context: RewriteContext, source: ir.Value, factor: Factor) -> Iterator[ShrinkableNode]:
    """Yield the nodes that could shrink if only some positions of `source` were read along `factor`.

    The latest node comes first, so that all readers of a value are decided before its producer.
    """
    positions = context.positions
    graph = context.node.graph
    selected_uses: dict[tuple[ir.Node, int], Factor] = {}  # These inputs need only the selection.
    heap: list[tuple[list[float], int, ir.Node, int, Factor]] = []
    queued: set[ir.Node] = set()

    def queue_producer(value: ir.Value, factor: Factor) -> None:
        node = value.producer()
        if node and node.graph is graph and node not in queued:
            queued.add(node)
            latest_first = [-number for number in positions[node]]
            heapq.heappush(heap, (latest_first, len(queued), node, value.index() or 0, factor))

    def readers_allow(output: ir.Value, factor: Factor | None) -> bool:
        if factor is None:
            # This output stays whole, as a cache does, but moves down to the selection's place.
            users = output.consumers()
            return all(user.graph is graph and positions[user] > positions[context.node] for user in users)
        if output is source:
            return True
        return not output.is_graph_output() and all(selected_uses.get(use) == factor for use in output.uses())

    queue_producer(source, factor)
    while heap:
        *_, node, index, factor = heapq.heappop(heap)
        axis_map = context.axes(node)
        if axis_map is None:
            continue
        factors = axis_map.follow(axis_map.outputs[index], factor)
        if factors is None or not all(map(readers_allow, node.outputs, factors.outputs)):
            continue
        if not _can_shrink(context, node, axis_map, factors):
            continue
        yield ShrinkableNode(node, axis_map, factors)
        for index, input_factor in enumerate(factors.inputs):
            if input_factor:
                selected_uses[node, index] = input_factor
                queue_producer(operand(node, index), input_factor)


def _having_factor(values: Iterable[ir.Value | None], factors: list[Factor | None]) -> list[tuple[ir.Value, Factor]]:
    """Pair a node's inputs or outputs with their factors, and leave out those that have none."""
    return [(value, factor) for value, factor in zip(values, factors) if value and factor]


def _can_shrink(context: RewriteContext, node: ir.Node, axis_map: AxisMap, factors: FollowedFactor) -> bool:
    inputs = _having_factor(node.inputs, factors.inputs)
    if axis_map.spec.checks or in_quantized_group(node, dict(inputs)):
        return False
    # An attention with a cache would get fewer queries than new keys, which not every target takes.
    if axis_map.spec.gate is not None and None in factors.outputs and not context.target.folded_groups_cache:
        return False
    for value, factor in inputs + _having_factor(node.outputs, factors.outputs):
        if context[value].shape is None or not locate(context.dims(value), factor):
            return False
    return True


def _worth_shrinking(context: RewriteContext, candidates: Iterable[ShrinkableNode]) -> list[ShrinkableNode]:
    """Return the longest run of `candidates`, from the first, whose work outweighs the new selections."""
    nodes = []
    best_count = 0
    border: dict[ir.Value, set[Factor]] = {}  # We would have to select from these values.
    region_work: Dim = 0
    has_macs = False
    for candidate in candidates:
        nodes.append(candidate)
        node, axis_map, factors = candidate
        old_border_size = len(border)
        for value in node.outputs:
            border.pop(value, None)
        for value, factor in _having_factor(node.inputs, factors.inputs):
            border.setdefault(value, set()).add(factor)
        if node.op_type in _SELECTING_OPS:
            continue  # Two selections that only changed places would do so for ever.

        node_work = work(context, node, axis_map)
        region_work += node_work
        if axis_map.spec.macs != 0:
            has_macs = True
        if region_work == 0 or (node_work == 0 and len(border) >= old_border_size):
            continue  # To stop at this node would gain nothing.
        if not border and _may_be_out_of_range(context):
            continue  # With no Gather left, an index out of range would no longer fail.
        if _outweighs_copies(context, border, region_work, has_macs):
            best_count = len(nodes)
    return nodes[:best_count]


def _may_be_out_of_range(context: RewriteContext) -> bool:
    """Return True if the node is a Gather, and its indices are not proved to lie within an axis that has elements."""
    node = context.node
    if node.op_type != "Gather":
        return False
    size = context.dims(operand(node, 0))[axis_of(node)]
    indices = context[operand(node, 1)].ints
    nonempty = context.table.given(at_least(size, 1))
    if indices is None or nonempty is None:
        return True
    return not all(nonempty.at_least(size, max(index + 1, -index)) for index in indices)


def _outweighs_copies(
    context: RewriteContext, border: dict[ir.Value, set[Factor]], region_work: Dim, has_macs: bool
) -> bool:
    """Return True if a region has enough work to pay for a selection from each value on its border."""
    copies: list[Dim] = []
    for value, factors in border.items():
        if context.stored(value):
            continue  # A selection from a constant is folded.
        dims = context.dims(value)
        for factor in factors:
            # Only multiply-adds are worth extra nodes: a second selection, or Reshapes around one.
            if not has_macs and (copies or factor.size not in dims):
                return False
            copies.append(product(dims))
    old_copy = product(context.dims(operand(context.node, 0)))
    return _is_never_negative(region_work - _WORK_PER_COPY * (total(copies) - old_copy))


def _is_never_negative(amount: Dim) -> bool:
    """Estimate the sign where no symbol, one symbol or every symbol is large: the extremes lie there."""
    names = [atom.name for atom in symbols(amount)]
    all_small = dict.fromkeys(names, 1)
    samples = [all_small, dict.fromkeys(names, _LARGE_SIZE)]
    for name in names:
        samples.append(all_small | {name: _LARGE_SIZE})
    for sizes in samples:
        with suppress(ZeroDivisionError):
            number = substitute(amount, sizes)
            if not isinstance(number, int) or number < 0:
                return False
    return True


def _plan(context: RewriteContext, selection: Selection, nodes: list[ShrinkableNode], source_factor: Factor) -> Plan:
    """Select from the values on the border, and rebuild `nodes` on the smaller tensors."""
    inside = set[ir.Value]()
    read = []
    for node, _, _ in nodes:
        inside.update(node.outputs)
        read += given_inputs(node)
    builder = PlanBuilder(context, [value for value in read if value not in inside])

    selected: dict[tuple[ir.Value | None, Factor | None], Operand] = {}
    whole_outputs: dict[ir.Value, Operand] = {}
    for node, axis_map, factors in reversed(nodes):
        for pair in _having_factor(node.inputs, factors.inputs):
            if pair not in selected:
                selected[pair] = _select(builder, selection, *pair)
        inputs = [selected.get((value, factor), value) for value, factor in zip(node.inputs, factors.inputs)]
        dims = with_size(context.dims(node.outputs[0]), factors.outputs[0], selection.size)
        smaller = resized(builder, node, axis_map, inputs, dims)
        for position, (value, factor) in enumerate(zip(node.outputs, factors.outputs)):
            if not is_used(value):
                continue
            output = result_of(smaller, position)
            if factor is None:
                whole_outputs[value] = output
            else:
                dims = with_size(context.dims(value), factor, selection.size)
                selected[value, factor] = with_dims(output, dims)

    result = selected[operand(context.node, 0), source_factor]
    if selection.finish:
        result = selection.finish(result)
    return Plan({selection.result: result, **whole_outputs}, builder.assumptions)


def _select(builder: PlanBuilder, selection: Selection, value: ir.Value, factor: Factor) -> Operand:
    """Plan the selection from `value`. If `factor` shares its axis, Reshapes give it one of its own."""
    dims = builder.dims(value)
    location = locate(dims, factor)
    assert location is not None
    axis, outer, inner = location
    before = dims[:axis]
    after = dims[axis + 1 :]
    if outer != 1:
        before = (*before, outer)
    if inner != 1:
        after = (inner, *after)
    unmerged = builder.reshape(value, [*before, factor.size, *after])
    taken = with_dims(selection.take(unmerged, len(before)), [*before, selection.size, *after])
    builder.measure(taken, builder.dims(taken))
    return builder.reshape(taken, with_size(dims, factor, selection.size))
