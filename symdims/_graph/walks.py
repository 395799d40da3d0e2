"""This module answers small questions about nodes, and holds the walks over graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import onnx_ir as ir

Item = TypeVar("Item")

MAP_DOMAIN = "symdims.map"  # onnx-ir has no map type, so an opaque type of this domain stands in.
SIZE_READERS = ("Shape", "Size")  # These read the dims of a tensor, and none of its elements.
_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def op_name(node: ir.Node) -> str:
    """Return the operator with its domain, as in "com.microsoft.Gelu". A standard one has none."""
    if node.domain:
        return f"{node.domain}.{node.op_type}"
    return node.op_type


def is_used(value: ir.Value) -> bool:
    """Return whether a node reads `value`, or its graph returns it."""
    return bool(value.uses()) or value.is_graph_output()


def given_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs that are attributes of `node`."""
    found: list[ir.Graph] = []
    # The plain dict is several times faster than its wrapper.
    for attribute in node.attributes.data.values():
        kind = attribute.type
        if kind is _GRAPH and not attribute.is_ref():
            found.append(attribute.value)
        elif kind is _GRAPHS and not attribute.is_ref():
            found.extend(attribute.value)
    return found


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes of `graph` and its subgraphs. `graph.all_nodes()` is several times slower."""
    found = []
    for node in graph:
        found.append(node)
        for subgraph in subgraphs(node):
            found += all_nodes(subgraph)
    return found


def model_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes of the main graph and of the functions, with those of their subgraphs."""
    found = all_nodes(model.graph)
    for function in model.functions.values():
        found += all_nodes(function.graph)
    return found


def nested_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """Yield the nodes in the subgraphs of `node`, at any depth."""
    for graph in subgraphs(node):
        yield from all_nodes(graph)


def call_arguments(function: ir.Function, given: Iterable[ir.Attr]) -> dict[str, ir.Attr]:
    """Return the attributes that one call of `function` has: those that are `given`, and else the defaults."""
    arguments = {name: default for name, default in function.attributes.items() if default.value is not None}
    arguments.update((attribute.name, attribute) for attribute in given)
    return arguments


def defined_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield every value that `graph` or one of its subgraphs defines."""
    yield from graph.inputs
    for value in graph.initializers.values():
        if not value.is_graph_input():
            yield value
    for node in graph:
        yield from node.outputs
        for subgraph in subgraphs(node):
            yield from defined_values(subgraph)


def read_by(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, and the values that its subgraphs read or return."""
    values = given_inputs(node)
    for graph in subgraphs(node):
        values.extend(graph.outputs)
        for inner in graph:
            values.extend(read_by(inner))
    return values


def sources_of(value: ir.Value) -> list[ir.Value]:
    """Return the values that the producer of `value` reads."""
    node = value.producer()
    return [] if node is None else read_by(node)


def sources_within(graph: ir.Graph, values: Iterable[ir.Value]) -> list[ir.Value]:
    """Return `values` and all that lead to them, as far as `graph` and its subgraphs define those."""
    own = set(defined_values(graph))

    def own_sources(value: ir.Value) -> list[ir.Value]:
        return [source for source in sources_of(value) if source in own]

    return list(reachable(values, own_sources))


def reachable(starts: Iterable[Item], step: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """Yield `starts` and all that any number of steps lead to, each once and the nearest first.

    For example, `reachable([node], ir.Node.successors)` yields `node` and all nodes downstream.
    """
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:  # The list grows while it is read.
        yield item
        for neighbour in step(item):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)


def upstream_nodes(values: Iterable[ir.Value | None]) -> set[ir.Node]:
    """Return the nodes that compute `values`, and all nodes that lead to those by their inputs."""
    producers = [value.producer() for value in values if value is not None]
    return set(reachable(filter(None, producers), ir.Node.predecessors))


def computed_from(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> set[ir.Value]:
    """Return `sources` and the values that may depend on their elements, not only on their sizes."""
    found = set(sources)
    for node in nodes:
        if node.op_type not in SIZE_READERS and not found.isdisjoint(read_by(node)):
            found.update(node.outputs)
    return found
