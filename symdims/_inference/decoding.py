"""A node, decoded once for all the times that it is inferred."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from symdims._inference.scope import Scope
from symdims._ops.tensor import Info, Tensor, from_constant

_Type = ir.AttributeType
_LISTS = (_Type.INTS, _Type.FLOATS, _Type.STRINGS)
_FLOATS = (_Type.FLOAT, _Type.FLOATS)
_SCALARS = (_Type.INT, _Type.FLOAT, _Type.STRING)
_FLAGS = frozenset(["allowzero", "ceil_mode", "keepdims", "new_axis"])


@dataclass(eq=False)
class Frame:
    """The main graph, or one call of a function, with its subgraphs."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, ir.Attr] = field(default_factory=dict)  # for attribute references
    infos: dict[ir.Value, Info | None] = field(default_factory=dict)  # None: an input that the call leaves out
    decoded: dict[ir.Node, DecodedNode] = field(default_factory=dict)
    calls: dict[ir.Node, Frame] = field(default_factory=dict)
    scopes: dict[ir.Graph, Scope] = field(default_factory=dict)
    blind: set[ir.Value] = field(default_factory=set)  # of unknown rank for want of a rule or an input's shape

    def call(self, decoded: DecodedNode, function: ir.Function) -> Frame:
        """The frame in which the node of `decoded` runs `function`."""
        if decoded.node not in self.calls:
            defaults = [attribute for attribute in function.attributes.values() if attribute.value is not None]
            arguments = {attribute.name: attribute for attribute in (*defaults, *decoded.raw_attributes)}
            self.calls[decoded.node] = Frame({**self.opsets, **function.opset_imports}, arguments)
        return self.calls[decoded.node]


class DecodedNode:
    __slots__ = ("attributes", "domain", "key", "node", "raw_attributes", "signature", "version")

    def __init__(self, node: ir.Node, frame: Frame) -> None:
        self.node = node
        self.domain = node.domain
        self.key = (self.domain, node.op_type)
        self.version = frame.opsets.get(self.domain) or frame.opsets.get("ai.onnx", 1)
        self.raw_attributes: list[ir.Attr] = []
        self.attributes: dict[str, Any] = {}
        stated = []
        for name, attribute in node.attributes.data.items():
            if (reference := attribute.ref_attr_name) is not None:
                if (argument := frame.arguments.get(reference)) is None:
                    continue
                attribute = ir.Attr(name, argument.type, argument.value)
            self.raw_attributes.append(attribute)
            plain = self.attributes[name] = _plain(attribute)
            stated.append((name, repr(plain) if attribute.type in _FLOATS else plain))  # text keeps the sign of a zero
        self.signature: Hashable = (self.key, self.version, len(node.outputs), *stated)

    @property
    def has_odd_flag(self) -> bool:
        """ONNX Runtime reads some flags as set only if they are 1, and onnx unless they are 0."""
        return any(self.attributes[name] not in (0, 1) for name in _FLAGS.intersection(self.attributes))


def _plain(attribute: ir.Attr) -> Any:
    kind, value = attribute.type, attribute.value
    if kind in _SCALARS or kind is _Type.GRAPH:
        return value
    if kind in _LISTS:
        return tuple(value)
    if kind is _Type.TENSOR:
        return from_constant(value)
    if kind is _Type.TYPE_PROTO and isinstance(value.type, ir.TensorType):
        return Tensor(value.type.dtype)
    return attribute
