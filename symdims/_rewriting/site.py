"""The node that a rewrite looks at, with the means to match around it and to build its replacement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._errors import SymdimsError
from symdims._inference.tensor import Tensor
from symdims._rewriting.editor import Editor


class Site:
    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor = editor
        self.node = node
        self.scope = editor.shapes.scope(node.graph)
        self.table = self.scope.table

    def __getitem__(self, value: ir.Value) -> Tensor:
        return self.editor[value]

    def add(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        """Insert a node with one output before this site's node."""
        return self.add_node(op_type, *inputs, domain=domain, **attributes).outputs[0]

    def add_node(
        self, op_type: str, *inputs: ir.Value | None, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        """Insert a node before this site's node. Attributes that are None, and trailing inputs, are left out."""
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        stated = {name: value for name, value in attributes.items() if value is not None}
        node = ir.node(op_type, given, stated, domain=domain, num_outputs=outputs)
        self.editor.insert(self.node, node)
        return node

    def ints(self, numbers: int | Sequence[int]) -> ir.Value:
        """A constant int64 scalar or vector."""
        return self.editor.constant(np.array(numbers, np.int64))

    def add_with_axes(self, op_type: str, data: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Insert a Squeeze or Unsqueeze in the form of the model's opset."""
        if self.editor.opset < 13:
            return self.add(op_type, data, axes=list(axes))
        return self.add(op_type, data, self.ints(axes))

    def same_dims(self, a: Sequence[Dim] | None, b: Sequence[Dim] | None) -> bool:
        """Whether two shapes are known and proved equal."""
        return a is not None and b is not None and len(a) == len(b) and all(map(self.same_dim, a, b))

    def same_dim(self, a: Dim, b: Dim) -> bool:
        """`table.equal`, remembered: each sweep asks the same questions again."""
        if a == b or type(a) is type(b) is int:
            return a == b
        memo, key = self.scope.memo, ("equal", a, b)
        if key not in memo:
            memo[key] = self.table.equal(a, b)
        return bool(memo[key])


def producer(value: ir.Value | None, *op_types: str, domain: str = "") -> ir.Node | None:
    """The node that computes `value`, if it is of one of these types."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and node.domain == domain else None


def sole_user(value: ir.Value) -> ir.Node | None:
    """The only node that reads `value`, if it is in the same graph and `value` is no output."""
    users = value.consumers()
    return users[0] if len(users) == 1 and users[0].graph is value.graph and not value.is_graph_output() else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = optional_operand(node, index)
    if value is None:
        raise SymdimsError(f"{node.op_type} {node.name or node.outputs[0].name!r} lacks input {index}, which it needs")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None
