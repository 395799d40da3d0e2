"""The tensors that both models compute under one name, and copies of the models that report them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node

from symdims._inference.result import Inference
from symdims._verify.feeds import Feed
from symdims._verify.protos import PLAIN_TYPES, PREFIX, replace_nodes

QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulNBits", "QuantizeLinear"}
# Operators that can turn the last bit of their first operand into a whole step, or into another phase.
_AMPLIFIERS = {*QUANTIZERS, "ArgMax", "ArgMin", "Atan", "Ceil", "Cos", "Floor", "Round", "Sign", "Sin", "Tan", "TopK"}
_AMPLIFIERS |= {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_SAMPLED_ELEMENTS = 2**23  # Of all tensors together.
_MIN_SAMPLE = 2**12
_STEPPED_SLICE = 10  # The opset from which a Slice can take a sample.


class Shared:
    """Tensors of the main graphs. A copy gives the model's outputs, then the `held` tensors, then the `sampled`.

    A held tensor is one that an amplifier reads in both models. It is compared like any other, but the rewritten
    model's amplifier then reads the original's, so that a last bit does not become noise in all that follows.
    """

    def __init__(self, shapes: Inference, rewritten: ir.Model) -> None:
        graph = shapes.model.graph
        self.counterparts = {value.name: value for value in _computed(rewritten.graph)}
        common = [v for v in _computed(graph) if v.name in self.counterparts and shapes[v].dtype in PLAIN_TYPES]
        self.held = [
            value
            for value in common
            if (dtype := shapes[value].dtype) is not None
            and dtype.is_floating_point()
            and not amplifiers(value).isdisjoint(amplifiers(self.counterparts[value.name]))
        ]
        whole = {*graph.outputs, *self.held}
        self.sampled = [value for value in common if value not in whole]
        self.values = [*graph.outputs, *self.held, *self.sampled]
        self._dtypes = {value.name or "": shapes[value].dtype for value in self.held}
        self._is_sampling = min(model.opset_imports.get("", 0) for model in (shapes.model, rewritten)) >= _STEPPED_SLICE

    def report(self, proto: onnx.ModelProto) -> None:
        graph = proto.graph
        limit = max(_SAMPLED_ELEMENTS // max(len(self.sampled), 1), _MIN_SAMPLE)
        added = {value.name: [make_node("Identity", [value.name or ""], [_whole(value.name)])] for value in self.held}
        for value in self.sampled:
            name = value.name or ""
            added[name] = _sample(name) if self._is_sampling else [make_node("Identity", [name], [_whole(name)])]
        numbers = {"any": -1, "zero": 0, "one": 1, "two": 2, "end": 2**62, "limit": limit}
        nodes = [_constant(name, number) for name, number in numbers.items()]
        for node in graph.node:  # Each is read at once, and so is freed as early as ever.
            nodes += [node, *(each for name in node.output for each in added.get(name, ()))]
        graph.output.extend(onnx.ValueInfoProto(name=each[-1].output[0]) for each in added.values())
        replace_nodes(graph, nodes)

    def report_and_hold(self, proto: onnx.ModelProto) -> None:
        for node in proto.graph.node:
            if node.op_type in _AMPLIFIERS and node.input[0] in self._dtypes:
                node.input[0] = _given(node.input[0])
        for name, dtype in self._dtypes.items():
            proto.graph.input.append(onnx.helper.make_tensor_value_info(_given(name), int(dtype or 0), None))
        self.report(proto)

    def held_inputs(self, original_run: Sequence[Any]) -> Feed:
        first = len(self.values) - len(self.sampled) - len(self.held)
        return {_given(value.name): array for value, array in zip(self.held, original_run[first:])}


def amplifiers(value: ir.Value) -> set[str]:
    readers = (node for node, index in value.uses() if index == 0 and node.graph is value.graph)
    return {node.op_type for node in readers if node.op_type in _AMPLIFIERS and _has_steps(node)}


def _has_steps(node: ir.Node) -> bool:
    """MatMulNBits only quantizes its input at an accuracy level."""
    return node.op_type != "MatMulNBits" or node.attributes.get_int("accuracy_level", 0) > 1


def _computed(graph: ir.Graph) -> Iterator[ir.Value]:
    """A kernel need not produce an optional result that nothing reads."""
    values = (value for node in graph if node.op_type != "Constant" for value in node.outputs)
    return (value for value in values if value.name and (value.uses() or value.is_graph_output()))


def _sample(name: str) -> list[onnx.NodeProto]:
    """Every element of a small tensor. The step is odd, since rows tend to be of even length."""
    flat, size, ratio, even, step, sample = (f"{PREFIX}{part}/{name}" for part in range(6))
    return [
        make_node("Reshape", [name, f"{PREFIX}any"], [flat]),
        make_node("Shape", [flat], [size]),
        make_node("Div", [size, f"{PREFIX}limit"], [ratio]),
        make_node("Mul", [ratio, f"{PREFIX}two"], [even]),
        make_node("Add", [even, f"{PREFIX}one"], [step]),
        make_node("Slice", [flat, f"{PREFIX}zero", f"{PREFIX}end", f"{PREFIX}zero", step], [sample]),
    ]


def _constant(name: str, number: int) -> onnx.NodeProto:
    return make_node("Constant", [], [PREFIX + name], value=onnx.numpy_helper.from_array(np.array([number], np.int64)))


def _whole(name: str | None) -> str:
    return f"{PREFIX}whole/{name}"


def _given(name: str | None) -> str:
    return f"{PREFIX}given/{name}"
