"""ONNX Runtime makes a constant of a Reshape target that is a Concat.

It writes 0 for a size that is read off the same axis of the input, and -1 for one other computed size.
A -1 cannot be resolved beside a size of 0, so the Reshape then fails on an empty tensor.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from symdims._inference.facts import NONEMPTY_BASES
from symdims._ort.loaded_graph import FaultMatch, LoadedGraph
from symdims._rewriter.context import operand, operands, optional_operand, producer
from symdims._rewriter.plan import Input

_MAX_DEPTH = 8


class _ComputedEntry(NamedTuple):
    """This input of the Concat is no constant."""

    value: ir.Value
    holder: ir.Value | None  # the tensor that it is read off, if that has it on the same axis as the input


def reshape_of_empty_tensor(graph: LoadedGraph, reshape: ir.Node) -> FaultMatch | None:
    concat = graph.producer(optional_operand(reshape, 1), "Concat")
    if concat is None or reshape.attributes.get_int("allowzero"):
        return None
    has_minus_one = any(-1 in (graph[value].ints or ()) and graph.is_constant(value) for value in operands(concat))
    if has_minus_one or _is_filled(graph, reshape):
        return None
    x = operand(reshape, 0)
    numbers: list[int] = []
    computed: list[_ComputedEntry] = []
    axis = 0
    for value in operands(concat):
        tensor = graph[value]
        if tensor.static is not None and graph.is_constant(value):
            numbers += tensor.ints or (0,)
        elif tensor.static == (1,):
            computed.append(_ComputedEntry(value, _holder(graph, reshape, value, axis)))
        else:
            return None
        axis += sum(tensor.static)

    own = graph.same_tensors(x)
    by_name = [entry for entry in computed if entry.holder is not None and entry.holder not in own]
    others = [entry for entry in computed if entry.holder is None]
    copies_size = 0 in numbers or any(entry.holder in own for entry in computed)
    # Only newer versions go by the names of dims, and write 0 for a size that is read off another tensor.
    fails_without_names = copies_size and len(by_name) + len(others) == 1
    fails_with_names = (copies_size or bool(by_name)) and len(others) == 1
    if not (fails_without_names or fails_with_names):
        return None

    apart = tuple((x, entry.holder) for entry in by_name if entry.holder and fails_with_names)
    unranked = tuple(entry.value for entry in computed if not _is_size_arithmetic(graph, entry.value))
    return FaultMatch(Input(reshape, 1), apart, needs_ranks=unranked)


def _is_filled(graph: LoadedGraph, reshape: ir.Node) -> bool:
    """Return whether the original itself never runs with an empty input here. Our assumptions do not count."""
    dims = graph[operand(reshape, 0)].shape
    table = graph.inferred.table(reshape.graph)
    if dims is None or not all(table.at_least(dim, 1) for dim in dims):
        return False
    return not any(fact.basis in NONEMPTY_BASES for fact in graph.inferred.facts)


def _is_size_arithmetic(graph: LoadedGraph, value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    """onnx knows the rank of such a value without our help, and asking it is slow."""
    if graph.inferred.stored(value) is not None or producer(value, "Shape") is not None:
        return True
    node = producer(value, "Unsqueeze", "Gather", "Cast", "Add", "Sub", "Mul", "Div")
    if node is None or depth == 0:
        return False
    return all(_is_size_arithmetic(graph, each, depth - 1) for each in operands(node))


def _holder(graph: LoadedGraph, reshape: ir.Node, entry: ir.Value, axis: int) -> ir.Value | None:
    """Return `t` if `entry` is `Unsqueeze(Gather(Shape(t), axis))`, and the input has that size on that axis."""
    unsqueeze = graph.producer(entry, "Unsqueeze")
    gather = unsqueeze and graph.producer(unsqueeze.inputs[0], "Gather")
    shape = gather and graph.producer(gather.inputs[0], "Shape")
    if gather is None or shape is None or graph[operand(gather, 1)].ints != (axis,):
        return None
    x, holder = operand(reshape, 0), operand(shape, 0)
    if holder in graph.same_tensors(x):
        return holder
    own = (graph[x].shape or ())[axis : axis + 1]
    held = (graph[holder].shape or ())[axis : axis + 1]
    if own and not isinstance(own[0], int) and graph.are_equal(reshape, own, held):
        return holder
    return None
