"""How far apart two results of one output are."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_SAMPLE_SIZE = 2**15
_FILL = 1e4  # Magnitudes from here on may be a mask's fill, which says nothing about the size of the rest.


class Levels(NamedTuple):
    """Of the elements' errors. Noise often moves a few elements far; a fault that moves all a little still shows."""

    median: float = 0.0
    average: float = 0.0
    largest: float = 0.0


class Difference(NamedTuple):
    relative: Levels = Levels()  # For floats, against the element plus a typical one; else the share that differs.
    absolute: float = 0.0
    text: str = ""
    is_rounding: bool = True  # Whether a float tolerance applies.


def difference(expected: Any, actual: Any) -> Difference:
    """Of tensors, or of the sequences, maps and optionals that ONNX Runtime returns."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        if expected.keys() != actual.keys():
            return _unlike("has other keys")
        return difference(np.array(list(expected.values())), np.array([actual[key] for key in expected]))
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return _unlike(f"has {len(actual)} items instead of {len(expected)}")
        return _worst(map(difference, expected, actual))
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return Difference() if expected is None and actual is None else _unlike("is of another type")
    if expected.dtype != actual.dtype:
        return _unlike(f"is {actual.dtype} instead of {expected.dtype}")
    if expected.shape != actual.shape:
        return _unlike(f"has shape {list(actual.shape)} instead of {list(expected.shape)}")
    if expected.dtype.kind == "f":
        return _float_difference(expected.ravel(), actual.ravel())
    if count := int(np.count_nonzero(expected != actual)):
        share = count / expected.size
        return Difference(Levels(0.0, share, share), 0.0, f"differs in {count} of {expected.size} elements", False)
    return Difference()


def has_content(output: Any) -> bool:
    """Whether agreement on `output` shows anything: it is neither empty nor all NaN."""
    if isinstance(output, list):
        return any(map(has_content, output))
    if isinstance(output, np.ndarray):
        return bool(np.isfinite(output).any() if output.dtype.kind == "f" else output.size)
    return bool(output)


def is_zero(output: Any) -> bool:
    """As behind a Relu or a threshold that made-up inputs never pass."""
    return isinstance(output, np.ndarray) and output.dtype.kind in "fiub" and not output.any()


def _float_difference(expected: NDArray[Any], actual: NDArray[Any]) -> Difference:
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not finite.all():
        wrong = ~finite & (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))
        if wrong.any():
            return _unlike(f"has {actual[wrong][0]:.3g} instead of {expected[wrong][0]:.3g}")
        expected, actual = expected[finite], actual[finite]
    if np.array_equal(expected, actual):
        return Difference()
    magnitudes = np.abs(expected, dtype=np.float64)
    with np.errstate(over="ignore"):
        gaps = np.abs(np.subtract(actual, expected, dtype=np.float64))
        relative = gaps / (magnitudes + _typical(magnitudes))
        levels = Levels(float(np.median(_sample(relative))), float(relative.mean()), float(relative.max()))
    return Difference(levels, float(gaps.max()), f"differs by up to {gaps.max():.2g}")


def _typical(magnitudes: NDArray[Any]) -> float:
    """A sum that cancels to nearly 0 is only as exact as its terms, which are of about this size."""
    nonzero = _sample(magnitudes[magnitudes > 0])
    if not nonzero.size:
        return 1.0
    ordinary = nonzero[nonzero < _FILL]
    return float(ordinary.mean() if ordinary.size else np.median(nonzero))


def _sample(array: NDArray[Any]) -> NDArray[Any]:
    return array[:: array.size // _SAMPLE_SIZE | 1]  # An odd step, since rows tend to be of even length.


def _unlike(text: str) -> Difference:
    return Difference(Levels(math.inf, math.inf, math.inf), 0.0, text, False)


def _worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=lambda each: (not each.is_rounding, each.relative.largest), default=Difference())
