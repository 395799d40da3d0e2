"""Measure how far apart two tensors are, and how far rounding alone may move them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._graph.walks import subgraphs
from symdims._inference.result import Inference
from symdims._verify.inputs.values import keeps_values
from symdims._verify.lineage import sources

_LIMITS = {ir.DataType.BFLOAT16: 5e-2, ir.DataType.FLOAT16: 5e-3, ir.DataType.FLOAT: 1e-4, ir.DataType.DOUBLE: 1e-6}
_USUAL = _LIMITS[ir.DataType.FLOAT]
_SAMPLE_SIZE = 2**15
_MIN_CHANNEL_SIZE = 8
_CHANNEL_RATIO = 32  # A channel has its own scale if its largest element is so many times below the typical one.
_LEAST_SHARE = 2**-8  # Of the typical magnitude. The limit for float32 is then a few of its last bits.
_FILL = 1e4  # Magnitudes from here on may be a mask's fill, which says nothing about the size of the rest.


class ErrorLevels(NamedTuple):
    """Noise often moves a few elements far. A fault that moves all a little still shows in the median."""

    median: float = 0.0
    average: float = 0.0
    largest: float = 0.0


class Difference(NamedTuple):
    # A float's error is relative to itself plus a typical element. For other types it is the share that differs.
    relative: ErrorLevels = ErrorLevels()
    absolute: float = 0.0
    text: str = ""
    is_rounding: bool = True  # Whether a float tolerance applies.


def difference(expected: Any, actual: Any) -> Difference:
    """Compare tensors, or the sequences, maps and optionals that ONNX Runtime returns."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        if expected.keys() != actual.keys():
            return _unlike("has other keys")
        return difference(np.array(list(expected.values())), np.array([actual[key] for key in expected]))
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return _unlike(f"has {len(actual)} items instead of {len(expected)}")
        items = map(difference, expected, actual)
        return max(items, key=lambda item: (not item.is_rounding, item.relative.largest), default=Difference())
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        if expected is None and actual is None:
            return Difference()
        return _unlike("is of another type")
    if expected.dtype != actual.dtype:
        return _unlike(f"is {actual.dtype} instead of {expected.dtype}")
    if expected.shape != actual.shape:
        return _unlike(f"has shape {list(actual.shape)} instead of {list(expected.shape)}")
    if expected.dtype.kind == "f":
        return _float_difference(np.atleast_1d(expected), np.atleast_1d(actual))
    count = int(np.count_nonzero(expected != actual))
    if not count:
        return Difference()
    share = count / expected.size
    text = f"differs in {count} of {expected.size} elements"
    return Difference(ErrorLevels(0.0, share, share), text=text, is_rounding=False)


def has_content(output: Any) -> bool:
    """True if `output` is neither empty nor all NaN, so that agreeing on it shows something."""
    if isinstance(output, list):
        return any(map(has_content, output))
    if isinstance(output, np.ndarray):
        return bool(np.isfinite(output).any() if output.dtype.kind == "f" else output.size)
    return bool(output)


def uniform_value(output: Any) -> float | None:
    """Return the number that all elements are, as behind a Relu, a threshold or an ArgMax that never moves."""
    if not isinstance(output, np.ndarray) or output.dtype.kind not in "fiub" or not output.size:
        return None
    first = output.flat[0]
    if (output != first).any():
        return None
    return float(first)


def _float_difference(expected: NDArray[Any], actual: NDArray[Any]) -> Difference:
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not finite.all():
        wrong = ~finite & (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))
        if wrong.any():
            return _unlike(f"has {actual[wrong][0]:.3g} instead of {expected[wrong][0]:.3g}")
        expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
    if np.array_equal(expected, actual):
        return Difference()
    magnitudes = np.abs(expected, dtype=np.float64)
    with np.errstate(over="ignore"):
        gaps = np.abs(np.subtract(actual, expected, dtype=np.float64))
        relative = (gaps / (magnitudes + _scales(magnitudes)))[finite]
        levels = ErrorLevels(float(np.median(_sample(relative))), float(relative.mean()), float(relative.max()))
    return Difference(levels, float(gaps.max()), f"differs by up to {gaps.max():.2g}")


def _scales(magnitudes: NDArray[Any]) -> NDArray[Any]:
    """Return the typical magnitude around each element.

    A detector puts boxes of hundreds of pixels beside scores near 0, so a far smaller channel gets its own.
    """
    typical = _typical(magnitudes)
    scales = np.array(typical)
    for axis, size in enumerate(magnitudes.shape):
        if magnitudes.size >= _MIN_CHANNEL_SIZE * size:
            others = tuple(each for each in range(magnitudes.ndim) if each != axis)
            scales = np.minimum(scales, _CHANNEL_RATIO * magnitudes.max(others, keepdims=True))
    return np.asarray(np.maximum(scales, _LEAST_SHARE * typical))


def _typical(magnitudes: NDArray[Any]) -> float:
    """Return the typical magnitude of a tensor's nonzero elements.

    A sum that cancels to nearly 0 is only as exact as its terms, which are of about this size.
    """
    nonzero = _sample(magnitudes[magnitudes > 0])
    if not nonzero.size:
        return 1.0
    ordinary = nonzero[nonzero < _FILL]
    return float(ordinary.mean() if ordinary.size else np.median(nonzero))


def _sample(array: NDArray[Any]) -> NDArray[Any]:
    return array[:: array.size // _SAMPLE_SIZE | 1]  # An odd step, since rows tend to be of even length.


def _unlike(text: str) -> Difference:
    return Difference(ErrorLevels(math.inf, math.inf, math.inf), 0.0, text, False)


class Tolerances:
    """A tensor has the limit of the coarsest float type that was rounded to on the way to it.

    Stored weights and inputs are exact in any type, and so is whatever passes through an integer or a bool.
    """

    def __init__(self, shapes: Inference) -> None:
        self._shapes = shapes
        self._inherited: dict[ir.Value, float] = {}
        self._walk(shapes.model.graph)

    def __getitem__(self, value: ir.Value) -> float:
        return max(self._inherited.get(value, 0.0), self._own(value) or _USUAL)

    def _own(self, value: ir.Value) -> float:
        dtype = self._shapes.info(value).dtype
        return _USUAL if dtype is None else _LIMITS.get(dtype, 0.0)

    def _walk(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self._walk(body)
            for value in node.outputs:
                own = self._own(value)
                if own:
                    limits = [self._inherited.get(source, 0.0) for source in sources(value)]
                    self._inherited[value] = max([own if self._rounds(node, own) else 0.0, *limits])

    def _rounds(self, node: ir.Node, limit: float) -> bool:
        if node.op_type == "Cast" and node.inputs[0] is not None:
            return 0 < self._own(node.inputs[0]) < limit
        return not keeps_values(node) and node.op_type not in ("Constant", "ConstantOfShape", "If")
