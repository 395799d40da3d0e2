"""Compute a common subexpression once."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

import onnx_ir as ir

from symdims.rewriting.editor import Editor, is_used
from symdims.rewriting.tensors import read, sharing_key

Computed = ChainMap[Hashable, ir.Node]  # the nodes so far, of a graph and of those around it

_RANDOM = "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
# Runtimes match a quantized operator together with its own DequantizeLinear. An Identity is there for its name.
_NEVER_MERGED = frozenset([*_RANDOM.split(), "DequantizeLinear", "Identity"])
_COMMUTATIVE = frozenset(["Add", "And", "Equal", "Mul", "Or", "Xor"])
_Type = ir.AttributeType


def merge_duplicate(editor: Editor, node: ir.Node, computed: Computed) -> None:
    if node.op_type in _NEVER_MERGED:
        return
    inputs = frozenset(node.inputs) if node.op_type in _COMMUTATIVE else node.inputs
    attributes = frozenset(map(_attribute_key, node.attributes.values()))
    key = (node.op_type, inputs, attributes, *[bool(output.name) for output in node.outputs])
    first = computed.get(key)
    if first is None or first.graph is None:
        computed[key] = node
        return
    for old, new in zip(node.outputs, first.outputs):
        if is_used(old):
            editor.replace(old, new)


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
