"""onnx-ir keeps two values of one name apart, but a saved file does not."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator

import onnx_ir as ir

from symdims._graph.walks import all_nodes, subgraphs
from symdims._inference.control_flow import CONTROL_FLOW
from symdims._rewriter.constants import named
from symdims._rewriter.names import NameGenerator


def rename_shadowing(main: ir.Graph) -> bool:
    """Rename each value of a subgraph that has the name of an outer one. Return whether there was any."""
    if not any(map(subgraphs, main)):
        return False
    names = NameGenerator(main)
    shadowing = list(_shadowing(main, ChainMap(), False))
    for value in shadowing:
        name = names.fresh(value.name or "")
        if value.const_value is not None:
            value.const_value = named(value.const_value, name)
        value.name = name
    return bool(shadowing)


def _shadowing(graph: ir.Graph, outer: ChainMap[str | None, ir.Value], is_custom: bool) -> Iterator[ir.Value]:
    """Yield the values to rename. `is_custom` says that `graph` belongs to a custom operator."""
    own = [*graph.inputs, *graph.initializers.values()]
    for node in graph:
        own += node.outputs
    for value in dict.fromkeys(own):
        if value.name and value.name in outer:
            # A custom operator may find values by name, so they stay unless they capture a use.
            if not is_custom or any(outer[value.name] in node.inputs for node in all_nodes(graph)):
                yield value
    visible = outer.new_child({value.name: value for value in own})
    for node in graph:
        for subgraph in subgraphs(node):
            yield from _shadowing(subgraph, visible, (node.domain, node.op_type) not in CONTROL_FLOW)
