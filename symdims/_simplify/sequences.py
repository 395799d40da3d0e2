"""Take tensors out of a sequence without making the sequence.

A sequence of known length first becomes a SequenceConstruct, whose readers then take its inputs.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from symdims._ops.registry import kind
from symdims._ops.tensor import DataType, Sequence
from symdims._rewriter.context import RewriteContext, on, operand, operands, optional_operand, producer
from symdims._rewriter.plan import Operand, Plan, ints, new

_MAX_ITEMS = 256  # listing a longer chain of insertions link by link would take quadratic time


@on("SequenceAt")
def take_item(context: RewriteContext) -> Plan | None:
    items, position = _items(operand(context.node, 0)) or [], context[operand(context.node, 1)].fill
    return (
        context.replace(items[position]) if isinstance(position, int) and -len(items) <= position < len(items) else None
    )


@on("SequenceInsert", "SequenceErase")
def edit_items(context: RewriteContext) -> Plan | None:
    node, items = context.node, _items(operand(context.node, 0))
    inserts = node.op_type == "SequenceInsert"
    if items is None or len(items) >= _MAX_ITEMS:
        return None
    last, given = len(items) - (not inserts), optional_operand(node, 1 + inserts)
    position = last if given is None else context[given].fill
    if not isinstance(position, int) or not -len(items) <= position <= last or last < 0:
        return None
    if inserts:
        items.insert(position, operand(node, 1))
    else:
        del items[position]
    return context.replace(new("SequenceConstruct", *items) if items else None)


@on("ConcatFromSequence")
def concat_items(context: RewriteContext) -> Plan | None:
    node, items = context.node, _items(operand(context.node, 0))
    if not items or (axis := node.attributes.get_int("axis")) is None:
        return None
    stacks = node.attributes.get_int("new_axis")
    return context.replace(
        new("Concat", *(new("Unsqueeze", x, axes=[axis]) if stacks else x for x in items), axis=axis)
    )


@on("SplitToSequence")
def drop_unit_width(context: RewriteContext) -> Plan | None:
    """Chunks of 1 are the default. Only there do onnx and ONNX Runtime agree on what `keepdims` does."""
    node, widths = context.node, optional_operand(context.node, 1)
    if widths is None or context[widths].shape != () or context[widths].fill != 1:
        return None
    attributes: dict[str, Any] = dict(node.attributes)
    return context.replace(new("SplitToSequence", node.inputs[0], **attributes))


@on("SplitToSequence")
def split_into_tensors(context: RewriteContext) -> Plan | None:
    """Where the number of chunks is known, and no reader needs them as a sequence."""
    node, result = context.node, context.node.outputs[0]
    sequence, data, given = context.editor.inferred.info(result), operand(node, 0), optional_operand(node, 1)
    if not isinstance(sequence, Sequence) or not sequence.items or context[data].shape is None:
        return None
    if result.is_graph_output() or not all(_takes_items(context, user) for user in result.consumers()):
        return None
    axis, count = node.attributes.get_int("axis", 0), len(sequence.items)
    widths = [1 if given is None else item.dims[axis] for item in sequence.items]
    if all(isinstance(width, int) for width in widths):
        split = new("Split", data, outputs=count, axis=axis, split=widths)
    elif given and context[given][:2] == (DataType.INT64, (count,)):
        split = new("Split", data, given, outputs=count, axis=axis)
    else:
        return None
    squeezes = given is None and not node.attributes.get_int("keepdims", 1)
    items = [new("Squeeze", chunk, axes=[axis]) if squeezes else chunk for chunk in split.outputs]
    return context.replace(new("SequenceConstruct", *items))


@on("SequenceAt")
def cut_chunk(context: RewriteContext) -> Plan | None:
    """Chunks of one width need no sequence, however many there are and whichever is read."""
    split, position = producer(context.node.inputs[0], "SplitToSequence"), operand(context.node, 1)
    if split is None or context[position].shape != ():
        return None
    data, width, axis = operand(split, 0), optional_operand(split, 1), split.attributes.get_int("axis", 0)
    keeps_axis, number = split.attributes.get_int("keepdims", 1), context[position].symbolic_ints
    if width is None:
        return context.replace(new("Gather", data, _vector(position) if keeps_axis else position, axis=axis))
    if (
        not keeps_axis
        or context[width].shape != ()
        or not context[width].dtype is context[position].dtype is DataType.INT64
    ):
        return None
    if number is None or not context.table.at_least(number[0], 0):
        return None
    start = new("Mul", _vector(position), width)
    return context.replace(new("Slice", data, start, new("Add", start, width), ints([axis])))


def _vector(scalar: ir.Value) -> Operand:
    return new("Unsqueeze", scalar, axes=[0])


def _items(sequence: ir.Value) -> list[ir.Value] | None:
    listing = producer(sequence, "SequenceConstruct", "SequenceEmpty")
    return None if listing is None else operands(listing)


def _takes_items(context: RewriteContext, node: ir.Node) -> bool:
    index = {"SequenceAt": 1, "SequenceErase": 1, "SequenceInsert": 2}.get(kind(node) or "")
    if index is None:
        return kind(node) in ("ConcatFromSequence", "SequenceLength")
    return (position := optional_operand(node, index)) is None or isinstance(context[position].fill, int)


RULES = [take_item, edit_items, concat_items, drop_unit_width, split_into_tensors, cut_chunk]
