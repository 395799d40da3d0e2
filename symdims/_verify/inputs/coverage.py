"""This module names the rewritten nodes that never ran beyond trivial sizes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Expr
from symdims._graph.walks import all_nodes
from symdims._inference.result import Inference
from symdims._sizes.inner_lengths import SEVERAL, InnerLength, InnerLengths
from symdims._sizes.wishes import TYPICAL, DimKind, name_of
from symdims._verify.inputs.input_space import InputSpace, size_at, translated
from symdims._verify.inputs.trials import Trial


def needed_lengths(space: InputSpace, rewritten: Inference | None) -> dict[InnerLength, list[ir.Node]]:
    """Return the lengths that the nodes of both models need, in the original's input dims.

    The original counts too, since a wrong rewrite may have dropped the very node that mixes an axis.
    """
    found = {length: list(nodes) for length, nodes in space.search.lengths.nodes.items()}
    if rewritten is not None:
        meanings = space.meanings_of(rewritten)
        for length, nodes in InnerLengths(rewritten).nodes.items():
            for dim, _ in translated([at_least(length.dim, 0)], meanings):
                if isinstance(dim, Expr):
                    found.setdefault(length._replace(dim=dim), []).extend(nodes)
    # A node without an axis map is said to mix every axis, but that is no reason to doubt its batch.
    batches = space.search.kinds.named(DimKind.BATCH)
    return {length: nodes for length, nodes in found.items() if length.needed and name_of(length.dim) not in batches}


def unexercised(space: InputSpace, rewritten: Inference, trials: Sequence[Trial]) -> list[str]:
    """Name each added, changed or removed node that mixes along an axis which was too short in every trial.

    An axis that cannot be longer, since it is fixed, pinned or limited by the original, is no gap.
    The user's own inputs are held to less: a node that computes must have two positions on some axis.
    """
    is_given = any(trial.is_given for trial in trials)
    short: dict[InnerLength, list[ir.Node]] = {}
    excused: set[ir.Node] = set()
    for length, nodes in needed_lengths(space, rewritten).items():
        if is_given:
            length = length._replace(needed=2)
        sizes = [size_at(length.dim, trial.sizes) for trial in trials]
        if any(size is None or size >= length.needed for size in sizes):
            if is_given:
                excused.update(nodes)
        elif (length.wanted >= SEVERAL or not is_given) and _is_possible(space, length):
            short.setdefault(length, []).extend(nodes)
    trivial = set().union(*short.values()) - excused
    if not trivial:
        return []
    names = []
    graphs = rewritten.model.graph, space.shapes.model.graph
    for graph, other in (graphs, graphs[::-1]):
        counterparts = {node.outputs[0].name: node for node in all_nodes(other)}
        for node in filter(trivial.__contains__, all_nodes(graph)):
            counterpart = counterparts.get(node.outputs[0].name)
            if counterpart is None or _description(node) != _description(counterpart):
                names.append(f"{node.op_type} {node.name or node.outputs[0].name!r}")
    return list(dict.fromkeys(names))


def _is_possible(space: InputSpace, length: InnerLength) -> bool:
    region = (at_least(length.dim, length.needed),)
    if region in space.rejected:
        return False
    start = next(space.search.candidates(TYPICAL), None)
    return start is not None and space.search.reach(start, region) is not None


def _description(node: ir.Node) -> list[object]:
    """Subgraphs are left out, since their nodes are judged by themselves."""
    parts: list[object] = [node.op_identifier()]
    for value in node.inputs:
        parts.append(None if value is None else value.name)
        stored = None if value is None else ir.convenience.get_const_tensor(value)
        if stored is not None and stored.dtype is not ir.DataType.STRING:
            parts.append(stored.tobytes())
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type is not ir.AttributeType.GRAPH:
            parts.append((name, repr(attribute.value)))
    return parts
