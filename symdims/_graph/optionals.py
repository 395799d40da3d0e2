"""Inference describes an optional by its content, and a model need not declare its type."""

from __future__ import annotations

import onnx_ir as ir

from symdims._graph.walks import subgraphs


def optionals_in(graph: ir.Graph) -> set[ir.Value | None]:
    """Return the values of `graph` and its subgraphs that are optionals."""
    found: set[ir.Value | None] = set()

    def visit(graph: ir.Graph) -> None:
        found.update(value for value in graph.inputs if isinstance(value.type, ir.OptionalType))
        for node in graph:
            op = node.op_type
            if op == "Optional" or (op == "Identity" and not found.isdisjoint(node.inputs)):
                found.update(node.outputs)
            for subgraph in subgraphs(node):
                results = list(subgraph.outputs)
                if op == "Loop":
                    found.update(inner for inner, outer in zip(subgraph.inputs, node.inputs) if outer in found)
                    results = results[1:]  # The first is the condition.
                visit(subgraph)
                found.update(outer for outer, inner in zip(node.outputs, results) if inner in found)

    visit(graph)
    return found
