"""Ask onnx's own inference about one node, for operators without a rule and for rules that fail."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from symdims._graph.walks import all_nodes, defined_values
from symdims._inference.declared import constant_of, declared_dims
from symdims._inference.decoding import DecodedNode
from symdims._ops import tensor as abstract
from symdims._ops.op import Inputs
from symdims._ops.tensor import UNKNOWN, DataType, Info, Tensor, Unknown


def infer_with_onnx(decoded: DecodedNode, inputs: Inputs, *, shapes: bool, trusting: bool = False) -> list[Info]:
    """Dtypes. With `shapes` also ranks, and the dims too if every input dim is a number.

    What onnx derives from a dim that it does not know is no proof: it takes some of them for 0. `trusting`
    returns that too.
    """
    try:
        found = _ask(decoded, inputs, shapes)
    except Exception:  # no schema, or onnx objects to the node: either way it tells us nothing
        return []
    static = all(info is None or (isinstance(info, Tensor) and info.static is not None) for info in inputs)
    return [_read(output, shapes, static or trusting) for output in found]


def is_malformed(decoded: DecodedNode, inputs: Inputs) -> bool:
    """Whether onnx knows the operator and objects to this node."""
    is_typed = all(info is None or info.dtype is not None for info in inputs)
    if not is_typed or not onnx.defs.has(decoded.node.op_type, decoded.version, decoded.domain):
        return False
    try:
        _ask(decoded, inputs, shapes=True)
    except Exception:  # it has several error types
        return True
    return False


def disagrees(decoded: DecodedNode, inputs: Inputs, outputs: Sequence[Tensor]) -> bool:
    """Whether onnx, told all the numbers that we know, would object to the node or find another size."""
    found = infer_with_onnx(decoded, inputs, shapes=True, trusting=True)
    pairs = (zip(a.shape or (), b.shape or ()) for a, b in zip(found, outputs) if isinstance(a, Tensor))
    differs = any(isinstance(theirs, int) and theirs != ours for each in pairs for theirs, ours in each)
    return differs or (not found and is_malformed(decoded, inputs))


def shapes_found_by_onnx(model: ir.Model) -> dict[ir.Value, list[int | None]]:
    """What a runtime knows of `model` at load: the numbers that it declares, and those that onnx derives."""
    copy = model.clone()
    twins = list(zip(defined_values(model.graph), defined_values(copy.graph)))
    for value in copy.graph.inputs:
        if value.is_initializer() and constant_of(value, model.ir_version) is None:  # a caller may feed another
            copy.graph.initializers.pop(value.name or "").const_value = None
    for node in all_nodes(copy.graph):
        if node.op_type in ("SequenceAt", "ConcatFromSequence"):  # ONNX Runtime keeps no shapes for a sequence's items
            node.op_type = "Opaque"
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(copy)
    shapes = ((value, declared_dims(twin)) for value, twin in twins)
    return {
        value: [dim if isinstance(dim, int) else None for dim in dims] for value, dims in shapes if dims is not None
    }


def _ask(decoded: DecodedNode, inputs: Inputs, shapes: bool) -> list[onnx.TypeProto]:
    node, version = decoded.node, decoded.version
    given = {f"i{index}": info for index, info in enumerate(inputs) if info is not None}
    input_names = ["" if info is None else f"i{index}" for index, info in enumerate(inputs)]
    output_names = [f"o{index}" for index in range(len(node.outputs))]
    schema = onnx.defs.get_schema(node.op_type, version, node.domain)
    proto = onnx.helper.make_node(node.op_type, input_names, output_names, domain=node.domain)
    proto.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in decoded.raw_attributes)
    types = {name: _type_of(info, shapes) for name, info in given.items()}
    data = {name: value for name, info in given.items() if shapes and (value := _value_of(info)) is not None}
    opsets = [onnx.helper.make_opsetid(node.domain, version)]
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    return [found.get(name, onnx.TypeProto()) for name in output_names]


def _type_of(info: Info, shapes: bool) -> onnx.TypeProto:
    if info.dtype is None:
        return onnx.TypeProto()
    if not isinstance(info, Tensor):
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(info.dtype, None))
    if not shapes or info.shape is None:
        return onnx.helper.make_tensor_type_proto(info.dtype, None)
    return onnx.helper.make_tensor_type_proto(info.dtype, [dim if isinstance(dim, int) else None for dim in info.shape])


def _value_of(info: Info) -> onnx.TensorProto | None:
    if not isinstance(info, Tensor) or info.dtype is None or info.elements is None:
        return None
    if not all(isinstance(element, int | float) for element in info.elements):
        return None
    return onnx.numpy_helper.from_array(np.array(info.elements, info.dtype.numpy()).reshape(info.static))


def _read(found: onnx.TypeProto, shapes: bool, static: bool) -> Info:
    if element := found.sequence_type.elem_type.tensor_type.elem_type:
        return abstract.Sequence(DataType(element), None, Tensor(DataType(element)))
    if not found.tensor_type.elem_type:
        return UNKNOWN
    tensor = Tensor(DataType(found.tensor_type.elem_type))
    if not shapes or not found.tensor_type.HasField("shape"):
        return tensor
    dims = found.tensor_type.shape.dim
    return tensor.with_dims(dim.dim_value if static and dim.HasField("dim_value") else Unknown() for dim in dims)
