"""Ask onnx's own inference: about a node that has no working rule, and about what a runtime knows at load."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from symdims._graph.walks import all_nodes, defined_values, op_name
from symdims._inference.declared import constant_of, declared_dims
from symdims._inference.decoding import DecodedNode
from symdims._ops.op import Inputs
from symdims._ops.tensor import UNKNOWN, DataType, Info, Tensor, TensorSequence, Unknown

_MAX_OPERAND_SIZE = 64  # onnx reads the contents only of shapes, axes, pads and the like.


def infer_with_onnx(decoded: DecodedNode, inputs: Inputs, *, shapes: bool, trusting: bool = False) -> list[Info]:
    """Return the dtypes of the outputs. With `shapes` add their ranks, and their dims if every input is static.

    What onnx derives from a dim that it does not know is no proof, since it takes some of them for 0.
    With `trusting`, return that too.
    """
    try:
        found = _ask(decoded, inputs, shapes)
    except Exception:  # onnx has no schema, or it rejects the node. Either way it tells us nothing.
        return []
    is_static = all(isinstance(info, Tensor) and info.static is not None for info in filter(None, inputs))
    return [_read_type(output, shapes, is_static or trusting) for output in found]


def is_malformed(decoded: DecodedNode, inputs: Sequence[Info | None]) -> bool:
    """Return whether onnx knows the operator and rejects this node."""
    is_typed = all(info is None or info.dtype is not None for info in inputs)
    if not is_typed or not onnx.defs.has(decoded.node.op_type, decoded.version, decoded.domain):
        return False
    try:
        _ask(decoded, inputs, shapes=True)
    except Exception:  # onnx raises several types of error.
        return True
    return False


def find_shapes_at_load(model: ir.Model) -> dict[ir.Value, list[int | None]]:
    """Return the sizes that a runtime knows at load: those that `model` declares, and those that onnx derives.

    A value whose rank it does not know is left out.
    """
    copy = model.clone()
    copies = dict(zip(defined_values(model.graph), defined_values(copy.graph)))
    for value in copy.graph.inputs:
        if value.is_initializer() and constant_of(value, model.ir_version) is None:  # A caller may feed another.
            copy.graph.initializers.pop(value.name or "").const_value = None
    for node in all_nodes(copy.graph):
        # ONNX Runtime keeps no shapes for the items of a sequence.
        if node.op_type in ("SequenceAt", "ConcatFromSequence"):
            node.op_type = "Opaque"
    _copy_outer_constants(copy.graph)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(copy)
    shapes = {}
    for value, copied in copies.items():
        dims = declared_dims(copied)
        if dims is not None:
            shapes[value] = _sizes_only(dims)
    return shapes


def _copy_outer_constants(main: ir.Graph) -> None:
    """Give subgraphs their own copies of small outer constants. ONNX Runtime reads those, and onnx does not."""
    for node in list(all_nodes(main)):
        for index, value in enumerate(node.inputs):
            if value is None or node.graph is None or value.graph is node.graph:
                continue
            tensor, source = value.const_value, value.producer()
            if source is not None and op_name(source) == "Constant":
                tensor = source.attributes.get_tensor("value")
            if tensor is not None and tensor.size <= _MAX_OPERAND_SIZE:
                constant = ir.node("Constant", [], {"value": tensor})
                node.graph.insert_before(node, constant)
                constant.outputs[0].name = f"symdims.outer.{id(constant)}"
                node.replace_input_with(index, constant.outputs[0])


def _sizes_only(dims: Sequence[object]) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in dims]


def _ask(decoded: DecodedNode, inputs: Sequence[Info | None], shapes: bool) -> list[onnx.TypeProto]:
    """Run onnx's inference on this one node. It raises an error if it rejects the node."""
    node = decoded.node
    schema = onnx.defs.get_schema(node.op_type, decoded.version, node.domain)
    output_names = [f"o{index}" for index in range(len(node.outputs))]
    proto = onnx.helper.make_node(node.op_type, [], output_names, domain=node.domain)
    proto.attribute.extend(map(ir.serde.serialize_attribute, decoded.raw_attributes))
    types, data = {}, {}
    for index, info in enumerate(inputs):
        if info is None:
            proto.input.append("")
            continue
        name = f"i{index}"
        proto.input.append(name)
        types[name] = _type_proto(info, shapes)
        if shapes and isinstance(info, Tensor) and info.dtype is not None and info.elements is not None:
            if all(isinstance(element, int | float) for element in info.elements):
                array = np.array(info.elements, info.dtype.numpy()).reshape(info.static)
                data[name] = onnx.numpy_helper.from_array(array)
    opsets = [onnx.helper.make_opsetid(node.domain, decoded.version)]
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    return [found.get(name, onnx.TypeProto()) for name in output_names]


def _type_proto(info: Info, shapes: bool) -> onnx.TypeProto:
    if info.dtype is None:
        return onnx.TypeProto()
    without_shape = onnx.helper.make_tensor_type_proto(info.dtype, None)
    if not isinstance(info, Tensor):
        return onnx.helper.make_sequence_type_proto(without_shape)
    if not shapes or info.shape is None:
        return without_shape
    return onnx.helper.make_tensor_type_proto(info.dtype, _sizes_only(info.shape))


def _read_type(found: onnx.TypeProto, with_rank: bool, with_sizes: bool) -> Info:
    item_type = DataType(found.sequence_type.elem_type.tensor_type.elem_type)
    if item_type:
        return TensorSequence(item_type, None, Tensor(item_type))
    if not found.tensor_type.elem_type:
        return UNKNOWN
    tensor = Tensor(DataType(found.tensor_type.elem_type))
    if not with_rank or not found.tensor_type.HasField("shape"):
        return tensor
    dims = []
    for dim in found.tensor_type.shape.dim:
        is_known = with_sizes and dim.HasField("dim_value")
        dims.append(dim.dim_value if is_known else Unknown())
    return tensor.with_dims(dims)
