"""Inputs that take a model across its own thresholds, such as the bounds of a Clip."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._graphs import all_nodes
from symdims._inference.result import Inference
from symdims._verify.inputs.edges import COMPARING
from symdims._verify.inputs.feeds import Feed, Variant
from symdims._verify.inputs.roles import Role, keeps_values, role_of, tables_indexed_by
from symdims._verify.lineage import ancestors, element_sources, sizing

_ATTRIBUTES = {"Clip": ("min", "max"), "ThresholdedRelu": ("alpha",), "Shrink": ("lambd",)}
# The operand that gives a result, by operator: if the constant `k` comes second, and if it comes first.
_INVERSES: dict[str, tuple[Callable[[float, float], float], ...]] = {
    "Add": (lambda y, k: y - k, lambda y, k: y - k),
    "Sub": (lambda y, k: y + k, lambda y, k: k - y),
    "Mul": (lambda y, k: y / k, lambda y, k: y / k),
    "Div": (lambda y, k: y * k, lambda y, k: k / y),
}
_SIGNS = {"Neg": (-1,), "Abs": (1, -1), "Relu": (1,), "Clip": (1,)}
_BENT_AT_ZERO = {"Abs", "Celu", "Elu", "Gelu", "LeakyRelu", "PRelu", "Relu", "Selu", "Sign", "Softplus"}
_COUNTED_OPERANDS = {"NonZero": 0, "Compress": 1, "NonMaxSuppression": 1}
_FLOATS = {dtype for dtype in ir.DataType if dtype.is_floating_point()}
_MAX_THRESHOLD = 2**24  # Larger ones stand for infinity.
_MAX_SCALE = 2**20
_MAX_FLOAT16_SCALE = 2**10
_MIN_SCALE = 2**-50
_TINY = 2**-13  # Nearly the least that float16 holds in full precision.
_SMALL, _LARGE = 0.01, 4  # The magnitudes of the ordinary runs.
_FEW_ELEMENTS = 8
_MAX_STORED = 2**22
_MAX_TRACED = 1000  # Each vector of constants on the way doubles the thresholds.


class _Threshold(NamedTuple):
    value: ir.Value
    number: float
    is_exact: bool = True  # No arithmetic stands between `value` and the comparison.


def around_thresholds(models: Sequence[Inference], feed: Feed) -> Iterator[Variant]:
    """A threshold that cannot be traced back to an input is approached by scaling the inputs that feed it."""
    traced: dict[tuple[str, float], bool] = {}
    scaled: dict[float, list[ir.Value]] = {}
    data: Feed = {}
    for shapes in models:
        data |= _data(shapes, feed)
        for value, number, is_exact in _thresholds(shapes):
            if value.name in data and value.graph is shapes.model.graph:
                key = value.name or "", number
                traced[key] = traced.get(key, False) or is_exact
            else:
                for scale in _scales(number):
                    scaled.setdefault(scale, []).append(value)
    for (name, number), is_exact in traced.items():
        for array in _near(number, data[name], is_exact):
            yield Variant(f"{name!r} around {number:.6g}", [{name: array}], is_exact)
    counts = {value.name for shapes in models for value in shapes.model.graph.inputs if _counts(value, shapes)}
    sizes = {name for shapes in models for name in sizing(shapes.model.graph)}
    counts |= {name for name, array in data.items() if name in sizes and not _is_bulk(array)}
    for scale, values in scaled.items():
        sources = {value.name for value in ancestors(values, step=element_sources)} - counts
        arrays = ((name, _scaled(array, scale)) for name, array in data.items() if name in sources)
        changes = {name: array for name, array in arrays if array is not None}
        if bulk := {name: array for name, array in changes.items() if _is_bulk(array)}:
            yield Variant(f"inputs of magnitude {scale:.2g}", [bulk])
        if len(bulk) < len(changes):  # The others may be settings, which the original rejects.
            yield Variant(f"all inputs of magnitude {scale:.2g}", [changes], is_last=True)


def empty_and_full(shapes: Inference, feed: Feed) -> Iterator[Variant]:
    """Move all elements to one side, so that a count such as the detections is 0 in one run and large in another."""
    deciding: list[ir.Value] = []
    for node in all_nodes(shapes.model.graph):
        position = _COUNTED_OPERANDS.get(node.op_type, len(node.inputs))
        deciding += filter(None, node.inputs[position : position + 1])
    if not deciding:
        return
    sources = set(ancestors(deciding, step=element_sources))
    # A mask is only emptied where it is itself what is counted, and not where it steers attention.
    counted = set(ancestors(deciding, lambda value: shapes[value].dtype not in _FLOATS, element_sources))
    thresholds = [abs(each.number) for each in _thresholds(shapes) if each.value in sources and each.value.name in feed]
    distance = 2 * max([_LARGE, *thresholds])
    data = _data(shapes, feed)
    low: Feed = {}
    high: Feed = {}
    for value in shapes.model.graph.inputs:
        array = feed.get(value.name or "")
        if value not in sources or not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
            continue
        if array.dtype.kind == "f" and value.name in data:
            far = np.minimum(distance + np.abs(array, dtype=float), np.finfo(array.dtype).max)
            low[value.name or ""], high[value.name or ""] = np.array(-far, array.dtype), np.array(far, array.dtype)
        elif value in counted:
            low[value.name or ""], high[value.name or ""] = np.zeros_like(array), np.ones_like(array)
    # One input may hold the scores and another the threshold, so each also moves alone.
    groups = [[name] for name in low]
    if len(groups) > 1:
        groups.append(list(low))
    for names in groups:
        for side, arrays in (("low", low), ("high", high)):
            yield Variant(f"{side} values in {', '.join(map(repr, names))}", [{name: arrays[name] for name in names}])


def near_zero(shapes: Inference, feed: Feed) -> Iterator[Variant]:
    """Only here does a small epsilon count. Settings stay as they are, if there is other data."""
    floats = {name: array for name, array in _data(shapes, feed).items() if array.dtype.kind == "f"}
    if data := {name: array for name, array in floats.items() if _is_bulk(array)} or floats:
        zeros = {name: np.zeros_like(array) for name, array in data.items()}
        yield Variant("inputs of 0", [zeros], is_last=True, is_degenerate=True)
        tiny = {name: _scaled(array, _TINY) for name, array in data.items()}
        yield Variant(f"inputs of magnitude {_TINY:.2g}", [tiny], is_last=True)


def _data(shapes: Inference, feed: Feed) -> Feed:
    names = (value.name or "" for value in shapes.model.graph.inputs if role_of(value) not in (Role.MASK, Role.BIAS))
    return {name: array for name in names if isinstance(array := feed.get(name), np.ndarray) and array.size}


def _counts(value: ir.Value, shapes: Inference) -> bool:
    """Whether an input holds indices, positions or lengths, which cannot be scaled."""
    is_integer = value.dtype is not None and value.dtype.is_integer()
    return is_integer and (role_of(value) is not Role.DATA or bool(tables_indexed_by(value, shapes)))


def _is_bulk(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f" and array.size >= _FEW_ELEMENTS


def _thresholds(shapes: Inference) -> Iterator[_Threshold]:
    for node in all_nodes(shapes.model.graph):
        operands = [value for value in node.inputs if value is not None]
        for name in _ATTRIBUTES.get(node.op_type, ()):
            if (number := node.attributes.get_float(name)) is not None:
                yield from _traced_back(_Threshold(operands[0], number), shapes)
        if node.op_type in _BENT_AT_ZERO and operands:  # As in `Relu(x - 255)`.
            bends = _traced_back(_Threshold(operands[0], 0), shapes)
            yield from (each for each in bends if abs(each.number) > _LARGE / 2)
        if node.op_type in COMPARING:
            numbers = [number for value in operands for number in _constants(value, shapes)]
            for value, number in itertools.product(operands, numbers):
                if not _constants(value, shapes):
                    yield from _traced_back(_Threshold(value, number), shapes)


def _constants(value: ir.Value | None, shapes: Inference) -> list[float]:
    """The least and the greatest element, if they are known."""
    if value is None:
        return []
    elements = shapes[value].elements or shapes[value].extremes or ()
    while not elements and (node := value.producer()) and keeps_values(node) and (first := node.inputs[0]):
        value, elements = first, shapes[first].elements or ()
    if not elements and (stored := shapes.stored(value)) is not None and stored.size <= _MAX_STORED:
        if (array := stored.numpy()).dtype.kind in "fiu" and (finite := array[np.isfinite(array)]).size:
            elements = finite.min().item(), finite.max().item()
    numbers = [each for each in elements if isinstance(each, int | float)]
    return sorted({min(numbers), max(numbers)}) if numbers and len(numbers) == len(elements) else []


def _traced_back(threshold: _Threshold, shapes: Inference) -> Iterator[_Threshold]:
    """The same threshold, on the earliest values from which the compared one follows element by element."""
    pending, seen = [threshold], set[_Threshold]()
    while pending and len(seen) < _MAX_TRACED:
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
    kept = (min(scale, _MAX_SCALE) for scale in wanted if scale >= _MIN_SCALE and not _SMALL < scale <= _LARGE)
    return [4.0 ** round(math.log(scale, 4)) for scale in kept]


def _scaled(array: NDArray[Any], scale: float) -> NDArray[Any] | None:
    """As far as the type allows."""
    if array.dtype.kind == "f":
        return np.array(array * (min(scale, _MAX_FLOAT16_SCALE) if array.dtype == np.float16 else scale), array.dtype)
    if array.dtype.kind in "iu" and array.dtype.itemsize > 1 and scale > 1:  # Bytes are drawn across their range.
        return np.array(np.minimum(array * scale, np.iinfo(array.dtype).max), array.dtype)
    return None
