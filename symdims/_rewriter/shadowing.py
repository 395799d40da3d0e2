"""The IR keeps two values of one name apart, but a saved file does not."""

from __future__ import annotations

from collections import ChainMap

import onnx_ir as ir

from symdims._graph.walks import all_nodes, subgraphs
from symdims._inference.control_flow import CONTROL_FLOW
from symdims._rewriter.constants import named
from symdims._rewriter.names import Names


def rename_shadowing(main: ir.Graph) -> bool:
    """Rename each value of a subgraph that has the name of one around it. Tells whether there was any."""
    names, hiding = Names(main), list[ir.Value]()

    def visit(graph: ir.Graph, outer: ChainMap[str | None, ir.Value], is_read_by_name: bool) -> None:
        own = dict.fromkeys([*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)])
        for value in own:
            if value.name and (hidden := outer.get(value.name)) is not None:
                # A custom operator may find its subgraph's inputs by name, so they stay unless they capture a use.
                if not is_read_by_name or any(hidden in node.inputs for node in all_nodes(graph)):
                    hiding.append(value)
        visible = outer.new_child({value.name: value for value in own})
        for node in graph:
            for subgraph in subgraphs(node):
                visit(subgraph, visible, (node.domain, node.op_type) not in CONTROL_FLOW)

    if any(map(subgraphs, main)):
        visit(main, ChainMap(), False)
    for value in hiding:
        name = names.fresh(value.name or "")
        if value.const_value is not None:
            value.const_value = named(value.const_value, name)
        value.name = name
    return bool(hiding)
