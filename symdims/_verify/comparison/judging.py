"""Decide whether a difference is rounding, the original's own noise, or a fault.

Noise is how far the original's results move when its arithmetic rounds differently. It is measured
on a copy whose inputs and inexact results are disturbed, and only for a difference beyond the tolerance.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node

from symdims._graph.protos import bodies
from symdims._graph.walks import defined_values
from symdims._inference.result import Inference
from symdims._verify.comparison.differences import Difference, ErrorLevels, difference, has_content
from symdims._verify.comparison.pair import ModelPair
from symdims._verify.copies import PREFIX, replace_nodes
from symdims._verify.inputs.feeds import UNKNOWN, Feed
from symdims._verify.inputs.trials import Trial
from symdims._verify.result import Unverifiable
from symdims._verify.runtime import Failed

NOISE_MARGIN = 3
_ALL_NOISE = 0.25  # A tensor that moves by more than this on average says nothing.
_NEGLIGIBLE = 1e-6  # In absolute terms: a saturated sigmoid is all rounding, and still right.
# Behind a difference that is larger than these and than so many tolerances, a fault could hide in the noise.
_SLIGHT = ErrorLevels(median=1e-3, average=1e-3, largest=0.05)
_SLIGHT_TOLERANCES = ErrorLevels(median=2, average=2, largest=30)

# Relative, and some tens of times what reordering a sum does to a float32: a value that a rewrite tips over
# a rounding step or a tie is then tipped by one of two opposite disturbances too.
_AMPLITUDES = {ir.DataType.FLOAT: 4e-6, ir.DataType.FLOAT16: 1e-3}
# A result with so few significant bits, such as a count of pixels, was not rounded. It is not disturbed.
_EXACT_BITS = {ir.DataType.FLOAT: 16, ir.DataType.FLOAT16: 6}
_STRENGTHS = (1.0, -1.0, 0.5, -0.5, 2.0, -2.0)
_FREQUENCY = 54321.0
_STRENGTH = f"{PREFIX}strength"
_MIN_DATA_SIZE = 5  # A smaller input may hold a scale from which a size is computed.
# Operators whose results are never sizes, counts or masks, which must stay exact.
_INEXACT = re.compile("MatMul$|Gemm|Conv|Einsum|Norm|Softmax|Attention|ReduceMean|Erf|Gelu|Tanh|Sigmoid|LSTM|GRU|RNN")


class Grade(IntEnum):
    SAME = 0
    WITHIN_NOISE = 1
    UNCLEAR = 2  # The original's own noise is as large, and a fault would not show.
    WRONG = 3


class Finding(NamedTuple):
    grade: Grade
    text: str = ""
    error: float | None = None
    relative: ErrorLevels = ErrorLevels()
    name: str = ""  # Of the tensor.


class Judge:
    """Grades the tensors that the rewritten model gives for the trials."""

    def __init__(self, pair: ModelPair, values: Sequence[ir.Value], noise: Noise, *, hurried: bool = False) -> None:
        """`values` are the original's, in the order of a run's results.

        If `hurried`, a slight difference is taken for noise without measuring that.
        """
        self._names = [value.name or "" for value in values]
        self._tolerances = [pair.tolerances[value] for value in values]
        self._noise = noise
        self._hurried = hurried

    def finding(self, trial_index: int, index: int, actual: Sequence[Any]) -> Finding:
        """Grade one tensor of one trial. This may load another model into the runtime."""
        trial = self._noise.trials[trial_index]
        expected = trial.expected[index]
        if expected is UNKNOWN:
            return Finding(Grade.SAME)
        gap = difference(expected, actual[index])
        if trial.is_degenerate and (gap.relative.largest < math.inf or _is_all_nan(expected)):
            gap = Difference()
        if not gap.is_rounding:
            return Finding(self._grade(gap, 0.0, trial_index, index), gap.text, None, gap.relative, self._names[index])
        grade = self._grade(gap, self._tolerances[index], trial_index, index)
        return Finding(grade, gap.text, gap.absolute, gap.relative, self._names[index])

    def worst(self, trial_index: int, outputs: Sequence[Any]) -> Finding:
        """Return the finding on the worst output. Unless that is wrong, it has the largest error of all."""
        findings = [Finding(Grade.SAME)]
        findings += [self.finding(trial_index, index, outputs) for index in range(len(self._names))]
        wrong = [each for each in findings if each.grade is Grade.WRONG]
        if wrong:
            worst = max(wrong, key=lambda each: each.relative.largest)
        else:
            worst = max(findings, key=lambda each: (each.grade, each.error or 0.0))
            relative = worst.relative._replace(largest=max(each.relative.largest for each in findings))
            worst = worst._replace(error=max(each.error or 0.0 for each in findings), relative=relative)
        return worst._replace(text=f"output {worst.name!r} {worst.text}")

    def is_close(self, trial_index: int, index: int, actual: Sequence[Any]) -> bool:
        """True if a tensor differs too little to hide a fault. This measures no noise."""
        gap = difference(self._noise.trials[trial_index].expected[index], actual[index])
        return _is_slight(gap, self._tolerances[index])

    def _grade(self, gap: Difference, tolerance: float, trial_index: int, index: int) -> Grade:
        if gap.relative.largest <= tolerance:
            return Grade.SAME
        is_slight = _is_slight(gap, tolerance)
        if self._hurried and is_slight:
            return Grade.WITHIN_NOISE
        while not _explains(self._noise.levels(trial_index, index), gap, tolerance):
            if not self._noise.measure_more(trial_index):
                return Grade.WRONG
        return Grade.WITHIN_NOISE if is_slight else Grade.UNCLEAR


def _is_all_nan(output: Any) -> bool:
    return bool(getattr(output, "size", 0)) and not has_content(output)


def _is_slight(gap: Difference, tolerance: float) -> bool:
    limits = [max(level, count * tolerance) for level, count in zip(_SLIGHT, _SLIGHT_TOLERANCES)]
    is_small = gap.absolute <= _NEGLIGIBLE or all(own <= limit for own, limit in zip(gap.relative, limits))
    return gap.is_rounding and is_small


def _explains(noise: ErrorLevels, gap: Difference, tolerance: float) -> bool:
    if noise.average > _ALL_NOISE and gap.is_rounding:
        return True
    return all(own <= max(tolerance, NOISE_MARGIN * level) for own, level in zip(gap.relative, noise))


class Noise:
    """This class tracks how far each result of each trial has moved. Every round of a trial has another disturbance."""

    def __init__(self, pair: ModelPair, trials: Sequence[Trial], *edits: Callable[[onnx.ModelProto], None]) -> None:
        """`edits` are those of the copy of the original that gave the trials' results."""
        self.trials = trials
        self._pair = pair
        self._edits = edits
        self._rounds: list[list[tuple[Any, Any]]] = [[] for _ in trials]  # A plain run and a disturbed one.
        self._levels: dict[tuple[int, int], tuple[int, ErrorLevels]] = {}

    def levels(self, trial_index: int, index: int) -> ErrorLevels:
        """Return the most that the tensor at `index` has moved in a trial's rounds so far."""
        counted, levels = self._levels.get((trial_index, index), (0, ErrorLevels()))
        for plain, disturbed in self._rounds[trial_index][counted:]:
            if isinstance(plain, list) and isinstance(disturbed, list):
                levels = ErrorLevels(*map(max, levels, difference(plain[index], disturbed[index]).relative))
        self._levels[trial_index, index] = len(self._rounds[trial_index]), levels
        return levels

    def measure_more(self, trial_index: int) -> bool:
        """Make another round. Returns False if nothing more can be learnt about this trial."""
        done = len(self._rounds[trial_index])
        if done >= len(_STRENGTHS):
            return False
        try:
            if self.trials[trial_index].has_given_outputs:
                self._disturb_rewritten(trial_index, _STRENGTHS[done])
            else:
                self._disturb_original(trial_index, _STRENGTHS[done])
        except (Unverifiable, OSError):  # A difference that nothing has excused must not pass as merely unverified.
            return False
        return True

    def _disturb_original(self, trial_index: int, strength: float) -> None:
        is_random = bool(self._pair.original.random)  # A trial then draws its numbers only after those before it.
        trial_indices = [trial_index]
        if is_random:
            trial_indices = [each for each, trial in enumerate(self.trials) if not trial.has_given_outputs]
        feeds = [_disturbed_feed(self.trials[each], strength) for each in trial_indices]
        for each, run in zip(trial_indices, self._pair.expected_runs(self._original, feeds, fresh=is_random)):
            self._rounds[each].append((self.trials[each].expected, run))

    def _disturb_rewritten(self, trial_index: int, strength: float) -> None:
        """Run the rewritten model on a trial's feed, with and without a small disturbance.

        The original may not take a feed whose outputs were given, so the rewritten model shows the noise.
        """
        feeds = [_disturbed_feed(self.trials[trial_index], each) for each in (0.0, strength)]
        plain, disturbed = self._pair.runtime.run_all(self._rewritten, feeds, fresh=False)
        if self._pair.rewritten.random:  # The two runs drew other numbers.
            disturbed = Failed()
        self._rounds[trial_index].append((plain, disturbed))

    @cached_property
    def _original(self) -> Path:
        name = f"disturbed-{len(self._edits)}"
        return self._pair.original.variant(name, partial(_disturb, self._pair.shapes), *self._edits)

    @cached_property
    def _rewritten(self) -> Path:
        shapes = self._pair.rewritten_shapes or self._pair.shapes
        return self._pair.rewritten.variant("disturbed", partial(_disturb, shapes))


def _disturbed_feed(trial: Trial, strength: float) -> Feed:
    feed = dict(trial.feed)
    for name, array in trial.feed.items():
        if not trial.is_exact and not name.startswith(PREFIX) and _holds_measurements(array):
            amplitude = strength * _AMPLITUDES[ir.DataType.from_numpy(array.dtype)]
            factors = 1 + amplitude * np.random.default_rng(0).uniform(-1, 1, array.shape)
            feed[name] = (array * factors).astype(array.dtype)
    feed[_STRENGTH] = np.array(strength, np.float32)
    return feed


def _holds_measurements(array: Any) -> bool:
    """True for float data, as opposed to a setting, a mask or counts."""
    if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.float16):
        return False
    return array.size >= _MIN_DATA_SIZE and not np.array_equal(array, np.round(array))


def _disturb(shapes: Inference, proto: onnx.ModelProto) -> None:
    dtypes = {value.name: shapes[value].dtype for value in defined_values(shapes.model.graph)}
    count = 0
    proto.graph.input.append(onnx.helper.make_tensor_value_info(_STRENGTH, onnx.TensorProto.FLOAT, []))
    for body in reversed(bodies(proto.graph)):  # Inner ones first, since a node is copied with its subgraphs.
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
    """Compute `x + x*amplitude*strength*sin(x*frequency)`: erratic, yet equal for equal values, as rounding is."""
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{source}/{len(nodes)}"
        nodes.append(make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(number: float) -> str:
        return add("Constant", value=onnx.numpy_helper.from_array(np.array(number, np.float32)))

    x = add("Cast", source, to=onnx.TensorProto.FLOAT)
    # Veltkamp's splitting gives the leading bits of x.
    scaled = add("Mul", x, constant(2 ** (24 - _EXACT_BITS[dtype]) + 1))
    leading = add("Sub", scaled, add("Sub", scaled, x))
    is_rounded = add("Greater", add("Abs", add("Sub", x, leading)), constant(0))
    phase = add("Mul", add("Cast", is_rounded, to=onnx.TensorProto.FLOAT), constant(_FREQUENCY))
    wave = add("Sin", add("Mul", x, phase))
    share = add("Mul", wave, add("Mul", _STRENGTH, constant(_AMPLITUDES[dtype])))
    disturbed = add("Add", x, add("Mul", x, share))
    return [*nodes, make_node("Cast", [disturbed], [result], to=int(dtype))]
