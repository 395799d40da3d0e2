"""Decode each node once for all the times that it is inferred, and keep each call of a function apart."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from symdims._graph.walks import call_arguments
from symdims._inference.scope import Scope
from symdims._ops.tensor import Info, Tensor, from_constant

_Type = ir.AttributeType
_LISTS = (_Type.INTS, _Type.FLOATS, _Type.STRINGS)
_FLOATS = (_Type.FLOAT, _Type.FLOATS)
_SCALARS = (_Type.INT, _Type.FLOAT, _Type.STRING)
_FLAGS = frozenset(["allowzero", "ceil_mode", "keepdims", "new_axis"])


@dataclass(eq=False)
class CallFrame:
    """A frame holds what is known in the main graph, or in one call of a function, with its subgraphs.

    Two calls of one function share its nodes and values, but not their shapes, so each call has its own frame.
    """

    opsets: Mapping[str, int]
    arguments: Mapping[str, ir.Attr] = field(default_factory=dict)  # for attribute references
    infos: dict[ir.Value, Info | None] = field(default_factory=dict)  # None: an input that the call leaves out
    decoded: dict[ir.Node, DecodedNode] = field(default_factory=dict)
    calls: dict[ir.Node, CallFrame] = field(default_factory=dict)
    scopes: dict[ir.Graph, Scope] = field(default_factory=dict)
    # These values have no rank for want of a rule, or of an input's shape.
    rank_gaps: set[ir.Value] = field(default_factory=set)

    def call(self, decoded: DecodedNode, function: ir.Function) -> CallFrame:
        """Return the frame in which the node of `decoded` runs `function`."""
        if decoded.node not in self.calls:
            arguments = call_arguments(function, decoded.raw_attributes)
            self.calls[decoded.node] = CallFrame({**self.opsets, **function.opset_imports}, arguments)
        return self.calls[decoded.node]


class DecodedNode:
    """A decoded node has its opset version, and its attributes as plain Python values.

    Two nodes with equal `signature`s give equal outputs for equal inputs.
    """

    __slots__ = ("attributes", "domain", "key", "node", "raw_attributes", "signature", "version")

    def __init__(self, node: ir.Node, frame: CallFrame) -> None:
        self.node = node
        self.domain = node.domain
        self.key = (self.domain, node.op_type)
        self.version = frame.opsets.get(self.domain) or frame.opsets.get("ai.onnx", 1)
        self.raw_attributes: list[ir.Attr] = []
        self.attributes: dict[str, Any] = {}
        stated = []
        for name, attribute in node.attributes.data.items():
            if attribute.ref_attr_name is not None:
                argument = frame.arguments.get(attribute.ref_attr_name)
                if argument is None:
                    continue
                attribute = ir.Attr(name, argument.type, argument.value)
            self.raw_attributes.append(attribute)
            plain = self.attributes[name] = _plain(attribute)
            if attribute.type in _FLOATS:
                plain = repr(plain)  # Text keeps the sign of a zero.
            stated.append((name, plain))
        self.signature: Hashable = (self.key, self.version, len(node.outputs), *stated)

    @property
    def has_odd_flag(self) -> bool:
        """ONNX Runtime reads some flags as set only if they are 1, and onnx unless they are 0."""
        return any(self.attributes[name] not in (0, 1) for name in _FLAGS.intersection(self.attributes))


def _plain(attribute: ir.Attr) -> Any:
    """Return the attribute's value in the hashable form that rules see."""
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
