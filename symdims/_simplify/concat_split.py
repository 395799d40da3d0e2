"""These rules drop the empty parts of a Concat or Split, and cancel the two against each other."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops.layout import constant_axes
from symdims._ops.slicing import Cut, cuts
from symdims._rewriter.context import RewriteContext, on, operand, operands, optional_operand, producer
from symdims._rewriter.matching import attributes_of, axis_of, next_node, private_producer
from symdims._rewriter.plan import END, Operand, Plan, ints, new
from symdims._simplify.matching import are_numbers, holds_sizes, is_index
from symdims._simplify.slices import sliced

_MAX_PARTS = 64  # merging a longer chain link by link would take quadratic time


@on("Concat")
def drop_empty_parts(context: RewriteContext) -> Plan | None:
    """Rewrite `Concat(a, empty, b) -> Concat(a, b)` and `Concat(a) -> a`."""
    parts = operands(context.node)
    axis = axis_of(context.node)
    kept = [part for part in parts if not _is_empty(context, part, axis)] or parts
    if len(kept) == 1:
        return context.replace(kept[0])
    if kept == parts:
        return None
    return context.replace(new("Concat", *kept, axis=axis))


def _is_empty(context: RewriteContext, value: ir.Value, axis: int) -> bool:
    shape = context[value].shape or ()
    return is_index(axis, shape) and shape[axis] == 0


def _works_along(node: ir.Node, axis: int, rank: int) -> bool:
    """Return whether the node's axis is `axis`. Either may count from the end."""
    return axis_of(node) % rank == axis % rank


@on("Concat", after=["Concat"])
def absorb_inner_concats(context: RewriteContext) -> Plan | None:
    """Rewrite `Concat(a, Concat(b, c)) -> Concat(a, b, c)`, if nothing else reads the inner one."""
    node, result = context.node, context.result
    if not result.shape or holds_sizes(result):
        return None
    axis = axis_of(node)
    parts = []
    for part in operands(node):
        inner = private_producer(part, "Concat")
        if inner and node.inputs.count(part) == 1 and _works_along(inner, axis, result.rank):
            parts += operands(inner)
        else:
            parts.append(part)
    if not len(node.inputs) < len(parts) <= _MAX_PARTS:
        return None
    return context.replace(new("Concat", *parts, axis=axis))


@on("Concat", after=["Split", "Slice"])
def rejoin_chunks(context: RewriteContext) -> Plan | None:
    """Rewrite `Concat(a, x[:k], x[k:]) -> Concat(a, x)`, and likewise for the outputs of a Split."""
    result = context.result
    parts = operands(context.node)
    if not result.shape or holds_sizes(result) or len(parts) > _MAX_PARTS:
        return None
    axis = axis_of(context.node) % result.rank
    for index, part in enumerate(parts):
        cut = producer(part, "Split", "Slice")
        if not cut:
            continue
        count = _count_chunks(context, cut, parts[index:], axis)
        if count:
            parts[index : index + count] = [operand(cut, 0)]
            return context.replace(new("Concat", *parts, axis=axis))
    return None


def _count_chunks(context: RewriteContext, first: ir.Node, parts: list[ir.Value], axis: int) -> int | None:
    """Return how many leading `parts` make up the tensor that `first` cuts, if they do."""
    whole = operand(first, 0)
    dims = context[whole].shape
    if not dims:
        return None
    if first.op_type == "Split":
        count = len(first.outputs)
        if _works_along(first, axis, len(dims)) and parts[:count] == list(first.outputs):
            return count
        return None
    start: Dim = 0
    for count, part in enumerate(parts, 1):
        cut = producer(part, "Slice")
        if not cut or cut.inputs[0] is not whole:
            break
        made = context.decode(cuts, cut)
        if not made:
            break
        end = made[0].end
        if end is None or made != [Cut(axis, start, end)]:
            break
        if end == END or context.table.at_least(end, dims[axis]):
            return count
        if not context.table.at_least(end, start):
            break
        start = end
    return None


@on("Split")
def undo_concat(context: RewriteContext) -> Plan | None:
    """Rewrite `Split(Concat(a, b)) -> a, b`, if the widths are the same."""
    chunks = context.node.outputs
    parts = _parts_along(context, axis_of(context.node))
    if len(parts) != len(chunks) or not all(map(context.same_dims, parts, chunks)):
        return None
    return Plan(dict(zip(chunks, parts)))


@on("Slice", after=["Concat"])
def take_part(context: RewriteContext) -> Plan | None:
    """Rewrite `Concat(a, b, c)[len(a):len(a) + len(b)] -> b`."""
    data = operand(context.node, 0)
    if not producer(data, "Concat"):
        return None
    made = context.decode(cuts)
    if not made or len(made) > 1:
        return None
    axis, start, _, step = made[0]
    if step != 1 or start is None:
        return None
    if isinstance(start, int) and start < 0:
        start += context[data].dims[axis]
    if not context.table.at_least(start, 0):
        return None
    for part in _parts_along(context, axis):
        if context.table.equal(start, 0) and context.same_dims(part, context.result.shape):
            return context.replace(part)
        start -= context[part].dims[axis]
    return None


@on("Gather", after=["Concat"])
def take_stacked_part(context: RewriteContext) -> Plan | None:
    """Rewrite `Gather(Concat(a, b), 1) -> Squeeze(b)`, if each part has width 1."""
    data, index = operands(context.node)
    position = context[index].fill
    if context[index].shape != () or not isinstance(position, int) or holds_sizes(context[data]):
        return None
    axis = axis_of(context.node)
    parts = _parts_along(context, axis)
    if not is_index(position, parts) or any(context[part].dims[axis] != 1 for part in parts):
        return None
    return context.replace(new("Squeeze", parts[position], axes=[axis % context[data].rank]))


def _parts_along(context: RewriteContext, axis: int) -> list[ir.Value]:
    """Return the parts that a Concat on `axis` joins into the node's input, if their ranks are known."""
    data = operand(context.node, 0)
    concat = producer(data, "Concat")
    shape = context[data].shape
    if not concat or not shape or not _works_along(concat, axis, len(shape)):
        return []
    parts = operands(concat)
    if len(parts) > _MAX_PARTS or not all(context[part].shape for part in parts):
        return []
    return parts


@on("Unsqueeze", after=["Split"])
def unsqueeze_before_splitting(context: RewriteContext) -> Plan | None:
    """Rewrite `Unsqueeze(chunk) for each chunk of Split(x) -> Split(Unsqueeze(x))`."""
    result = context.result
    split = producer(context.node.inputs[0], "Split")
    axes = context.decode(constant_axes)
    if not split or not axes or not result.shape or holds_sizes(result) or len(split.outputs) < 2:
        return None
    users = []
    for chunk in split.outputs:
        user = next_node(chunk, "Unsqueeze")
        if not user or context.decode(constant_axes, user) != axes:
            return None
        users.append(user)
    new_axes = {axis % result.rank for axis in axes}
    old_axes = [axis for axis in range(result.rank) if axis not in new_axes]
    attributes = attributes_of(split)
    attributes["axis"] = old_axes[axis_of(split)]
    data = new("Unsqueeze", split.inputs[0], axes=list(axes))
    chunks = new("Split", data, *split.inputs[1:], outputs=len(users), **attributes).outputs
    # The new nodes go before the plan's first key, which must be the earliest.
    return Plan({user.outputs[0]: chunks[users.index(user)] for user in context.in_order(users)})


@on("Split")
def drop_empty_chunks(context: RewriteContext) -> Plan | None:
    """Rewrite `Split(x, [a, 0, b]) -> Split(x, [a, b])`. An empty output becomes `x[0:0]`."""
    node = context.node
    data = operand(node, 0)
    axis = axis_of(node)
    kept = [chunk for chunk in node.outputs if not _is_empty(context, chunk, axis)]
    if len(kept) == len(node.outputs) > 1:
        return None
    if any(context[value].shape is None for value in (data, *node.outputs)):
        return None
    widths = [context[chunk].dims[axis] for chunk in kept]
    given_widths = optional_operand(node, 1)
    chunks: Sequence[Operand]
    if len(kept) < 2:
        chunks = [data]
    elif are_numbers(widths):
        chunks = new("Split", data, outputs=len(kept), axis=axis, split=widths).outputs
    elif given_widths:
        positions = ints(list(map(node.outputs.index, kept)))
        kept_widths = new("Gather", given_widths, positions)
        chunks = new("Split", data, kept_widths, outputs=len(kept), axis=axis).outputs
    else:
        return None
    empty = sliced(data, [Cut(axis % context[data].rank, 0, 0)])
    return Plan(dict.fromkeys(node.outputs, empty) | dict(zip(kept, chunks)))


RULES = [
    drop_empty_parts,
    rejoin_chunks,
    absorb_inner_concats,
    undo_concat,
    take_part,
    take_stacked_part,
    unsqueeze_before_splitting,
    drop_empty_chunks,
]
