"""Small questions about nodes, and walks over nested graphs."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

MAP_DOMAIN = "symdims.map"  # of the opaque type that stands for a map, which onnx-ir lacks
_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def op_name(node: ir.Node) -> str:
    """The operator with its domain, as in "com.microsoft.Gelu". A standard one has none."""
    return f"{domain}.{node.op_type}" if (domain := node.domain) else node.op_type


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():  # the plain dict is several times faster than its wrapper
        kind = attribute.type
        if kind is _GRAPH and not attribute.is_ref():
            found.append(attribute.value)
        elif kind is _GRAPHS and not attribute.is_ref():
            found.extend(attribute.value)
    return found


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """As `graph.all_nodes()`, which is several times slower."""
    found = []
    for node in graph:
        found.append(node)
        for subgraph in subgraphs(node):
            found += all_nodes(subgraph)
    return found


def defined_values(graph: ir.Graph | ir.Function) -> Iterator[ir.Value]:
    """Every value that `graph` or one of its subgraphs defines."""
    yield from graph.inputs
    if isinstance(graph, ir.Graph):
        yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    for node in graph:
        yield from node.outputs
        for subgraph in subgraphs(node):
            yield from defined_values(subgraph)
