"""Compare the inner tensors that both models share, where the outputs cannot tell or already differ."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx.helper import make_node

from symdims._graph.walks import all_nodes, is_used
from symdims._inference.result import Inference
from symdims._pipeline import ALL_STAGES
from symdims._rewriter.worklist import names_in
from symdims._verify.comparison.differences import has_content, uniform_value
from symdims._verify.comparison.judging import Finding, Grade, Judge, Noise
from symdims._verify.comparison.pair import ModelPair
from symdims._verify.copies import PLAIN_TYPES, PREFIX, constant_node, replace_nodes
from symdims._verify.inputs.trials import Trial
from symdims._verify.lineage import ancestors

QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulNBits", "QuantizeLinear"}
# Operators that can turn the last bit of their first operand into a whole step, or into another phase.
_AMPLIFIERS = {*QUANTIZERS, "ArgMax", "ArgMin", "Atan", "Ceil", "Cos", "Floor", "Round", "Sign", "Sin", "Tan", "TopK"}
_AMPLIFIERS |= {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_SAMPLED_ELEMENTS = 2**23  # Of all tensors together.
_MIN_SAMPLE = 2**12
_STEPPED_SLICE = 10  # The opset from which a Slice can take a sample.
_ADDED_NODE = re.compile(r"(?<![\w/])symdims/(\w[\w.-]*)/\w+", re.ASCII)  # symdims/<rule>/<OpType>_<n>


class Survey(NamedTuple):
    """A survey holds what the shared tensors showed in one trial."""

    noisy: list[str]  # Those that cannot tell, in order.
    coverage: str = ""
    fault: Finding | None = None  # About the first that differs, and the rewrite that made it.


class SharedTensors:
    """Tensors of the main graphs, in the order in which a copy of either model reports them.

    First come the outputs, then the held tensors, then samples of the others that have one name in both models.
    A held tensor is what an amplifier reads that both models have. It is compared like any other, but the
    amplifier is then given the original's in both, so that a last bit does not become noise in all that follows.
    """

    def __init__(self, pair: ModelPair) -> None:
        self._pair = pair
        old_graph, new_graph = pair.shapes.model.graph, pair.rewritten.model.graph
        namesakes = []
        if all(record.keeps_inner_tensors() for record in pair.transforms.records):
            by_name = {value.name: value for value in _computed(new_graph)}
            namesakes = [(old, by_name[old.name]) for old in _computed(old_graph) if old.name in by_name]

        held: dict[tuple[ir.Value, ir.Value], int] = {}
        self._amplifiers: dict[ir.Value, int] = {}  # By their results in the original: the held tensor's number.
        for old, new in namesakes:
            node, twin = old.producer(), new.producer()
            if node and twin and node.op_type == twin.op_type and _amplifies(node, pair.shapes):
                assert node.inputs[0] is not None and twin.inputs[0] is not None
                self._amplifiers[old] = held.setdefault((node.inputs[0], twin.inputs[0]), len(held))
        self.held = [old for old, _ in held]

        whole = [*zip(old_graph.outputs, new_graph.outputs), *held]
        taken = {new for _, new in whole}
        sampled = [(old, new) for old, new in namesakes if new not in taken and pair.shapes[old].dtype in PLAIN_TYPES]
        self._old = [old for old, _ in whole + sampled]
        self._new = [new for _, new in whole + sampled]
        self._held_indices = range(len(old_graph.outputs), len(whole))

        first_index = {value: index for index, value in reversed(list(enumerate(self._new)))}
        in_order = [*new_graph.inputs, *new_graph.initializers.values()]
        in_order += [value for node in new_graph for value in node.outputs]
        self._indices = {value: first_index[value] for value in in_order if value in first_index}

    def amplifiers(self, output: str) -> list[str]:
        """Return the operators on the way to `output` that can turn a last bit into a step."""
        outputs = [value for value in self._pair.shapes.model.graph.outputs if value.name == output]
        nodes = [value.producer() for value in ancestors(outputs) if value in self._amplifiers]
        return sorted({node.op_type for node in nodes if node})

    def surveys(self, trials: Sequence[Trial], *, hurried: bool = False) -> list[Survey | None]:
        """Compare the shared tensors in each trial. An entry is None if a model does not run in this way."""
        pair = self._pair
        report_old = partial(self._report, self._old)
        runs = pair.expected_runs(pair.original.variant("shared", report_old), [trial.feed for trial in trials])
        held = []
        for trial, run in zip(trials, runs):
            if isinstance(run, list):
                inputs = {_held_name(number): run[index] for number, index in enumerate(self._held_indices)}
                held.append(trial._replace(feed=trial.feed | inputs, expected=run))

        path = pair.rewritten.variant("shared", self._hold, partial(self._report, self._new))
        runs = pair.runtime.run_all(path, [trial.feed for trial in held])
        judge = Judge(pair, self._old, Noise(pair, held, self._hold, report_old), hurried=hurried)
        surveys: list[Survey | None] = [None] * len(trials)
        for number, run in enumerate(runs):  # A failure also stands for the later runs, so the numbers agree.
            if isinstance(run, list):
                surveys[number] = self._survey(judge, number, held[number].expected, run)
        return surveys

    def _survey(self, judge: Judge, number: int, expected: Sequence[Any], actual: Sequence[Any]) -> Survey:
        """Compare the inner tensors of one trial.

        Only a difference that reaches an output or a held tensor counts: a name may have found another use.
        """
        finding = cache(lambda value: judge.finding(number, self._indices[value], actual))

        def may_hide_a_fault(value: ir.Value) -> bool:
            if value not in self._indices:
                return True
            tensor = expected[self._indices[value]]
            if finding(value).grade >= Grade.UNCLEAR or not has_content(tensor):
                return True
            uniform = uniform_value(tensor)
            if uniform is None:
                return False
            return bool(uniform == 0 or tensor.size > 1 or tensor.dtype.kind != "f")

        ends = filter(may_hide_a_fault, self._new[: self._held_indices.stop])
        reached = set(ancestors(ends, may_hide_a_fault))
        suspects = [value for value in self._indices if value in reached]
        for value in suspects:
            fault = finding(value)
            if fault.grade is Grade.WRONG:
                text = f"the first tensor that differs is {fault.name!r}{self._maker(value)}"
                return Survey([], "", fault._replace(text=text))
        noisy = [finding(value).name for value in suspects if finding(value).grade is Grade.UNCLEAR]
        count = sum(judge.is_close(number, index, actual) for index in self._indices.values())
        return Survey(noisy, f"{count} of the {len(self._indices)} tensors that both models share match")

    def _maker(self, tensor: ir.Value) -> str:
        """Name the rewrites between `tensor` and the shared tensors before it, nearest first."""
        node_names = []
        for value in ancestors([tensor], lambda value: value not in self._indices):
            node = value.producer()
            if node and (value is tensor or value not in self._indices):
                node_names.append(node.name or "")
        return blame(" ".join(node_names), self._pair.shapes.model)

    def _report(self, values: Sequence[ir.Value], proto: onnx.ModelProto) -> None:
        """Make outputs of `values`, which are those of the model that `proto` is a copy of."""
        models = (self._pair.original.model, self._pair.rewritten.model)
        can_sample = all(model.opset_imports.get("", 0) >= _STEPPED_SLICE for model in models)
        readers: dict[str, list[onnx.NodeProto]] = {}
        for index in range(self._held_indices.start, len(values)):
            name, result = values[index].name or "", f"{PREFIX}shared{index}"
            if can_sample and index not in self._held_indices:
                readers.setdefault(name, []).extend(_sample(name, result))
            else:
                readers.setdefault(name, []).append(make_node("Identity", [name], [result]))
            proto.graph.output.append(onnx.ValueInfoProto(name=result))

        limit = max(_SAMPLED_ELEMENTS // len(values), _MIN_SAMPLE)
        numbers = {"any": -1, "zero": 0, "one": 1, "two": 2, "end": 2**62, "limit": limit}
        nodes = [constant_node(PREFIX + name, [number]) for name, number in numbers.items()]
        for node in proto.graph.node:  # Each tensor is read at once, and so is freed as early as ever.
            nodes.append(node)
            for name in node.output:
                nodes += readers.pop(name, [])
        for remaining in readers.values():
            nodes += remaining
        replace_nodes(proto.graph, nodes)

    def _hold(self, proto: onnx.ModelProto) -> None:
        """Let the amplifiers read new inputs."""
        numbers = {value.name: number for value, number in self._amplifiers.items()}
        for node in proto.graph.node:
            for name in numbers.keys() & node.output:
                node.input[0] = _held_name(numbers[name])
        for number, value in enumerate(self.held):
            dtype = int(self._pair.shapes[value].dtype or 0)
            proto.graph.input.append(onnx.helper.make_tensor_value_info(_held_name(number), dtype, None))


def blame(text: str, original: ir.Model) -> str:
    """Name the rewrites whose nodes `text` mentions. An earlier run added those that `original` has too."""
    old_names = {node.name for node in all_nodes(original.graph)}
    rules = list(dict.fromkeys(match[1] for match in _ADDED_NODE.finditer(text) if match[0] not in old_names))
    if not rules:
        return ""
    flags = " ".join(f"--skip {rule}" for rule in rules if rule in names_in(ALL_STAGES))
    remedy = f"which {flags} avoids" if flags else "which cannot be skipped"
    return f", made by the rewrite {' or '.join(rules)}, {remedy}"


def _amplifies(node: ir.Node, shapes: Inference) -> bool:
    if node.op_type not in _AMPLIFIERS or node.inputs[0] is None or node.inputs[0].producer() is None:
        return False
    if node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level", 0) <= 1:  # It keeps float32.
        return False
    dtype = shapes[node.inputs[0]].dtype
    return dtype is not None and dtype in PLAIN_TYPES and dtype.is_floating_point()


def _computed(graph: ir.Graph) -> Iterator[ir.Value]:
    """A kernel need not produce an optional result that nothing reads."""
    for node in graph:
        if node.op_type != "Constant":
            yield from (value for value in node.outputs if value.name and is_used(value))


def _sample(name: str, result: str) -> list[onnx.NodeProto]:
    """Take every element of a small tensor, and a share of a large one. The step is odd, as rows tend to be even."""
    flat, size, ratio, even, step = (f"{result}/{part}" for part in range(5))
    return [
        make_node("Reshape", [name, f"{PREFIX}any"], [flat]),
        make_node("Shape", [flat], [size]),
        make_node("Div", [size, f"{PREFIX}limit"], [ratio]),
        make_node("Mul", [ratio, f"{PREFIX}two"], [even]),
        make_node("Add", [even, f"{PREFIX}one"], [step]),
        make_node("Slice", [flat, f"{PREFIX}zero", f"{PREFIX}end", f"{PREFIX}zero", step], [result]),
    ]


def _held_name(number: int) -> str:
    return f"{PREFIX}held{number}"
