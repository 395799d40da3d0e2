"""Planned nodes become nodes of onnx-ir here, and nowhere else."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._rewriter.constants import Contents
from symdims._rewriter.names import NameGenerator
from symdims._rewriter.plan import Operand, Output, Planned, PlannedGraph, in_form_of_opset

_PLANNED = (Planned, Output)
Insert = Callable[[ir.Node], None]
MayRead = Callable[[ir.Node], bool]  # It tells whether a node from an earlier plan may serve the new ones.


@dataclass
class NodeBuilder:
    """A builder makes each planned node once, in the form that the opset takes."""

    opset: int
    names: NameGenerator
    add_constant: Callable[[Contents], ir.Value]
    built: dict[Planned, ir.Node] = field(default_factory=dict)
    # Every layer's fusion plans the same sizes and tables, so the nodes for operands are remembered.
    _operand_nodes: dict[Hashable, ir.Node] = field(default_factory=dict)

    def value(self, x: Operand, rule: str, insert: Insert, may_read: MayRead | None = None) -> ir.Value:
        """Build `x`. Each new node is named after `rule`, and goes to `insert` after its sources.

        With `may_read`, an operand that an earlier plan has built is not built again.
        """
        return self._value(x, rule, insert, may_read, is_operand=False)

    def _value(self, x: Operand, rule: str, insert: Insert, may_read: MayRead | None, is_operand: bool) -> ir.Value:
        if not isinstance(x, _PLANNED):
            # The test for an array is much faster than that for a value.
            if not isinstance(x, np.ndarray) and isinstance(x, ir.Value):
                return x
            return self.add_constant(x)
        planned, position = x if isinstance(x, Output) else (x, 0)
        if planned not in self.built:
            self._build(planned, rule, insert, may_read, is_operand)
        node = self.built[planned]
        output = node.outputs[position]
        # An output gets a name only once it is read. One without a name is left out of the node.
        output.name = output.name or self.names.fresh(node.op_type.lower())
        return output

    def _build(self, planned: Planned, rule: str, insert: Insert, may_read: MayRead | None, is_operand: bool) -> None:
        operands, attributes = in_form_of_opset(planned, self.opset)
        inputs = tuple(None if each is None else self._value(each, rule, insert, may_read, True) for each in operands)
        key = None
        if may_read and is_operand and planned.output_count == 1:
            key = _key(planned.op, inputs, attributes)
            earlier = self._operand_nodes.get(key)
            if earlier is not None and earlier.inputs == inputs and may_read(earlier):
                self.built[planned] = earlier
                return
        node = self.built[planned] = self._node(planned, inputs, attributes, rule, insert)
        insert(node)
        if key is not None:
            self._operand_nodes[key] = node

    def _node(
        self, planned: Planned, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], rule: str, insert: Insert
    ) -> ir.Node:
        for key, attribute in attributes.items():
            if isinstance(attribute, PlannedGraph):
                attributes[key] = self._graph(attribute, rule, insert)
        domain, _, op_type = planned.op.rpartition(".")
        outputs = [ir.Value(name="") for _ in range(planned.output_count)]
        if planned.clone_of:
            for output, old in zip(outputs, planned.clone_of.outputs):
                output.name = old.name and self.names.fresh(op_type.lower())
        name = self.names.fresh(f"symdims/{rule}/{op_type}")
        converted = list(map(_attribute, attributes, attributes.values()))
        return ir.Node(domain, op_type, inputs, converted, outputs=outputs, name=name)

    def _graph(self, planned: PlannedGraph, rule: str, insert_outside: Insert) -> ir.Graph:
        for value in planned.inputs:
            value.name = self.names.fresh("body_input")
        inner_values = set(planned.inputs)
        nodes = []

        def insert(node: ir.Node) -> None:
            is_first = node in map(self.built.get, planned.first_nodes)
            if not is_first and inner_values.isdisjoint(node.inputs):
                insert_outside(node)
            else:
                nodes.append(node)
                inner_values.update(node.outputs)

        outputs = []
        for output, declared in planned.outputs.items():
            value = self.value(output, rule, insert)
            value.type = declared.type
            value.shape = declared.shape
            outputs.append(value)
        return ir.Graph(planned.inputs, outputs, nodes=nodes, name=self.names.fresh("body"))


def _key(op: str, inputs: tuple[ir.Value | None, ...], attributes: Mapping[str, Any]) -> Hashable:
    """Return a key that only equal nodes share, or None if an attribute holds anything but integers."""
    numbers = {}
    for name, value in attributes.items():
        numbers[name] = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(isinstance(number, int) for number in numbers[name]):
            return None
    return op, inputs, *numbers.items()


def _attribute(name: str, value: Any) -> ir.Attr:
    # onnx-ir is slow to tell a list of integers from a tensor.
    if isinstance(value, list | tuple) and set(map(type, value)) == {int}:
        return ir.AttrInt64s(name, value)
    return ir.convenience.convert_attribute(name, value)
