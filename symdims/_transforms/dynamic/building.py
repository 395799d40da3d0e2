"""Freeing a batch and freeing a length share these means to change a model, or to refuse it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._graph.walks import defined_values
from symdims._ops.axis_maps import Regrouped, Term, spelled_out
from symdims._transforms.dynamic.request import AxisNames
from symdims._transforms.node_writer import NodeWriter


class CannotFree(SymdimsError):
    """An axis cannot be freed. `needs` may be an input and an axis that would have to be freed too."""

    def __init__(self, message: str, needs: tuple[str | None, int] | None = None) -> None:
        super().__init__(message)
        self.needs = needs


def describe(thing: ir.Node | ir.Value) -> str:
    """Return what a message calls a node, an input or a constant."""
    if isinstance(thing, ir.Node):
        return f"{thing.op_type} {thing.name or thing.outputs[0].name!r}"
    return f"the {'input' if thing.is_graph_input() else 'constant'} {thing.name!r}"


def labels_of(terms: Sequence[Term], index: int, rank: int) -> list[Hashable]:
    """Return the axis map's label for each axis of one operand. Labels tell two axes of size 1 apart."""
    term = terms[index] if index < len(terms) else ""
    if not term or isinstance(term, Regrouped):
        return [None] * rank
    if isinstance(term, str):
        term = spelled_out(term, rank)
    return list(term[len(term) - rank :])


def name_axes(model: ir.Model, names: AxisNames) -> None:
    """Name these axes of the inputs, and forget the shapes that were declared for the old sizes."""
    for value in defined_values(model.graph):
        if value.shape is None or value.const_value is not None or value.graph is not model.graph:
            continue
        if value.is_graph_input():
            value.shape = value.shape.copy()
            for axis, name in names.get(value.name or "", {}).items():
                value.shape[axis] = name
        elif value.is_graph_output():
            value.shape = ir.Shape([None] * len(value.shape))
        else:
            value.shape = None


class CheckedWriter(NodeWriter):
    """This writer refuses the nodes that the model's opset lacks."""

    def __init__(self, graph: ir.Graph, opset: int) -> None:
        super().__init__(graph, opset, "dynamic")
        self.names.fresh("")  # The first call notes the names that are in use now.

    def _add_node(self, node: ir.Node) -> None:
        op_type = node.op_type
        is_missing = not node.domain and onnx.defs.has(op_type) and not onnx.defs.has(op_type, self.opset)
        if is_missing and op_type != "LayerNormalization":  # ONNX Runtime has that at every opset.
            raise CannotFree(f"it takes a {op_type}, which opset {self.opset} lacks: ask for a newer opset too")
        if op_type == "Slice" and len(node.inputs) > 1 and self.opset < 10:
            raise CannotFree("it takes a Slice with computed bounds, and so opset 10: ask for a newer opset too")
        super()._add_node(node)
