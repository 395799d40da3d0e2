"""Convert a model to another opset with onnx's converter, which never sees the weights."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import TypeGuard

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._graphs import defined_values
from symdims._reporting.records import node_ref

_MAX_SHOWN_BYTES = 1024  # the converter may need an operand's contents


def convert(model: ir.Model, opset: int) -> None:
    """The model must be sorted, and have no functions."""
    if model.opset_imports.get("", opset) == opset:
        return
    weights: list[ir.TensorProtocol] = []

    def hidden(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype is ir.DataType.STRING or (tensor.nbytes <= _MAX_SHOWN_BYTES and not _is_external(tensor)):
            return tensor
        weights.append(tensor)
        shape = ir.Shape(tensor.shape.numpy())
        return ir.ExternalTensor(str(len(weights) - 1), 0, 0, tensor.dtype, shape=shape, name=tensor.name or "")

    light = model.clone()
    _map_tensors(light, hidden)
    proto = ir.to_proto(light)
    if isinstance(converted := _converted(proto, opset), str):
        count = bisect_left(range(len(light.graph)), True, key=lambda n: _fails_by(proto, n + 1, opset))
        what = node_ref(light.graph[count]) if count < len(light.graph) else "the model"
        raise SymdimsError(f"cannot convert {what} to opset {opset}: {converted}")
    result = ir.from_proto(converted)
    _map_tensors(result, lambda tensor: weights[int(str(tensor.location))] if _is_external(tensor) else tensor)
    _restore_declarations(model.graph, result.graph)
    model.graph = result.graph
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))


def _is_external(tensor: ir.TensorProtocol) -> TypeGuard[ir.ExternalTensor]:
    return isinstance(tensor, ir.ExternalTensor)


def _converted(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto | str:
    """Or else the reason, without the place in onnx's source that it starts with."""
    try:
        return onnx.version_converter.convert_version(proto, opset)
    except Exception as error:  # it has several error types
        return " ".join(str(error).rpartition("failed: ")[2].split())


def _fails_by(proto: onnx.ModelProto, count: int, opset: int) -> bool:
    start = onnx.ModelProto()
    start.CopyFrom(proto)
    del start.graph.node[count:], start.graph.output[:]
    return isinstance(_converted(start, opset), str)


def _map_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type is ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, change(attribute.value))


def _restore_declarations(old: ir.Graph, new: ir.Graph) -> None:
    """The converter drops metadata, and adds what onnx's inference finds, which is not always true."""
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    twins = {(value.graph is old, value.name): value for value in defined_values(old)}
    for value in defined_values(new):
        twin = twins.get((value.graph is new, value.name))
        if not value.is_initializer() and (value.graph is new or not value.is_graph_input()):
            value.shape = twin.shape if twin is not None and value.graph is new else None
        if twin is not None:
            value.doc_string = twin.doc_string
            value.metadata_props.update(twin.metadata_props)
            if (node := value.producer()) and (former := twin.producer()):
                node.metadata_props.update(former.metadata_props)
