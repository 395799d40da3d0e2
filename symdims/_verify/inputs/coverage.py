"""This module names the rewritten nodes in which a fault would not have shown."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Expr
from symdims._graph.walks import all_nodes, computed_from
from symdims._inference.result import Inference
from symdims._ort.hazards import fails_in_branch
from symdims._sizes.inner_lengths import SEVERAL, InnerLength, InnerLengths
from symdims._sizes.solver import size_at
from symdims._sizes.wishes import TYPICAL, DimKind, name_of
from symdims._verify.copies import BodyKey, body_keys
from symdims._verify.inputs.input_space import InputSpace, translated
from symdims._verify.inputs.trials import Trial
from symdims._verify.inputs.values import keeps_values
from symdims._verify.lineage import ancestors, element_sources

TOO_SMALL = "only ran at sizes too small to show a fault, so give larger inputs"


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
    """Name each added, changed or removed node that mixes along an axis which was too short in every trial."""
    return _changed(_too_short(space, rewritten, trials), space.shapes, rewritten)


def unexercised_in_original(space: InputSpace, trials: Sequence[Trial]) -> list[str]:
    """Name each node of the original that mixes along such an axis. Streaming may have changed any of them."""
    short = _too_short(space, None, trials)
    return [_name(node) for node in all_nodes(space.shapes.model.graph) if node in short]


def _too_short(space: InputSpace, rewritten: Inference | None, trials: Sequence[Trial]) -> set[ir.Node]:
    """Return the nodes of both models that mix along an axis which was too short in every trial.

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
    return set().union(*short.values()) - excused


def never_run(original: Inference, rewritten: Inference, bodies: Collection[BodyKey]) -> list[str]:
    """Name each added, changed or removed node in these bodies, unless the original cannot run its body."""
    bodies = set(bodies)
    for body, key in body_keys(original.model.graph).items():
        is_dead = not original.has_walked(body) or original.scope(body).iterations == 0
        if is_dead or any(fails_in_branch(original, node) for node in body):
            bodies.discard(key)
    nodes: set[ir.Node] = set()
    for shapes in (original, rewritten):
        keys = body_keys(shapes.model.graph)
        pending = [shapes.model.graph]
        while pending:
            for node in pending.pop():
                for body in shapes.live_subgraphs(node):
                    if keys[body] not in bodies:
                        pending.append(body)
                    else:
                        nodes.update(all_nodes(body))
    return _changed(nodes, original, rewritten)


def only_reaching(original: Inference, rewritten: Inference, outputs: Collection[str], *, surveyed: bool) -> list[str]:
    """Name each added, changed or removed node that reaches no other outputs than these.

    If the inner tensors were `surveyed`, one that both models have vouches for the nodes before it.
    """
    shared: set[str | None] = set()
    if surveyed:
        shared = (_computed_names(original) & _computed_names(rewritten)) - set(outputs)
    graph = original.model.graph
    varying = {value.name for value in computed_from(graph, graph.inputs)}
    nodes: set[ir.Node] = set()
    for shapes in (original, rewritten):
        results = shapes.model.graph.outputs
        silent = [value for value in results if value.name in outputs and 0 not in (shapes[value].shape or ())]
        others = [value for value in results if value.name not in outputs]
        if surveyed:  # An output that reads no input is one number by design.
            silent = [value for value in silent if value.name in varying]
        hidden = set(ancestors(silent, lambda value: value.name not in shared, element_sources))
        hidden -= set(ancestors(others, step=element_sources))
        nodes.update(filter(None, (value.producer() for value in hidden if value.name not in shared)))
    if surveyed:  # A node that only passes numbers on has been seen to pass on that one.
        nodes = {node for node in nodes if not keeps_values(node)}
    return _changed(nodes, original, rewritten)


def _computed_names(shapes: Inference) -> set[str | None]:
    return {value.name for node in shapes.model.graph for value in node.outputs}


def _changed(nodes: Collection[ir.Node], original: Inference, rewritten: Inference) -> list[str]:
    """Name those of `nodes` that compute something, and that the other model does not have."""
    nodes = {node for node in nodes if node.op_type not in ("Constant", "Identity")}
    if not nodes:
        return []
    names = []
    graphs = rewritten.model.graph, original.model.graph
    for graph, other in (graphs, graphs[::-1]):
        counterparts = {node.outputs[0].name: node for node in all_nodes(other)}
        for node in filter(nodes.__contains__, all_nodes(graph)):
            counterpart = counterparts.get(node.outputs[0].name)
            if counterpart is None or _description(node) != _description(counterpart):
                names.append(_name(node))
    return list(dict.fromkeys(names))


def _name(node: ir.Node) -> str:
    return f"{node.op_type} {node.name or node.outputs[0].name!r}"


def about(nodes: Sequence[str], text: str) -> str | None:
    """Say `text` of these nodes, if there are any."""
    if not nodes:
        return None
    others = f" and {len(nodes) - 1} more nodes" if len(nodes) > 1 else ""
    return f"{nodes[0]}{others} {text}"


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
        stored = None if value is None else ir.convenience.get_const_tensor(value)
        if stored is not None and stored.dtype is not ir.DataType.STRING:
            parts.append((stored.dtype, stored.shape, stored.tobytes()))
        else:
            parts.append(None if value is None else value.name)
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type is not ir.AttributeType.GRAPH:
            parts.append((name, repr(attribute.value)))
    return parts
