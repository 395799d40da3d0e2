"""Edits at which onnx-ir walks a whole list in Python, so that editing each item in turn would take quadratic time."""

from __future__ import annotations

from collections import UserList
from typing import cast

import onnx_ir as ir

# onnx-ir has no public way to edit many inputs at once, so its private fields are used, for such rare nodes alone.
_WIDE = 256  # inputs


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    inputs = node.inputs
    if len(inputs) < _WIDE or node.device_configurations:
        node.replace_input_with(index, value)
        return
    changed = list(inputs)
    old, changed[index] = changed[index], value
    node._inputs = tuple(changed)
    if old is not None:
        old._remove_usage(node, index)
    if value is not None:
        value._add_usage(node, index)


def remove_node(graph: ir.Graph, node: ir.Node) -> None:
    """`remove` makes a set of the graph's outputs, for a check that it is not asked for."""
    outputs = cast("UserList[ir.Value]", graph.outputs)
    held, outputs.data = outputs.data, []
    try:
        graph.remove([node])
    finally:
        outputs.data = held
