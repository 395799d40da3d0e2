"""These two edits stand in for those of onnx-ir, which walk a whole list in Python each time.

To edit each input of a very wide node, or each output of a very wide graph, would take quadratic
time. For those rare cases alone we use onnx-ir's private fields. That is why pyproject.toml bounds
its version, and tests/test_growth.py checks that the fields still work as we expect.
"""

from __future__ import annotations

from collections import UserList
from typing import cast

import onnx_ir as ir

_WIDE = 256  # This counts the inputs of a node, or the outputs of a graph.


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Do what `node.replace_input_with` does."""
    if len(node.inputs) < _WIDE or node.device_configurations:
        node.replace_input_with(index, value)
        return
    inputs = list(node.inputs)
    old = inputs[index]
    inputs[index] = value
    node._inputs = tuple(inputs)
    if old is not None:
        old._remove_usage(node, index)
    if value is not None:
        value._add_usage(node, index)


def remove_node(graph: ir.Graph, node: ir.Node) -> None:
    """Do what `graph.remove` does."""
    outputs = cast("UserList[ir.Value]", graph.outputs)
    if len(outputs) < _WIDE:
        graph.remove([node])
        return
    # `remove` makes a set of the outputs for a check that we do not ask for, so hide them from it.
    held = outputs.data
    outputs.data = []
    try:
        graph.remove([node])
    finally:
        outputs.data = held
