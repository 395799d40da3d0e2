"""Factors and clamps in a row, each with the twins that must stay."""

import numpy as np
import pytest

from tests.simplify.support import simplified
from tests.support import assert_same_outputs, parse

NUMBERS = {"low": -1, "high": 1.5, "three": 3, "half": 0.5, "zero": 0, "huge": 1e30, "nan": np.nan}
ARRAYS = {"row": [1, 2, 3, 4], "column": [[2], [4]], "deep": [[[0.5]]]}


def left(body, dtype="float", opset=21, rank=2):
    numpy_type = {"float": np.float32, "float16": np.float16, "int32": np.int32}[dtype]
    words = body.replace("(", " ").replace(")", " ").replace(",", " ").split()
    constants = {name: np.array(value, numpy_type) for name, value in (NUMBERS | ARRAYS).items() if name in words}
    model = parse(f"g ({dtype}[2,4] x) => ({dtype}[{','.join('?' * rank)}] y) {{ {body} }}", opset, **constants)
    result = simplified(model, [{}], tolerance=2e-3 if dtype == "float16" else 1e-6)
    if dtype != "int32":
        extremes = np.array([[np.nan, np.inf, -np.inf, 0], [-2, -0.5, 1, 7]], numpy_type)
        assert_same_outputs(model, result, [{"x": extremes}], 2e-3, optimized=False)
    return " ".join(node.op_type for node in result.graph.node)


@pytest.mark.parametrize(
    ("body", "dtype", "expected"),
    [
        ("a = Div(x, three)  y = Mul(row, a)", "float", "Mul"),
        ("a = Mul(x, row)  b = Div(a, three)  y = Div(b, row)", "float", "Mul"),
        ("a = Mul(x, half)  y = Mul(a, three)", "float16", "Mul"),
        ("a = Mul(x, half)  y = Div(a, three)", "float16", "Mul Div"),
        ("a = Div(x, three)  y = Mul(a, row)", "int32", "Div Mul"),
        ("a = Div(three, x)  y = Mul(a, row)", "float", "Div Mul"),
        ("a = Mul(x, column)  y = Mul(a, row)", "float", "Mul Mul"),
        ("a = Mul(x, huge)  y = Div(a, huge)", "float", "Mul Div"),
        ("a = Div(x, three)  b = Mul(a, row)  y = Floor(b)", "float", "Div Mul Floor"),
        ("a = Div(x, three)  b = Mul(a, row)  y = Add(a, b)", "float", "Div Mul Add"),
    ],
)
def test_constant_factors_in_a_row(body, dtype, expected):
    assert left(body, dtype) == expected


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("a = Max(low, x)  y = Min(a, high)", 21),
        ("a = Min(x, low)  y = Max(a, high)", 21),
        ("a = Relu(x)  y = Clip(a, low, high)", 21),
        ("a = Relu(x)  y = Max(a, half)", 21),
        ("a = Clip(x, low)  y = Relu(a)", 21),
        ("a = Clip(x, high, low)  b = Clip(a, , three)  y = Min(b, half)", 21),
        ("a = Relu(x)  y = Min(a, high)", 9),
        ("a = Clip<min=-0.7>(x)  y = Max(a, low)", 9),
    ],
)
def test_clamps_in_a_row_become_one_clip(body, opset, dtype):
    assert left(body, dtype, opset) == "Clip"


@pytest.mark.parametrize(
    ("body", "rank", "expected"),
    [
        ("a = Relu(x)  y = Min(a, row)", 2, "Relu Min"),
        ("a = Relu(x)  y = Min(a, deep)", 3, "Relu Min"),
        ("a = Relu(x)  y = Min(a, nan)", 2, "Relu Min"),
        ("a = Relu(x)  y = Min(a, high, x)", 2, "Relu Min"),
        ("a = Relu(x)  b = Min(a, high)  y = Add(a, b)", 2, "Relu Min Add"),
    ],
)
def test_other_clamps_stay(body, rank, expected):
    assert left(body, rank=rank) == expected
