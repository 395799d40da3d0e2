"""Inputs that take a model across its own thresholds, such as the bounds of a Clip."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._inference.result import Inference
from symdims._verify.edges import COMPARING
from symdims._verify.feeds import Feed, Variant
from symdims._verify.lineage import ancestors
from symdims._verify.roles import Role, keeps_values, role_of

_ATTRIBUTES = {"Clip": ("min", "max"), "ThresholdedRelu": ("alpha",), "Shrink": ("lambd",)}
# The operand that gives a result, by operator: if the constant `k` comes second, and if it comes first.
_INVERSES: dict[str, tuple[Callable[[float, float], float], ...]] = {
    "Add": (lambda y, k: y - k, lambda y, k: y - k),
    "Sub": (lambda y, k: y + k, lambda y, k: k - y),
    "Mul": (lambda y, k: y / k, lambda y, k: y / k),
    "Div": (lambda y, k: y * k, lambda y, k: k / y),
}
_SIGNS = {"Neg": (-1,), "Abs": (1, -1), "Relu": (1,), "Clip": (1,)}
_MAX_THRESHOLD = 2**24  # Larger ones stand for infinity.
_MAX_SCALE = {"float16": 2**6, "float32": 2**20, "float64": 2**20}
_MIN_SCALE = 2**-50
_SMALL = 0.01
_FEW_ELEMENTS = 8


class _Threshold(NamedTuple):
    value: ir.Value
    number: float
    is_exact: bool = True  # No arithmetic stands between `value` and the comparison.


def around_thresholds(models: Iterable[Inference], feed: Feed) -> Iterator[Variant]:
    """A threshold that cannot be traced back to an input is approached by scaling the inputs that feed it."""
    traced: dict[tuple[str, float], bool] = {}
    scaled: dict[float, list[ir.Value]] = {}
    data: dict[str | None, NDArray[Any]] = {}
    for shapes in models:
        for value in shapes.model.graph.inputs:
            array = feed.get(value.name or "")
            if isinstance(array, np.ndarray) and array.size and role_of(value) not in (Role.MASK, Role.BIAS):
                data[value.name] = array
        for start in _thresholds(shapes):
            for value, number, is_exact in _traced_back(start, shapes):
                if value.name in data and value.graph is shapes.model.graph:
                    key = value.name or "", number
                    traced[key] = traced.get(key, False) or is_exact
                elif (dtype := shapes[value].dtype) is not None and dtype.is_floating_point():
                    for scale in _scales(number):
                        scaled.setdefault(scale, []).append(value)
    for (name, number), is_exact in traced.items():
        for array in _near(number, data[name], is_exact):
            yield Variant(f"{name!r} around {number:.6g}", [{name: array}], is_exact)
    for scale, values in scaled.items():
        sources = dict.fromkeys(value.name for value in ancestors(values) if value.name in data)
        if changes := {name or "": array for name in sources if (array := _scaled(data[name], scale)) is not None}:
            yield Variant(f"inputs of magnitude {scale:.2g}", [changes])


def _thresholds(shapes: Inference) -> Iterator[_Threshold]:
    for node in shapes.model.graph.all_nodes():
        operands = [value for value in node.inputs if value is not None]
        for name in _ATTRIBUTES.get(node.op_type, ()):
            if (number := node.attributes.get_float(name)) is not None:
                yield _Threshold(operands[0], number)
        if node.op_type in COMPARING:
            numbers = [number for value in operands for number in _constants(value, shapes)]
            for value in operands:
                if not _constants(value, shapes):
                    yield from (_Threshold(value, number) for number in numbers)


def _constants(value: ir.Value | None, shapes: Inference) -> list[float]:
    """The least and the greatest element, if they are known."""
    if value is None:
        return []
    elements = shapes[value].elements or shapes[value].extremes or ()
    numbers = [each for each in elements if isinstance(each, int | float)]
    return sorted({min(numbers), max(numbers)}) if numbers and len(numbers) == len(elements) else []


def _traced_back(threshold: _Threshold, shapes: Inference) -> Iterator[_Threshold]:
    """The same threshold, on the earliest values from which the compared one follows element by element."""
    pending, seen = [threshold], set()
    while pending:
        value, number, is_exact = threshold = pending.pop()
        if not abs(number) <= _MAX_THRESHOLD or threshold in seen:
            continue
        seen.add(threshold)
        earlier = []
        if (node := value.producer()) is not None and node.inputs and (first := node.inputs[0]) is not None:
            if keeps_values(node) or node.op_type in _SIGNS:
                earlier = [_Threshold(first, sign * number, is_exact) for sign in _SIGNS.get(node.op_type, (1,))]
            for inverse, operand, other in zip(_INVERSES.get(node.op_type, ()), node.inputs, node.inputs[::-1]):
                for constant in _constants(other, shapes):
                    if operand is not None and constant and (number or operand is first or node.op_type != "Div"):
                        earlier.append(_Threshold(operand, inverse(number, constant), False))
        pending += earlier
        if not earlier:
            yield threshold


def _near(number: float, like: NDArray[Any], is_exact: bool) -> Iterator[NDArray[Any]]:
    """Arrays with elements on both sides of `number`. A few elements take each value in turn."""
    if like.dtype.kind in "iu":
        limits = np.iinfo(like.dtype)
        nearest = round(number)
        values = np.clip([nearest + 1, nearest, nearest - 1, 2 * nearest + 3], limits.min, min(limits.max, 2**62))
    elif like.dtype.kind == "f" and 2 * abs(number) < float(np.finfo(like.dtype).max):
        # Only an exact threshold is met exactly: after arithmetic, rounding would decide the side.
        values = number + (abs(number) or 1) * np.array([0.9, -0.7, 0.02, -0.02, *[0] * is_exact])
    else:
        return
    if like.size < _FEW_ELEMENTS:
        yield from (np.full_like(like, value) for value in values)
    else:
        drawn = np.random.default_rng(0).permutation(np.resize(values, like.size))
        yield drawn.reshape(like.shape).astype(like.dtype)


def _scales(number: float) -> list[float]:
    """Powers of 4, so that similar thresholds share a run. The second allows for layers that shrink their input."""
    magnitude = abs(number)
    wanted = [4 * magnitude, 256 * magnitude] if magnitude >= _SMALL else [magnitude / 16]
    return [4.0 ** round(math.log(scale, 4)) for scale in wanted if scale >= _MIN_SCALE and not _SMALL < scale <= 4]


def _scaled(array: NDArray[Any], scale: float) -> NDArray[Any] | None:
    is_data = array.size >= _FEW_ELEMENTS and scale <= _MAX_SCALE.get(array.dtype.name, 0)
    return (array * scale).astype(array.dtype) if is_data else None
