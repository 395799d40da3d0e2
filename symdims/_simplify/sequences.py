"""These rules take tensors out of a sequence without making the sequence.

A sequence of known length first becomes a SequenceConstruct, whose readers then take its inputs.
"""

from __future__ import annotations

import onnx_ir as ir

from symdims._ops.registry import kind
from symdims._ops.tensor import DataType, TensorSequence
from symdims._rewriter.context import RewriteContext, on, operand, operands, optional_operand, producer
from symdims._rewriter.matching import axis_of, copy_node
from symdims._rewriter.plan import Operand, Plan, ints, new
from symdims._simplify.matching import are_numbers, is_index

_MAX_ITEMS = 256  # listing a longer chain of insertions link by link would take quadratic time
_POSITION_INPUTS = {"SequenceAt": 1, "SequenceErase": 1, "SequenceInsert": 2}


def _items(reader: ir.Node) -> list[ir.Value] | None:
    """Return the tensors of the sequence that `reader` takes, if one node lists them."""
    listing = producer(operand(reader, 0), "SequenceConstruct", "SequenceEmpty")
    if not listing:
        return None
    return operands(listing)


def _position(context: RewriteContext, node: ir.Node, default: int) -> int | None:
    """Return the position at which the node reads or edits a sequence, if it is constant."""
    given = optional_operand(node, _POSITION_INPUTS[node.op_type])
    if given is None:
        return default
    position = context[given].fill
    return position if isinstance(position, int) else None


@on("SequenceAt")
def take_item(context: RewriteContext) -> Plan | None:
    """Rewrite `SequenceAt([a, b], 1) -> b`."""
    items = _items(context.node)
    position = context[operand(context.node, 1)].fill
    if not items or not isinstance(position, int) or not is_index(position, items):
        return None
    return context.replace(items[position])


@on("SequenceInsert", "SequenceErase")
def edit_items(context: RewriteContext) -> Plan | None:
    """Rewrite `SequenceInsert([a], b) -> [a, b]` and `SequenceErase([a, b], 0) -> [b]`."""
    node = context.node
    items = _items(node)
    if items is None or len(items) >= _MAX_ITEMS:
        return None
    if node.op_type == "SequenceInsert":
        position = _position(context, node, len(items))
        if position is None or abs(position) > len(items):
            return None
        items.insert(position, operand(node, 1))
    else:
        position = _position(context, node, -1)
        # A SequenceConstruct needs at least one input.
        if position is None or not is_index(position, items) or len(items) == 1:
            return None
        del items[position]
    return context.replace(new("SequenceConstruct", *items))


@on("ConcatFromSequence")
def concat_items(context: RewriteContext) -> Plan | None:
    """Rewrite `ConcatFromSequence([a, b]) -> Concat(a, b)`."""
    items = _items(context.node)
    axis = context.node.attributes.get_int("axis")
    if not items or axis is None:
        return None
    parts: list[Operand] = [*items]
    if context.node.attributes.get_int("new_axis"):
        parts = [new("Unsqueeze", item, axes=[axis]) for item in items]
    return context.replace(new("Concat", *parts, axis=axis))


@on("SplitToSequence")
def drop_unit_width(context: RewriteContext) -> Plan | None:
    """Rewrite `SplitToSequence(x, 1) -> SplitToSequence(x)`.

    Only in that form do onnx and ONNX Runtime agree on what `keepdims` does.
    """
    node = context.node
    width = optional_operand(node, 1)
    if not width or context[width].shape != () or context[width].fill != 1:
        return None
    return context.replace(copy_node(node, node.inputs[0]))


@on("SplitToSequence")
def split_into_tensors(context: RewriteContext) -> Plan | None:
    """Rewrite `SplitToSequence(x) -> SequenceConstruct(Split(x))`.

    The number of chunks must be known, and no reader may need them as a sequence.
    """
    node = context.node
    result = node.outputs[0]
    data = operand(node, 0)
    sequence = context.inferred.info(result)
    if not isinstance(sequence, TensorSequence) or not sequence.items or context[data].shape is None:
        return None
    if result.is_graph_output() or not all(_takes_items(context, user) for user in result.consumers()):
        return None
    axis = axis_of(node)
    count = len(sequence.items)
    given = optional_operand(node, 1)
    widths = [item.dims[axis] if given else 1 for item in sequence.items]
    if are_numbers(widths):
        split = new("Split", data, outputs=count, axis=axis, split=widths)
    elif given and context[given].dtype is DataType.INT64 and context[given].shape == (count,):
        split = new("Split", data, given, outputs=count, axis=axis)
    else:
        return None
    items: list[Operand] = [*split.outputs]
    if not given and not node.attributes.get_int("keepdims", 1):
        items = [new("Squeeze", chunk, axes=[axis]) for chunk in items]
    return context.replace(new("SequenceConstruct", *items))


def _takes_items(context: RewriteContext, node: ir.Node) -> bool:
    """Return whether the node can be rewritten once its sequence is a SequenceConstruct."""
    if kind(node) in _POSITION_INPUTS:
        return _position(context, node, 0) is not None
    return kind(node) in ("ConcatFromSequence", "SequenceLength")


@on("SequenceAt")
def cut_chunk(context: RewriteContext) -> Plan | None:
    """Rewrite `SequenceAt(SplitToSequence(x, w), i) -> x[i*w:i*w + w]`, or to a Gather without `w`."""
    sequence, position = operands(context.node)
    split = producer(sequence, "SplitToSequence")
    if not split or context[position].shape != ():
        return None
    data = operand(split, 0)
    width = optional_operand(split, 1)
    axis = axis_of(split)
    keepdims = split.attributes.get_int("keepdims", 1)
    vector = new("Unsqueeze", position, axes=[0])
    if not width:
        return context.replace(new("Gather", data, vector if keepdims else position, axis=axis))
    if not keepdims or context[width].shape != ():
        return None
    if not context[width].dtype is context[position].dtype is DataType.INT64:
        return None
    number = context[position].symbolic_ints
    if number is None or not context.table.at_least(number[0], 0):
        return None
    start = new("Mul", vector, width)
    return context.replace(new("Slice", data, start, new("Add", start, width), ints([axis])))


RULES = [take_item, edit_items, concat_items, drop_unit_width, split_into_tensors, cut_chunk]
