"""The tensors that both models compute, and copies of the models that report them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node

from symdims._inference.result import Inference
from symdims._verify.inputs.feeds import Feed
from symdims._verify.protos import PLAIN_TYPES, PREFIX, replace_nodes

QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulNBits", "QuantizeLinear"}
# Operators that can turn the last bit of their first operand into a whole step, or into another phase.
_AMPLIFIERS = {*QUANTIZERS, "ArgMax", "ArgMin", "Atan", "Ceil", "Cos", "Floor", "Round", "Sign", "Sin", "Tan", "TopK"}
_AMPLIFIERS |= {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_SAMPLED_ELEMENTS = 2**23  # Of all tensors together.
_MIN_SAMPLE = 2**12
_STEPPED_SLICE = 10  # The opset from which a Slice can take a sample.


class Shared:
    """Tensors of the main graphs, as `old` and `new` in the order in which a copy reports them.

    First come the outputs, then the held tensors, then samples of the others that have one name in both models.
    A held tensor is what an amplifier reads that both models have. It is compared like any other, but the amplifier
    is then given the original's in both, so that a last bit does not become noise in all that follows.
    """

    def __init__(self, shapes: Inference, rewritten: ir.Model) -> None:
        graph = shapes.model.graph
        named = {value.name: value for value in _computed(rewritten.graph)}
        pairs = [(old, named[old.name]) for old in _computed(graph) if old.name in named]
        held: dict[tuple[ir.Value, ir.Value], int] = {}
        self.amplifiers: dict[ir.Value, int] = {}  # By their results in the original: the number of the held tensor.
        for old, new in pairs:
            node, twin = old.producer(), new.producer()
            if node and twin and node.op_type == twin.op_type and _amplifies(node, shapes):
                if (operand := node.inputs[0]) is not None and (other := twin.inputs[0]) is not None:
                    self.amplifiers[old] = held.setdefault((operand, other), len(held))
        whole = [*zip(graph.outputs, rewritten.graph.outputs), *held]
        taken = {new for _, new in whole}
        sampled = [(old, new) for old, new in pairs if new not in taken and shapes[old].dtype in PLAIN_TYPES]
        self.old, self.new = [old for old, _ in (*whole, *sampled)], [new for _, new in (*whole, *sampled)]
        self.held = range(len(graph.outputs), len(whole))
        self._shapes = shapes
        self._can_sample = min(model.opset_imports.get("", 0) for model in (shapes.model, rewritten)) >= _STEPPED_SLICE

    def report(self, values: Sequence[ir.Value], proto: onnx.ModelProto) -> None:
        """`values` is `old` or `new`, whichever `proto` is a copy of."""
        graph = proto.graph
        readers: dict[str, list[onnx.NodeProto]] = {}
        for index in range(self.held.start, len(values)):
            name, result = values[index].name or "", f"{PREFIX}shared{index}"
            is_whole = index in self.held or not self._can_sample
            added = [make_node("Identity", [name], [result])] if is_whole else _sample(name, result)
            readers.setdefault(name, []).extend(added)
            graph.output.append(onnx.ValueInfoProto(name=result))
        limit = max(_SAMPLED_ELEMENTS // len(values), _MIN_SAMPLE)
        numbers = {"any": -1, "zero": 0, "one": 1, "two": 2, "end": 2**62, "limit": limit}
        nodes = [_constant(name, number) for name, number in numbers.items()]
        for node in graph.node:  # Each is read at once, and so is freed as early as ever.
            nodes += [node, *(each for name in node.output for each in readers.pop(name, ()))]
        replace_nodes(graph, [*nodes, *(each for added in readers.values() for each in added)])

    def hold(self, proto: onnx.ModelProto) -> None:
        """Let the amplifiers read new inputs."""
        numbers = {value.name: number for value, number in self.amplifiers.items()}
        for node in proto.graph.node:
            for name in numbers.keys() & node.output:
                node.input[0] = _given(numbers[name])
        for number, index in enumerate(self.held):
            dtype = self._shapes[self.old[index]].dtype
            proto.graph.input.append(onnx.helper.make_tensor_value_info(_given(number), int(dtype or 0), None))

    def held_inputs(self, original_run: Sequence[Any]) -> Feed:
        return {_given(number): original_run[index] for number, index in enumerate(self.held)}


def _amplifies(node: ir.Node, shapes: Inference) -> bool:
    if node.op_type not in _AMPLIFIERS or (operand := node.inputs[0]) is None or operand.producer() is None:
        return False
    if node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level", 0) <= 1:  # It then keeps float32.
        return False
    return (dtype := shapes[operand].dtype) in PLAIN_TYPES and dtype is not None and dtype.is_floating_point()


def _computed(graph: ir.Graph) -> Iterator[ir.Value]:
    """A kernel need not produce an optional result that nothing reads."""
    values = (value for node in graph if node.op_type != "Constant" for value in node.outputs)
    return (value for value in values if value.name and (value.uses() or value.is_graph_output()))


def _sample(name: str, result: str) -> list[onnx.NodeProto]:
    """Every element of a small tensor. The step is odd, since rows tend to be of even length."""
    flat, size, ratio, even, step = (f"{result}/{part}" for part in range(5))
    return [
        make_node("Reshape", [name, f"{PREFIX}any"], [flat]),
        make_node("Shape", [flat], [size]),
        make_node("Div", [size, f"{PREFIX}limit"], [ratio]),
        make_node("Mul", [ratio, f"{PREFIX}two"], [even]),
        make_node("Add", [even, f"{PREFIX}one"], [step]),
        make_node("Slice", [flat, f"{PREFIX}zero", f"{PREFIX}end", f"{PREFIX}zero", step], [result]),
    ]


def _constant(name: str, number: int) -> onnx.NodeProto:
    return make_node("Constant", [], [PREFIX + name], value=onnx.numpy_helper.from_array(np.array([number], np.int64)))


def _given(number: int) -> str:
    return f"{PREFIX}given{number}"
