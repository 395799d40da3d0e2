"""Take tensors out of a sequence without making the sequence."""

from __future__ import annotations

import onnx_ir as ir

from symdims._inference.tensor import Sequence
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, operand, operands, optional_operand, producer
from symdims._rewriting.understood import kind


@on("SequenceAt")
def take_item(site: Site) -> Plan | None:
    construct, position = producer(site.node.inputs[0], "SequenceConstruct"), site[operand(site.node, 1)].fill
    items = construct.inputs if construct else ()
    return site.replace(items[position]) if isinstance(position, int) and -len(items) <= position < len(items) else None


@on("ConcatFromSequence")
def concat_items(site: Site) -> Plan | None:
    node, construct = site.node, producer(site.node.inputs[0], "SequenceConstruct")
    if construct is None or (axis := node.attributes.get_int("axis")) is None:
        return None
    stacks = node.attributes.get_int("new_axis")
    items = [new("Unsqueeze", item, axes=[axis]) if stacks else item for item in operands(construct)]
    return site.replace(new("Concat", *items, axis=axis))


@on("SplitToSequence")
def split_into_tensors(site: Site) -> Plan | None:
    """Where the chunks have constant widths and are only read one by one."""
    node, result = site.node, site.node.outputs[0]
    sequence, data = site.editor.inferred.info(result), operand(node, 0)
    if not isinstance(sequence, Sequence) or not sequence.items or optional_operand(node, 1) is None:
        return None
    if result.is_graph_output() or not all(_reads_one_item(site, user) for user in result.consumers()):
        return None
    axis = node.attributes.get_int("axis", 0)
    if any(item.rank != site[data].rank for item in sequence.items):
        return None
    widths = [width for item in sequence.items if isinstance(width := item.dims[axis], int)]
    chunks = new("Split", data, outputs=len(widths), axis=axis, split=widths).outputs
    return site.replace(new("SequenceConstruct", *chunks)) if len(widths) == len(sequence.items) else None


def _reads_one_item(site: Site, node: ir.Node) -> bool:
    return kind(node) == "SequenceAt" and isinstance(site[operand(node, 1)].fill, int)


RULES = [take_item, concat_items, split_into_tensors]
