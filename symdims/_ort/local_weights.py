"""ONNX Runtime gives a Conv its blocked CPU kernel only if the Conv's own graph stores the weights."""

from __future__ import annotations

import onnx_ir as ir


def localize_conv_weights(model: ir.Model) -> bool:
    """Move each initializer that only the Convs of one subgraph read into that subgraph. Return whether any moved."""
    main = model.graph
    has_moved = False
    for name, value in list(main.initializers.items()):
        readers = value.consumers()
        if not readers or value.is_graph_input() or value.is_graph_output():
            continue
        graph = readers[0].graph
        if graph is None or graph is main:
            continue
        if all(reader.op_type == "Conv" and reader.graph is graph for reader in readers):
            del main.initializers[name]
            graph.register_initializer(value)
            has_moved = True
    return has_moved
