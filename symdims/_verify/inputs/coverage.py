"""This module names the rewritten nodes that never ran beyond trivial sizes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Expr
from symdims._graphs import all_nodes
from symdims._inference.result import Inference
from symdims._sizes.inner_lengths import InnerLength, InnerLengths
from symdims._sizes.wishes import TYPICAL, DimKind, name_of
from symdims._verify.inputs.space import Space, size_at
from symdims._verify.inputs.trials import Trial


def needed_lengths(space: Space, rewritten: Inference) -> dict[InnerLength, list[ir.Node]]:
    """Return the lengths that the nodes of `rewritten` need, in the original's input dims."""
    meanings = space.meanings_of(rewritten)
    batches = space.search.kinds.named(DimKind.BATCH)
    found: dict[InnerLength, list[ir.Node]] = {}
    for length, nodes in InnerLengths(rewritten).nodes.items():
        dim = space.translated(length.dim, meanings)
        # A node without an axis map is said to mix every axis, but that is no reason to doubt its batch.
        if length.needed and isinstance(dim, Expr) and name_of(dim) not in batches:
            found.setdefault(length._replace(dim=dim), []).extend(nodes)
    return found


def unexercised(space: Space, rewritten: Inference, trials: Sequence[Trial]) -> list[str]:
    """Name each new or changed node that mixes along an axis which was too short in every trial.

    An axis that cannot be longer, since it is fixed, pinned or limited by the original, is no gap.
    The user's own inputs are held to less: one of the node's axes must have two positions.
    """
    is_given = any(trial.is_given for trial in trials)
    short: dict[ir.Node, list[InnerLength]] = {}
    exercised: set[ir.Node] = set()
    for length, nodes in needed_lengths(space, rewritten).items():
        if is_given:
            length = length._replace(needed=2)
        sizes = [size_at(length.dim, trial.sizes) for trial in trials]
        if any(size is None or size >= length.needed for size in sizes):
            exercised.update(nodes if is_given else ())
            continue
        for node in nodes:
            short.setdefault(node, []).append(length)
    originals = {node.outputs[0].name: node for node in all_nodes(space.shapes.model.graph)}
    is_possible: dict[InnerLength, bool] = {}
    names = []
    for node in all_nodes(rewritten.model.graph):
        if node not in short or node in exercised or _is_unchanged(node, originals.get(node.outputs[0].name)):
            continue
        for length in short[node]:
            if length not in is_possible:
                is_possible[length] = _is_possible(space, length)
        if any(is_possible[length] for length in short[node]):
            names.append(f"{node.op_type} {node.name or node.outputs[0].name!r}")
    return names


def _is_possible(space: Space, length: InnerLength) -> bool:
    region = (at_least(length.dim, length.needed),)
    if region in space.rejected:
        return False
    start = next(space.search.candidates(TYPICAL), None)
    return start is not None and space.search.reach(start, region) is not None


def _is_unchanged(node: ir.Node, original: ir.Node | None) -> bool:
    return original is not None and _description(node) == _description(original)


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
