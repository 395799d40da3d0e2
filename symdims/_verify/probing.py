"""Make a model report the real shapes of the values that it declares shapes for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.helper import make_node, make_tensor_value_info

from symdims._inference.names import declared_dim
from symdims._verify.claims import Declared, Sighting
from symdims._verify.protos import PLAIN_TYPES, PREFIX, bodies, subgraphs

_Type = onnx.TensorProto


class Probe:
    """Adds one output: for each value, a negative number that identifies it, then its dims.

    An If passes on the list of the branch that ran, and a Loop that of its last turn.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._declarations: list[tuple[str, Declared]] = []
        self._count = 0
        self._used = {name for body in bodies(graph) for node in body.node for name in node.input}
        graph.output.append(self._instrument(graph, []))

    def read(self, report: NDArray[Any]) -> list[Sighting]:
        records: list[tuple[int, list[int]]] = []
        for number in report.tolist():
            if number < 0:
                records.append((~number, []))
            else:
                records[-1][1].append(number)
        return [(*self._declarations[index], tuple(dims)) for index, dims in records]

    def _instrument(self, graph: onnx.GraphProto, inputs: Sequence[onnx.ValueInfoProto]) -> onnx.ValueInfoProto:
        nodes = list(graph.node)
        empty = self._name()
        graph.node.insert(0, _constant(empty, []))  # Before the Loops that read it.
        parts = [empty]
        for info in [*inputs, *self._declared(graph)]:
            tensor = info.type.tensor_type
            if tensor.HasField("shape") and tensor.elem_type in PLAIN_TYPES:
                parts += [marker := self._name(), shape := self._name()]
                graph.node.append(_constant(marker, [~len(self._declarations)]))
                graph.node.append(make_node("Shape", [info.name], [shape]))
                self._declarations.append((info.name, _dims(tensor.shape)))
        for node in nodes:
            if node.op_type == "If" and not node.domain:
                parts.append(self._through_if(node))
            elif node.op_type == "Loop" and not node.domain:
                parts.append(self._through_loop(node, empty))
        graph.node.append(make_node("Concat", parts, [report := self._name()], axis=0))
        return make_tensor_value_info(report, _Type.INT64, None)

    def _declared(self, graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
        """A kernel need not produce an optional result that nothing reads."""
        produced = {name for node in graph.node for i, name in enumerate(node.output) if i == 0 or name in self._used}
        yield from graph.output
        yield from (info for info in graph.value_info if info.name and info.name in produced)

    def _through_if(self, node: onnx.NodeProto) -> str:
        for branch in subgraphs(node):
            branch.output.append(self._instrument(branch, []))
        node.output.append(report := self._name())
        return report

    def _through_loop(self, node: onnx.NodeProto, empty: str) -> str:
        """The list is a further carried value, and those come before the scan outputs."""
        (body,) = subgraphs(node)
        carried = len(body.input) - 2
        body.output.insert(1 + carried, self._instrument(body, body.input[2:]))
        body.input.append(make_tensor_value_info(self._name(), _Type.INT64, None))
        node.input.extend([""] * (2 + carried - len(node.input)) + [empty])
        node.output.extend([""] * (carried - len(node.output)))
        node.output.insert(carried, report := self._name())
        return report

    def _name(self) -> str:
        self._count += 1
        return f"{PREFIX}{self._count}"


def _constant(name: str, numbers: list[int]) -> onnx.NodeProto:
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.array(numbers, np.int64)))


def _dims(shape: onnx.TensorShapeProto) -> Declared:
    return tuple(map(declared_dim, ir.serde.deserialize_tensor_shape(shape).dims))
