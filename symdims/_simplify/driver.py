"""Sweep over the graphs until no rewrite applies."""

from __future__ import annotations

from collections import ChainMap
from weakref import WeakKeyDictionary

import onnx_ir as ir

from symdims._rewriting.editor import Editor, is_used
from symdims._rewriting.site import Site
from symdims._simplify import (  # noqa: F401 (they register their rewrites)
    branches,
    broadcasting,
    chunks,
    elementwise,
    indexing,
    matrices,
    reshapes,
    sequences,
    slices,
    transposes,
)
from symdims._simplify.constants import replace_known, share_initializers
from symdims._simplify.duplicates import Computed, merge_duplicate
from symdims._simplify.folding import fold
from symdims._simplify.registry import REWRITES
from symdims._simplify.sizes import share_sizes

_MAX_SWEEPS = 20  # a guard only: a sweep follows a chain to its end, so a few are enough
_FIRST_OPSET = 7  # older operators broadcast by other rules

_settled_at: WeakKeyDictionary[Editor, int] = WeakKeyDictionary()


def simplify(editor: Editor) -> None:
    """Simplify until nothing more changes."""
    if editor.opset < _FIRST_OPSET or _settled_at.get(editor) == editor.edits:
        return
    if editor not in _settled_at:
        share_initializers(editor)
    sizes_settled_at = None
    for _ in range(_MAX_SWEEPS):
        before = editor.edits
        _sweep(editor, editor.model.graph, {})
        swept = editor.edits
        if swept != sizes_settled_at:
            share_sizes(editor)
        if editor.edits == before:
            break
        sizes_settled_at = swept
    _settled_at[editor] = editor.edits


def _sweep(editor: Editor, graph: ir.Graph, computed: Computed) -> None:
    for node in list(graph):
        if node.graph is None:
            continue
        if not any(map(is_used, node.outputs)):
            editor.prune(*node.outputs)
            continue
        for subgraph in branches.live_subgraphs(editor, node):
            _sweep(editor, subgraph, ChainMap({}, computed))
            editor.prune(*subgraph.initializers.values())
        if not node.domain:
            _simplify_node(editor, node, computed)


def _simplify_node(editor: Editor, node: ir.Node, computed: Computed) -> None:
    if replace_known(editor, node) or fold(editor, node):
        return
    if rewrites := REWRITES.get(node.op_type):
        site = Site(editor, node)
        for rewrite in rewrites:
            if (replacement := rewrite(site)) is not None:
                editor.replace(node.outputs[0], replacement)
            if node.graph is None:
                return
    merge_duplicate(editor, node, computed)
