"""Compute a common subexpression once."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

import onnx_ir as ir

from symdims._graph.walks import op_name
from symdims._ops import COMMUTATIVE, RANDOM
from symdims._ort.targets import TARGETS
from symdims._rewriter.constants import sharing_key
from symdims._rewriter.context import RewriteContext, on
from symdims._rewriter.plan import Plan

# Runtimes match a quantized operator together with its own DequantizeLinear. An Identity is there for its name.
_NEVER_MERGED = frozenset([*RANDOM, "Dropout", "DequantizeLinear", "Identity"])
_FUSED = frozenset(op for target in TARGETS.values() for op in target.operators)  # another custom one may be random
_Type = ir.AttributeType


@on()
def merge_duplicate(context: RewriteContext) -> Plan | None:
    node, editor, op = context.node, context.editor, op_name(context.node)
    if op in _NEVER_MERGED or (node.domain and op not in _FUSED):
        return None
    key = op, frozenset(node.inputs) if op in COMMUTATIVE else node.inputs, _details(node)
    graph = node.graph
    while graph is not None:
        twin = editor.computed.get((graph, key), node)
        if twin is not node and twin.graph is graph:
            first, later = sorted((twin, node), key=editor.positions.__getitem__)
            if first.graph is graph and all(map(partial(_can_stand_in, context), first.outputs, later.outputs)):
                editor.computed[graph, key] = first
                return Plan(dict(zip(later.outputs, first.outputs)))
        graph = editor.outer.get(graph)
    editor.computed[node.graph, key] = node
    return None


def _can_stand_in(context: RewriteContext, first: ir.Value, later: ir.Value) -> bool:
    if context[later].dtype is ir.DataType.FLOAT16:  # ONNX Runtime rounds it only where it leaves its graph
        return first.graph is later.graph and first.is_graph_output() == later.is_graph_output()
    # An output of another type would take an Identity, which older opsets have for tensors alone.
    return context[later].dtype is not None or not later.is_graph_output()


def _details(node: ir.Node) -> Hashable:
    attributes, outputs = node.attributes.data, node.outputs
    if not attributes and len(outputs) == 1:  # as most are
        return bool(outputs[0].name)
    return frozenset(map(_attribute_key, attributes.values())), *[bool(output.name) for output in outputs]


def _attribute_key(attribute: ir.Attr) -> Hashable:
    kind, value = attribute.type, attribute.value
    if kind in (_Type.INT, _Type.STRING):
        return attribute.name, value
    if kind in (_Type.INTS, _Type.STRINGS):
        return attribute.name, tuple(value)
    if kind in (_Type.FLOAT, _Type.FLOATS):
        return attribute.name, repr(value)  # tells 0.0 from -0.0
    if kind is _Type.TENSOR and value.size == 1 and (key := sharing_key(value)) is not None:
        return attribute.name, key
    return object()  # equal to nothing: a subgraph, say


RULES = [merge_duplicate]
