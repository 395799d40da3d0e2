"""Plan the nodes of an operator's function body, as onnx defines it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from symdims._graph.walks import is_used, subgraphs
from symdims._rewriter.context import RewriteContext
from symdims._rewriter.plan import Operand, new
from symdims._transforms.operands import dtype_of
from symdims._transforms.opset.schemas import Schema, default_of, schema_of


def function_body(context: RewriteContext) -> Sequence[Operand | None] | None:
    """Return the node's outputs as its function body computes them, if it has one for the model's opset."""
    node = context.node
    schema = schema_of(node, context.opset)
    if schema is None or subgraphs(node):
        return None
    function = _function(context, schema)
    if function is None:
        return None
    written_for = next(each.version for each in function.opset_import if not each.domain)
    # onnx-ir cannot read some of the bodies, so we go by the names in the proto.
    values: dict[str, Operand | None] = dict(zip(function.input, node.inputs))
    for inner in function.node:
        if not _is_usable(inner, written_for, context.opset):
            return None
        inputs = [values.get(name) for name in inner.input]
        planned = new(inner.op_type, *inputs, outputs=len(inner.output), **_attributes(inner, node, schema))
        # As a clone, the node keeps the outputs that nothing reads.
        template = ir.Node("", inner.op_type, [], outputs=[ir.Value(name=name) for name in inner.output])
        planned = dataclasses.replace(planned, clone_of=template)
        for name, output in zip(inner.output, planned.outputs):
            if name:
                values[name] = output
    results = [values.get(name) for name in function.output[: len(node.outputs)]]
    if any(result is None and is_used(output) for result, output in zip(results, node.outputs)):
        return None
    return results


def _function(context: RewriteContext, schema: Schema) -> onnx.FunctionProto | None:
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
    function = onnx.FunctionProto()
    function.ParseFromString(serialized)
    return function


def _type_proto(context: RewriteContext, value: ir.Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    dims = context[value].shape
    sizes = None if dims is None else [dim if isinstance(dim, int) else None for dim in dims]
    return onnx.helper.make_tensor_type_proto(dtype_of(context, value), sizes)


def _is_usable(inner: onnx.NodeProto, written_for: int, opset: int) -> bool:
    """Return whether a node of the body has no subgraph, and the same attributes in the model's opset."""
    if inner.domain or any(attribute.HasField("g") for attribute in inner.attribute):
        return False
    then = onnx.defs.get_schema(inner.op_type, written_for)
    now = onnx.defs.get_schema(inner.op_type, opset)
    return then.attributes.keys() <= now.attributes.keys()


def _attributes(inner: onnx.NodeProto, call: ir.Node, schema: Schema) -> dict[str, Any]:
    """Return the attributes of a node of the body, with the call's values in place of references."""
    attributes = {}
    for attribute in inner.attribute:
        reference = attribute.ref_attr_name
        if not reference:
            attributes[attribute.name] = ir.serde.deserialize_attribute(attribute).value
        elif reference in call.attributes:
            attributes[attribute.name] = call.attributes[reference].value
        else:
            attributes[attribute.name] = default_of(schema, reference)
    return attributes
