"""Make sparse tensors dense, as ONNX Runtime does when it loads a model. onnx-ir cannot hold them."""

from __future__ import annotations

import math

import numpy as np
import onnx

from symdims._errors import SymdimsError
from symdims._graph.protos import Body, bodies_with_attributes

_MAX_DENSE_BYTES = 2**31 - 2**20  # what fits in one protobuf message
_Attribute = onnx.AttributeProto


def has_sparse_tensors(model: onnx.ModelProto) -> bool:
    for body, attributes in bodies_with_attributes(model.graph, *model.functions):
        if isinstance(body, onnx.GraphProto) and body.sparse_initializer:
            return True
        if any(attribute.type == _Attribute.SPARSE_TENSOR for attribute in attributes):
            return True
    return False


def densify(model: onnx.ModelProto) -> None:
    """Replace the sparse initializers and the sparse values of Constant nodes, in all graphs and functions."""
    for body, attributes in bodies_with_attributes(model.graph, *model.functions):
        if isinstance(body, onnx.GraphProto) and body.sparse_initializer:
            _check_not_read_as_sparse(body)
            body.initializer.extend(_dense(sparse) for sparse in body.sparse_initializer)
            del body.sparse_initializer[:]
        if any(attribute.type == _Attribute.SPARSE_TENSOR for attribute in attributes):
            _densify_attributes(model, body)


def _densify_attributes(model: onnx.ModelProto, body: Body) -> None:
    """Make the sparse attributes of Constants, functions and their calls dense.

    A sparse attribute of a custom operator stays, and is refused later: its kernel would not take a dense one.
    """
    functions = {(function.domain, function.name) for function in model.functions}
    if isinstance(body, onnx.FunctionProto):
        for default in body.attribute_proto:
            _densify_attribute(default, default.name)
    for node in body.node:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.name == "sparse_value":
                _densify_attribute(attribute, "value")
            elif (node.domain, node.op_type) in functions:
                _densify_attribute(attribute, attribute.name)


def _densify_attribute(attribute: onnx.AttributeProto, name: str) -> None:
    if attribute.type != _Attribute.SPARSE_TENSOR:
        return
    attribute.name = name
    attribute.type = _Attribute.TENSOR
    if not attribute.ref_attr_name:
        attribute.t.CopyFrom(_dense(attribute.sparse_tensor))
        attribute.ClearField("sparse_tensor")


def _check_not_read_as_sparse(graph: onnx.GraphProto) -> None:
    names = {sparse.values.name for sparse in graph.sparse_initializer}
    for info in (*graph.input, *graph.output):
        if info.name in names and info.type.HasField("sparse_tensor_type"):
            raise SymdimsError(f"unsupported model: the initializer {info.name!r} is a sparse input or output")
    for info in list(graph.value_info):
        if info.name in names:
            graph.value_info.remove(info)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise SymdimsError(f"unsupported model: the sparse tensor {name!r} has external data")
    try:
        values = onnx.numpy_helper.to_array(sparse.values)
        shape = tuple(sparse.dims)
        if math.prod(shape) * values.itemsize > _MAX_DENSE_BYTES:
            raise SymdimsError(f"unsupported model: the sparse tensor {name!r} would take over 2 GB as a dense one")
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        if values.size:
            indices = onnx.numpy_helper.to_array(sparse.indices)
            if indices.ndim == 2:  # a row of coordinates for each value
                indices = np.ravel_multi_index(tuple(indices.T), shape)
            if indices.shape != values.shape or indices.min() < 0:
                raise ValueError("its indices do not fit its values")
            dense.reshape(-1)[indices] = values
    except SymdimsError:
        raise
    except (ValueError, TypeError, IndexError, KeyError) as error:
        raise SymdimsError(f"invalid model: the sparse tensor {name!r} cannot be read: {error}") from None
    return onnx.numpy_helper.from_array(dense, name)
