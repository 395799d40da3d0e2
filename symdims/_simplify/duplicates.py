"""Compute a common subexpression once."""

from __future__ import annotations

from collections.abc import Hashable, MutableMapping

import onnx_ir as ir

from symdims._rewriting.editor import Editor, is_used
from symdims._rewriting.tensors import read, sharing_key

Computed = MutableMapping[Hashable, ir.Node]  # the nodes so far, of a graph and of those around it

_RANDOM = "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
# Runtimes match a quantized operator together with its own DequantizeLinear. An Identity is there for its name.
_NEVER_MERGED = frozenset([*_RANDOM.split(), "DequantizeLinear", "Identity"])
_COMMUTATIVE = frozenset(["Add", "And", "Equal", "Mul", "Or", "Xor"])
_Type = ir.AttributeType


def merge_duplicate(editor: Editor, node: ir.Node, computed: Computed) -> None:
    if node.op_type in _NEVER_MERGED:
        return
    inputs = frozenset(node.inputs) if node.op_type in _COMMUTATIVE else node.inputs
    first = computed.setdefault((node.op_type, inputs), node)
    if first is node:  # most nodes end here, without a look at their attributes
        return
    computed.setdefault((node.op_type, inputs, _details(first)), first)
    key = (node.op_type, inputs, _details(node))
    first = computed.get(key, node)
    if first is node or first.graph is None:
        computed[key] = node
        return
    if any(output.is_graph_output() and editor[output].dtype is None for output in node.outputs):
        return  # it would take an Identity, which older opsets have for tensors alone
    for old, new in zip(node.outputs, first.outputs):
        if is_used(old):
            editor.replace(old, new)


def _details(node: ir.Node) -> Hashable:
    return frozenset(map(_attribute_key, node.attributes.values())), *[bool(output.name) for output in node.outputs]


def _attribute_key(attribute: ir.Attr) -> Hashable:
    kind, value = attribute.type, attribute.value
    if kind in (_Type.INT, _Type.STRING):
        return attribute.name, value
    if kind in (_Type.INTS, _Type.STRINGS):
        return attribute.name, tuple(value)
    if kind in (_Type.FLOAT, _Type.FLOATS):
        return attribute.name, repr(value)  # tells 0.0 from -0.0
    if kind is _Type.TENSOR and value.size == 1 and (key := sharing_key(read(value))) is not None:
        return attribute.name, key
    return object()  # equal to nothing: a subgraph, say
