"""Walk and edit the ModelProto of a scratch copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx

PREFIX = "symdims.verify/"  # Of the values that are added.
PLAIN_TYPES = {*range(onnx.TensorProto.FLOAT, onnx.TensorProto.UINT64 + 1)}  # Shape and Slice take these in any opset.


def bodies(*roots: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    pending = list(roots)
    while pending:
        yield (body := pending.pop())
        pending += [graph for node in body.node for graph in subgraphs(node)]


def nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for body in bodies(proto.graph, *proto.functions) for node in body.node)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def constant_node(name: str, numbers: Sequence[int]) -> onnx.NodeProto:
    value = onnx.numpy_helper.from_array(np.array(numbers, np.int64))
    return onnx.helper.make_node("Constant", [], [name], value=value)


def replace_nodes(body: onnx.GraphProto | onnx.FunctionProto, new: Sequence[onnx.NodeProto]) -> None:
    """`new` may hold nodes of `body`, which must be copied before they are deleted."""
    replaced = len(body.node)
    body.node.extend(new)
    del body.node[:replaced]


def strip_shapes(proto: onnx.ModelProto) -> None:
    """Forget the declared shapes of computed values.

    A Loop's body keeps those of its outputs, from which ONNX Runtime makes the result of zero iterations.
    """
    declared = [*proto.graph.output, *(i for body in bodies(proto.graph, *proto.functions) for i in body.value_info)]
    for node in nodes(proto):
        if node.op_type != "Loop":
            declared += [info for graph in subgraphs(node) for info in graph.output]
    for info in declared:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
