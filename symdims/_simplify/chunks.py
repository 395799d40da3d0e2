"""Concat and Split: drop the chunks of zero width, and cut nothing out of what was just joined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops.layout import constant_axes
from symdims._ops.registry import kind
from symdims._ops.slicing import Cut, cuts
from symdims._rewriter.context import RewriteContext, on, operand, operands, optional_operand, producer, sole_user
from symdims._rewriter.plan import Operand, Plan, ints, new
from symdims._simplify.sizes import holds_sizes
from symdims._simplify.slices import END, sliced

_MAX_PARTS = 64  # merging a longer chain link by link would take quadratic time


@on("Concat")
def drop_empty_parts(context: RewriteContext) -> Plan | None:
    node = context.node
    axis = node.attributes.get_int("axis", 1)
    kept = [part for part in operands(node) if not _is_empty(context, part, axis)] or operands(node)
    if len(kept) == 1:
        return context.replace(kept[0])
    return context.replace(None if len(kept) == len(node.inputs) else new("Concat", *kept, axis=axis))


@on("Concat", after=["Concat"])
def absorb_inner_concats(context: RewriteContext) -> Plan | None:
    node, result = context.node, context.result
    if not result.shape or holds_sizes(result):
        return None
    axis = node.attributes.get_int("axis", 1)
    parts: list[ir.Value | None] = []
    for part in node.inputs:
        inner = producer(part, "Concat")
        is_absorbed = inner is not None and sole_user(inner.outputs[0]) and node.inputs.count(part) == 1
        if inner is not None and is_absorbed and (inner.attributes.get_int("axis", 1) - axis) % result.rank == 0:
            parts += inner.inputs
        else:
            parts.append(part)
    return context.replace(new("Concat", *parts, axis=axis) if len(node.inputs) < len(parts) <= _MAX_PARTS else None)


@on("Concat", after=["Split", "Slice"])
def rejoin_chunks(context: RewriteContext) -> Plan | None:
    """Parts that were cut out of one tensor, and follow each other in order, are that tensor."""
    node, result = context.node, context.result
    if not result.shape or holds_sizes(result) or len(node.inputs) > _MAX_PARTS:
        return None
    parts, axis = operands(node), node.attributes.get_int("axis", 1) % result.rank
    for index, part in enumerate(parts):
        if (cut := producer(part, "Split", "Slice")) and (count := _count_of_whole(context, cut, parts[index:], axis)):
            return context.replace(new("Concat", *parts[:index], cut.inputs[0], *parts[index + count :], axis=axis))
    return None


def _count_of_whole(context: RewriteContext, first: ir.Node, parts: list[ir.Value], axis: int) -> int:
    """How many of `parts` make up the tensor that `first` cuts; 0 if they do not."""
    whole, count = operand(first, 0), len(first.outputs)
    if not context[whole].shape:
        return 0
    if first.op_type == "Split":
        is_along = (first.attributes.get_int("axis", 0) - axis) % context[whole].rank == 0
        return count if is_along and parts[:count] == list(first.outputs) else 0
    reached: Dim | None = 0
    for count, part in enumerate(parts, 1):
        made = context.decode(cuts, cut) if (cut := producer(part, "Slice")) and cut.inputs[0] is whole else None
        if not made or len(made) > 1 or reached is None or made[0] != Cut(axis, reached, made[0].end):
            break
        start, reached = reached, made[0].end
        if reached is not None and (reached == END or context.table.at_least(reached, context[whole].dims[axis])):
            return count
        if reached is None or not context.table.at_least(reached, start):
            break
    return 0


@on("Split")
def undo_concat(context: RewriteContext) -> Plan | None:
    chunks = context.node.outputs
    parts = _parts_along(context, operand(context.node, 0), context.node.attributes.get_int("axis", 0))
    is_undone = len(parts) == len(chunks) and all(map(context.same_dims, parts, chunks))
    return Plan(dict(zip(chunks, parts))) if is_undone else None


@on("Slice", after=["Concat"])
def take_part(context: RewriteContext) -> Plan | None:
    """A slice that cuts one part out of a Concat again."""
    data, result = operand(context.node, 0), context.result
    made = None if producer(data, "Concat") is None else context.decode(cuts)
    if not made or len(made) > 1 or made[0].step != 1 or (start := made[0].start) is None:
        return None
    axis = made[0].axis
    if isinstance(start, int) and start < 0:
        start = start + context[data].dims[axis]
    if not context.table.at_least(start, 0):
        return None
    for part in _parts_along(context, data, axis):
        if context.table.equal(start, 0) and context.same_dims(part, result.shape):
            return context.replace(part)
        start = start - context[part].dims[axis]
    return None


@on("Gather", after=["Concat"])
def take_stacked_part(context: RewriteContext) -> Plan | None:
    """An index that picks a part of width 1 out of a Concat again."""
    (data, index), axis = operands(context.node), context.node.attributes.get_int("axis", 0)
    parts = _parts_along(context, data, axis) if context[index].shape == () and not holds_sizes(context[data]) else []
    if not parts or not isinstance(position := context[index].fill, int) or not -len(parts) <= position < len(parts):
        return None
    is_stack = all(context[part].dims[axis] == 1 for part in parts)
    return context.replace(new("Squeeze", parts[position], axes=[axis % context[data].rank]) if is_stack else None)


@on("Unsqueeze", after=["Split"])
def unsqueeze_before_splitting(context: RewriteContext) -> Plan | None:
    """Once, where each chunk is only read to get the same new axes."""
    split, axes = producer(context.node.inputs[0], "Split"), context.decode(constant_axes)
    if split is None or not axes or not context.result.shape or holds_sizes(context.result) or len(split.outputs) < 2:
        return None
    users = [user for chunk in split.outputs if kind(user := sole_user(chunk)) == "Unsqueeze" and user]
    if len(users) < len(split.outputs) or any(context.decode(constant_axes, user) != axes for user in users):
        return None
    kept = [axis for axis in range(context.result.rank) if not {axis, axis - context.result.rank} & set(axes)]
    attributes: dict[str, Any] = {**split.attributes, "axis": kept[split.attributes.get_int("axis", 0)]}
    data = new("Unsqueeze", split.inputs[0], axes=list(axes))
    chunks = new("Split", data, *split.inputs[1:], outputs=len(users), **attributes).outputs
    pairs = sorted(zip(users, chunks), key=lambda pair: context.editor.positions[pair[0]])
    return Plan({user.outputs[0]: chunk for user, chunk in pairs})


def _parts_along(context: RewriteContext, value: ir.Value, axis: int) -> list[ir.Value]:
    """What a Concat on this axis has made `value` of, if their ranks are known."""
    concat, shape = producer(value, "Concat"), context[value].shape
    if concat is None or not shape or (concat.attributes.get_int("axis", 1) - axis) % len(shape):
        return []
    parts = operands(concat)
    return parts if len(parts) <= _MAX_PARTS and all(context[part].shape for part in parts) else []


@on("Split")
def drop_empty_chunks(context: RewriteContext) -> Plan | None:
    node, data = context.node, operand(context.node, 0)
    axis = node.attributes.get_int("axis", 0)
    kept = [index for index, chunk in enumerate(node.outputs) if not _is_empty(context, chunk, axis)]
    if len(kept) == len(node.outputs) > 1 or any(context[value].shape is None for value in (data, *node.outputs)):
        return None
    widths = [context[node.outputs[index]].dims[axis] for index in kept]
    chunks: Sequence[Operand]
    if len(kept) < 2:
        chunks = [data]
    elif all(isinstance(width, int) for width in widths):
        chunks = new("Split", data, outputs=len(kept), axis=axis, split=widths).outputs
    elif (given := optional_operand(node, 1)) is not None:
        chunks = new("Split", data, new("Gather", given, ints(kept)), outputs=len(kept), axis=axis).outputs
    else:
        return None
    empty = dict.fromkeys(node.outputs, sliced(data, [Cut(axis % context[data].rank, 0, 0)]))
    return Plan({**empty, **dict(zip([node.outputs[index] for index in kept], chunks))})


def _is_empty(context: RewriteContext, value: ir.Value, axis: int) -> bool:
    shape = context[value].shape
    return shape is not None and -len(shape) <= axis < len(shape) and shape[axis] == 0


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
