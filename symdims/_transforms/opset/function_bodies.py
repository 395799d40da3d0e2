"""Plan the nodes of an operator's function body, as onnx defines it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from symdims._graph.walks import subgraphs
from symdims._rewriter.context import RewriteContext
from symdims._rewriter.plan import Operand, new
from symdims._transforms.opset.operands import dtype_of
from symdims._transforms.opset.schemas import Schema, default_of, schema_of


def function_body(context: RewriteContext) -> Sequence[Operand] | None:
    """Return the node's outputs as its function body computes them, if it has one for the model's opset."""
    node = context.node
    schema = schema_of(node, context.opset)
    if schema is None or subgraphs(node):
        return None
    function = _function(context, schema)
    if function is None:
        return None
    written_for = function.opset_imports.get("", context.opset)
    values: dict[ir.Value | None, Operand | None] = dict(zip(function.inputs, node.inputs))
    for inner in function:
        if subgraphs(inner) or not _has_same_form(inner, written_for, context.opset):
            return None
        inputs = [values.get(value) for value in inner.inputs]
        planned = new(inner.op_type, *inputs, outputs=len(inner.outputs), **_attributes(inner, node, schema))
        planned = dataclasses.replace(planned, clone_of=inner)  # It keeps the outputs that nothing reads.
        values.update(zip(inner.outputs, planned.outputs))
    # An output that the node leaves out may be missing from the body.
    results = [values.get(output) for output in function.outputs]
    return [node.inputs[0] if result is None else result for result in results]  # type: ignore[misc]


def _function(context: RewriteContext, schema: Schema) -> ir.Function | None:
    """Return the newest body that is not written for a later opset than the model's."""
    untyped: Any = schema  # onnx's stubs lack these methods.
    node = context.node
    fixed = [opset for opset in untyped.function_opset_versions if opset <= context.opset]
    dependent = [opset for opset in untyped.context_dependent_function_opset_versions if opset <= context.opset]
    if fixed:
        serialized = untyped.get_function_with_opset_version(max(fixed))
    elif dependent:
        types = [_type_proto(context, value).SerializeToString() for value in node.inputs]
        proto = ir.serde.serialize_node(node).SerializeToString()
        serialized = untyped.get_context_dependent_function_with_opset_version(max(dependent), proto, types)
    else:
        return None
    if not serialized:
        return None
    return ir.serde.deserialize_function(onnx.FunctionProto.FromString(serialized))


def _type_proto(context: RewriteContext, value: ir.Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    dims = context[value].shape
    sizes = None if dims is None else [dim if isinstance(dim, int) else None for dim in dims]
    return onnx.helper.make_tensor_type_proto(dtype_of(context, value), sizes)


def _has_same_form(node: ir.Node, written_for: int, opset: int) -> bool:
    """Return whether the later opset still takes each attribute that a node of the body may have."""
    then, now = schema_of(node, written_for), schema_of(node, opset)
    return then is not None and now is not None and then.attributes.keys() <= now.attributes.keys()


def _attributes(inner: ir.Node, call: ir.Node, schema: Schema) -> dict[str, Any]:
    """Return the attributes of a node of the body, with the call's values in place of references."""
    attributes = {}
    for name, attribute in inner.attributes.items():
        reference = attribute.ref_attr_name
        if reference is None:
            attributes[name] = attribute.value
        elif reference in call.attributes:
            attributes[name] = call.attributes[reference].value
        else:
            attributes[name] = default_of(schema, reference)
    return attributes
