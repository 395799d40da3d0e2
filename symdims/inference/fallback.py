"""Ask onnx's own inference about one node, for operators without a rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from symdims.algebra.expr import Dim, Expr
from symdims.inference import tensor as abstract
from symdims.inference.tensor import UNKNOWN, DataType, Info, Tensor, Unknown

_PROBE_SIZES = (101, 211)


def infer_with_onnx(
    node: ir.Node, attributes: Sequence[ir.Attr], version: int, inputs: Sequence[Info | None], *, shapes: bool
) -> list[Info]:
    """Dtypes, and with `shapes` also the dims that onnx gives both for names and for sample numbers.

    A number that onnx derives from names alone is no proof: it takes some unknown sizes for 0.
    """
    formulas = [d for info in inputs if isinstance(info, Tensor) for d in info.shape or () if isinstance(d, Expr)]
    names = {dim: f"d{index}" for index, dim in enumerate(dict.fromkeys(formulas))}
    named = _ask(node, attributes, version, inputs, names.__getitem__ if shapes else None)
    probes: list[dict[Dim, int]] = [{dim: first + 6 * i for i, dim in enumerate(names)} for first in _PROBE_SIZES]
    probed = [_ask(node, attributes, version, inputs, sizes.__getitem__) for sizes in probes if shapes and names]
    by_name: dict[str, Dim] = {name: dim for dim, name in names.items()}

    def agreed(output: int, axis: int, dim: onnx.TensorShapeProto.Dimension) -> Dim | Unknown:
        claim = dim.dim_value if dim.HasField("dim_value") else by_name.get(dim.dim_param)
        for sizes, types in zip(probes, probed):
            sampled = types[output].tensor_type.shape.dim
            if claim is not None and axis < len(sampled) and sampled[axis].dim_value != sizes.get(claim, claim):
                return Unknown()
            if isinstance(claim, int) and claim == 0 and axis >= len(sampled):
                return Unknown()
        return Unknown() if claim is None or (isinstance(claim, int) and claim < 0) else claim

    outputs: list[Info] = []
    for index, found in enumerate(named):
        if element := found.sequence_type.elem_type.tensor_type.elem_type:
            outputs.append(abstract.Sequence(DataType(element), None, Tensor(DataType(element))))
        elif found.tensor_type.elem_type:
            tensor = Tensor(DataType(found.tensor_type.elem_type))
            if shapes and found.tensor_type.HasField("shape"):
                tensor = tensor.with_dims(agreed(index, *entry) for entry in enumerate(found.tensor_type.shape.dim))
            outputs.append(tensor)
        else:
            outputs.append(UNKNOWN)
    return outputs


def _ask(
    node: ir.Node,
    attributes: Sequence[ir.Attr],
    version: int,
    inputs: Sequence[Info | None],
    spell: Callable[[Expr], int | str] | None,
) -> list[onnx.TypeProto]:
    types, data = {}, {}
    for index, info in enumerate(inputs):
        if isinstance(info, Tensor) and info.dtype is not None:
            dims = None
            if spell and info.shape is not None:
                dims = [dim if isinstance(dim, int) else spell(dim) for dim in info.shape]
                if info.elements is not None and all(isinstance(element, int | float) for element in info.elements):
                    array = np.array(info.elements, info.dtype.numpy()).reshape(info.static)
                    data[f"i{index}"] = onnx.numpy_helper.from_array(array)
            types[f"i{index}"] = onnx.helper.make_tensor_type_proto(info.dtype, dims)
        elif info is not None and info.dtype is not None:
            types[f"i{index}"] = onnx.helper.make_sequence_type_proto(
                onnx.helper.make_tensor_type_proto(info.dtype, None)
            )
        elif info is not None:
            types[f"i{index}"] = onnx.TypeProto()
    outputs = [f"o{index}" for index in range(len(node.outputs))]
    names = ["" if info is None else f"i{index}" for index, info in enumerate(inputs)]
    try:
        proto = onnx.helper.make_node(node.op_type, names, outputs, domain=node.domain)
        proto.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in attributes)
        schema = onnx.defs.get_schema(node.op_type, version, node.domain)
        opsets = [onnx.helper.make_opsetid(node.domain, version)]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    except Exception:  # no schema, or onnx objects to the node: either way it tells us nothing
        found = {}
    return [found.get(name) or onnx.TypeProto() for name in outputs]
