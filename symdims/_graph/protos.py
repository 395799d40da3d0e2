"""This module walks a model that is still, or again, a protobuf message."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import onnx

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto

_GRAPH, _GRAPHS = onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS


def bodies_with_attributes(*roots: Body) -> Iterator[tuple[Body, list[onnx.AttributeProto]]]:
    """Yield these graphs and functions and all their subgraphs, each with the attributes that it holds."""
    pending = list(roots)
    while pending:
        body = pending.pop()
        attributes = [attribute for node in body.node for attribute in node.attribute]
        if isinstance(body, onnx.FunctionProto):
            attributes += body.attribute_proto
        for attribute in attributes:
            kind = attribute.type
            if kind == _GRAPH:
                pending.append(attribute.g)
            elif kind == _GRAPHS:
                pending += attribute.graphs
        yield body, attributes


def bodies(*roots: Body) -> list[Body]:
    """Return these graphs and functions and all their subgraphs. Each comes before those inside it."""
    return [body for body, _ in bodies_with_attributes(*roots)]
