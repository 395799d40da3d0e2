"""Tell whether a number could have been computed from the exported sizes.

An exporter runs Python's arithmetic on sizes and stores only the result. `scores / n` at n = 12
becomes `Div(scores, 12)`, and the number is the only trace that is left.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from symdims._transforms.dynamic.known_layers import PIXEL_SCALES

Array: TypeAlias = NDArray[Any]
SMALL = 2  # Numbers up to this are everywhere, so only the plainest formulas count for them.
_MAX_NUMBERS = 8  # A constant with more distinct numbers holds weights, unless they are evenly spaced.
_MAX_MULTIPLE = 4096
_MAX_FORMULA = 1e12  # A larger number is a fill or an open end, and its powers could overflow.
_TYPED_ERROR = 1e-4  # The relative error of a number that was written with five digits.
_FLOAT32_ERROR = 3e-7


def depends_on_sizes(array: Array, extents: Collection[tuple[int, ...]]) -> bool:
    """Return True if at least half of the numbers in `array` are simple functions of the sizes.

    Each of the `extents` holds the exported sizes of one tensor's free axes.
    """
    if array.dtype.kind in "bOSUc" or array.itemsize == 1:
        return False
    distinct = np.unique(array.astype(float))
    distinct = distinct[np.isfinite(distinct)]
    steps = np.diff(distinct)
    # A ramp is judged by its step and its end, and the powers of one number by their base.
    if len(steps) > SMALL and np.allclose(steps, steps[0], 1e-3, 0):
        distinct = np.array([steps.mean(), np.abs(distinct).max()])
    elif len(steps) > SMALL and distinct[0] > 0 and np.ptp(np.diff(np.log(distinct))) < 1e-2:
        distinct = np.array([(distinct[1] / distinct[0]) ** len(distinct)])
    numbers = np.setdiff1d(np.abs(distinct), [0, 1])
    if not 0 < len(numbers) <= _MAX_NUMBERS:
        return False
    is_half = array.itemsize == 2
    matches = sum(_is_formula(number, extents, is_half) for number in numbers)
    return 2 * matches >= len(numbers)


def is_share_of(count: int, size: int) -> bool:
    """Return True if a count of positions could have been computed from the size of their axis."""
    divisors = (2, 3, 4) if count <= SMALL else (*range(2, 11), 16, 32)
    shares = [rounded(size / divisor) for divisor in divisors for rounded in (math.floor, math.ceil)]
    if count > SMALL:
        shares += [size * percent // 100 for percent in range(5, 50, 5)]
    return count > 1 and (count in shares or _is_formula(count, [(size,)], is_half=False))


def _is_formula(number: float, extents: Collection[tuple[int, ...]], is_half: bool) -> bool:
    """Return True if `number` or its inverse is a listed formula, or a round multiple of one."""
    if not 1 / _MAX_FORMULA < number < _MAX_FORMULA:
        return False
    number = max(number, 1 / number)
    sizes = np.array([size for extent in extents for size in extent if size > 1], float)
    terms = _terms(sizes, extents)
    listed = np.concatenate([terms, _fractions(sizes)])
    if np.isclose(number, [listed, 1 / listed], 4e-3 if is_half else _TYPED_ERROR, 0).any():
        return True

    # An epsilon, a mask's fill and a pixel scale are multiples of many sizes by chance.
    is_power_of_ten = number > 999 and math.isclose(math.log10(number), round(math.log10(number)), abs_tol=1e-3)
    if is_power_of_ten or np.isclose(number, PIXEL_SCALES, 1e-3).any():
        return False

    # This finds `n * channels`, its root, and one less for an unbiased variance.
    error = 1e-3 if is_half else _FLOAT32_ERROR
    count = number if is_half or math.isclose(number, round(number), rel_tol=error) else number**2
    multiples = np.round(count / sizes).clip(1, _MAX_MULTIPLE) * sizes
    if np.isclose(count, [multiples, multiples - 1], error, 0).any():
        return True

    # This finds `0.3 * n` and `log(n) / 8`: the number has fewer digits once the size is taken out.
    own_digits = _digits(np.array([number]))
    if is_half or own_digits == 1:
        return False
    other_digits = _digits(np.concatenate([number * terms, number / terms]))
    if other_digits == 1 or (other_digits == 2 and own_digits > 4):
        return True

    # This finds `224 / n`, the ratio to another size.
    scaled = np.outer([number, 1 / number], sizes)
    if own_digits > 4 and np.isclose(scaled, scaled.round().clip(1, _MAX_MULTIPLE), _FLOAT32_ERROR, 0).any():
        return True

    # This finds `exp(-1 / n)`, `log(10000) / n` and `1 - 2 / n`, by undoing the outer function.
    both = np.array([number, 1 / number])
    undone = [np.log(both), np.log2(both), np.log10(both), both / math.log(10), both**3, both - 1]
    undone += [np.exp(both[both < 20]), np.arcsin(both[1:])]
    inner = np.abs(np.concatenate(undone))
    return own_digits > 2 and _digits(np.outer(inner, [sizes, 1 / sizes]).ravel(), 10 * _FLOAT32_ERROR) == 1


def _terms(sizes: Array, extents: Collection[tuple[int, ...]]) -> Array:
    """Return the sizes, their neighbours and their pairs, with the roots and logarithms of those."""
    counts = [*sizes, *(sizes - 1), *(sizes + 1)]
    for extent in extents:
        for height, width in itertools.combinations(extent, 2):
            counts += [height * width, height + width, math.hypot(height, width), height / width, width / height]
    plain = np.setdiff1d(counts, [1])
    return np.concatenate([plain, np.sqrt(plain), abs(np.log(plain)), abs(np.log2(plain)), abs(plain / (plain - 1))])


def _fractions(n: Array) -> Array:
    """Return the other formulas of one size that count however round their value is."""
    formulas = [n / 4, n - 0.5, n * n, n * (n - 1) / 2, n * (n + 1) / 2, n**1.5, np.log10(n), n * math.pi]
    rare = [n - 3, n - 2, n + 2, n + 3, 2 * n + 1, n * 0.75, n // 2 - 1, n // 2, n // 2 + 1]
    rare += [np.sqrt(n) // 1, np.log2(n) // 1, np.ceil(np.log2(n))]
    for count in (n - 1, n, n + 1):
        formulas += [count / 2, count * 2, count / math.pi, count / math.tau, 2 * count / math.pi]
    roots = np.concatenate([n**0.25, np.sqrt(n / 2), np.sqrt(n * 2)])
    formulas.append(roots[roots != SMALL])
    for divisor in (3, 4, 5, 8, 10, 16):
        down, up = n // divisor, np.ceil(n / divisor)
        rare += [n / divisor, down, up]
        if divisor in (4, 8, 16):
            rare += [down * divisor, up * divisor]
    return np.concatenate([*formulas, *(each[each > SMALL] for each in rare)])


def _digits(numbers: Array, error: float = _FLOAT32_ERROR) -> int:
    """Return the fewest digits that spell one of `numbers`, its inverse, its square or its ratio to pi."""
    forms = np.concatenate([numbers, numbers**2, numbers / math.pi, numbers * math.pi])
    if np.isclose(forms, 2 ** np.round(np.log2(forms)), error, 0).any():
        return 1
    forms = np.concatenate([forms, 1 / forms])
    mantissas = forms / 10 ** np.floor(np.log10(forms))
    for digits in range(1, 5):
        if np.isclose(mantissas, mantissas.round(digits - 1), error, 0).any():
            return digits
    return 5
