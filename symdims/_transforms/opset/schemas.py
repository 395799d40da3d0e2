"""Compare a node with its operator's schema at some opset, and say why it cannot be converted."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._inference.result import Inference
from symdims._ops.tensor import TensorSequence
from symdims._report.records import node_ref

Schema = onnx.defs.OpSchema


def refusal(node: ir.Node, opset: int, reason: str) -> SymdimsError:
    """Return the error for a node that cannot be converted."""
    return SymdimsError(f"cannot convert {node_ref(node)} to opset {opset}: {reason}")


def schema_of(node: ir.Node, opset: int) -> Schema | None:
    """Return the schema of a standard operator, if this opset has it."""
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return None
    return onnx.defs.get_schema(node.op_type, opset)


def default_of(schema: Schema, name: str) -> object:
    """Return the default value of an attribute, or None if it has none."""
    attribute = schema.attributes.get(name)
    if attribute is None or not attribute.default_value.type:
        return None
    return ir.serde.deserialize_attribute(attribute.default_value).value


def form_fault(node: ir.Node, opset: int) -> str | None:
    """Return what this opset lacks of a standard node's operator, attributes, inputs and outputs."""
    schema = schema_of(node, opset)
    if schema is None:
        return f"that opset has no {node.op_type}"
    for name in node.attributes:
        if name not in schema.attributes:
            return f"{node.op_type} has no attribute {name!r} there"
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        return f"{node.op_type} does not take {len(node.inputs)} inputs there"
    if len(node.outputs) > schema.max_output:
        return f"{node.op_type} does not give {len(node.outputs)} outputs there"
    return None


def type_fault(inferred: Inference, node: ir.Node, opset: int) -> str | None:
    """Return which known type of the node's inputs and outputs this opset does not allow."""
    schema = schema_of(node, opset)
    if schema is None:
        return None
    bound: dict[str, str] = {}
    for formal, value in (*_paired(schema.inputs, node.inputs), *_paired(schema.outputs, node.outputs)):
        name = _type_name(inferred, value)
        if name is None:
            continue
        if name not in formal.types and f"optional({name})" not in formal.types:
            return f"{node.op_type} does not work on {name} there"
        if formal.is_homogeneous and bound.setdefault(formal.type_str, name) != name:
            return f"{node.op_type} does not mix {bound[formal.type_str]} and {name} there"
    return None


def _paired(
    formals: Sequence[Schema.FormalParameter], values: Sequence[ir.Value | None]
) -> list[tuple[Schema.FormalParameter, ir.Value]]:
    """Pair each given value with its parameter, of which the last may be variadic."""
    pairs = []
    for position, value in enumerate(values):
        if value is not None and value.name and formals:
            pairs.append((formals[min(position, len(formals) - 1)], value))
    return pairs


def _type_name(inferred: Inference, value: ir.Value) -> str | None:
    """Return the value's type as a schema writes it."""
    info = inferred.info(value)
    if info.dtype is None:
        return None
    name = f"tensor({info.dtype.name.lower()})"
    if isinstance(info, TensorSequence):
        return f"seq({name})"
    return name
