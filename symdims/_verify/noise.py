"""Measure how far the original's outputs move when its arithmetic rounds differently."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node

from symdims._graphs import defined_values
from symdims._inference.result import Inference
from symdims._verify.comparing import Levels, difference
from symdims._verify.inputs.feeds import Feed
from symdims._verify.inputs.trials import Trial
from symdims._verify.pair import Pair
from symdims._verify.protos import PREFIX, bodies, replace_nodes
from symdims._verify.runtime import Failed, OutOfTime

# Relative, and some tens of times what reordering a sum does to a float32: a value that a rewrite tips over
# a rounding step or a tie is then tipped by one of two opposite disturbances too.
_AMPLITUDES = {ir.DataType.FLOAT: 4e-6, ir.DataType.FLOAT16: 1e-3}
_STRENGTHS = (1.0, -1.0, 0.5, -0.5, 2.0, -2.0)
_FREQUENCY = 54321.0
_STRENGTH = f"{PREFIX}strength"
_MIN_DATA_SIZE = 5  # A smaller input may hold a scale from which a size is computed.
# Operators whose results are never sizes, counts or masks, which must stay exact.
_INEXACT = re.compile("MatMul$|Gemm|Conv|Einsum|Norm|Softmax|Attention|ReduceMean|Erf|Gelu|Tanh|Sigmoid|LSTM|GRU|RNN")


class Noise:
    """How far each result of each trial has moved so far. Every round of a trial is under another disturbance."""

    def __init__(
        self, pair: Pair, trials: Sequence[Trial], name: str = "outputs", *edits: Callable[[onnx.ModelProto], None]
    ) -> None:
        """`edits` are those of the copy that gave the trials' results."""
        self.trials = trials
        self._pair, self._name, self._edits = pair, name, edits
        self._runs: list[list[list[Any] | Failed]] = [[] for _ in trials]
        self._levels: dict[tuple[int, int], tuple[int, Levels]] = {}

    def levels(self, number: int, index: int) -> Levels:
        counted, levels = self._levels.get((number, index), (0, Levels()))
        for run in self._runs[number][counted:]:
            if isinstance(run, list):
                levels = Levels(*map(max, levels, difference(self.trials[number].expected[index], run[index]).relative))
        self._levels[number, index] = len(self._runs[number]), levels
        return levels

    def measure_more(self, number: int) -> bool:
        """False if nothing more can be learnt about this trial."""
        if len(self._runs[number]) == len(_STRENGTHS):
            return False
        strength = _STRENGTHS[len(self._runs[number])]
        is_random = bool(self._pair.original.random)  # Then a trial draws its numbers only after those before it.
        numbers = range(len(self.trials)) if is_random else [number]
        feeds = [_disturbed_feed(self.trials[each], strength) for each in numbers]
        try:
            runs = self._pair.runtime.run_all(self._path, feeds, fresh=is_random)
        except OutOfTime:  # A difference that nothing has excused must not pass as merely unverified.
            return False
        for each, run in zip(numbers, runs):
            self._runs[each].append(run)
        return True

    @cached_property
    def _path(self) -> Path:
        return self._pair.original.variant(
            f"disturbed-{self._name}", partial(_disturb, self._pair.shapes), *self._edits
        )


def _disturbed_feed(trial: Trial, strength: float) -> Feed:
    feed = {
        name: array if trial.is_exact or name.startswith(PREFIX) else _disturbed_input(array, strength)
        for name, array in trial.feed.items()
    }
    return feed | {_STRENGTH: np.array(strength, np.float32)}


def _disturbed_input(array: Any, strength: float) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.float16) or array.size < _MIN_DATA_SIZE:
        return array
    if np.array_equal(array, np.round(array)):  # A mask, or counts.
        return array
    amplitude = strength * _AMPLITUDES[ir.DataType.from_numpy(array.dtype)]
    return (array * (1 + amplitude * np.random.default_rng(0).uniform(-1, 1, array.shape))).astype(array.dtype)


def _disturb(shapes: Inference, proto: onnx.ModelProto) -> None:
    dtypes = {value.name: shapes[value].dtype for value in defined_values(shapes.model.graph)}
    count = 0
    proto.graph.input.append(onnx.helper.make_tensor_value_info(_STRENGTH, onnx.TensorProto.FLOAT, []))
    for body in reversed(list(bodies(proto.graph))):  # Inner ones first, since a node is copied with its subgraphs.
        nodes = []
        for node in body.node:
            nodes.append(node)
            dtype = dtypes.get(node.output[0]) if node.output else None
            if dtype in _AMPLITUDES and _INEXACT.search(node.op_type):
                count += 1
                name, node.output[0] = node.output[0], f"{PREFIX}exact{count}"
                nodes += _disturbance(node.output[0], name, dtype)
        replace_nodes(body, nodes)


def _disturbance(source: str, result: str, dtype: ir.DataType) -> list[onnx.NodeProto]:
    """`x + x*amplitude*strength*sin(x*frequency)`: erratic, yet equal for equal values, as rounding is."""
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(make_node(op_type, inputs, [f"{source}/{len(nodes)}"], **attributes))
        return f"{source}/{len(nodes) - 1}"

    def constant(number: float) -> str:
        return add("Constant", value=onnx.numpy_helper.from_array(np.array(number, np.float32)))

    x = add("Cast", source, to=onnx.TensorProto.FLOAT)
    wave = add("Sin", add("Mul", x, constant(_FREQUENCY)))
    share = add("Mul", wave, add("Mul", _STRENGTH, constant(_AMPLITUDES[dtype])))
    disturbed = add("Add", x, add("Mul", x, share))
    return [*nodes, make_node("Cast", [disturbed], [result], to=int(dtype))]
