"""Find the tensors of a ModelProto and check that their contents fit their shapes."""

import math
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError

_TENSOR, _TENSORS = onnx.AttributeProto.TENSOR, onnx.AttributeProto.TENSORS
_GRAPH, _GRAPHS = onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS
_DATA_TYPES = {int(dtype): dtype for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}


def stored_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the initializers and tensor attributes of all graphs and functions."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    while bodies:
        body = bodies.pop()
        attributes = [attribute for node in body.node for attribute in node.attribute]
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
        else:
            attributes += body.attribute_proto
        for attribute in attributes:
            kind = attribute.type
            if kind == _TENSOR and not attribute.ref_attr_name:
                yield attribute.t
            elif kind == _TENSORS:
                yield from attribute.tensors
            elif kind == _GRAPH:
                bodies.append(attribute.g)
            elif kind == _GRAPHS:
                bodies.extend(attribute.graphs)


def check_contents(tensor: onnx.TensorProto) -> None:
    """Check a tensor that is stored in the model file itself."""
    if tensor.HasField("raw_data"):
        check_size(tensor, len(tensor.raw_data), byte_size(tensor), "bytes")
        return
    dtype, count = _type_and_count(tensor)
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        count *= 2
    elif dtype != ir.DataType.STRING and dtype.bitwidth <= 4:  # Packed, one byte to an entry.
        count = byte_size(tensor)
    check_size(tensor, len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype))), count, "values")


def check_size(tensor: onnx.TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise SymdimsError(f"tensor {tensor.name!r} has {found} {unit}, but its shape {tensor.dims} needs {needed}")


def byte_size(tensor: onnx.TensorProto) -> int:
    dtype, count = _type_and_count(tensor)
    if dtype == ir.DataType.STRING:
        raise SymdimsError(f"tensor {tensor.name!r} holds strings, which cannot be stored as raw bytes")
    return (count * dtype.bitwidth + 7) // 8


def _type_and_count(tensor: onnx.TensorProto) -> tuple[ir.DataType, int]:
    if tensor.data_type not in _DATA_TYPES:
        raise SymdimsError(f"tensor {tensor.name!r} has the unknown data type {tensor.data_type}")
    dims = tensor.dims[:]
    if min(dims, default=0) < 0:
        raise SymdimsError(f"tensor {tensor.name!r} has a negative size in its shape {dims}")
    return _DATA_TYPES[tensor.data_type], math.prod(dims)
