"""These rules inline a decided If, unroll short Loops, and let a Loop read invariants from outside."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import subgraphs
from symdims._ops import RANDOM
from symdims._ops.registry import operator_of
from symdims._rewriter.context import GraphFacts, RewriteContext, on, operand, producer
from symdims._rewriter.matching import copy_node
from symdims._rewriter.plan import Input, Operand, Plan, new

_MAX_ITERATIONS = 16
_MAX_UNROLLED_NODES = 256
_SEQUENCE_IDENTITY_OPSET = 14  # before it, no Identity could give a sequence the name of an output


@on("If")
def inline_decided_branch(context: RewriteContext) -> Plan | None:
    """Rewrite `If(true, a, b) -> a` and `If(false, a, b) -> b`."""
    branch = context.inferred.taken_branch(context.node)
    if branch is None:
        return None
    replacements: dict[ir.Value, Operand | None] = dict(zip(context.node.outputs, branch.outputs))
    for value in branch.initializers.values():
        replacements[value] = value.const_value
    return Plan(replacements, inlined=branch)


@on("Loop")
def read_invariants_from_outside(context: RewriteContext) -> Plan | None:
    """Let the body read `w` itself in `Loop(n, c, w)`, if each iteration hands it on unchanged.

    TensorFlow carries the weights through every iteration, where nothing can be folded into them.
    """
    body = _body(context)
    if body is None:
        return None
    always_runs = _always_runs(context, body)
    reads = {}
    for initial, carried, result in zip(context.node.inputs[2:], body.inputs[2:], body.outputs[1:]):
        copy = producer(result, "Identity")
        handed_on = copy.inputs[0] if copy else result
        if initial is None or handed_on is not carried:
            continue
        # At load, a constant target, scale or bound could show that a node fails which never runs,
        # or give a size to an empty result.
        elements = context[initial].elements or ()
        if not always_runs and any(isinstance(element, int | float) for element in elements):
            continue
        for use in carried.uses():
            if use.node is not copy:
                reads[Input(*use)] = initial
    return Plan(reads) if reads else None


@on("Loop")
def unroll(context: RewriteContext) -> Plan | None:
    """Rewrite `Loop(2, true, x) -> body(1, body(0, x))`. A Concat joins each scan output."""
    node = context.node
    body = _body(context)
    if body is None:
        return None
    iterations = context.inferred.scope(body).iterations
    if iterations is None:
        return None
    iterations = context.table.simplify(iterations)
    if not isinstance(iterations, int) or iterations > _MAX_ITERATIONS or not _can_unroll(context, body):
        return None
    carried: list[Operand] = [operand(node, index) for index in range(2, len(node.inputs))]
    # The body returns a condition, then the carried values, and then the scan outputs.
    first_scan = 1 + len(carried)
    scans: list[list[Operand]] = [[] for _ in body.outputs[first_scan:]]
    if iterations * (len(body) + len(scans)) > _MAX_UNROLLED_NODES or (scans and not iterations):
        return None

    # Each iteration overwrites the copies of the one before, but a weight is stored only once.
    copies: dict[ir.Value, Operand] = {
        value: new("Identity", value.const_value) for value in body.initializers.values()
    }
    # A plan leaves out the outputs that it does not mention, but a node such as Split needs them all.
    mentioned = {}
    for number in range(iterations):
        counter = np.full(context[body.inputs[0]].static or (), number, np.int64)
        condition = np.full(context[body.inputs[1]].static or (), True)
        copies.update(zip(body.inputs, [counter, condition, *carried]))
        for inner in body:
            inputs = [value and copies.get(value, value) for value in inner.inputs]
            for old, copy in zip(inner.outputs, copy_node(inner, *inputs).outputs):
                copies[old] = copy
                if old.name and len(inner.outputs) > 1:
                    mentioned[ir.Value()] = copy
        results = [copies.get(value, value) for value in body.outputs]
        carried = results[1:first_scan]
        for items, item in zip(scans, results[first_scan:]):
            items.append(new("Unsqueeze", item, axes=[0]))
    for items in scans:
        carried.append(new("Concat", *items, axis=0))
    return Plan(dict(zip(node.outputs, carried)) | mentioned, is_verbatim=True)


def _body(context: RewriteContext) -> ir.Graph | None:
    """Return the body of the Loop, unless it never runs or has optional values."""
    for body in context.inferred.live_subgraphs(context.node):
        interface = (*body.inputs, *body.outputs)
        is_declared = any(isinstance(value.type, ir.OptionalType) for value in interface)
        if not is_declared and not any(node.op_type.startswith("Optional") for node in body):
            return body
    return None


def _can_unroll(context: RewriteContext, body: ir.Graph) -> bool:
    """Return whether copies of the body compute the same, and still load in a runtime."""
    # The number of an iteration could show a runtime at load that a node fails which never runs.
    if not _always_runs(context, context.node.graph):
        return False
    for node in body:
        if operator_of(node).shape_rule is None or node.domain not in ("", "ai.onnx.ml", "com.microsoft"):
            return False
        # Copies of a node that has a state, such as a seeded generator, would each start afresh.
        if node.op_type in (*RANDOM, "Dropout") or subgraphs(node) or context.is_frozen(node):
            return False
    # onnx would see the rank in each iteration, and refuses some ranks that a kernel takes.
    if any(context[x].dtype and context[x].shape is None for x in body.inputs):
        return False
    if context.opset >= _SEQUENCE_IDENTITY_OPSET:
        return True
    return not any(y.is_graph_output() and not context[y].dtype for y in context.node.outputs)


def _always_runs(facts: GraphFacts, graph: ir.Graph | None) -> bool:
    """Return whether `graph` runs at least once in every run of the model."""
    while graph is not facts.model.graph:
        if graph is None:
            return False
        iterations = facts.inferred.scope(graph).iterations
        # Ask the outer graph, since the body's own table assumes that the body runs.
        graph = facts.outer.get(graph)
        if iterations is None or not facts.inferred.table(graph).at_least(iterations, 1):
            return False
    return True


LOOP_RULES = [unroll, read_invariants_from_outside]
