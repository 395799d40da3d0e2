"""Find the optionals, which inference describes by their content and whose type a model need not declare."""

from __future__ import annotations

import onnx_ir as ir

from symdims._graph.walks import subgraphs


def optionals_in(graph: ir.Graph) -> set[ir.Value | None]:
    found: set[ir.Value | None] = set()

    def visit(graph: ir.Graph) -> None:
        found.update(value for value in graph.inputs if isinstance(value.type, ir.OptionalType))
        for node in graph:
            if (op := node.op_type) == "Optional" or (op == "Identity" and not found.isdisjoint(node.inputs)):
                found.update(node.outputs)
            for subgraph in subgraphs(node):
                is_loop = op == "Loop"
                if is_loop:
                    found.update(inner for inner, outer in zip(subgraph.inputs, node.inputs) if outer in found)
                visit(subgraph)
                found.update(outer for outer, inner in zip(node.outputs, subgraph.outputs[is_loop:]) if inner in found)

    visit(graph)
    return found
