"""Put planned nodes into a graph without the editor, which only takes rewrites that keep every value."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from symdims._rewriter.constants import Contents, add_initializer
from symdims._rewriter.names import NameGenerator
from symdims._rewriter.node_builder import NodeBuilder
from symdims._rewriter.plan import Operand


class NodeWriter:
    """A writer builds each planned node once. It infers nothing, and removes nothing."""

    def __init__(self, graph: ir.Graph, opset: int, transform: str) -> None:
        """The main `graph` gets the new constants, and new nodes are named after the `transform`."""
        self.graph = graph
        self.opset = opset
        self.names = NameGenerator(graph)
        self._transform = transform
        self._builder = NodeBuilder(opset, self.names, self._add_constant)
        self._pending: list[ir.Node] = []

    def value(self, x: Operand) -> ir.Value:
        """Build `x`. Its nodes wait for the next call of `insert_before`."""
        return self._builder.value(x, self._transform, self._add_node)

    def insert_before(self, anchor: ir.Node | ir.Graph) -> list[ir.Node]:
        """Insert the nodes that were built since the last call, before a node or at the end of a graph."""
        added, self._pending = self._pending, []
        if isinstance(anchor, ir.Graph):
            anchor.extend(added)
        elif anchor.graph is not None:
            anchor.graph.insert_before(anchor, added)
        return added

    def write(self, x: Operand, before: ir.Node | None = None) -> ir.Value:
        """Build `x`, and insert its nodes at once: before a node, or else at the end of the main graph."""
        value = self.value(x)
        self.insert_before(before or self.graph)
        return value

    def _add_node(self, node: ir.Node) -> None:
        self._pending.append(node)

    def _add_constant(self, contents: Contents) -> ir.Value:
        if isinstance(contents, np.ndarray):
            contents = np.array(contents)  # A view would keep all of its source in memory.
        return add_initializer(self.graph, contents, self.names.fresh("constant"))
