"""Inline the branch that an If always takes."""

from __future__ import annotations

from symdims.rewriting.editor import is_used
from symdims.rewriting.site import Site, operand
from symdims.simplify.constants import as_initializer
from symdims.simplify.registry import rewrite


@rewrite("If")
def inline_decided_branch(site: Site) -> None:
    editor, node = site.editor, site.node
    flag = site[operand(node, 0)].fill
    if not isinstance(flag, int):
        return
    branch = node.attributes["then_branch" if flag else "else_branch"].as_graph()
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
