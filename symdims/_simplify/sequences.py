"""Take tensors out of a sequence without making the sequence."""

from __future__ import annotations

import onnx_ir as ir

from symdims._inference.tensor import Sequence
from symdims._rewriting.site import Site, operand, optional_operand, producer
from symdims._simplify.chunks import split
from symdims._simplify.registry import rewrite


@rewrite("SequenceAt")
def take_item(site: Site) -> ir.Value | None:
    construct, position = producer(site.node.inputs[0], "SequenceConstruct"), site[operand(site.node, 1)].fill
    if (
        construct is None
        or not isinstance(position, int)
        or not -len(construct.inputs) <= position < len(construct.inputs)
    ):
        return None
    return construct.inputs[position]


@rewrite("ConcatFromSequence")
def concat_items(site: Site) -> ir.Value | None:
    node, construct = site.node, producer(site.node.inputs[0], "SequenceConstruct")
    if construct is None or (axis := node.attributes.get_int("axis")) is None:
        return None
    items = [operand(construct, index) for index in range(len(construct.inputs))]
    if node.attributes.get_int("new_axis"):
        items = [site.add_with_axes("Unsqueeze", item, [axis]) for item in items]
    return site.add("Concat", *items, axis=axis)


@rewrite("SplitToSequence")
def split_into_tensors(site: Site) -> ir.Value | None:
    """Where the chunks have constant widths and are only read one by one."""
    node, result = site.node, site.node.outputs[0]
    sequence, data = site.editor.shapes.info(result), operand(node, 0)
    if not isinstance(sequence, Sequence) or not sequence.items or optional_operand(node, 1) is None:
        return None
    if result.is_graph_output() or not all(_reads_one_item(site, user) for user in result.consumers()):
        return None
    axis = node.attributes.get_int("axis", 0)
    if any(item.rank != site[data].rank for item in sequence.items):
        return None
    widths = [width for item in sequence.items if isinstance(width := item.dims[axis], int)]
    if len(widths) < len(sequence.items):
        return None
    return site.add("SequenceConstruct", *split(site, data, axis, widths))


def _reads_one_item(site: Site, node: ir.Node) -> bool:
    return node.op_type == "SequenceAt" and not node.domain and isinstance(site[operand(node, 1)].fill, int)
