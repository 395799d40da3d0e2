import math

import numpy as np
import pytest

from symdims._verify.comparison.differences import difference


def floats(*numbers):
    return np.array(numbers, np.float32)


def test_equal_special_values_agree():
    assert difference(floats(np.nan, np.inf, -np.inf, 0), floats(np.nan, np.inf, -np.inf, -0.0)).relative.largest == 0


@pytest.mark.parametrize(
    ("expected", "actual", "text"),
    [
        (floats(0, 1), floats(np.nan, 1), "has nan instead of 0"),
        (floats(np.inf), floats(-np.inf), "has -inf instead of inf"),
        (floats(1, 1), floats(1), "has shape [1] instead of [2]"),
        (floats(1), np.ones(1), "is float64 instead of float32"),
        ([floats(1)], [], "has 0 items instead of 1"),
        ([{"a": 1.0}], [{"b": 1.0}], "has other keys"),
        (None, floats(1), "is of another type"),
    ],
)
def test_differences_that_no_tolerance_covers(expected, actual, text):
    gap = difference(expected, actual)
    assert (gap.relative.largest, gap.text) == (math.inf, text)


def test_one_wrong_integer_among_many_is_not_rounding():
    actual = np.arange(100_000)
    actual[7] = 8
    gap = difference(np.arange(100_000), actual)
    assert not gap.is_rounding and gap.text == "differs in 1 of 100000 elements"


def test_errors_are_relative_to_the_output():
    assert difference(floats(1e-9, 2e-9), floats(2e-9, 2e-9)).relative.largest > 0.1
    assert difference(floats(1e6, 0), floats(1e6, 1)).relative.largest < 1e-5


def test_a_masks_fill_hides_no_error():
    assert difference(floats(-3e38, -3e38, 1), floats(-3e38, -3e38, 1.1)).relative.largest > 0.01
