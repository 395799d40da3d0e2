"""Inline the branch that an If always takes."""

from __future__ import annotations

import onnx_ir as ir

from symdims._graphs import subgraphs
from symdims._inference.control_flow import CONTROL_FLOW
from symdims._rewriting.editor import Editor, is_used
from symdims._rewriting.site import Site, operand
from symdims._simplify.constants import as_initializer
from symdims._simplify.registry import rewrite


def live_subgraphs(editor: Editor, node: ir.Node) -> list[ir.Graph]:
    """Those that inference has walked, and that may run."""
    if (node.domain, node.op_type) not in CONTROL_FLOW:
        return []
    if node.op_type == "If" and (branch := _taken_branch(editor, node)) is not None:
        return [branch]
    return [graph for graph in subgraphs(node) if editor.shapes.has_walked(graph)]


def _taken_branch(editor: Editor, node: ir.Node) -> ir.Graph | None:
    flag = editor[operand(node, 0)].fill
    return node.attributes["then_branch" if flag else "else_branch"].as_graph() if isinstance(flag, int) else None


@rewrite("If")
def inline_decided_branch(site: Site) -> None:
    editor, node = site.editor, site.node
    if (branch := _taken_branch(editor, node)) is None:
        return
    results = list(branch.outputs)
    branch.outputs.clear()
    for value in list(branch.initializers.values()):
        lifted = as_initializer(editor, value)
        assert lifted is not None
        results = [lifted if result is value else result for result in results]
        editor.replace(value, lifted)
    for inner in list(branch):
        editor.move(node, inner)
    for output, result in zip(node.outputs, results):
        if is_used(output):
            editor.replace(output, result)
    editor.prune(*results)
