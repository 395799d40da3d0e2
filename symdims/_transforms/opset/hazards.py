"""Find the nodes that another opset breaks only through what ONNX Runtime then knows at load.

The runtime runs onnx's shape inference, whose rules differ from opset to opset. From opset 14 it knows the
rank of a Reshape with a computed target, for one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from symdims._graph.walks import all_nodes, defined_values, op_name, subgraphs
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.fallback import find_shapes_at_load
from symdims._inference.result import Inference
from symdims._ort.hazards import fails_in_branch, items_of_possibly_empty_stacks, onnx_rejects_ranks

_Sizes = list[int | None] | None  # None stands for an unknown rank.


def load_time_objections(old: ir.Model, new: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Yield each such node of the converted model `new`, with the reason."""
    if not any(map(subgraphs, new.graph)):
        return
    inferred = Inference(new, UserAssumptions(allow_empty=True))
    before, after = _known_at_load(old), _known_at_load(new)
    for node in all_nodes(new.graph):
        if not inferred.has_walked(node.graph):
            continue
        if op_name(node) == "Loop":
            if any(before[item.name] != after[item.name] for item in items_of_possibly_empty_stacks(inferred, node)):
                yield node, "without an iteration, ONNX Runtime would give its empty output another shape"
        elif fails_in_branch(inferred, node) and _is_refused(inferred, node, old, before):
            yield node, "it cannot run, and ONNX Runtime would refuse it at load although it is in a branch"


def _is_refused(inferred: Inference, node: ir.Node, old: ir.Model, before: Mapping[str | None, list[_Sizes]]) -> bool:
    """True if onnx knows the ranks that it objects to, or sizes that it did not know before."""
    known = {value.name: inferred.shapes_at_load.get(value) for value in node.inputs if value is not None}
    # Constant folding may find ranks that onnx's inference does not. Those only harm if the old form passed.
    if onnx_rejects_ranks(inferred, node) and (None not in known.values() or not _was_rejected(old, node)):
        return True
    for name, sizes in known.items():
        has_number = any(size is not None for size in sizes or ())
        if has_number and before[name] and sizes not in before[name]:
            return True
    return False


def _was_rejected(old: ir.Model, converted: ir.Node) -> bool:
    """True if onnx objects to the ranks of this node at the old opset too."""
    inferred = Inference(old, UserAssumptions(allow_empty=True))
    for node in all_nodes(old.graph):
        is_same = node.op_type == converted.op_type and node.outputs[0].name == converted.outputs[0].name
        if is_same and inferred.has_walked(node.graph) and onnx_rejects_ranks(inferred, node):
            return True
    return False


def _known_at_load(model: ir.Model) -> dict[str | None, list[_Sizes]]:
    """A name has several entries if sibling graphs share it."""
    found = find_shapes_at_load(model)
    by_name = defaultdict(list)
    for value in defined_values(model.graph):
        by_name[value.name].append(found.get(value))
    return by_name
