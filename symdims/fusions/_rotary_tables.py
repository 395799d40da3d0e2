"""Tables of cos and sin with a column for each lane: prove that a pair has one angle, and keep one column for it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from symdims._inference.ops import ELEMENTWISE, KEEP_ORDER
from symdims._inference.ops.layout import permutation
from symdims._inference.ops.slicing import cuts
from symdims._rewriting.draft import added_ones
from symdims._rewriting.plan import Operand, new
from symdims._rewriting.site import Site, operand, operands, producer
from symdims.fusions._lanes import axis_from_back, trace, unpaired

_MAX_TABLE_NODES = 64
_MAX_TABLE_ELEMENTS = 1 << 24
_MAX_DEPTH = 6
_MAX_PARTS = 4


def has_equal_pairs(site: Site, table: ir.Value, interleaved: bool) -> bool:
    """Whether both lanes of each pair are proved to hold the same number."""
    pending, budget = [table], _MAX_TABLE_NODES
    while pending:
        value, budget = pending.pop(), budget - 1
        if (dims := site[value].shape) is None or budget < 0:
            return False
        if not dims or dims[-1] == 1:
            continue
        lanes = trace(site, value)
        if lanes is not None and np.array_equal(*unpaired(lanes.picks, interleaved)):
            continue
        if (inputs := _lanewise_inputs(site, value, interleaved)) is not None:
            pending += inputs
            continue
        array = site.array(value, _MAX_TABLE_ELEMENTS)
        if array is None or not np.array_equal(*unpaired(array, interleaved)):
            return False
    return True


def _lanewise_inputs(site: Site, value: ir.Value, interleaved: bool) -> list[ir.Value] | None:
    """The inputs of the node that computes `value`, if it treats all lanes alike and keeps each pair together."""
    if node := producer(value, *ELEMENTWISE):
        return operands(node)
    if node := producer(value, "Concat"):
        keeps_pairs = interleaved and all(_has_even_width(site, part) for part in operands(node))
        return operands(node) if keeps_pairs or axis_from_back(site, node) not in (-1, None) else None
    node = producer(value, *KEEP_ORDER, "Expand", "Transpose", "Slice", "Gather", "GatherND")
    dims = None if node is None else site[operand(node, 0)].shape
    if node is None or not dims or dims[-1] != site[value].dims[-1]:
        return None
    return None if _touches_last_axis(site, node, len(dims)) else [operand(node, 0)]


def _touches_last_axis(site: Site, node: ir.Node, rank: int) -> bool:
    if node.op_type == "Transpose":
        return (site.decode(permutation, node) or [-1])[-1] != rank - 1
    if node.op_type == "Slice":
        return (made := site.decode(cuts, node)) is None or any(cut.axis == rank - 1 for cut in made)
    if node.op_type == "Gather":
        return axis_from_back(site, node) == -1
    if node.op_type == "GatherND":
        indices = site[operand(node, 1)].shape
        return not indices or not site.table.at_least(rank - 1, indices[-1] + node.attributes.get_int("batch_dims", 0))
    return False


def _has_even_width(site: Site, value: ir.Value) -> bool:
    dims = site[value].shape
    return dims is not None and bool(dims) and dims[-1] % 2 == 0


def halved(site: Site, table: ir.Value, width: int, interleaved: bool) -> Operand:
    """One column for each pair of a table that has equal pairs."""
    end, step = (width, 2) if interleaved else (width // 2, 1)
    undoubled = _undoubled(site, table, interleaved, _MAX_DEPTH)
    return new("Slice", table, starts=[0], ends=[end], axes=[-1], steps=[step]) if undoubled is None else undoubled


def _undoubled(site: Site, value: ir.Value, interleaved: bool, depth: int) -> Operand | None:
    """What `value` would be if its lanes had never been repeated, which spares both that and the Slice."""
    if (dims := site[value].shape) is None:
        return None
    if not dims or dims[-1] == 1:
        return value
    if (single := _repeated(site, value, interleaved)) is not None:
        return single
    node = producer(value, *ELEMENTWISE, "Concat", "Unsqueeze", "Transpose", "Gather")
    inputs = _lanewise_inputs(site, value, interleaved)
    if not depth or node is None or node.graph is not site.node.graph or inputs is None or len(inputs) > _MAX_PARTS:
        return None
    halves = []
    for each in inputs:
        if (half := _undoubled(site, each, interleaved, depth - 1)) is None:
            return None
        halves.append(half)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return new(node.op_type, *halves, *node.inputs[len(halves) :], **attributes)


def _repeated(site: Site, value: ir.Value, interleaved: bool) -> Operand | None:
    """The earlier value whose lanes `value` holds twice each, with as many axes."""
    lanes, earlier = trace(site, value), value
    if lanes is None or not np.array_equal(*(halves := unpaired(lanes.picks, interleaved))):
        return None
    for _ in range(_MAX_DEPTH):
        if earlier is lanes.source or (node := earlier.producer()) is None or not node.inputs:
            break
        if lanes.picking(halves[0]).matches(trace(site, earlier := operand(node, 0))):
            own, leading = site.dims(earlier)[:-1], site.dims(value)[:-1]
            if axes := added_ones(site.table, own, leading):
                return new("Unsqueeze", earlier, axes=axes)
            if site.same_dims(own, leading):
                return earlier
    return None
