"""Unroll short Loops, and let a body read from outside what it only hands on."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import op_name, subgraphs
from symdims._ops import RANDOM
from symdims._ops.registry import operator_of
from symdims._rewriter.context import RewriteContext, on, operand, producer
from symdims._rewriter.plan import Input, Operand, Plan, new

MAX_TURNS, MAX_NODES = 16, 256  # the latter of all turns together
_ANY_IDENTITY_OPSET = 14  # before it, no Identity could give a sequence the name of an output


@on("Loop")
def read_invariants_from_outside(context: RewriteContext) -> Plan | None:
    """TensorFlow carries the weights through every turn, where nothing could be folded into them."""
    body = _body(context)
    if body is None or _has_optionals(body):
        return None
    reads: dict[Input, Operand] = {}
    runs = _always_runs(context, body)
    for outer, entry, result in zip(context.node.inputs[2:], body.inputs[2:], body.outputs[1:]):
        copy = producer(result, "Identity")
        is_handed_on = entry is (result if copy is None else copy.inputs[0])
        if outer is not None and is_handed_on and (runs or not _may_give_sizes(context, outer)):
            reads.update((Input(*use), outer) for use in entry.uses() if use.node is not copy)
    return Plan(reads) if reads else None


@on("Loop")
def unroll(context: RewriteContext) -> Plan | None:
    node, body = context.node, _body(context)
    if body is None or (turns := _turns(context, body)) is None or not _always_runs(context, node.graph):
        return None
    carried: list[Operand] = [operand(node, index) for index in range(2, len(node.inputs))]
    scanned: list[list[Operand]] = [[] for _ in body.outputs[1 + len(carried) :]]
    if turns > MAX_TURNS or turns * (len(body) + len(scanned)) > MAX_NODES or (scanned and not turns):
        return None
    if _has_optionals(body) or not all(map(_can_be_copied, body)):
        return None
    if any(context[x].dtype and context[x].shape is None for x in body.inputs):
        return None  # onnx would see the rank of each turn, and refuses some that a kernel takes
    if context.opset < _ANY_IDENTITY_OPSET and any(y.is_graph_output() and not context[y].dtype for y in node.outputs):
        return None
    if any(map(context.editor.is_frozen, body)):
        return None
    # One copy serves all turns, so that a weight is stored once.
    shared: dict[ir.Value, Operand] = {
        value: new("Identity", value.const_value) for value in body.initializers.values()
    }
    kept: list[Operand] = []
    for number in range(turns):
        heads = [np.full(context[x].static or (), fill) for x, fill in zip(body.inputs, (np.int64(number), True))]
        results = _turn(body, shared | dict(zip(body.inputs, [*heads, *carried])), kept)
        carried = results[1 : 1 + len(carried)]
        for items, item in zip(scanned, results[1 + len(carried) :]):
            items.append(new("Unsqueeze", item, axes=[0]))
    finals = [*carried, *(new("Concat", *items, axis=0) for items in scanned)]
    # A plan leaves out the outputs that it does not mention, which a node such as Split cannot do without.
    return Plan(dict(zip(node.outputs, finals)) | {ir.Value(): output for output in kept}, is_verbatim=True)


def _turn(body: ir.Graph, copies: dict[ir.Value, Operand], kept: list[Operand]) -> list[Operand]:
    """The outputs of one copy of `body`. Those of its nodes that have several are added to `kept`."""
    for node in body:
        attributes: dict[str, Any] = dict(node.attributes)
        inputs = [None if value is None else copies.get(value, value) for value in node.inputs]
        outputs = new(op_name(node), *inputs, outputs=len(node.outputs), **attributes).outputs
        copies.update(zip(node.outputs, outputs))
        kept += [new for old, new in zip(node.outputs, outputs) if old.name and len(outputs) > 1]
    return [copies.get(value, value) for value in body.outputs]


def _body(context: RewriteContext) -> ir.Graph | None:
    return next(iter(context.editor.inferred.live_subgraphs(context.node)), None)


def _turns(context: RewriteContext, body: ir.Graph) -> int | None:
    turns = context.editor.inferred.scope(body).turns
    return turns if turns is not None and isinstance(turns := context.table.simplify(turns), int) else None


def _always_runs(context: RewriteContext, graph: ir.Graph | None) -> bool:
    """Elsewhere, the number of a turn could show a runtime at load that a node fails which never runs."""
    while graph is not context.editor.model.graph:
        if graph is None or (turns := context.editor.inferred.scope(graph).turns) is None:
            return False
        graph = context.editor.outer.get(graph)
        if not context.editor.inferred.table(graph).at_least(turns, 1):  # the body's own table takes that for granted
            return False
    return True


def _may_give_sizes(context: RewriteContext, value: ir.Value) -> bool:
    """At load, a constant target, scale or bound could likewise show that a node fails, or size an empty result."""
    return any(isinstance(element, int | float) for element in context[value].elements or ())


def _has_optionals(body: ir.Graph) -> bool:
    is_declared = any(isinstance(value.type, ir.OptionalType) for value in (*body.inputs, *body.outputs))
    return is_declared or any(node.op_type.startswith("Optional") for node in body)


def _can_be_copied(node: ir.Node) -> bool:
    """Copies of a node that has a state, such as a seeded generator, would each start afresh."""
    is_known = operator_of(node).shape_rule is not None and node.domain in ("", "ai.onnx.ml", "com.microsoft")
    return is_known and node.op_type not in (*RANDOM, "Dropout") and not subgraphs(node)


RULES = [unroll, read_invariants_from_outside]
